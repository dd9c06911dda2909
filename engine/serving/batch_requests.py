"""The futures that wait in a batcher's queue: requests, and the parts of one that is too large."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.lease import Lease
from anabranch.devices.pytorch import Modes, modes_here
from anabranch.devices.reach import arrays_of
from anabranch.devices.structure import Leaves
from anabranch.engine.compiler.task_paths import Instructions
from anabranch.engine.ordering.access import Access
from anabranch.engine.ordering.places import Place
from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.runtime.scheduler import Work
from anabranch.engine.serving.batch_inputs import Rows
from anabranch.engine.serving.drivers import Driver
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED, current_priority

if TYPE_CHECKING:
    from anabranch.engine.serving.batch_runs import Runner


class Queued(Work):
    """Rows that want an answer from a batch."""

    __slots__ = (
        "access",
        "after",
        "is_expedited",
        "modes",
        "origin",
        "reading",
        "rows",
        "run",
        "runner",
    )

    def __init__(self, runner: Runner, access: Access, modes: Modes | None, priority: int) -> None:
        super().__init__()
        self.runner = runner
        self.access = access
        self.modes = modes
        self.work_priority = priority
        self.is_expedited = False
        self.rows: Rows | None = None
        self.after: Fence | None = None
        self.origin: Fence | None = None
        self.run: Future[Any] | None = None
        self.reading: Fence | None = None

    def add_reader(self, run: Future[Any]) -> None:
        raise NotImplementedError

    def note_reading(self, work: Fence | None) -> None:
        """Whoever sees it cancelled, and then writes its inputs, must follow this device work."""
        if work and work.events:
            # First: a cancel settles it, and then reads this.
            self.reading = merge_fences([self.reading, work.order_only()])
            self.cover(work)

    def has_callbacks(self) -> bool:
        return not all(listener.is_waiter for listener in list(self.done_listeners))

    def finish(self, settled: bool) -> None:
        if settled:
            self._let_go()
            self.announce(True)

    def leave_run(self) -> None:
        """Once it has ended. Its run may have queued more since a cancel asked what it had."""
        if self.settle_state != SUCCEEDED:
            self.cover(self.queued_so_far())
        self.run = self.reading = None

    def _let_go(self) -> None:
        self.leave_run()
        self.rows = self.after = self.origin = None
        self.runner.expedited.pop(self, None)

    def on_abandon(self) -> None:
        exclusively(partial(self.runner.withdraw, self))
        self._let_go()

    def on_expedite(self) -> None:
        self.is_expedited = True
        self.runner.expedited[self] = None
        if self.settle_state:
            self.runner.expedited.pop(self, None)
        for driver in self._drivers():
            driver.expedite()

    def on_promote(self, level: int) -> bool:
        if not super().on_promote(level):
            return False
        exclusively(partial(self.runner.queue.promote, self))
        self.pass_priority_on()
        return True

    def pass_priority_on(self) -> None:
        """To its own batch, or to those that it waits behind."""
        for driver in self._drivers():
            driver.promote(self.work_priority)

    def queued_so_far(self) -> Fence | None:
        """That of its batch, whose run may be reading its inputs."""
        run = self.run
        work = run and merge_fences([run.queued_so_far(), run.all_work()])
        return merge_fences([self.reading, work.order_only() if work else None])

    def _drivers(self) -> list[Driver]:
        return self.runner.drivers_ahead_of(self)

    def awaited(self) -> Iterable[Future[Any]]:
        return [future for driver in self._drivers() for future in driver.awaited()]

    def describe(self, thread: threading.Thread) -> str:
        return "a batched request"


class Request(Queued):
    __slots__ = ("arguments", "driver", "is_refused", "parts", "place", "readers")

    def __init__(self, runner: Runner, inputs: list[Any]) -> None:
        super().__init__(runner, Access(inputs), modes_here(), current_priority.get())
        self.access.hold_for(self)
        self.place = Place(self, (), self.access)
        self.driver: Driver | None = None  # Until it waits for nothing but its batch.
        self.arguments: Leaves | None = None  # While the inputs have yet to be checked for good.
        self.parts: list[Part] = []  # Those that are under way.
        self.readers: list[weakref.ref[Future[Any]]] = []  # The runs that were given its inputs.
        self.is_refused = False

    def add_reader(self, run: Future[Any]) -> None:
        self.readers.append(weakref.ref(run))

    def code_delegate(self) -> Future[Any] | None:
        # No copy of the list: a run is added just before the future of its start ends.
        runs = filter(None, (reader() for reader in self.readers))
        return next((run for run in runs if not run.settle_state or run.has_running_code()), None)

    def _let_go(self) -> None:
        super()._let_go()
        self.arguments = None
        self.place.give_up(None)
        self.runner.forget(self)

    def on_abandon(self) -> None:
        if driver := self.driver:
            driver.stop()
        for part in self.parts[::-1]:  # The last first, or it would start as another ends.
            part.cancel()
        super().on_abandon()

    def queued_so_far(self) -> Fence | None:
        parts = [part.queued_so_far() for part in list(self.parts)]
        return merge_fences([super().queued_so_far(), *parts])

    def _drivers(self) -> list[Driver]:
        return list(filter(None, [self.driver, *super()._drivers()]))

    def source_futures(self) -> list[Future[Any]]:
        return arguments.found if (arguments := self.arguments) else []

    def awaited(self) -> Iterable[Future[Any]]:
        return [*super().awaited(), *self.parts]


class Part(Queued):
    """It runs in its request's place, and shares no batch."""

    __slots__ = ("executed", "whole")

    def __init__(self, whole: Request, rows: Rows, executed: Instructions | None) -> None:
        super().__init__(whole.runner, whole.access, whole.modes, whole.work_priority)
        self.whole = whole
        self.executed = executed
        self.rows, self.after, self.origin = rows, whole.after, whole.origin

    def add_reader(self, run: Future[Any]) -> None:
        self.whole.add_reader(run)

    def cover(self, work: Fence | None) -> None:
        super().cover(work)
        self.whole.cover(work)


def streams_after(after: Fence | None, value: object) -> AbstractContextManager[Any]:
    """Streams on which to read `value`, if it is on a device. `.fence` is then the work done."""
    if after and (arrays := arrays_of(value)).arrays:
        return Lease(merge_fences([after.without_arrays(), arrays]))
    if after:
        after.accept_hand_offs()
    return nullcontext(SimpleNamespace(fence=after))
