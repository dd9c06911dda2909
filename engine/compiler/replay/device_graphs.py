"""Recording steps as a device graph, replaying that, and a program's cache of device graphs."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from anabranch.devices.backend import Array, BackendStream, Event
from anabranch.devices.capture import capture_for
from anabranch.devices.checks import fail_if
from anabranch.devices.device import backend_of
from anabranch.devices.threads import guarded
from anabranch.engine.compiler.replay.steps import Step, StepList
from anabranch.engine.ir import Value
from anabranch.engine.ir.nodes import CONSTANT
from anabranch.engine.ir.operators import as_result

# A GPU takes about as long over an array of this size as the host takes to launch the kernel.
MAX_ARRAY_BYTES = 4 << 20
MAX_CACHE_BYTES = 256 << 20
MAX_GRAPHS = 1024
IDLE_SECONDS = 60.0
_MAX_SIGHTINGS = 4096

_PLAIN = (type(None), type(...), bool, int, str, np.dtype, type)


class Refused(Exception):
    """A step that has just run plainly cannot be captured."""

    def __init__(self, step: Step) -> None:
        self.step = step


class NotWorthIt(Exception):
    """A replay would gain nothing, or there is no room for it."""


class Undescribable(Exception):
    """A value that could change without our knowing, such as a host array or an object."""


def describe(value: Any, array_type: type, arrays: list[Array]) -> tuple[Any, ...]:
    """All of `value` that a graph would fix. Its device arrays are added to `arrays`."""
    kind = type(value)
    if kind is array_type:
        arrays.append(value)
        return value.shape, value.strides, value.dtype
    if kind is list or kind is tuple:
        return kind, *(describe(item, array_type, arrays) for item in value)
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if kind is float or kind is complex:
        return kind, repr(value)  # Unlike the numbers, this tells -0.0 from 0.0 and equates NaNs.
    if kind is slice and array_type not in map(
        type, bounds := (value.start, value.stop, value.step)
    ):
        return kind, describe(bounds, array_type, arrays)
    if isinstance(value, _PLAIN):
        return kind, value
    raise Undescribable(f"a {kind.__name__} cannot enter or leave a replay")


def _copied(value: Any, array_type: type) -> Any:
    """A value that `describe` accepts, sharing no array or list with the original."""
    kind = type(value)
    if kind is array_type:
        return value.copy(order="K")
    if kind is list or kind is tuple:
        return kind([_copied(item, array_type) for item in value])
    return value


def is_weight(value: Value) -> bool:
    """Whether it is the same array in every run, which a graph can then read where it is."""
    return value.producer.target == CONSTANT


class DeviceGraph:
    """A routine for inputs of one description, as a graph with buffers of its own.

    Only one stream launches it. So each replay follows the last with no event, and no run waits
    for a run on another stream.
    """

    def __init__(
        self, routine: StepList, args: Sequence[Any], stream: BackendStream, room: int
    ) -> None:
        self._backend = backend_of(stream.device)
        self._array_type = array_type = self._backend.array_type
        self._lock = guarded(threading.Lock())
        self.last_used = monotonic()
        values = dict(zip(routine.inputs, args, strict=True))
        varying = [value for value in values if not is_weight(value)]
        self._weights = [values[value] for value in values if is_weight(value)]
        sizes = [array.nbytes for array in self._arrays([values[value] for value in varying])]
        _require_small(max(sizes, default=0), sum(sizes), room)
        values |= {value: _copied(values[value], array_type) for value in varying}
        self._buffers = self._arrays([values[value] for value in varying])

        made_at: dict[Value, Event] = {}
        with capture_for(stream) as capture:
            for step in routine.steps:
                after = [made_at[value] for value in step.reads if value in made_at]
                try:
                    event = capture.add(partial(_run, step, values), after)
                    self._arrays([values[v] for v in step.outputs if v in routine.outputs])
                except MemoryError:
                    raise
                except Exception as error:
                    raise Refused(step) from error
                made_at |= dict.fromkeys(step.outputs, event)
                _require_small(capture.largest, sum(sizes) + capture.nbytes, room)
        self._capture = capture
        self._result = as_result([values[value] for value in routine.outputs])
        self.nbytes = sum(sizes) + capture.nbytes
        copies = len(self._buffers) + len(self._arrays(self._result)) + bool(capture.checks)
        if not _is_worth_it(capture.allocations, copies):
            raise NotWorthIt("its copies would cost as much as its kernels")

    def _arrays(self, value: Any) -> list[Array]:
        arrays: list[Array] = []
        describe(value, self._array_type, arrays)
        return arrays

    def replay(self, arrays: Sequence[Array]) -> Any:
        self.last_used = monotonic()
        checks = self._capture.checks
        # Runs share streams when all are busy, and another's inputs must not come in between.
        with self._lock:
            for buffer, array in zip(self._buffers, arrays, strict=True):
                buffer[...] = array
            self._capture.launch()
            result = _copied(self._result, self._array_type)
            # The next replay sets the graph's own flags, perhaps before this run has sent them.
            flags: Array = self._backend.any_of_each([own for own, _ in checks]) if checks else ()
        for position, (_, error) in enumerate(checks):
            fail_if(flags[position, ...], _for_one_run(error))
        return result


def _run(step: Step, values: dict[Value, Any]) -> None:
    results = StepList([step], step.reads, step.outputs).results([values[v] for v in step.reads])
    values.update(zip(step.outputs, results, strict=True))


def _for_one_run(error: Exception) -> Exception:
    """A copy, since raising an error gives it a traceback and notes."""
    own = copy.copy(error)
    own.__notes__ = list(getattr(error, "__notes__", ()))
    return own


def _is_worth_it(allocations: int, copies: int) -> bool:
    # Nearly every kernel allocates its result, so allocations stand for launches.
    return allocations > copies + 1


def _require_small(largest: int, total: int, room: int) -> None:
    if largest > MAX_ARRAY_BYTES:
        raise NotWorthIt("its arrays are too large for launches to matter")
    if total > room:
        raise NotWorthIt("the program's device graphs have no room for it")


class GraphCache:
    """A program's device graphs, by what they were made for and the stream that launches them.

    When it is full, newcomers run plainly. Putting out a graph that is in use would make a
    long cycle of shapes pay for a capture at every call.
    """

    def __init__(self) -> None:
        self.ready: dict[tuple[Hashable, BackendStream], DeviceGraph] = {}
        self._due: dict[Hashable, float] = {}  # When each key that has been seen may be recorded.
        self._lock = guarded(threading.Lock())

    def offer(
        self, key: Hashable, stream: BackendStream, record: Callable[[int], DeviceGraph]
    ) -> None:
        """Keep `record(room)`, if the key has come before and has not just failed."""
        now = monotonic()
        with self._lock:
            if key not in self._due:
                if len(self._due) >= _MAX_SIGHTINGS:
                    self._due.clear()
                self._due[key] = -math.inf
                return
            if now < self._due[key] or (key, stream) in self.ready:
                return
            self._due[key] = now + IDLE_SECONDS  # Unless it succeeds. Others run plainly meanwhile.
            recent = now - IDLE_SECONDS
            self.ready = {at: kept for at, kept in self.ready.items() if kept.last_used > recent}
            room = self._room()
        _require_small(0, 0, room)
        graph = record(room)
        with self._lock:
            _require_small(0, graph.nbytes, self._room())  # Another thread may have taken it.
            self.ready[key, stream] = graph
            self._due[key] = -math.inf

    def _room(self) -> int:
        if len(self.ready) >= MAX_GRAPHS:
            return -1
        return MAX_CACHE_BYTES - sum(graph.nbytes for graph in self.ready.values())
