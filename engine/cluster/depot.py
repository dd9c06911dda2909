"""The part that lives in Dask's scheduler. All of it runs on the scheduler's event loop.

It keeps each program's package for the workers to fetch, and lets a run with effects begin once.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from distributed import SchedulerPlugin

NAME = "anabranch"


def program_of(key: object) -> str:
    """A run's key is its program's name, a hyphen and a number. Dask groups tasks likewise."""
    return key.partition("-")[0] if isinstance(key, str) else ""


@dataclass(slots=True)
class _Entry:
    client: str
    topic: str  # Where its Cluster listens.
    package: Any
    workers: tuple[Any, ...]
    has_state: bool
    holders: set[str] = field(default_factory=set)  # The workers that have fetched the package.
    runs: set[str] = field(default_factory=set)
    begun: set[str] = field(default_factory=set)
    is_dropped: bool = False


def _is_named(worker: Any, names: tuple[Any, ...]) -> bool:
    spellings = (worker.name, worker.address, worker.address.partition("://")[2], worker.host)
    return any(name in spellings for name in names)


class Depot(SchedulerPlugin):  # type: ignore[misc]
    name = NAME
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._entries: dict[str, _Entry] = {}
        self._unloading: set[asyncio.Task[None]] = set()
        scheduler.handlers.update(
            anabranch_publish=self._publish,
            anabranch_fetch=self._fetch,
            anabranch_begin=self._begin,
            anabranch_drop=self._drop,
            anabranch_close=self._close,
        )

    # What clients and workers call

    def _publish(
        self,
        program: str,
        client: str,
        topic: str,
        package: Any,
        workers: tuple[Any, ...],
        resources: dict[str, float],
        has_state: bool,
    ) -> list[str]:
        """Returns the workers that may run it now, those with the fewest programs first."""
        if client not in self._scheduler.clients:  # It has left, so nothing would remove this.
            return []
        self._entries[program] = _Entry(client, topic, package, workers, has_state)
        able = [
            worker.address
            for worker in self._scheduler.workers.values()
            if (not workers or _is_named(worker, workers))
            and all(worker.resources.get(name, 0) >= need for name, need in resources.items())
        ]
        return sorted(able, key=lambda at: sum(at in e.holders for e in self._entries.values()))

    def _fetch(self, program: str, worker: str) -> Any:
        entry = self._entries.get(program)
        if entry is None:
            return None
        entry.holders.add(worker)
        if entry.has_state:  # From now on no other worker will do, whatever its name.
            entry.workers = ()
        return {"package": entry.package}

    def _begin(self, key: str, worker: str) -> bool:
        """Whether `worker` may begin a run with effects. For each run, that is true only once."""
        entry, task = self._entries.get(program_of(key)), self._scheduler.tasks.get(key)
        # A worker that has been given up for dead may still be asking.
        is_assigned = task and task.processing_on and task.processing_on.address == worker
        if entry is None or not is_assigned or key in entry.begun:
            return False
        entry.begun.add(key)
        return True

    def _drop(self, program: str) -> None:
        """Its package stays until its last result has gone, since a lost one is made again."""
        if entry := self._entries.get(program):
            entry.is_dropped = True
            if not entry.runs:
                self._remove([program])

    async def _close(self, topic: str) -> None:
        self._remove([name for name, entry in self._entries.items() if entry.topic == topic])
        await asyncio.gather(*self._unloading)

    def _remove(self, programs: list[str]) -> None:
        holders = {worker for name in programs for worker in self._entries.pop(name).holders}
        if holders:
            message = {"op": "anabranch_unload", "programs": programs}
            task = asyncio.create_task(
                self._scheduler.broadcast(msg=message, workers=holders, on_error="ignore")
            )
            self._unloading.add(task)
            task.add_done_callback(self._unloading.discard)

    # What the scheduler calls

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        entry = self._entries.get(program_of(key))
        if entry is None:
            return
        if finish == "waiting":
            entry.runs.add(key)
            if key in entry.begun:  # Later, when the tasks that need it have been put back too.
                self._scheduler.loop.add_callback(self._report_lost, key)
        elif finish == "forgotten":
            entry.runs.discard(key)
            entry.begun.discard(key)
            if entry.is_dropped:
                self._drop(program_of(key))

    def _report_lost(self, key: str) -> None:
        """`_begin` would refuse the run, but there may be no worker left to ask."""
        doomed, pending = {key}, [self._scheduler.tasks.get(key)]
        while pending:
            for task in getattr(pending.pop(), "dependents", ()):
                if task.state == "waiting" and task.key not in doomed:
                    doomed.add(task.key)
                    pending.append(task)
        by_topic = defaultdict(list)
        for run in doomed:
            if entry := self._entries.get(program_of(run)):
                by_topic[entry.topic].append(run)
        for topic, runs in by_topic.items():
            self._scheduler.log_event(topic, {"runs": runs})

    def add_worker(self, scheduler: Any, worker: str) -> None:
        """Let a named worker that joins, or comes back, have the runs that wait for it.

        At submission Dask turns a name into an address, or takes it for a host's if it is unknown.
        """
        name = scheduler.workers[worker].name
        for entry in self._entries.values():
            if name in entry.workers:
                for task in filter(None, map(scheduler.tasks.get, entry.runs)):
                    task.worker_restrictions = {worker, *(task.worker_restrictions or ())}
                    task.host_restrictions = (task.host_restrictions or set()) - {name} or None

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        for topic in {entry.topic for entry in self._entries.values() if worker in entry.holders}:
            scheduler.log_event(topic, {"worker": worker})
        for entry in self._entries.values():
            entry.holders.discard(worker)

    def remove_client(self, scheduler: Any, client: str) -> None:
        self._remove([name for name, entry in self._entries.items() if entry.client == client])
