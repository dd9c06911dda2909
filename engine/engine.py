"""The public face of the workers. It loads the compiler and the profiler at first use."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

from anabranch.devices import DeviceLike
from anabranch.devices.threads import INTERRUPTS
from anabranch.engine.late_imports import importing
from anabranch.engine.ordering.reentry import Interrupted, has_a_handlers_arguments, interrupted
from anabranch.engine.runtime import exiting  # noqa: F401  # It registers itself.
from anabranch.engine.runtime.closing import Closable
from anabranch.engine.runtime.jobs import Job
from anabranch.engine.runtime.ledger import EngineStatistics
from anabranch.engine.runtime.scheduler import GRACE_SECONDS, Scheduler
from anabranch.engine.runtime.waits import await_or_cancel
from anabranch.engine.threads import blas  # It registers itself.
from anabranch.engine.threads.timing import open_profiles
from anabranch.futures import Future
from anabranch.futures.lowlevel import block, callers_loop, context_for_work, running_loop

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from anabranch.engine.groups import Group
    from anabranch.engine.ir import Graph
    from anabranch.engine.profiling.profile import Profile
    from anabranch.engine.programs.program import Program

T = TypeVar("T")

MAX_SPANS = 100_000


def _require_count(name: str, value: int | None, least: int) -> None:
    if value is not None and (not hasattr(value, "__index__") or value < least):
        raise ValueError(f"{name} must be None or an integer of at least {least}, got {value!r}")


def check_options(
    seed: int | None, max_in_flight: int | None, max_queued: int | None, memory_limit: int | None
) -> None:
    _require_count("seed", seed, 0)
    _require_count("max_in_flight", max_in_flight, 1)
    _require_count("max_queued", max_queued, 0)
    _require_count("memory_limit", memory_limit, 1)


class Engine(Closable):
    """Runs tasks and programs on `threads` workers, by default one per core.

    With `manage_blas`, workers and BLAS threads share those cores. Past `max_queued` tasks that
    have yet to start, `submit` gives a future that has failed with `Overloaded`, except to work
    that was accepted. Use it in `with` or `async with`, or call `close`. Leaving the block by an
    exception cancels the work.
    """

    def __init__(
        self, threads: int | None = None, manage_blas: bool = True, *, max_queued: int | None = None
    ) -> None:
        _require_count("threads", threads, 1)
        _require_count("max_queued", max_queued, 0)
        blas.budget.rescan()
        self.work_scheduler = Scheduler(threads or blas.usable_cores(), manage_blas, max_queued)
        weakref.finalize(self, self.work_scheduler.let_go).atexit = False

    @property
    def threads(self) -> int:
        """The number of workers, without those that stand in for blocked ones."""
        return self.work_scheduler.workers.size

    @overload
    def submit(
        self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> Future[T]: ...
    @overload
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Return a future of `fn(*args, **kwargs)`, run in your context and on your device.

        Futures among the arguments, in lists, tuples and dicts too, are waited for and arrive as
        values; a failed one fails this future without a call. `fn` may be a task, may return a
        future, and may be a coroutine function, which runs on your event loop if you have one.
        """
        scheduler = self.work_scheduler
        if scheduler.closing:
            scheduler.require_open()
        if not callable(fn):
            raise TypeError(f"submit needs a function, got {fn!r}")
        return Job(scheduler, fn, args, kwargs, context_for_work(callers_loop()), None, True)

    @overload
    async def run(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    async def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`submit`, awaited. Cancelling the awaiting task cancels this one.

        If `fn` is a task that writes an argument, this raises only once it can do so no more.
        """
        job: Any = self.submit(fn, *args, **kwargs)
        result = await_or_cancel(job, job.writes_ended)
        del job, fn, args, kwargs  # An error's traceback keeps this frame.
        return await result

    def statistics(self) -> EngineStatistics:
        """Counts of its tasks, cheap enough to poll. Programs and the like count their own."""
        return self.work_scheduler.statistics()

    def compile(
        self,
        graph: Graph,
        *,
        device: DeviceLike | None = None,
        devices: Iterable[DeviceLike] | None = None,
        placement: Mapping[DeviceLike, DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        optimize: bool = True,
        seed: int | None = None,
        max_in_flight: int | None = None,
        max_queued: int | None = None,
        memory_limit: int | None = None,
        jit: bool = True,
        capture: bool = False,
    ) -> Program:
        """Plan a copy of `graph` once, for many runs.

        Args:
            device: Where the nodes that name no device run. By default on the CPU.
            devices: In place of `device`: one replica for each, among which runs are shared.
            placement: Maps the devices that the graph names to real ones.
            output_device: Where the outputs go. By default they stay where they were made.
            optimize: Whether to simplify the graph and rewrite it for speed.
            seed: Makes the random draws of a sequence of runs repeatable.
            max_in_flight: Runs past this many queue. A run counts until its device work ends.
            max_queued: Runs past this many in that queue fail at once with `Overloaded`.
            memory_limit: The bytes of intermediates that all its runs together may hold.
            jit: Whether fused groups become Numba kernels, where the `jit` extra is installed.
            capture: Whether segments of small device kernels are replayed as CUDA graphs.
        """
        self.work_scheduler.require_open()
        check_options(seed, max_in_flight, max_queued, memory_limit)
        with importing():
            from anabranch.engine.programs.building import build_program
        return build_program(
            self,
            self.work_scheduler,
            graph,
            device=device,
            devices=devices,
            placement=placement,
            output_device=output_device,
            optimize=optimize,
            seed=seed,
            max_in_flight=max_in_flight,
            max_queued=max_queued,
            memory_limit=memory_limit,
            jit=jit,
            capture=capture,
        )

    @contextlib.contextmanager
    def profile(self, max_spans: int = MAX_SPANS) -> Iterator[Profile]:
        """Record the runs and functions that any thread submits inside the block, to their ends.

        Leaving the block waits for nothing. Recording stops at `max_spans` nodes and transfers.
        """
        _require_count("max_spans", max_spans, 1)
        with importing():
            from anabranch.engine.profiling.profile import Profile
            from anabranch.engine.profiling.profiler import Profiler
        scheduler = self.work_scheduler
        profiler = Profiler(max_spans or MAX_SPANS, scheduler.workers)
        try:
            scheduler.attach(profiler)
            open_profiles[profiler] = None
            yield Profile(profiler)
        finally:
            open_profiles.pop(profiler, None)
            if scheduler.observer is profiler:
                scheduler.observer = None

    def group(self) -> Group:
        """A block, for `with` or `async with`, that ends only when all its members have."""
        with importing():
            from anabranch.engine.groups import Group
        return Group(self)

    def as_executor(self) -> Executor:
        """This engine as a `concurrent.futures.Executor`, whose shutdown leaves the engine open."""
        with importing():
            from anabranch.engine.executor import EngineExecutor
        return EngineExecutor(self)

    def close(self, cancel: bool = False, *, timeout: float | None = None) -> None:
        """Refuse new work, finish the rest, and end every future that this engine gave out.

        Work that is still waiting for somebody else's future then fails with `EngineClosed`.
        With `cancel`, all is cancelled at once, and running nodes get two seconds to return.
        With `timeout`, that happens after so many seconds, and until then no wait fails.
        A task, a signal handler or a finalizer may call it, and then does not wait for itself.
        """
        scheduler = self.work_scheduler
        if sys.is_finalizing():  # Exit has closed it, and its threads are gone.
            return
        scheduler.cancel_after(timeout)
        try:
            broken_in_on = interrupted()
            if scheduler.is_own_work() or broken_in_on is Interrupted.OUR_CODE:
                scheduler.close(cancel)  # A wait would hold up what it waits for.
            elif broken_in_on is Interrupted.OTHER_CODE:
                _wait_until_closed(scheduler, scheduler.close(cancel), lambda: True)
            else:
                closed = scheduler.close(cancel, running_loop(), may_block=True)
                _wait_until_closed(scheduler, closed, has_a_handlers_arguments)
        except INTERRUPTS as interrupt:
            scheduler.close(cancel=cancel or isinstance(interrupt, KeyboardInterrupt))
            raise

    async def aclose(self, cancel: bool = False, *, timeout: float | None = None) -> None:
        """`close` for async code. Cancelling the awaiting task cancels the work."""
        self.work_scheduler.cancel_after(timeout)
        await self.close_async(cancel)

    def begin_closing(self, cancel: bool, will_wait: bool) -> Future[None]:
        return self.work_scheduler.close(cancel, may_block=will_wait)

    def is_own_work(self) -> bool:
        return self.work_scheduler.is_own_work()


def _wait_until_closed(
    scheduler: Scheduler, closed: Future[None], has_broken_in: Callable[[], bool]
) -> None:
    """What is left may need a lock that the interrupted code holds. It then goes on without us."""
    unfinished = None
    while not closed.done():
        if unfinished == (unfinished := len(scheduler.pending)):
            if not has_broken_in():
                block(closed, None, None)
            return
        with contextlib.suppress(TimeoutError):
            block(closed, GRACE_SECONDS, None)
