"""What a program and its sessions share: the plan for each device, and the limits on their runs."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anabranch.devices import Device
from anabranch.engine.compiler.compiling import Compiled
from anabranch.engine.compiler.signature import Accepted
from anabranch.engine.errors import InputError
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ordering.limiter import Limiter
from anabranch.engine.programs.balancing import Balancer
from anabranch.engine.programs.interface import Interface
from anabranch.engine.runtime.scheduler import Scheduler


class Replicas:
    """Most programs have one. All are of one graph, so what needs no device is read off `first`."""

    def __init__(
        self,
        engine: object,
        scheduler: Scheduler,
        compiled: Sequence[Compiled],
        devices: Sequence[Device] | None,
        seed: int | None,
        run_limiter: Limiter | None,
    ) -> None:
        self._engine = engine  # Kept alive: a dropped engine stops its threads.
        self.scheduler = scheduler
        self.compiled = compiled
        first = self.first = compiled[0]
        self._interface: Interface | None = None
        self.seed = seed
        self.session_numbers = itertools.count(1)
        # One counts the unfinished runs of each replica, and the other its sessions.
        self.runs = Balancer(devices) if devices else None
        self.sessions = Balancer(devices) if devices else None
        self.uses_streams = any(replica.streams for replica in compiled)
        self.run_limiter = run_limiter
        self.memory_limiter = Limiter(first.footprint.limit) if first.footprint else None
        self.indices = range(len(compiled))
        self.has_state = bool(first.state.names)
        # Even with no place to wait for.
        self.needs_admission = bool(devices or self.memory_limiter)
        # Runs that take turns at a task must pass the limits in that order, or a later one could
        # hold the last place while waiting for an earlier one.
        is_limited = run_limiter or self.memory_limiter
        self.admission_order = Turnstile() if is_limited and first.turnstiles else None
        self.turnstiles = [*first.turnstiles, *filter(None, [self.admission_order])]

    @property
    def interface(self) -> Interface:
        self._interface = self._interface or self._describe()
        return self._interface

    def _describe(self) -> Interface:
        first, scheduler, count = self.first, self.scheduler, len(self.compiled)
        tasks = [node.task for node in first.graph.block.walk() if node.task]
        runs_at_once = None
        if self.run_limiter:
            runs_at_once = self.run_limiter.capacity
        elif not any(task.blocking or inspect.iscoroutinefunction(task.fn) for task in tasks):
            runs_at_once = max(2 * count, scheduler.workers.size)  # One can feed a device ahead.
        return replace(
            Interface.of_compiled(first),
            scheduler=scheduler,
            runs_at_once=runs_at_once,
            uses_streams=self.uses_streams,
            replicas=count,
        )

    def accept(self, inputs: Sequence[Any], among: Sequence[int]) -> tuple[Accepted, Sequence[int]]:
        """Check `inputs`. Also returns those of `among` that can take them.

        An input that is written has to be where its replica writes it.
        """
        if len(among) == 1 or not self.first.signature.writes:
            return self.compiled[among[0]].signature.accept(inputs), among
        refusals = []
        for index in among:
            signature = self.compiled[index].signature
            try:
                accepted = signature.accept(inputs)
            except InputError as refusal:
                refusals.append(refusal)
            else:
                alike = [
                    i for i in among if self.compiled[i].signature.written == signature.written
                ]
                return accepted, alike
        # A replica that has found them in the right place has the real complaint.
        raise min(refusals, key=lambda refusal: "must be on" in str(refusal))
