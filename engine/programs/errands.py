"""Work for a program that runs no plan of its own, such as copying a session's state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ordering.places import Place
from anabranch.engine.ordering.wait import Steps
from anabranch.engine.runtime.frames import StrandRun
from anabranch.engine.runtime.run import Run
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.futures import Future
from anabranch.futures.lowlevel import callers_loop, context_for_work


def start_errand(
    scheduler: Scheduler, steps: Callable[[Run], Steps[None]], turnstiles: Sequence[Turnstile] = ()
) -> Future[None]:
    """As a run, it takes turns, has a priority, waits with no thread, and ends with its engine."""

    def whole(root: StrandRun) -> Steps[None]:
        yield from steps(root.run)
        root.run.results = [None]

    scheduler.workers.require_thread()
    run = Run(scheduler, None, context_for_work(callers_loop()))
    run.observer = None
    future: Future[Any] = run.future
    place = run.place = Place(future, turnstiles, None)
    run.turns = place.turns
    begin = partial(run.begin, whole, ())
    try:
        scheduler.register(run.future)
        place.take(True, lambda refusal: begin())
    except BaseException:  # A worker must still wind it up, or its turns would never end.
        future.cancel()
        begin()
        raise
    return future
