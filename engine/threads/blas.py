"""Sharing the cores between workers and BLAS threads.

Most BLAS limits are process-wide, so one budget serves all engines. It also takes part in each
`threadpool_limits` block. Such a block would otherwise save a limit that the budget has lowered,
and put that back for good. Nor could the budget tell the block's limit from an equal share.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import threadpoolctl

from anabranch.devices.threads import after_fork
from anabranch.engine.threads.blas_limits import NO_SHARE, Limit, ThreadLimit, limit_of
from anabranch.engine.threads.blas_search import LoadedLibraries
from anabranch.engine.threads.cores import usable_cores, visible_cores

__all__ = ["budget", "usable_cores"]

# The lock's holder may be inside a signal handler or a finalizer that waits for the workers.
_LOCK_SECONDS = 0.25


class _Block(NamedTuple):
    """A `threadpool_limits` that has not been undone."""

    limiter: Callable[[], Any]  # A weak reference: one that is dropped has set its limit for good.
    thread: int
    saved: dict[Limit, tuple[int, bool]]  # What was wanted before, and whether that was pinned.
    changed: list[Limit]


class BlasBudget:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changes: deque[tuple[int, int]] = deque()
        self._busy: dict[int, int] = {}  # Busy workers, by the size of their engine.
        self._share = NO_SHARE
        self._has_pins = False
        self._loaded = LoadedLibraries()
        self._by_path: dict[str, Limit | None] = {}
        self._process_limits: list[Limit] = []
        self.thread_limits: list[Limit] = []  # With any, busy workers should `adjust` now and then.
        self._blocks: list[_Block] = []
        self.rescan()

    def rescan(self) -> None:
        """Count the cores again, and look for new BLAS libraries when they are next needed."""
        self._cores, self._visible = usable_cores(), visible_cores()
        self._loaded.forget()

    def kernels(self) -> set[str | None]:
        """OpenBLAS's names for the processor that it has chosen code for. Others give None."""
        return {getattr(library, "architecture", None) for library in self._loaded.get()}

    def adjust(self, engine_threads: int, busy_workers: int) -> None:
        """For workers only, since it also sets the limits that belong to the calling thread."""
        self._changes.append((engine_threads, busy_workers))
        lock = self._lock
        if lock.acquire(True, _LOCK_SECONDS):  # Or else its holder makes the change.
            try:
                self._make_changes()
            finally:
                lock.release()
        for limit in self.thread_limits:
            if limit.share != self._share:
                limit.look()
                limit.is_pinned &= bool(self._busy)
                limit.apply(self._share)

    def _make_changes(self) -> None:
        busy, changes = self._busy, self._changes
        while changes:
            size, change = changes.popleft()
            # Below zero in a child that a worker has forked, once that worker's job ends.
            if (count := busy.get(size, 0) + change) > 0:
                busy[size] = count
            else:
                busy.pop(size, None)
            share = NO_SHARE
            if busy:
                share = min(max(busy), self._cores) // sum(busy.values()) or 1
                if share == self._visible:
                    share = NO_SHARE
            if share != self._share or (self._has_pins and not busy):
                self._apply(share)

    def _apply(self, share: int) -> None:
        if share:
            for library in self._loaded.get():
                if library.filepath not in self._by_path:
                    self._limit_of(library)
        self._share, self._has_pins = share, False
        # All are read first, because one library may pass its limit on to another.
        for limit in self._process_limits:
            limit.look()
        for limit in self._process_limits:
            if limit.is_pinned:
                self._has_pins = limit.is_pinned = bool(self._busy)
            limit.apply(share)

    def _limit_of(self, library: Any) -> Limit | None:
        if library.user_api == "blas" and library.filepath not in self._by_path:
            limit = self._by_path[library.filepath] = limit_of(library)
            kind = self.thread_limits if isinstance(limit, ThreadLimit) else self._process_limits
            if limit and limit not in kind:
                kind.append(limit)
        return self._by_path.get(library.filepath)

    def _enter_block(self, limiter: Any, set_limits: Callable[[Any], None]) -> None:
        asked, saved, changed = limiter._limits or {}, {}, []
        for library, info in _libraries_of(limiter):
            if (limit := self._limit_of(library)) and limit in self._process_limits:
                limit.look()
                saved[limit], info["num_threads"] = (limit.wanted, limit.is_pinned), limit.wanted
                if asked.get(library.prefix, asked.get("blas")) is not None:
                    changed.append(limit)
        for limit in self.thread_limits:  # A block may set these through OpenMP too.
            limit.look()
            limit.set(limit.wanted)
            saved[limit] = limit.wanted, limit.is_pinned
        set_limits(limiter)
        for limit in (*changed, *self.thread_limits):
            limit.adopt(is_pinned=bool(self._busy))
        self._has_pins |= bool(self._busy)
        block = _Block(weakref.ref(limiter), threading.get_ident(), saved, changed)
        self._blocks = [*(other for other in self._blocks if other.limiter()), block]

    def _leave_block(self, limiter: Any, restore: Callable[[Any], None]) -> None:
        # A limiter that decorates a function has a block for each call.
        own = [at for at, block in enumerate(self._blocks) if block.limiter() is limiter]
        if not own:
            restore(limiter)
            return
        at = max(own, key=lambda at: (self._blocks[at].thread == threading.get_ident(), at))
        block = self._blocks.pop(at)
        later = [b for b in self._blocks[at:] if b.limiter() and b.thread != block.thread]
        for library, info in _libraries_of(limiter):
            if self._limit_of(library) not in self._process_limits:
                library.set_num_threads(info["num_threads"])
        for limit, before in block.saved.items():
            limit.look()
            if isinstance(limit, ThreadLimit):
                limit.wanted, limit.is_pinned = before
                limit.apply(limit.share)
            elif not _hand_on(limit, before, later):
                limit.wanted, limit.is_pinned = before
        self._apply(self._share)

    def take_part_in_blocks(self) -> None:
        limiter = threadpoolctl._ThreadpoolLimiter
        limiter._set_threadpool_limits = self._wrap(
            limiter._set_threadpool_limits, self._enter_block
        )
        limiter.restore_original_limits = limiter.unregister = self._wrap(
            limiter.restore_original_limits, self._leave_block
        )

    def _wrap(self, method: Any, step: Callable[[Any, Any], None]) -> Callable[[Any], None]:
        @wraps(method)
        def in_turn(limiter: Any) -> None:
            lock = self._lock
            try:  # Around the acquiring too, since Ctrl-C may come right after it.
                has_lock = lock.acquire(True, 4 * _LOCK_SECONDS)
                step(limiter, method)
                if has_lock:
                    self._make_changes()
            finally:
                with contextlib.suppress(RuntimeError):
                    lock.release()

        return in_turn

    def forget_workers(self) -> None:
        self._lock = threading.RLock()
        self._changes.clear()
        self._busy.clear()
        self._share = NO_SHARE
        for limit in (*self._process_limits, *self.thread_limits):
            limit.is_pinned = False
            if limit.is_lowered():
                limit.look()
                limit.apply(NO_SHARE)


def _libraries_of(limiter: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Each of its controllers, with what it has saved of that."""
    return list(zip(limiter._controller.lib_controllers, limiter._original_info, strict=False))


def _hand_on(limit: Limit, before: tuple[int, bool], later: list[_Block]) -> bool:
    """Blocks that began inside one that ends have saved its limit, and must not put that back.

    Returns whether one of them has set a limit of its own, which then stays.
    """
    for block in later:
        if limit in block.saved:
            block.saved[limit] = before
        if limit in block.changed:
            return True
    return False


budget = BlasBudget()
budget.take_part_in_blocks()
after_fork(budget.forget_workers)
