"""Keeping device memory from being reused while another stream still needs it.

A memory pool gives a freed block straight back to the stream that allocated it, and knows
nothing of readers on other streams. There are two remedies. Where the last use is known,
`hold_until` keeps a reference until an event fires. Where it is not, `lend` waits for the array
to die, records an event on each stream that may have used it, and holds the memory until then.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from anabranch.devices.backend import Array, BackendStream, Event
from anabranch.devices.device import CPU, Device, backend_of
from anabranch.devices.threads import FREE_THREADED, NO_THREAD, after_fork, guarded, start_afresh

_RECHECK_SECONDS = 0.25
_FEW_STREAMS = 16

_held: dict[object, tuple[Event, Sequence[object]]] = {}


def hold_until(event: Event, things: Sequence[object]) -> None:
    """Keep `things` alive until `event` has fired."""
    key = object()
    _held[key] = (event, things)
    event.notify(partial(_let_go, key))


def _let_go(key: object, error: BaseException | None = None) -> None:
    if entry := _held.pop(key, None):
        event, things = entry
        backend_of(event.source.device).released(things, event)


def release_held_memory() -> None:
    """Wait for the streams that memory is held back for, and let it go. For out-of-memory."""
    for _ in range(2):  # Letting go of an array that is also on loan starts a second hold.
        _loans.collect()
        for key in list(_held):
            if event := _held.get(key, (None,))[0]:
                event._sleep()
                _let_go(key)
        if FREE_THREADED:  # Whatever an idle thread made would stay until that thread wakes.
            gc.collect()


def root_of(array: Array) -> Array:
    return array if array.base is None else array.base


def lend(
    array: Array, device: Device, stream: BackendStream, *, to_any_user_stream: bool = False
) -> None:
    """Keep `array`'s memory from reuse until `stream` has passed whatever it queues meanwhile."""
    _loans.add(root_of(array), backend_of(device).memory_of(array), stream, to_any_user_stream)


def note_user_stream(stream: BackendStream) -> None:
    """Count `stream` among the streams on which users may read a finished value."""
    if stream.device is not CPU:
        _loans.add_user_stream(stream)


class _Loan(weakref.ref[Any]):
    __slots__ = ("device", "memory", "prune_at", "streams", "to_any_user_stream")
    device: Device
    streams: set[BackendStream]
    memory: object
    prune_at: int
    to_any_user_stream: bool

    def references(self) -> int:
        return sys.getrefcount(self.memory)


def _references_when_unshared() -> int:
    loan = _Loan(_Loan)
    loan.memory = object()
    return loan.references()


class _Loans:
    def __init__(self) -> None:
        self._unshared = _references_when_unshared()
        self._user_streams: dict[Device, list[BackendStream]] = {}
        self._prune_at = _FEW_STREAMS
        self.reset()

    def reset(self) -> None:
        self._lock = guarded(threading.RLock())
        self._by_memory: dict[int, _Loan] = {}
        # An array can die inside any allocation, under any lock, so its weak reference only
        # pushes to these two queues, which are re-entrant.
        self._dead: SimpleQueue[_Loan] = SimpleQueue()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._aliased: list[_Loan] = []
        self._has_reaper = False

    def _died(self, loan: _Loan) -> None:
        self._dead.put(loan)
        self._wake.put(None)

    def add(
        self, root: Array, memory: object, stream: BackendStream, to_any_user_stream: bool
    ) -> None:
        with self._lock:
            loan = self._by_memory.get(id(memory))
            if loan is None:
                loan = self._by_memory[id(memory)] = _Loan(root, self._died)
                loan.memory, loan.device = memory, stream.device
                loan.streams, loan.prune_at, loan.to_any_user_stream = set(), _FEW_STREAMS, False
            if len(loan.streams) >= loan.prune_at:
                loan.streams = {kept for kept in loan.streams if not kept.is_abandoned()}
                loan.prune_at = max(_FEW_STREAMS, 2 * len(loan.streams))
            loan.streams.add(stream)
            loan.to_any_user_stream |= to_any_user_stream
            needs_reaper, self._has_reaper = not self._has_reaper, True
        if needs_reaper:  # Outside the lock, which a finalizer on the new thread may want.
            try:
                start_afresh(
                    threading.Thread(target=self._reap, name="anabranch-reaper", daemon=True)
                )
            except NO_THREAD:
                self._has_reaper = False
                self.collect()

    def add_user_stream(self, stream: BackendStream) -> None:
        with self._lock:
            streams = self._user_streams.setdefault(stream.device, [])
            if len(streams) >= self._prune_at:
                streams[:] = [kept for kept in streams if not kept.is_abandoned()]
                self._prune_at = max(_FEW_STREAMS, 2 * len(streams))
            streams.append(stream)

    def _reap(self) -> None:
        while True:
            with contextlib.suppress(Empty):
                self._wake.get(timeout=_RECHECK_SECONDS if self._aliased else None)
            self.collect()

    def collect(self) -> None:
        with self._lock:
            # In a frame of its own, so that whoever gets the lock next finds the memory let go.
            self._collect()

    def _collect(self) -> None:
        dead, self._aliased = self._aliased, []
        while not self._dead.empty():
            dead.append(self._dead.get())
        by_stream: dict[BackendStream, list[object]] = {}
        for loan in dead:
            # An alias without a base, as from as_strided, can outlive its root.
            if loan.references() > self._unshared:
                self._aliased.append(loan)
                continue
            del self._by_memory[id(loan.memory)]
            for stream in self._streams_of(loan):
                by_stream.setdefault(stream, []).append(loan.memory)
        for stream, memories in by_stream.items():
            if event := stream.backlog():
                hold_until(event, memories)

    def _streams_of(self, loan: _Loan) -> Iterable[BackendStream]:
        if loan.to_any_user_stream:
            default = backend_of(loan.device).default_stream(loan.device)
            return loan.streams.union([default], self._user_streams.get(loan.device, ()))
        return loan.streams


_loans = _Loans()
after_fork(_loans.reset)


def is_lent(array: Array, stream: BackendStream) -> bool:
    """Whether `stream` has been given the use of `array`, which lies on its device."""
    loan = _loans._by_memory.get(id(backend_of(stream.device).memory_of(array)))
    return loan is not None and (loan.to_any_user_stream or stream in loan.streams)
