"""Conditions on device data, such as index ranges, that are checked without a host wait."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from anabranch.devices.backend import Array, BackendStream, Event
from anabranch.devices.device import CPU, Device, backend_of, device_of
from anabranch.devices.lifetime import hold_until
from anabranch.devices.pool import pool_of
from anabranch.devices.stream import current_backend_stream, enter, leave, wait_for
from anabranch.devices.threads import after_fork


class Check:
    """Other checks, as one. A long chain of runs hands this on in place of them all."""

    __slots__ = ("_parts", "error", "events", "failure")

    def __init__(self, parts: Sequence[Check], events: Sequence[Event]) -> None:
        self._parts = parts
        self.events = events
        self.error: BaseException | None = None
        self.failure: object = None  # The futures layer keeps its record of the error here.

    def has_passed(self) -> bool:
        """Whether its events have. Raises if their device has failed."""
        return all(event.poll() for event in self.events)

    def verdict(self) -> BaseException | None:
        """The error that is due. Meaningful only once its events have fired."""
        unjudged = [self]
        while unjudged:  # Deepest first, and with no recursion: groups nest without bound.
            check = unjudged[-1]
            parts = check._parts
            if inner := [part for part in parts if part._parts]:
                unjudged += inner
                continue
            if failed := next((part for part in parts if part._judge()), None):
                check.error, check.failure = failed._judge(), failed
            check._parts = ()
            unjudged.pop()
        return self._judge()

    def _judge(self) -> BaseException | None:
        return self.error


class FlagCheck(Check):
    """Flags that the current stream is computing, and the error that is due if any is set.

    It has no events until `send` has started its download, and must stay out of fences till then.
    """

    __slots__ = ("_flags", "_made")

    def __init__(self, flags: Array, error: Exception) -> None:
        super().__init__((), ())
        self.error = error
        self._flags = flags  # On the host once it has been sent.
        self._made = current_backend_stream(device_of(flags) or CPU).record()

    def _judge(self) -> BaseException | None:
        return self.error if self._flags.any() else None

    def known_error(self) -> BaseException | None:
        """Its error, if the device has got that far. This waits for no kernel."""
        flags, device = self._flags, self._made.source.device
        if not all(event.has_passed() for event in self.events or [self._made]):
            return None
        if self.events:
            return self._judge()
        if device not in _idle_streams:
            _idle_streams[device] = backend_of(device).new_stream(device)
        with _after([self], _idle_streams[device]):
            return self.error if backend_of(device).download(flags, blocking=True).any() else None


_idle_streams: dict[Device, BackendStream] = {}  # They only copy what has been computed already.
after_fork(_idle_streams.clear)


@contextlib.contextmanager
def _after(checks: Sequence[FlagCheck], stream: BackendStream) -> Iterator[None]:
    for check in checks:
        wait_for(stream, check._made)
    enter(stream)
    try:
        yield
    finally:
        leave()


def send(checks: Sequence[FlagCheck]) -> None:
    """Start one download on each device, for those of `checks` that have had none."""
    unsent: dict[Device, list[FlagCheck]] = {}
    for check in checks:
        if not check.events:
            unsent.setdefault(check._made.source.device, []).append(check)
    for device, group in unsent.items():
        # On an idle stream the verdict need not wait for the kernels that followed the checks.
        pool, last = pool_of(device), group[-1]._made.source
        (spare,) = pool.take(after=[group[-1]._made])
        try:
            _download(group, last if spare.busy() else spare)
        finally:
            pool.give_back([spare])


def _download(checks: Sequence[FlagCheck], stream: BackendStream) -> None:
    backend, flags = backend_of(stream.device), [check._flags for check in checks]
    with _after(checks, stream):
        joint = backend.any_of_each(flags) if len(flags) > 1 else flags[0][None]
        arriving = backend.download(joint, blocking=False)
    event = stream.record()
    event.inherited = stream is not checks[-1]._made.source  # No later run need follow it there.
    hold_until(event, (*flags, joint, arriving))
    for position, check in enumerate(checks):
        check._flags, check.events = arriving[position, ...], [event]


class _Collector(threading.local):
    collect: Callable[[Array, Exception], None] | None = None


collector = _Collector()


def fail_if(flags: Array, error: Exception) -> None:
    """Raise `error` if any flag is true: now, or when a run's device work has finished.

    `flags` is one bool or a few, and must not be written afterwards.
    """
    collect = collector.collect
    if collect is not None and device_of(flags):
        collect(flags, error)
    elif flags.any() if getattr(flags, "ndim", 0) else flags:
        raise error


def outstanding(checks: Iterable[Check]) -> tuple[Check, ...]:
    """Drop repeats and the checks that have passed, so that a long chain does not pile them up."""
    kept: list[Check] = []
    for check in dict.fromkeys(checks):
        if not check.has_passed():
            kept.append(check)
        elif check.verdict():
            return (*kept, check)
    return tuple(kept)
