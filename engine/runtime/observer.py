"""The scheduler's events, as a profiler hears of them.

Each event comes on the thread where it happens. Where a method returns an observer, that one hears
of the rest of that work, and None leaves it unobserved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from anabranch.devices import Device
from anabranch.devices.backend import BackendStream
from anabranch.futures import Future

if TYPE_CHECKING:
    from anabranch.engine.runtime.meters import Meter
    from anabranch.engine.runtime.plan import Plan, Strand

T = TypeVar("T")
Function = Callable[..., Any]


class Observer(Protocol):
    """It hears of work before any worker has seen it."""

    def job_submitted(
        self, job: Future[Any], fn: Function, inputs: Sequence[Future[Any]]
    ) -> JobObserver | None: ...

    def run_submitted(
        self, run: Future[Any], plan: Plan | None, inputs: Sequence[Future[Any]]
    ) -> RunObserver | None:
        """`plan` is None for a fork or a lazy, which is only a block of a program."""

    def inline_run_began(self, plan: Plan) -> FrameObserver | None: ...

    def pipeline_began(self, meters: Sequence[Meter]) -> None:
        """A loop over a pipeline, with the meters of its source, its stages and its consumer."""


class WorkObserver(Protocol):
    def woken(self) -> None:
        """What it paused for has come, and it now waits for a worker."""

    def expedited(self) -> None:
        """This thread is about to block until it has ended."""

    def failed(self, error: BaseException) -> None: ...

    def settles(self, status: int) -> None:
        """Where the scheduler completes the future, this comes first, for a reader who is quick."""

    def finished(self) -> None: ...


class JobObserver(WorkObserver, Protocol):
    def step(self, take: Callable[[], T]) -> T:
        """Return `take()`, which runs the job to its next pause or its end."""

    def timed(
        self, fn: Function, home: Device | None, placed: Callable[[Function], Function]
    ) -> Function:
        """What to call in place of `placed(fn)`, which brings the arguments to `home` first."""


class StrandObserver(Protocol):
    def step(self, take: Callable[[Function | None], T], stream: BackendStream | None) -> T:
        """As for a job. `take` accepts a function to run in place of the strand's own."""

    def needs(self, future: Future[Any]) -> None:
        """A node reads it. That causes no pause if it is done."""

    def frame_opened(self) -> FrameObserver: ...

    def woken(self) -> None: ...

    def finished(self) -> None: ...


class RunObserver(WorkObserver, StrandObserver, Protocol):
    """The run's own steps, around its outermost frame, count as a strand."""


class FrameObserver(Protocol):
    def strand_ready(self, strand: Strand) -> StrandObserver | None: ...

    def closed(self, leaves: Sequence[Strand]) -> None: ...
