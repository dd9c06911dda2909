"""Worker threads, and the count of work that an engine still has to do."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

from anabranch.devices.threads import guarded, log, start_afresh
from anabranch.engine.inspection.records import current
from anabranch.engine.ir.errors import Overloaded
from anabranch.engine.runtime.blas import budget
from anabranch.futures.dispatch import ThreadState, local

MAX_BLOCKED_WORKERS = 256
_ONE = (None,)


class Activity:
    """Counts work that will end by itself: jobs, coroutines, and device work being waited for.

    Work that waits for somebody else's future does not count, since that may never come. Lists
    serve as counters here and elsewhere because append and pop are atomic without a lock, on
    which two busy threads would take turns at the cost of a context switch each time.
    """

    def __init__(self) -> None:
        self.tokens: list[None] = []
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

    def __init__(self, size: int, name: str, activity: Activity, manage_blas: bool) -> None:
        self.size = size
        self._name = name
        self._activity = activity
        self._manage_blas = manage_blas
        self._lock = guarded(threading.RLock())
        self._jobs: deque[Callable[[], object]] = deque()
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._unfinished: list[None] = []
        self._wanted = size  # Zero once stopped.
        self._available = 0
        self._blocked = 0
        self.threads: dict[threading.Thread, ThreadState] = {}
        self.summons = ctypes.c_int64()  # Calls back the workers that poll in compiled code.

    def idle(self) -> int:
        """How many could take a job now. Below zero, jobs are waiting."""
        return self.size - (len(self._unfinished) - self._blocked)

    def post(self, job: Callable[[], object], urgent: bool = False) -> None:
        enqueue = self._jobs.appendleft if urgent else self._jobs.append
        # Ctrl-C can come after any call, so the counts go up without one.
        self._activity.tokens += _ONE
        self._unfinished += _ONE
        self.summons.value = 1
        try:
            enqueue(job)
        finally:
            self._signals.put(None)
        if self._available < self.size:
            self._grow()

    def _grow(self) -> None:
        with self._lock:
            needed = min(self.size, len(self._unfinished) - self._blocked)
            if self._available < needed:
                self._start_thread()

    def _start_thread(self) -> None:
        """It counts only once it is listed, since Ctrl-C leaves it unknown whether it started."""
        state = ThreadState()
        state.workers = self
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        try:
            start_afresh(thread)
        except RuntimeError:  # The system has no thread to give.
            if not self._available:
                raise
        else:
            self.threads[thread] = state
            self._available += 1

    def _serve(self) -> None:
        with self._lock:
            if threading.current_thread() not in self.threads:
                return
            local.thread = self.threads[threading.current_thread()]
        jobs, signals = self._jobs, self._signals
        while True:
            signals.get()
            self._count_as_busy(+1)
            try:
                while True:
                    self._run_one(jobs)
                    if self._available > self._wanted or not self._take_signal():
                        break
            finally:
                self._count_as_busy(-1)
            if self._available > self._wanted and self._retire():
                return

    def _take_signal(self) -> bool:
        try:
            self._signals.get_nowait()
        except Empty:
            return False
        return True

    def _run_one(self, jobs: deque[Callable[[], object]]) -> None:
        try:
            job = jobs.popleft()
        except IndexError:
            return  # The signal came from `stop`.
        try:
            job()
        except BaseException:
            log.exception("a worker's job failed")
        del job
        self._unfinished.pop()
        self._activity.end()

    def _count_as_busy(self, change: int) -> None:
        if self._manage_blas:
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
            if self._jobs and self._available < self.size:
                self._available += 1
                return False
            del self.threads[threading.current_thread()]
            if not self._wanted:
                self._signals.put(None)  # For the next sleeper.
            return True

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Let a temporary thread take the calling worker's place inside the block."""
        with self._lock:
            if self._blocked >= MAX_BLOCKED_WORKERS:
                raise Overloaded(
                    f"{MAX_BLOCKED_WORKERS} workers are already blocked on futures. Do not wait: "
                    "return the future from the task, or pass it to submit as an argument."
                )
            self._blocked += 1
            self._available -= 1
        self._count_as_busy(-1)
        try:
            self._grow()
            track = current.track  # A profile must not count the wait as work.
            with contextlib.nullcontext() if track is None else track.blocked():
                yield
        finally:
            self._count_as_busy(+1)
            with self._lock:
                self._blocked -= 1
                self._available += 1

    def counted(self, work: Callable[..., object]) -> Callable[..., None]:
        """`work`, to be called once on some other thread. A closing engine waits for that."""

        def call(*args: object) -> None:
            try:
                work(*args)
            finally:
                self._activity.end()

        self._activity.begin()
        return call

    def stop(self) -> None:
        """Let the threads end once the queue is empty. A late job still gets run."""
        self._wanted = 0
        self._signals.put(None)
