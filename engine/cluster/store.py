"""The part that lives in Dask's scheduler. All of it runs on the scheduler's event loop.

It keeps each program's package for the workers to fetch, lets a run with effects begin once, and
knows where state lives. It also keeps the state and the results that a retiring worker leaves.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dask.task_spec import DataNode
from distributed import SchedulerPlugin
from distributed.protocol import to_serialize
from distributed.scheduler import Status

from anabranch.engine.cluster.payloads import Payload
from anabranch.engine.cluster.retirement import Retirement

NAME = "anabranch"
# Answers to a worker that asks for a package, or for leave to begin a run.
GRANTED, ELSEWHERE, LOST, CLOSED = "granted", "elsewhere", "lost", "closed"
_NO_WORKER = "nowhere"  # Dask takes an empty set of workers to allow all.


def program_of(key: object) -> str:
    """A run's key is its program's name, a hyphen and a number. Dask groups tasks likewise."""
    return key.partition("-")[0] if isinstance(key, str) else ""


@dataclass(slots=True)
class _Entry:
    client: str
    topic: str  # Where its Cluster listens.
    package: Any
    workers: tuple[Any, ...]
    resources: dict[str, float]
    has_state: bool
    first_package: Any  # With the initial state, where `package` has that of a retired worker.
    home: str | None = None  # The worker with its state. While there is none, the package has it.
    has_lost_state: bool = False
    holders: set[str] = field(default_factory=set)  # The workers that have fetched the package.
    runs: set[str] = field(default_factory=set)
    begun: set[str] = field(default_factory=set)
    results: dict[str, Payload] = field(default_factory=dict)  # From workers that have retired.
    is_dropped: bool = False


def _is_named(worker: Any, names: tuple[Any, ...]) -> bool:
    spellings = (worker.name, worker.address, worker.address.partition("://")[2], worker.host)
    return any(name in spellings for name in names)


def _with_dependents(tasks: Iterable[Any], matters: Callable[[Any], bool]) -> set[str]:
    pending = list(filter(None, tasks))
    keys = {task.key for task in pending}
    while pending:
        for task in pending.pop().dependents:
            if task.key not in keys and matters(task):
                keys.add(task.key)
                pending.append(task)
    return keys


class ProgramStore(SchedulerPlugin):  # type: ignore[misc]
    name = NAME
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._entries: dict[str, _Entry] = {}
        self._unloading: dict[asyncio.Task[None], str] = {}  # With the worker that is asked.
        scheduler.handlers.update(
            anabranch_publish=self._publish,
            anabranch_able=self.able_workers,
            anabranch_fetch=self._fetch,
            anabranch_begin=self._begin,
            anabranch_restart=self._restart,
            anabranch_result=self._result,
            anabranch_is_busy=self._is_busy,
            anabranch_drop=self._drop,
            anabranch_close=self._close,
        )
        Retirement(scheduler, self)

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
        self._entries[program] = _Entry(
            client, topic, package, workers, resources, has_state, package
        )
        able = self.able_workers(program)
        return sorted(able, key=lambda at: sum(at in e.holders for e in self._entries.values()))

    def _fetch(self, program: str, worker: str) -> dict[str, Any]:
        """The first worker to fetch a program with state becomes its home."""
        entry = self._entries.get(program)
        if entry is None:
            return {"answer": CLOSED}
        if entry.has_lost_state:  # The worker has restarted at the same address.
            return {"answer": LOST}
        if entry.has_state:
            asking = self._scheduler.workers.get(worker)
            is_leaving = asking is None or asking.status == Status.closing_gracefully
            if is_leaving or entry.home not in (None, worker):
                return {"answer": ELSEWHERE}
            entry.home = worker
            self._restrict(entry, entry.runs)
        entry.holders.add(worker)
        return {"answer": GRANTED, "package": entry.package, "has_state": entry.has_state}

    def _begin(self, key: str, worker: str) -> str:
        """Whether `worker` may begin a run with effects. For each run, that is granted once."""
        entry, task = self._entries.get(program_of(key)), self._scheduler.tasks.get(key)
        if entry is None:
            return CLOSED
        # A worker that has been given up for dead, or is retiring, may still be asking.
        if not (task and task.processing_on and task.processing_on.address == worker):
            return ELSEWHERE
        if key in entry.begun:
            return LOST
        entry.begun.add(key)
        task.retries = 0  # A retry would be refused, and the refusal would hide the run's error.
        return GRANTED

    def _restart(self, program: str) -> None:
        """Let any worker start a program afresh, if its state has been lost."""
        if (entry := self._entries.get(program)) and entry.has_lost_state:
            entry.has_lost_state = False
            entry.begun |= entry.runs - entry.results.keys()  # They were for the old state.
            self.keep_state(program, entry.first_package, f"restart-{program}")

    def _result(self, key: str) -> dict[str, Any]:
        entry = self._entries.get(program_of(key))
        result = entry.results.get(key) if entry else None
        return {"result": result and to_serialize(result)}

    def _is_busy(self, client: str) -> bool:
        """Whether work that `client` wants is being done, or waits for work that may be."""
        scheduler = self._scheduler
        tasks = getattr(scheduler.clients.get(client), "wants_what", ())
        is_wanted = any(task.state in ("waiting", "queued", "processing") for task in tasks)
        return is_wanted and any(worker.processing for worker in scheduler.workers.values())

    def _drop(self, program: str) -> None:
        """Its package stays until its last result has gone, since a lost one is made again."""
        if entry := self._entries.get(program):
            entry.is_dropped = True
            if not entry.runs:
                self._remove([program])

    async def _close(self, topic: str) -> None:
        self._remove([name for name, entry in self._entries.items() if entry.topic == topic])
        self._scheduler._broker.truncate(topic)  # Its events may hold errors.
        await asyncio.gather(*self._unloading, return_exceptions=True)

    def _remove(self, programs: list[str]) -> None:
        holders = {worker for name in programs for worker in self._entries.pop(name).holders}
        message = {"op": "anabranch_unload", "programs": programs}
        for worker in holders:
            task = asyncio.create_task(
                self._scheduler.broadcast(msg=message, workers=[worker], on_error="ignore")
            )
            self._unloading[task] = worker
            task.add_done_callback(self._unloading.pop)

    # What a retirement calls

    def is_empty(self) -> bool:
        return not self._entries

    def owns(self, task: Any) -> bool:
        return program_of(task.key) in self._entries

    def is_holder(self, worker: str) -> bool:
        return any(worker in entry.holders for entry in self._entries.values())

    def has_begun(self, key: str) -> bool:
        return key in self._entries[program_of(key)].begun

    def has_result(self, key: str) -> bool:
        return key in self._entries[program_of(key)].results

    def living_on(self, worker: str) -> list[str]:
        entries = self._entries.items()
        return [name for name, e in entries if e.home == worker and not e.has_lost_state]

    def able_workers(self, program: str) -> list[str]:
        entry = self._entries[program]
        return [
            worker.address
            for worker in self._scheduler.workers.values()
            if worker.status != Status.closing_gracefully
            and (not entry.workers or _is_named(worker, entry.workers))
            and all(worker.resources.get(name, 0) >= need for name, need in entry.resources.items())
        ]

    def unrepeatable(self) -> set[str]:
        """The runs with effects that have begun, and those that follow from them."""
        begun = [key for entry in self._entries.values() for key in entry.begun]
        return _with_dependents(map(self._scheduler.tasks.get, begun), lambda _: True)

    def keep_results(self, results: Mapping[str, Payload], stimulus: str) -> None:
        """Make each run a task with no inputs, whose value is its result. Any worker may run it."""
        by_topic, inputs = defaultdict(list), set()
        for key, result in results.items():
            entry, task = self._entries.get(program_of(key)), self._scheduler.tasks.get(key)
            if entry is None or task is None or task.state != "memory":
                continue
            entry.results[key] = result
            entry.begun.discard(key)
            by_topic[entry.topic].append(key)
            task.run_spec, task.has_lost_dependencies = DataNode(key, result), False
            task.worker_restrictions = task.host_restrictions = task.resource_restrictions = None
            for source in task.dependencies:
                source.dependents.discard(task)
            inputs |= task.dependencies
            task.dependencies = set()
        unused = [task.key for task in inputs if not (task.dependents or task.who_wants)]
        self._scheduler.transitions(dict.fromkeys(unused, "forgotten"), stimulus)
        for topic, keys in by_topic.items():
            self._scheduler.log_event(topic, {"saved": keys})

    def keep_state(self, program: str, package: Any, stimulus: str) -> None:
        """Until the next run, whose worker fetches it. Without `package`, nothing has changed."""
        entry, scheduler = self._entries.get(program), self._scheduler
        if entry is None or entry.has_lost_state:
            return
        if package is not None:
            entry.package = package
        entry.holders.clear()
        entry.home = None
        self._restrict(entry, entry.runs)
        waiting = [key for key in entry.runs if scheduler.tasks[key].state == "no-worker"]
        scheduler.transitions(dict.fromkeys(waiting, "processing"), stimulus)

    def _restrict(self, entry: _Entry, keys: Iterable[str]) -> None:
        """Send the runs of a program with state to its home, or to where that may be."""
        allowed = {entry.home} if entry.home else set()
        if entry.workers and not entry.home:
            workers = self._scheduler.workers.values()
            allowed = {w.address for w in workers if _is_named(w, entry.workers)} or {_NO_WORKER}
        for key in keys:
            if key not in entry.results and (task := self._scheduler.tasks.get(key)):
                task.worker_restrictions, task.host_restrictions = set(allowed) or None, None

    # What the scheduler calls

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        """A worker with state is not idle, though it may have no task."""
        return [worker for worker in workers if not self.living_on(worker.address)]

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        entry = self._entries.get(program_of(key))
        if entry is None:
            return
        if finish == "waiting":
            entry.runs.add(key)
            if entry.has_state:
                self._restrict(entry, [key])
            if key in entry.begun:  # Later, when the tasks that need it have been put back too.
                self._scheduler.loop.add_callback(self._report_lost, key)
        elif finish == "forgotten":
            entry.runs.discard(key)
            entry.begun.discard(key)
            entry.results.pop(key, None)
            if entry.is_dropped:
                self._drop(program_of(key))

    def _report_lost(self, key: str) -> None:
        """`_begin` would refuse the run, but there may be no worker left to ask."""
        lost = [self._scheduler.tasks.get(key)]
        doomed = {key} | _with_dependents(lost, lambda task: task.state == "waiting")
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
            if entry.has_state:
                self._restrict(entry, entry.runs)
            elif name in entry.workers:
                for task in filter(None, map(scheduler.tasks.get, entry.runs - {*entry.results})):
                    task.worker_restrictions = {worker, *(task.worker_restrictions or ())}
                    task.host_restrictions = (task.host_restrictions or set()) - {name} or None

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        for task, asked in self._unloading.items():
            if asked == worker:  # A close would wait until Dask gave up trying to connect.
                task.cancel()
        for name, entry in self._entries.items():
            entry.holders.discard(worker)
            if entry.home == worker:
                entry.has_lost_state = True
                scheduler.log_event(entry.topic, {"program": name, "worker": worker})

    def remove_client(self, scheduler: Any, client: str) -> None:
        self._remove([name for name, entry in self._entries.items() if entry.client == client])
