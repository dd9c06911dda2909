"""A step of a collective: a future that waits for others, and then queues copies on one device."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from anabranch.devices import CPU, Device, DeviceError, device_of, faults
from anabranch.devices.backend import Array
from anabranch.devices.fence import Fence, device_arrays, merge_fences
from anabranch.devices.lease import Lease
from anabranch.devices.stream import current_backend_stream
from anabranch.devices.threads import INTERRUPTS
from anabranch.devices.transfer import bring, start_download
from anabranch.futures import Future, gather
from anabranch.futures.lowlevel import (
    FAILED,
    SUCCEEDED,
    GuaranteedFuture,
    ThreadState,
    Unchecked,
    expedite,
    failure_of_device,
    pass_priority_on,
    priorities_in_use,
)

T = TypeVar("T")

# It yields the futures that it needs, and goes on once all have succeeded.
Body: TypeAlias = Generator[Sequence[Future[Any]], None, T]
# Calls a function that queues a step's work, so that profiles show it.
Timed: TypeAlias = Callable[["Step", Callable[[], Array]], Array]


@dataclass(slots=True, eq=False)
class Piece:
    """An array, and the work that produces it."""

    array: Array
    fence: Fence | None

    @staticmethod
    def of(future: Future[Any]) -> Piece:
        return Piece(future.value(), future.fence)

    @property
    def device(self) -> Device:
        return device_of(self.array) or CPU

    def __getitem__(self, index: Any) -> Piece:
        return Piece(self.array[index], self.fence)


def _brought(pieces: Sequence[Piece], device: Device) -> list[Array]:
    arrays = [piece.array for piece in pieces]
    if device is not CPU:
        # Each device begins with its next neighbour, so that they do not all read from one.
        for n in sorted(range(len(pieces)), key=lambda n: pieces[n].device.index <= device.index):
            arrays[n] = bring(arrays[n], current_backend_stream(device))
    return arrays


class Step(Future[Any]):
    """The value of `body(step)`, which runs on whichever thread completes what it waits for.

    A callback would not do: it takes a stream on the device of each input, and has all of them
    wait for all the inputs.

    Its device work is added to `reads`, which it shares with the results that answer for it.
    """

    __slots__ = (
        "_after",
        "_body",
        "_context",
        "_reads",
        "_timed",
        "_wait",
        "is_expedited",
        "last_queued",
    )
    is_waiter = False
    is_unchecked = True  # Only other steps see its value, and they inherit its checks.

    def __init__(self, body: Callable[[Step], Body[Any]], reads: list[Fence], timed: Timed) -> None:
        super().__init__()
        self._timed = timed
        self._body: Body[Any] | None = body(self)
        self._context = copy_context()
        self._reads = reads
        self._after = Fence()  # The work behind the value.
        self.last_queued: Fence | None = None
        self._wait: Future[Any] | None = None
        self.is_expedited = False

    # For the body

    @contextlib.contextmanager
    def on(self, device: Device, after: Fence | None, **options: Any) -> Iterator[None]:
        """Work inside the block follows `after`, and the step's value follows that work."""
        if device is CPU:
            self._after = (after or Fence()).without_arrays()
            self._after.accept_hand_offs()
            yield
            return
        lease = Lease(after, device=device, **options)
        for home in lease.fence.homes():
            faults.raise_if_failed(home)
        try:
            with lease:
                yield
        finally:
            self._after = lease.fence
            self.last_queued = lease.fence.order_only()
            self._reads.append(self.last_queued)

    def combine(
        self, pieces: Sequence[Piece], device: Device, compute: Callable[[list[Array]], Array]
    ) -> Body[Array]:
        """Bring the pieces to `device`, and give them to `compute` there."""
        pieces = list(pieces)
        # Between two kinds of device, the way is through the host.
        downloads = {
            position: self._download(piece)
            for position, piece in enumerate(pieces)
            if piece.device is not CPU and piece.device.kind != device.kind
        }
        if downloads:
            yield list(downloads.values())
            for position, download in downloads.items():
                pieces[position] = Piece.of(download)
        with self.on(device, merge_fences([piece.fence for piece in pieces])):
            return self._timed(self, lambda: compute(_brought(pieces, device)))

    def fetch(self, piece: Piece, device: Device) -> Body[Array]:
        """A copy of `piece` on `device`."""
        is_new = device is not CPU and device is not piece.device
        return self.combine([piece], device, lambda got: got[0] if is_new else got[0].copy("C"))

    def _download(self, piece: Piece) -> Future[Array]:
        with self.on(piece.device, piece.fence):
            array = start_download(piece.array)
        download: Future[Array] = GuaranteedFuture()
        download.settle_value(array, self._after)  # It is withheld until it has arrived.
        return download

    # Running the body

    def start(self) -> None:
        try:
            self.announce(self._advance())
        except INTERRUPTS:
            self.cancel()
            raise

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        return self if self._advance() and self.settle_state else None

    def _advance(self) -> bool:
        """Run the body until it has to wait. Returns whether that has settled the step."""
        wait = self._wait
        while self._body is not None and not self.settle_state:
            if wait is not None and wait.settle_state != SUCCEEDED:
                return self._end(self.settle_as(wait, self.queued_so_far()))
            try:
                # In no variable, where a traceback would keep it, and it the part's place.
                needed: Sequence[Future[Any]] = self._context.run(next, self._body or iter(()))
            except StopIteration as end:
                return self._end(self._succeed(end.value))
            except Exception as error:
                return self._end(self._fail(error))
            # No generator: Python drops a Ctrl-C that comes while it closes an unfinished one.
            if {future.settle_state for future in needed} <= {SUCCEEDED}:
                continue
            wait = self._wait = gather(needed)
            if not wait.settle_state:
                self._listen(wait)
                if not self.has_failed():
                    return False
        # It has been ended from outside, perhaps while the body ran and had no wait to end.
        self._leave(wait)
        return False

    def _listen(self, wait: Future[Any]) -> None:
        if self.is_expedited:
            expedite(wait)
        if priorities_in_use:
            self._context.run(pass_priority_on, wait, self)
        wait.add_listener(self)

    def _succeed(self, value: Any) -> bool:
        # With the arrays named, host memory is not taken to be still filling. None of ours is.
        return self.settle_value(value, self._after, device_arrays(value))

    def _fail(self, error: Exception) -> bool:
        if error in list(faults.failed.values()):  # Other threads raise this very object too.
            return self.settle_with(FAILED, failure_of_device(error), self.queued_so_far())
        # Or its frames would keep this step, which keeps the error.
        frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.clear_frames(frames)
        return self.settle_own_error(error.with_traceback(frames), self.queued_so_far())

    def _end(self, settled: bool) -> bool:
        self._body = self._wait = None
        return settled

    def on_abandon(self) -> None:
        self._leave(self._wait)

    def _leave(self, wait: Future[Any] | None) -> None:
        if wait is not None:
            wait.done_listeners.pop(self, None)
            wait.cancel()
        self._end(False)

    def queued_so_far(self) -> Fence | None:
        return merge_fences(list(self._reads))

    def source_futures(self) -> Iterable[Future[Any]]:
        return filter(None, [self._wait])


class Result(Step):
    """A step that the user gets. Runs on a device may take it before its checks are known.

    If it fails, its reader is ordered after `reads`, and may then change the parts.
    """

    __slots__ = ("_earlier_reads", "_is_polled", "_unchecked")
    is_unchecked = False

    def __init__(self, body: Callable[[Step], Body[Any]], reads: list[Fence], timed: Timed) -> None:
        super().__init__(body, [], timed)
        self._earlier_reads = reads
        self._is_polled = False
        self._unchecked = Unchecked(self)
        self.done_listeners[_Forwarder(self._unchecked)] = True

    def _succeed(self, value: Any) -> bool:
        settled = super()._succeed(value)
        if settled and not self.settle_state:
            with contextlib.suppress(DeviceError):  # It then fails along with this one.
                self._unchecked.announce(self._unchecked.offer(value, self._after))
        return settled

    def queued_so_far(self) -> Fence | None:
        return merge_fences([*self._earlier_reads, *self._reads])

    def all_work(self) -> Fence | None:
        """Another thread may have been queuing a read while it failed."""
        work = super().all_work()
        return merge_fences([work, self.queued_so_far()]) if self.has_failed() else work

    def done(self) -> bool:
        self._is_polled = True
        return super().done()

    def takers(self) -> list[object]:
        """Its listeners, and None for whoever polls it."""
        listeners = [*list(self.done_listeners), *list(self._unchecked.done_listeners)]
        takers: list[object] = [x for x in listeners if not isinstance(x, _Forwarder)]
        return [*takers, None] if self._is_polled else takers

    def for_device_run(self) -> Future[Any]:
        return self if self.settle_state else self._unchecked


@dataclass(slots=True, eq=False)
class _Forwarder:
    unchecked: Unchecked
    is_waiter: bool = False

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        self.unchecked.follow(source)
