"""What all collectives share: taking the parts, checking them, and ending the steps."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from anabranch.devices import CPU, Device, device_of
from anabranch.devices.backend import Array
from anabranch.devices.errors import InputError
from anabranch.devices.fence import Fence, all_arrays, merge_fences
from anabranch.devices.foreign import as_array, is_foreign
from anabranch.devices.lease import origin_here
from anabranch.devices.lifetime import is_lent
from anabranch.devices.reach import arrays_of
from anabranch.devices.stream import current_backend_stream, stream_for_arrays, wait_for
from anabranch.devices.subclasses import lost_meaning
from anabranch.devices.threads import INTERRUPTS
from anabranch.devices.transfer import follow_host_stream
from anabranch.engine.collectives.order import after_writers, pass_ended_writers, pause
from anabranch.engine.collectives.steps import Body, Result, Step
from anabranch.engine.ordering.access import Access
from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.ordering.wait import Wait
from anabranch.engine.threads.timing import open_profiles
from anabranch.futures import Future, as_future, collect_any
from anabranch.futures.lowlevel import SUCCEEDED, ThreadState, is_foreign_future

# Copies a part on its own device. It is told whether that happens within the collective's call.
Copy = Callable[[Array, bool], Any]


class Collective:
    """One call. Once all its results have ended, it stops the steps that only they needed."""

    is_waiter = False

    def __init__(self, name: str) -> None:
        self.name = name
        self._origin = origin_here()
        self._timed = partial(_in_profiles, list(open_profiles), name)
        self._steps: list[Step] = []
        self._unfinished: dict[Any, None] = {}
        self._has_ended = False

    def step(self, body: Callable[[Step], Body[Any]], reads: list[Fence]) -> Step:
        step = Step(body, reads, self._timed)
        self._steps.append(step)
        # It is listed first and the mark is read second. `on_done` does the reverse.
        if self._has_ended:
            step.cancel()
        step.start()
        return step

    def results(
        self, body: Callable[[int, Step], Body[Array]], reads: Sequence[list[Fence]]
    ) -> list[Future[Any]]:
        results = [
            Result(partial(body, index), own, self._timed) for index, own in enumerate(reads)
        ]
        self._unfinished = dict.fromkeys(results)
        for result in results:
            result.add_listener(self)
            result.start()
        return [*results]

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self._unfinished.pop(source, None)
        if not self._unfinished:
            self._has_ended = True
            steps, self._steps = self._steps, []
            for step in steps:
                step.cancel()

    def _takers(self) -> list[object]:
        found = [taker for result in list(self._unfinished) for taker in result.takers()]
        return [taker for taker in found if taker is not self]

    def take(self, part: Any, label: str, copy: Copy, reads: list[Fence]) -> Step:
        """A step for `copy`'s value. Nothing else reads the part, so no writer waits for a peer."""
        return self.step(partial(self._take, part, label, copy), reads)

    def take_all(self, parts: Sequence[Any], reads: list[Fence]) -> list[Step]:
        return [self.take(part, f"part {n}", _packed, reads) for n, part in enumerate(parts)]

    def _take(self, part: Any, label: str, copy: Copy, step: Step) -> Body[Any]:
        if not (isinstance(part, Future) or is_foreign_future(part)):
            return (yield from self._read(part, None, label, copy, step))
        part = as_future(part)
        future = part.for_device_run()
        # It is read before its callbacks run, since one of those may wait for a later writer.
        # The results, and so their callbacks, must not come that soon.
        in_turn = [] if future.settle_state == SUCCEEDED else [collect_any([future])]
        try:
            try:
                value = yield from self._read(part, future, label, copy, step)
            except Exception:
                yield in_turn
                raise
            yield in_turn
            return value
        finally:
            for collector in in_turn:
                collector.done_listeners.clear()  # Python drops a Ctrl-C that one raises here.
                collector.cancel()

    def _read(
        self, part: Any, future: Future[Any] | None, label: str, copy: Copy, step: Step
    ) -> Body[Any]:
        is_callers = not future or (
            future.settle_state == SUCCEEDED and _may_be_held(future.value())
        )
        if is_callers:
            follow_host_stream()
        access = Access([part, future]).hold_for(step)
        try:
            if not access.enter_unlisted(False):
                exclusively(partial(access.enter, False))
            if future and not future.settle_state:
                yield from pause(Wait(future), future)
            if future and future.has_failed():
                return None
            passed = pass_ended_writers(access)
            if not access.is_active():
                is_callers = False
                yield from after_writers(access, self._takers)
            after = merge_fences([future.fence if future else None, passed, access.after])
            return self._copy(
                future.value() if future else part, label, copy, step, after, is_callers
            )
        finally:
            try:
                access.end(step.last_queued)
            except INTERRUPTS:
                access.end(step.last_queued)
                raise

    def _copy(
        self, part: Any, label: str, copy: Copy, step: Step, after: Fence | None, is_callers: bool
    ) -> Any:
        own = arrays_of(part)
        if own.arrays and not (device_of(part) or is_foreign(part)):
            raise self._no_array(part, label)
        device = next(iter(own.homes()), CPU)
        # On the caller's stream, the caller's next write cannot overtake the copy.
        stream = stream_for_arrays(device) if is_callers and device is not CPU else None
        with step.on(device, merge_fences([after, own]), origin=self._origin, stream=stream):
            value = self._timed(step, lambda: copy(self._array(part, label), is_callers))
            for group in own.arrays if stream else ():
                for other in group.library_streams():
                    wait_for(other, current_backend_stream(device).record())
        return value

    def _array(self, part: Any, label: str) -> Array:
        if loss := lost_meaning(part):
            raise InputError(f"in {label} of {self.name}, {loss}")
        if isinstance(part, list | tuple) and all_arrays(part):
            raise self._no_array(part, label)
        array = as_array(part)
        if array.dtype.hasobject:
            raise self._no_array(part, label)
        return array

    def _no_array(self, part: Any, label: str) -> InputError:
        return InputError(
            f"{label} of {self.name} must be one array of numbers, or a future of one, got "
            f"{type(part).__name__}: call it for each array, or pack them into one"
        )

    def axis_of(self, array: Array, axis: int) -> int:
        return normalize_axis_index(axis, array.ndim, self.name)

    def require_alike(self, arrays: Mapping[int, Array], axis: int | None = None) -> None:
        """The parts, by their positions, must have one shape, but for their length along `axis`."""

        def outline(array: Array) -> list[int]:
            along = None if axis is None else self.axis_of(array, axis)
            return [size for n, size in enumerate(array.shape) if n != along]

        (first, model), *others = sorted(arrays.items())
        expected = outline(model)
        for position, array in others:
            if outline(array) != expected:
                rule = "be of one shape" if axis is None else f"differ only along axis {axis}"
                raise InputError(
                    f"the parts of {self.name} must {rule}, but part {first} has the shape "
                    f"{model.shape} and part {position} has {array.shape}"
                )


def _packed(array: Array, is_in_call: bool) -> Array:
    return array.copy(order="C")


def _in_profiles(profiles: list[Any], name: str, step: Step, queue: Callable[[], Array]) -> Array:
    """Call `queue`, which each of `profiles` records as a submitted function of that name."""
    if not profiles:
        return queue()

    def call() -> Array:
        return _in_profiles(profiles[1:], name, step, queue)

    call.__name__ = call.__qualname__ = name
    if (job := profiles[0].job_submitted(step, call, ())) is None:
        return call()
    try:
        return job.step(job.timed(call, None, lambda marked: marked))
    finally:
        job.finished()


def _may_be_held(value: Any) -> bool:
    """Whether the caller may have read a done future's value, and so could go on to change it.

    Otherwise the caller's stream is left out of it, since it need not wait for the producer.
    """
    if (device := device_of(value)) is None:
        return True
    stream = current_backend_stream(device)
    return bool(stream.loans) or is_lent(value, stream)  # A callback's is one of the pool.


def listed(items: Iterable[Any], what: str, name: str) -> list[Any]:
    is_one = isinstance(items, str | Mapping) or hasattr(items, "shape")
    if is_one or isinstance(items, Future) or not isinstance(items, Iterable):
        raise TypeError(f"{name} takes a list of {what}, got {type(items).__name__}")
    if not (found := list(items)):
        raise ValueError(f"{name} got an empty list of {what}")
    return found


def integer(number: int, what: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"{what} must be an integer, got {number!r}") from None


def along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def joined(device: Device, axis: int, arrays: Sequence[Array]) -> Array:
    """`concatenate`, with NumPy's dtype. CuPy's would upload a table for many arrays."""
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    whole = device.xp.empty(shape, np.result_type(*{array.dtype for array in arrays}))
    fill(whole, axis, arrays)
    return whole


def fill(whole: Array, axis: int, arrays: Sequence[Array], start: int = 0) -> None:
    for array in arrays:
        whole[along(axis, start, start + array.shape[axis])] = array
        start += array.shape[axis]
