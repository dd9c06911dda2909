"""Keeping runs that write memory, and those that use the same memory, in order of submission.

While no run writes, a reader only leaves its name in `_Table.unlisted`, and takes no lock. It does
that first and looks for writers second. A writer does the reverse, so one of them sees the other.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import ref

from anabranch.devices import CPU
from anabranch.devices.fence import Fence, FinishedWork, merge_fences
from anabranch.devices.threads import after_fork
from anabranch.engine.ordering.reentry import afterwards, exclusively
from anabranch.engine.ordering.regions import Layout, Region, RegionIndex
from anabranch.engine.ordering.uses import Uses
from anabranch.futures import Future
from anabranch.futures.lowlevel import ThreadState, awaited_until_end

_MAX_NESTING = 256
_FUTURES_LOOKED_AT = 8  # The oldest that runs wait for may be done, and yet to say so.
_WAITING, _ACTIVE, _ON_DEVICE, _OVER = range(4)

# A run that a task starts is a part of the run that the task is in, and shares that one's place.
enclosing: ContextVar[Access | None] = ContextVar("enclosing_access", default=None)

_numbers = itertools.count()
_order = attrgetter("order")
finished_reads, _finished_writes = FinishedWork(), FinishedWork()


class _Users(Region):
    """A region and the accesses to it. Those that have yet to end on the host are in order."""

    __slots__ = ("device_reads", "device_write", "key", "readers", "writers")

    def __init__(self, layout: Layout, owner: Callable[[], object]) -> None:
        super().__init__(layout, owner)
        self.key = (layout, id(owner()))
        self.readers: list[Access] = []
        self.writers: list[Access] = []
        self.device_write: Access | None = None  # The last, which has followed all before it.
        self.device_reads: dict[Access, None] = {}


class _Table:
    unlisted: dict[Access, None]
    writers: dict[Access, None]
    awaited: OrderedDict[Future[Any], dict[Access, None]]
    regions: dict[tuple[Layout, int], _Users]
    index: RegionIndex


def _start_afresh() -> None:
    _Table.unlisted, _Table.writers, _Table.awaited = {}, {}, OrderedDict()
    _Table.regions, _Table.index = {}, RegionIndex()


_start_afresh()
after_fork(_start_afresh)


def has_writers() -> bool:
    return bool(_Table.writers)


def follow_finished_writes() -> None:
    """Tell the simulator that this thread has seen a writer's device work end."""
    if finished := _finished_writes.fence():
        finished.accept_hand_offs()


class Access:
    """One run's use of its inputs. `written` has values, each with the path to a written part."""

    # Defaults, since most accesses end without ever being listed.
    _state = _WAITING
    _is_placed = _is_listed = False
    _uses: Any = None
    _regions: dict[_Users, bool]
    _overtakers: Sequence[Access] = ()
    _work: Fence | None = None
    _change: Future[None] | None = None
    _holder: Callable[[], Future[Any] | None] | None = None
    _wholes: Sequence[Access] = ()  # Those that it is a part of, and so does not wait for.
    _prefix: tuple[int, ...] = ()  # The place of the one that it stands in.
    _returned: Sequence[Future[Any]] = ()
    blocked_by: Access | None = None
    uses_a_pool = False  # Whether it has been found to wait for calls on a pool's threads.
    order: tuple[int, ...] = ()
    blocker: Future[None] | None = None  # Completes when it is worth trying to start again.
    after: Fence | None = None  # Once started: the device work that it must follow.
    ended: _Change | None = None  # Of a writer: completes when its device work has ended.

    def __init__(
        self, read: Sequence[Any], written: Iterable[tuple[Any, Sequence[Any]]] = ()
    ) -> None:
        self._read, self._written = read, written
        outer = enclosing.get()
        if outer is not None:
            self._wholes = [a for a in (outer, *outer._wholes) if a._state == _ACTIVE]
        if written:
            self.ended = _Change(None)

    def hold_for(self, holder: Future[Any], *, is_kept: bool = False) -> Access:
        """For work that goes on after its caller has returned.

        `is_kept` says that the inputs hold no future, and that their owner keeps them to the end.
        Their memory is then looked up only if another run comes.
        """
        self._holder = ref(holder)
        if self.ended is not None:
            self.ended.holder = self._holder
        if not is_kept:
            self._note_uses()
        return self

    def _note_uses(self) -> None:
        self._uses = self._uses or Uses()
        for value, path in self._written:
            self._uses.add(value, path)
        self._uses.add_reads(self._read)
        self._read = self._written = ()

    def _note_arrivals(self) -> None:
        for future in list(self._uses.futures):
            self._uses.add_arrival(future)

    # Starting

    def enter_unlisted(self, is_ready: bool) -> bool:
        """Take its place and, if `is_ready`, start. False if that must be done `exclusively`."""
        if self.ended is not None or _Table.writers or self._is_listed:
            return False
        self.order = self.order or (*self._prefix, next(_numbers))
        if is_ready:
            if self._uses is not None and self._uses.futures:
                self._note_arrivals()
            self._state, self.after = _ACTIVE, _finished_writes.fence()
        _Table.unlisted[self] = None
        if _Table.writers or self._is_listed:
            return False
        self._is_placed = True
        return True

    def enter(self, is_ready: bool) -> bool:
        """The same, `exclusively`. Returns whether it has started, and sets `blocker` if not."""
        if self._state == _OVER:
            return True
        if self._state == _ACTIVE:  # It went ahead too soon, and may have been seen to.
            self._state = _WAITING
            self._tell()
        if self.ended is not None:
            _Table.writers[self] = None
        if not self._is_placed:
            self.step_aside()
            self.order, self._is_placed = (*self._prefix, next(_numbers)), True
        if not self._is_listed:
            _Table.unlisted[self] = None
        is_alone = len(_Table.unlisted) == 1 and not (_Table.regions or _Table.awaited)
        if self._is_listed or (_Table.writers and not is_alone):
            _list_all(self)
        elif is_ready and self._uses:
            self._note_arrivals()
        if self._is_listed and self._wholes and not self._prefix:
            self._stand_in([whole for whole in self._wholes if self._shares_memory(whole)])
        if not is_ready:
            return False
        blocker, fences = self._look_around() if self._is_listed else (None, [])
        if blocker is not None:
            blocker._change = blocker._change or _Change(blocker._holder)
            self.blocker, self.blocked_by = blocker._change, blocker
            return False
        fences += [_finished_writes.fence(), finished_reads.fence() if self.ended else None]
        self._state, self.blocker, self.after = _ACTIVE, None, merge_fences(fences)
        self._overtakers, self.blocked_by = (), None
        return True

    def start(self) -> bool:
        """Try to start, now that all inputs have arrived."""
        return self.enter_unlisted(True) or bool(exclusively(partial(self.enter, True)))

    def start_within(self, whole: Access) -> None:
        """`exclusively`, for a reader that `whole` has started, and that may outlast it."""
        self.order, self._is_placed, self._state = (*whole.order, next(_numbers)), True, _ACTIVE
        self._note_arrivals()
        _Table.unlisted[self] = None
        if _Table.writers:
            _list_all(self)

    def is_active(self) -> bool:
        return self._state == _ACTIVE

    def is_part(self) -> bool:
        return any(whole._state == _ACTIVE for whole in self._wholes)

    def go_ahead(self, whole: Access | None) -> None:
        """`exclusively`, for one that is needed by what it waits for, or is a part of `whole`."""
        if whole is None and self._prefix:  # It has its whole's place, and that was not enough.
            whole = self.blocked_by
        self._wholes = [*self._wholes, *filter(None, [whole])]
        self._stand_in([other for other in self._wholes if other._state == _ACTIVE])

    def _stand_in(self, wholes: list[Access]) -> None:
        """Take the place of the first of them: those that wait for that wait for this too."""
        first = min(map(_order, wholes), default=())
        if first and len(first) < _MAX_NESTING and self._state == _WAITING:
            self.step_aside()
            self._prefix, self._is_placed = first, True
            self.order = (*first, next(_numbers))
            _Table.unlisted[self] = None
            _list_all(self)

    def _shares_memory(self, other: Access) -> bool:
        return other._is_listed and any(
            near in other._regions and region.shares_memory(near)
            for region, near, _ in self._neighbours()
        )

    def _look_around(self) -> tuple[Access | None, list[Fence | None]]:
        """The last access that it must wait for, and the device work of those that have ended."""
        blocker = next(
            (a for a in self._overtakers if a.is_active() and a not in self._wholes), None
        )
        ended: list[Access] = []
        for region, other, writes in self._neighbours():
            for line in (other.writers, other.readers) if writes else (other.writers,):
                rival = self._last_before(line) if line else None
                is_later = rival and (blocker is None or blocker.order < rival.order)
                if is_later and region.shares_memory(other):
                    blocker = rival
            on_device = [other.device_write, *(other.device_reads if writes else ())]
            if any(on_device) and region.shares_memory(other):
                ended += filter(None, on_device)
        return blocker, [access._work for access in ended]

    def _neighbours(self) -> Iterator[tuple[_Users, _Users, bool]]:
        for region, writes in self._regions.items():
            for other in _Table.index.near(region):
                yield region, other, writes

    def _last_before(self, line: list[Access]) -> Access | None:
        for position in range(bisect_left(line, self.order, key=_order) - 1, -1, -1):
            earlier = line[position]
            if earlier not in self._wholes:
                return earlier
        return None

    def _note_overtakers(self, region: _Users, writes: bool) -> None:
        """Later ones may have started on it before this one was known to use it."""
        self._overtakers = [
            *self._overtakers,
            *(
                later
                for other in _Table.index.near(region)
                for line in ((other.writers, other.readers) if writes else (other.writers,))
                for later in line[bisect_left(line, self.order, key=_order) :]
                if later._state == _ACTIVE and region.shares_memory(other)
            ),
        ]

    # Ending

    def last_until(self, future: Future[Any]) -> None:
        """A task that writes has returned `future`, whose work a cancel does not stop."""
        if future.has_producer() or future.is_foreign:
            self._returned = [*(f for f in self._returned if not f.settle_state), future]

    def step_aside(self) -> None:
        """`exclusively`: let later ones pass. The next `enter` puts it behind them."""
        self._is_placed = False
        _Table.unlisted.pop(self, None)
        if self._is_listed:
            for region, writes in list(self._regions.items()):
                self._uses.found.append((region.owner, region.layout, writes))
                self._leave(region)
            self._forget_futures()
            self._is_listed = False
        self._tell()

    def end(self, work: Fence | None = None) -> None:
        """No node is running and none will. Later runs follow `work` on the device."""
        if self._returned and (unfinished := [f for f in self._returned if not f.settle_state]):
            unfinished[0].add_done_callback(
                lambda future: self.end(merge_fences([work, future.fence]))
            )
        elif work is None or self._state != _ACTIVE:
            self._on_device_done(None, None)
        elif not work.events:
            self._on_device_done(work, None)
        else:
            self._work = work.order_only()
            self._state = _ON_DEVICE
            if self._is_listed:
                exclusively(self._hand_over)
            self._work.notify(partial(self._on_device_done, self._work))

    def _on_device_done(self, work: Fence | None, error: BaseException | None) -> None:
        if work is not None:
            (finished_reads if self.ended is None else _finished_writes).add(work)
        self._state = _OVER  # First, and `_is_listed` is read second. `_list` does the reverse.
        if self._is_listed or self.ended is not None:
            exclusively(self._hand_over)
        else:
            _Table.unlisted.pop(self, None)
            self._read = self._wholes = ()
            if self._uses is not None and (self._uses.futures or self._uses.unsearched):
                self._uses = Uses()  # A context may keep this access for a long time.

    # The table. All of this runs `exclusively`, and may be repeated.

    def _list(self) -> None:
        """Bring the table up to date with this access."""
        if not self._is_listed:
            self._regions = {}
            self._is_listed = True
        if self._state == _OVER:
            self._forget()
            return
        self._note_uses()
        uses = self._uses
        while uses.unsearched:
            uses.search(uses.unsearched[-1], False)
            uses.unsearched.pop()
        may_be_late = self._state == _WAITING and (uses.futures or self._prefix)
        while uses.found:
            owner, layout, writes = uses.found[0]
            if (memory := owner()) is not None:
                layout = layout or Layout.of(memory)
                if 0 not in layout.shape:
                    self._join(_region_of(layout, owner), writes, bool(may_be_late))
            del uses.found[0]
        if self._state == _ON_DEVICE:
            self._leave_to_the_device()

    def _hand_over(self) -> None:
        """Its result may be its input, which the runs that take it must not lose to later ones."""
        if self._holder and (holder := self._holder()) and holder.settle_state:
            _list_arrivals([holder])
        if self._state == _OVER:
            self._forget()
        else:
            self._list()

    def _leave_to_the_device(self) -> None:
        for region, writes in list(self._regions.items()):
            # Uploads are staged, so the host's memory is free as soon as the nodes have returned.
            if region.layout.device is CPU:
                self._leave(region)
            elif not _remove(region.writers if writes else region.readers, self):
                continue
            elif writes:
                region.device_write, region.device_reads = self, {}
            else:
                region.device_reads[self] = None
        self._tell()

    def _forget(self) -> None:
        self.step_aside()
        self._uses, self.blocked_by = Uses(), None
        self._read = self._written = self._overtakers = self._wholes = self._returned = ()
        if self.ended is not None:
            _Table.writers.pop(self, None)
            afterwards(self.ended.settle_as_signal)

    def _join(self, region: _Users, writes: bool, may_be_late: bool) -> None:
        if may_be_late and (region not in self._regions or writes > self._regions[region]):
            self._note_overtakers(region, writes)
        if region in self._regions:
            writes |= self._regions[region]
            _remove(region.readers, self)
            _remove(region.writers, self)
        self._regions[region] = writes
        insort(region.writers if writes else region.readers, self, key=_order)

    def _leave(self, region: _Users) -> None:
        _remove(region.readers, self)
        _remove(region.writers, self)
        region.device_reads.pop(self, None)
        if region.device_write is self:
            region.device_write = None
        if not (region.readers or region.writers or region.device_write or region.device_reads):
            if _Table.regions.get(region.key) is region:
                del _Table.regions[region.key]
            _Table.index.discard(region)
        del self._regions[region]

    def _forget_futures(self) -> None:
        for future in self._uses.futures if self._uses else ():
            if (accesses := _Table.awaited.get(future)) is not None:
                accesses.pop(self, None)
                if not accesses:
                    del _Table.awaited[future]
                    future.done_listeners.pop(_ARRIVALS, None)

    def _tell(self) -> None:
        if self._change is not None:
            afterwards(self._change.settle_as_signal)
            self._change = None


def _list_all(newcomer: Access) -> None:
    """List every access, with all the memory that has arrived for it by now."""
    for access in list(_Table.unlisted):
        if access._state == _WAITING and (uses := access._uses):
            for future in list(uses.futures):
                if not future.settle_state:
                    _Table.awaited.setdefault(future, {})[access] = None
                    future.done_listeners[_ARRIVALS] = True
                elif future in _Table.awaited:
                    _list_arrivals([future])  # Those that were earlier go first.
                uses.add_arrival(future)
        access._list()
        if access._state == _OVER:
            access._forget()
        _Table.unlisted.pop(access, None)
    if _Table.awaited:
        oldest = itertools.islice(_Table.awaited, _FUTURES_LOOKED_AT)
        _list_arrivals([*newcomer._uses.futures, *oldest])


def _list_arrivals(futures: list[Future[Any]]) -> None:
    arrived = [future for future in futures if future.settle_state and future in _Table.awaited]
    for future in arrived:
        for access in _Table.awaited[future]:
            access._uses.add_arrival(future)
    for access in sorted({a for future in arrived for a in _Table.awaited[future]}, key=_order):
        access._list()
    for future in arrived:
        _Table.awaited.pop(future, None)


class _Arrivals:
    is_waiter = True

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        exclusively(partial(_list_arrivals, [source]))


_ARRIVALS = _Arrivals()


class _Change(Future[None]):
    """Completes when an access has ended or has moved."""

    __slots__ = ("holder",)
    is_in_line = True

    def __init__(self, holder: Callable[[], Future[Any] | None] | None) -> None:
        super().__init__()
        self.holder = holder

    def awaited(self) -> Iterable[Future[Any]]:
        return awaited_until_end(self.holder() if self.holder else None)


def _region_of(layout: Layout, owner: Callable[[], object]) -> _Users:
    region = _Table.regions.get((layout, id(owner())))
    if region is None or region.owner() is None:
        region = _Users(layout, owner)
        _Table.index.add(region)
        _Table.regions[region.key] = region
    return region


def _remove(line: list[Access], access: Access) -> bool:
    position = bisect_left(line, access.order, key=_order)
    is_there = position < len(line) and line[position] is access
    if is_there:
        del line[position]
    return is_there
