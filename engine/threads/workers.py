"""Worker threads, and the count of work that an engine still has to do."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from functools import partial
from heapq import heappop, heappush
from queue import Empty, SimpleQueue
from typing import Any

from anabranch.devices.threads import NO_THREAD, guarded, log, start_afresh
from anabranch.engine.errors import Overloaded
from anabranch.engine.threads.blas import budget
from anabranch.engine.threads.timing import current
from anabranch.futures import Future
from anabranch.futures.lowlevel import CANCELLED, PENDING, ThreadState, ThreadWaiter, local

MAX_BLOCKED_WORKERS = 256
_MORE_BLOCKED_WORKERS = 64
_HOLD_BACK_SECONDS = 0.05
_ONE = (None,)
_numbers = itertools.count()

Ranked = tuple[float, int, Callable[[], object]]  # Less its priority, its order, and the job.


class WorkCounter:
    """Counts work that will end by itself: jobs, coroutines, and device work being waited for.

    Work that waits for somebody else's future does not count, since that may never come. Lists
    serve as counters here and elsewhere because append and pop are atomic without a lock, on
    which two busy threads would take turns at the cost of a context switch each time.
    """

    def __init__(self) -> None:
        self.tokens: list[None] = []
        self.in_line: dict[object, Future[Any]] = {}  # The waits among them for earlier work.
        self._is_watched = False
        # Not an Event, whose lock would deadlock a finalizer that ends some work.
        self._wakes: SimpleQueue[None] = SimpleQueue()

    def begin(self) -> None:
        self.tokens.append(None)

    def end(self) -> None:
        self.tokens.pop()
        if self._is_watched:
            self.tell_if_idle()

    def tell_if_idle(self) -> None:
        if self._is_watched and not self.tokens:
            self._wakes.put(None)

    def wake(self) -> None:
        """End the current `wait`, or the next one."""
        self._wakes.put(None)

    def wait(self, timeout: float | None) -> bool:
        """Sleep until idle, or until `wake`. Returns whether it is idle. For one thread only."""
        self._is_watched = True
        if self.tokens:
            with contextlib.suppress(Empty):
                self._wakes.get(timeout=None if timeout is None else max(timeout, 0))
        self._is_watched = False
        return not self.tokens


class Workers:
    """Up to `size` threads that run jobs, started as needed. A blocked one does not count."""

    def __init__(self, size: int, name: str, counter: WorkCounter, manage_blas: bool) -> None:
        self.size = size
        self._name = name
        self._counter = counter
        self.manages_blas = manage_blas
        self._lock = guarded(threading.RLock())
        self._jobs: deque[Callable[[], object]] = deque()  # Those of priority 0.
        self._ranked_jobs: list[Ranked] = []  # A heap of those of other priorities.
        self._urgent_jobs: list[Ranked] = []  # A heap. Within a priority the latest goes first.
        # Each sleeps on a queue of its own. Python wakes two threads for one item in a shared one.
        self._sleepers: dict[SimpleQueue[None], None] = {}
        self._unfinished: list[None] = []
        self._wanted = size  # Zero once stopped.
        self._available = 0
        self._blocked = 0
        self._most_blocked = MAX_BLOCKED_WORKERS  # From here on only urgent jobs start.
        self._held_back_since: float | None = None
        self._holding_back: list[SimpleQueue[None]] = []
        self.threads: dict[threading.Thread, ThreadState] = {}
        self.wake_flag = ctypes.c_int64()  # Calls back the workers that poll in compiled code.

    def idle(self) -> int:
        """How many could take a job now. Below zero, jobs are waiting."""
        return self.size - (len(self._unfinished) - self._blocked)

    def free(self, not_yet_running: Container[object] = ()) -> int:
        """How many are running no work, whatever is queued. It takes time for each thread."""
        works = filter(None, [state.work for state in list(self.threads.values())])
        # Whoever has read an outcome must find its worker free. Only a cancel leaves code running.
        running = sum(
            w.settle_state in (PENDING, CANCELLED) and w not in not_yet_running for w in works
        )
        return min(max(self.size - running + self._blocked, 0), self.size)

    def has_more_urgent(self, priority: int) -> bool:
        """Whether a job of a higher priority is waiting for a worker."""
        ranks = [entry[0] for entry in (*self._ranked_jobs[:1], *self._urgent_jobs[:1])]
        return self.idle() < 0 and min([*ranks, 0 if self._jobs else math.inf]) < -priority

    def _has_jobs(self) -> bool:
        return bool(self._jobs or self._ranked_jobs or self._urgent_jobs)

    def require_thread(self) -> None:
        """Raise unless a job would be run. Call it before anything that a refusal must undo."""
        if not self.threads:
            self._grow(1)

    def post(self, job: Callable[[], object], urgent: bool = False, priority: float = 0) -> None:
        """A higher `priority` goes first, and within one an `urgent` job, which a worker needs."""
        enqueue: Callable[[Any], None] = self._jobs.append
        entry: object = job
        if urgent:
            enqueue, entry = partial(heappush, self._urgent_jobs), (-priority, -next(_numbers), job)
        elif priority:
            enqueue, entry = partial(heappush, self._ranked_jobs), (-priority, next(_numbers), job)
        # Ctrl-C can come after any call, so the counts go up without one.
        self._counter.tokens += _ONE
        self._unfinished += _ONE
        self.wake_flag.value = 1
        try:
            enqueue(entry)
            if self._sleepers:
                self._wake_one()
        except BaseException:
            self._wake_one()
            raise
        finally:
            if self._holding_back:
                self._tell_those_holding_back()
        if self._available < self.size:
            self.try_to_grow()

    def try_to_grow(self) -> None:
        with contextlib.suppress(*NO_THREAD):  # The threads that there are will get to the jobs.
            self._grow(0)

    def _grow(self, at_least: int) -> None:
        thread = None
        try:
            with self._lock:
                needed = min(self.size, len(self._unfinished) - self._blocked)
                if self._available >= max(needed, at_least):
                    return
                state = ThreadState()
                state.workers = self
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self.threads[thread] = state
                self._available += 1
            # Outside the lock, which a finalizer on the new thread may want before it has begun.
            start_afresh(thread)
        except BaseException:  # After Ctrl-C it is not known whether it has started.
            with self._lock:
                if thread in self.threads and not hasattr(thread, "is_serving"):
                    del self.threads[thread]
                    self._available -= 1
            raise

    def _serve(self) -> None:
        thread = threading.current_thread()
        with self._lock:
            if thread not in self.threads:
                return
            local.thread = self.threads[thread]
            local.thread.ident = threading.get_ident()
            thread.is_serving = True  # type: ignore[attr-defined]
        sleeper: SimpleQueue[None] = SimpleQueue()
        while True:
            if self._has_jobs():
                self._count_as_busy(+1)
                try:
                    self._run_jobs()
                finally:
                    self._count_as_busy(-1)
            if self._available > self._wanted and self._retire():
                return
            self._sleepers[sleeper] = None  # First, and the jobs are read second. `post` reverses.
            if self._wanted and not self._has_jobs():
                sleeper.get()
            self._sleepers.pop(sleeper, None)

    def _wake_one(self) -> None:
        """A signal may have gone to a worker that was up already, so each passes one on."""
        for sleeper in [*self._sleepers][::-1]:  # The latest first: its caches are warm.
            try:
                del self._sleepers[sleeper]  # Not by a call, after which Ctrl-C could come.
            except KeyError:
                continue
            sleeper.put(None)
            return

    def _run_jobs(self) -> None:
        """Until none is left, or this thread is one too many."""
        jobs, ranked, urgent = self._jobs, self._ranked_jobs, self._urgent_jobs
        unfinished, tokens = self._unfinished, self._counter.tokens
        while jobs or ranked or urgent:
            try:
                job = self._choose_job() if ranked or urgent or self._blocked else jobs.popleft()
            except IndexError:  # Another worker has taken it.
                continue
            if self._sleepers and (jobs or ranked or urgent):
                self._wake_one()
            if budget.thread_limits:  # Only this thread can bring them up to date.
                self._count_as_busy(0)
            try:
                job()
            except BaseException:
                log.exception("a worker's job failed")
            del job, unfinished[-1], tokens[-1]
            if not tokens:
                self._counter.tell_if_idle()
            if self._available > self._wanted:
                return

    def _choose_job(self) -> Callable[[], object]:
        """With many workers blocked, a job that none of them needs would only block one more.

        But one may be needed in a way that cannot be seen, so more start while none wakes.
        """
        while self._blocked >= self._most_blocked and (self._jobs or self._ranked_jobs):
            if self._urgent_jobs:
                return heappop(self._urgent_jobs)[2]
            since = self._held_back_since = self._held_back_since or time.monotonic()
            patience = _HOLD_BACK_SECONDS * self._most_blocked / MAX_BLOCKED_WORKERS
            if (seconds := since + patience - time.monotonic()) <= 0:
                self._most_blocked = self._blocked + _MORE_BLOCKED_WORKERS
                continue
            news: SimpleQueue[None] = SimpleQueue()
            self._holding_back.append(news)  # First, and the state is read again second.
            if not self._urgent_jobs and self._blocked >= self._most_blocked:
                with contextlib.suppress(Empty):
                    news.get(timeout=seconds)
            self._holding_back.remove(news)
        urgent, ranked = self._urgent_jobs, self._ranked_jobs
        plain_rank = 0 if self._jobs else math.inf
        other_rank = ranked[0][0] if ranked else math.inf
        if urgent and urgent[0][0] <= min(plain_rank, other_rank):
            return heappop(urgent)[2]
        self._held_back_since = None
        return heappop(ranked)[2] if other_rank < plain_rank else self._jobs.popleft()

    def _tell_those_holding_back(self) -> None:
        for news in list(self._holding_back):
            news.put(None)

    def _count_as_busy(self, change: int) -> None:
        if self.manages_blas:
            try:
                budget.adjust(self.size, change)
            except Exception:
                log.exception("the number of BLAS threads could not be set")

    @contextlib.contextmanager
    def outside_blas(self) -> Iterator[None]:
        """Inside the block the calling worker leaves its share of the BLAS threads to others."""
        self._count_as_busy(-1)
        try:
            yield
        finally:
            self._count_as_busy(+1)

    def _retire(self) -> bool:
        with self._lock:
            if self._available <= self._wanted:
                return False
            # Counted out first: a job posted from here on starts a thread, or is seen below.
            self._available -= 1
            if self._has_jobs() and self._available < self.size:
                self._available += 1
                return False
            del self.threads[threading.current_thread()]
            if not self._wanted or self._has_jobs():
                self._wake_one()
            return True

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Let a temporary thread take the calling worker's place inside the block."""
        if self._blocked >= MAX_BLOCKED_WORKERS and _waits_above() >= MAX_BLOCKED_WORKERS:
            raise Overloaded(
                f"{MAX_BLOCKED_WORKERS} workers are already blocked, each on the next. Do not "
                "wait: return the future from the task, or pass it to submit as an argument."
            )
        with self._lock:
            self._blocked += 1
            self._available -= 1
        self._count_as_busy(-1)
        try:
            track = current.track  # A profile must not count the wait as work.
            with contextlib.nullcontext() if track is None else track.blocked():
                self._find_stand_in()
                yield
        finally:
            self._count_as_busy(+1)
            with self._lock:
                self._blocked -= 1
                self._available += 1
                if self._blocked < MAX_BLOCKED_WORKERS:
                    self._most_blocked = MAX_BLOCKED_WORKERS
            self._tell_those_holding_back()

    def _find_stand_in(self) -> None:
        """One must be left even with no job queued, since `post` has nobody to report to."""
        try:
            self._grow(1)
        except NO_THREAD as error:
            if not self._available:
                raise Overloaded(
                    "no thread can be started in place of this worker, so it must not block: "
                    "return the future from the task, or pass it to submit as an argument"
                ) from error

    def counted(self, work: Callable[..., object]) -> Callable[..., None]:
        """`work`, to be called once on some other thread. A closing engine waits for that."""

        def call(*args: object) -> None:
            try:
                work(*args)
            finally:
                self._counter.end()

        self._counter.begin()
        return call

    def stop(self) -> None:
        """Let the threads end once the queue is empty. A late job still gets run."""
        self._wanted = 0
        self._wake_one()


def _waits_above() -> int:
    """How many workers are blocked on the calling one's work, each by way of the one before."""
    depth, level = 0, [local.thread.work]
    seen = set(level)
    while True:
        above: list[Future[Any] | None] = []
        for future in level:
            for listener in list(future.done_listeners) if future else ():
                is_sleeper = isinstance(listener, ThreadWaiter)
                link: Any = getattr(listener, "work", None) if is_sleeper else listener
                if isinstance(link, Future) and link not in seen:
                    seen.add(link)
                    (above if is_sleeper else level).append(link)
        if not above:
            return depth
        depth, level = depth + 1, above
