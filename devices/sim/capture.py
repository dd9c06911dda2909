"""Graph capture, as strict as CUDA's.

Captured work does not run. A launch repeats it on the same memory, branch by branch, with only the
order that was recorded. What CuPy refuses during a capture is refused here too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from anabranch.devices.backend import BackendStream, Event, OnFired
from anabranch.devices.capture import Capture
from anabranch.devices.device import backend_of
from anabranch.devices.errors import DeviceError, RaceError
from anabranch.devices.faults import raise_if_failed
from anabranch.devices.sim.array import SimArray, log
from anabranch.devices.sim.clocks import SimStream, machine
from anabranch.devices.sim.memory import Block, allocate
from anabranch.devices.structure import find_arrays, map_leaves

_UPLOADS = {"array", "asanyarray", "asarray", "a copy from the host"}
_CUBLAS = {"corrcoef", "cov", "dot", "einsum", "inner", "matmul", "polyfit", "tensordot"}
_LIBRARIES = ("numpy.fft", "numpy.linalg", "numpy.random")

# Where a graph's branches run. They are made once per launching stream, to keep clocks short.
side_streams: weakref.WeakKeyDictionary[BackendStream, list[Any]] = weakref.WeakKeyDictionary()


class _Mark(Event):
    """An event that was recorded during a capture. It orders captured work, and never fires."""

    __slots__ = ()

    def poll(self) -> NoReturn:
        branch: _Branch = self.source
        branch.capture.spoil()

    def notify(self, callback: OnFired) -> None:
        self.poll()


class _Branch(SimStream):
    """A stream that is being captured."""

    capture: SimCapture

    def __init__(self, capture: SimCapture, number: int) -> None:
        BackendStream.__init__(self, capture.home.device)  # It runs nothing, so it has no clock.
        self.id = (self.device.index, -1)
        self.capture, self.number = capture, number

    def tick(self) -> int:
        raise DeviceError("a stream that is being captured cannot copy to or from the host")

    def record(self) -> Event:
        self.capture.require_unspoilt()
        mark = _Mark(self, len(self.capture.actions))
        self.capture.actions.append((self.number, partial(_record_mark, mark._order)))
        return mark

    def wait(self, event: Event) -> None:
        if getattr(event.source, "capture", None) is not self.capture:
            self.capture.spoil()
        self.capture.actions.append((self.number, partial(_wait_for_mark, event._order)))

    def busy(self) -> bool:
        return True

    def unfinished_work(self) -> Event | None:
        return None


def _parts(index: Any) -> Sequence[Any]:
    return index if isinstance(index, tuple) else (index,)


def _record_mark(mark: int, stream: SimStream, events: dict[int, Event]) -> None:
    events[mark] = stream.record()


def _wait_for_mark(mark: int, stream: SimStream, events: dict[int, Event]) -> None:
    stream.wait(events[mark])


class _Kernel:
    """One captured launch. As on a GPU, it knows where its arrays were and keeps none alive."""

    def __init__(
        self,
        name: str,
        compute: Callable[[], Any],
        reads: Sequence[SimArray],
        writes: Sequence[SimArray],
        targets: Sequence[Any],
    ) -> None:
        self._name, self._compute, self._targets = name, compute, targets
        self._accesses = [[(a._data, weakref.ref(a._block)) for a in s] for s in (reads, writes)]

    def __call__(self, stream: SimStream, events: object) -> None:
        reads, writes = ([self._array(*place) for place in places] for places in self._accesses)
        log(stream, f"the replay of {self._name}", reads, writes)
        targets = iter(self._targets)

        def store(item: Any) -> None:
            if isinstance(item, np.ndarray | np.generic) and (target := next(targets)) is not None:
                target[...] = item

        with np.errstate(all="ignore"):
            map_leaves(self._compute(), store)

    def _array(self, data: Any, reference: weakref.ref[Block]) -> SimArray:
        if (block := reference()) is None:
            raise RaceError(f"use of freed memory: the replay of {self._name} outlived an array")
        return SimArray(data, block)


class SimCapture(Capture):
    def __init__(self, home: BackendStream) -> None:
        super().__init__(home)
        # Each entry is a branch's number, and what to do there at a launch.
        self.actions: list[tuple[int, Callable[[SimStream, dict[int, Event]], None]]] = []
        self._branch_count = 0
        self._is_spoilt = False
        self._results: list[Any] = []
        self._own: weakref.WeakSet[Block] = weakref.WeakSet()

    def launch(self) -> None:
        events: dict[int, Event] = {}
        with machine.lock:
            sides = side_streams.setdefault(self.home, [])
            while len(sides) < self._branch_count - 1:
                sides.append(backend_of(self.home.device).new_stream(self.home.device))
            streams: list[Any] = [self.home, *sides]
            for number, action in self.actions:
                action(streams[number], events)

    def _new_branch(self) -> BackendStream:
        self._branch_count += 1
        return _Branch(self, self._branch_count - 1)

    def _begin(self, origin: BackendStream) -> None:
        raise_if_failed(origin.device)

    def _record(self, work: Callable[[], object]) -> None:
        work()

    def _end(self, origin: BackendStream) -> None:
        # Results were computed only to learn their shapes. None may be there before a launch.
        for data in self._results:
            data[...] = np.frombuffer(b"\xff" * data.itemsize, data.dtype)[0]
        self._results.clear()
        self.require_unspoilt()

    def spoil(self) -> NoReturn:
        self._is_spoilt = True
        raise DeviceError("a stream that is being captured cannot wait, or be waited for")

    def require_unspoilt(self) -> None:
        if self._is_spoilt:
            raise DeviceError("the capture was spoilt by a wait")

    # What `launch` in array.py calls, in this order, when its stream is being captured.

    def admit(self, name: str, function: Any, args: Sequence[Any], host_args: Any) -> None:
        arrays = find_arrays(host_args, (np.ndarray,))
        module = getattr(function, "__module__", None) or ""
        is_product = name in _CUBLAS and any(a.dtype.kind not in "biu" for a in arrays)
        if is_product or module.startswith(_LIBRARIES) or name.startswith("random "):
            raise NotImplementedError(f"{name} calls a library that cannot be captured")
        is_listed = name in ("indexing", "assignment") and list in map(type, _parts(args[1]))
        if is_listed or (name in _UPLOADS and not (args and isinstance(args[0], SimArray))):
            raise DeviceError("a stream that is being captured cannot copy from the host")

    def dry_run(self, compute: Callable[[], Any], writes: Sequence[SimArray]) -> Any:
        """Call `compute` for the shapes of its results, leaving older memory as it was."""
        saved = [(a._data, a._data.copy()) for a in writes if a._block not in self._own]
        try:
            return compute()
        finally:
            for data, original in saved:
                data[...] = original

    def allocate(self, data: Any) -> Block:
        assert isinstance(self.home, SimStream)
        data.flags.writeable = True
        block = allocate(self.home, data.nbytes)
        self._retain(block, data.nbytes)
        self._own.add(block)
        self._results.append(data)
        return block

    def append(
        self,
        stream: SimStream,
        name: str,
        compute: Callable[[], Any],
        reads: Sequence[SimArray],
        writes: Sequence[SimArray],
        targets: Sequence[Any],
    ) -> None:
        """`targets` has, for each array that `compute` returns, its memory, or None for a view."""
        assert isinstance(stream, _Branch)
        self.actions.append((stream.number, _Kernel(name, compute, reads, writes, targets)))
