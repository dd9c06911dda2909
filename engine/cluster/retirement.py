"""Planned departures of workers. All of it runs on the scheduler's event loop.

Adaptive clusters, `scale`, `close_gracefully` and a worker's lifetime all go through
`Scheduler.retire_workers`. That copies finished results, if there is a worker to take them, and
waits for no running task. Dask has no hook that could delay it, so it is wrapped.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import uuid
import weakref
from typing import TYPE_CHECKING, Any

from distributed.scheduler import Status
from distributed.worker import get_data_from_worker

from anabranch.devices.threads import log
from anabranch.engine.cluster.payloads import received

if TYPE_CHECKING:
    from anabranch.engine.cluster.store import ProgramStore

_POLL_SECONDS = 0.01


class Retirement:
    def __init__(self, scheduler: Any, store: ProgramStore) -> None:
        self._scheduler, self._store = scheduler, store
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._dasks_own = scheduler.retire_workers
        scheduler.retire_workers = scheduler.handlers["retire_workers"] = self.retire_workers

    async def retire_workers(
        self,
        workers: list[Any] | None = None,
        *,
        names: list[Any] | None = None,
        close_workers: bool = False,
        remove: bool = True,
        stimulus_id: str | None = None,
        **choice: Any,
    ) -> Any:
        scheduler = self._scheduler
        options: dict[str, Any] = {"close_workers": close_workers, "remove": remove}
        options["stimulus_id"] = stimulus = stimulus_id or f"retire-workers-{uuid.uuid4().hex}"
        is_misuse = (workers is not None) + (names is not None) + bool(choice) > 1
        if is_misuse or self._store.is_empty():
            return await self._dasks_own(workers, names=names, **options, **choice)

        # These two close the worker whatever the answer. `scale` gives names for addresses.
        is_final = stimulus.startswith("worker-close-gracefully") or (
            not close_workers and any("://" not in str(worker) for worker in workers or ())
        )
        # So does an adaptive cluster, but its call by `names` looks like anybody's.
        may_stay = not is_final and names is None
        async with contextlib.AsyncExitStack() as stack:
            chosen = self._chosen(workers, names, choice)
            for worker in chosen:  # Or one call could resume a worker that another is draining.
                lock = self._locks.setdefault(worker.address, asyncio.Lock())
                await stack.enter_async_context(lock)
            before = {worker: worker.status for worker in filter(self._is_present, chosen)}
            for worker in before:
                scheduler.handle_worker_status_change(Status.closing_gracefully, worker, stimulus)
                self._tell_status(worker, Status.closing_gracefully, stimulus)
            retired: dict[str, Any] = {}
            try:
                free = await asyncio.gather(*(self._vacate(w, may_stay, stimulus) for w in before))
                going = [w for w, is_free in zip(before, free, strict=True) if is_free or is_final]
                addresses = [worker.address for worker in going]
                if may_stay or not remove:
                    retired = await self._dasks_own(addresses, **options)
                    return retired
                # It only copies. Whether the worker goes is decided below.
                retired = await self._dasks_own(addresses, remove=False, stimulus_id=stimulus)
                # It has told the worker its status again, which one that is closing takes amiss.
                await asyncio.sleep(2 * _POLL_SECONDS)
                for worker in filter(self._is_present, going):
                    # Dask refuses if no worker can take the results. But the scheduler has ours,
                    # and a worker that resumed would begin a run just before it is closed.
                    is_copied = worker.address in retired
                    if is_final or is_copied or all(map(self._store.owns, worker.has_what)):
                        retired[worker.address] = worker.identity()
                        await scheduler.remove_worker(
                            worker.address, expected=True, close=close_workers, stimulus_id=stimulus
                        )
                return retired
            finally:
                for worker, status in before.items():
                    if worker.address not in retired and self._is_present(worker):
                        self._tell_status(worker, status, stimulus)

    def _chosen(self, workers: Any, names: Any, choice: dict[str, Any]) -> list[Any]:
        present = self._scheduler.workers
        if workers is None and names is None:
            workers = self._scheduler.workers_to_close(**choice)
        given = set(map(str, names if workers is None else workers))
        # One entry of a cluster's specification may start several: `name-0`, `name-1` and so on.
        groups = given - {str(w.name) for w in present.values()} if names is None else set()
        return [
            worker
            for address, worker in sorted(present.items())
            if given & {address, str(worker.name)}
            or re.sub(r"-\d+$", "", str(worker.name)) in groups
        ]

    def _is_present(self, worker: Any) -> bool:
        return self._scheduler.workers.get(worker.address) is worker

    def _tell_status(self, worker: Any, status: Status, stimulus: str) -> None:
        message = {"op": "worker-status-change", "status": status.name, "stimulus_id": stimulus}
        self._scheduler.worker_send(worker.address, message)

    async def _vacate(self, worker: Any, may_stay: bool, stimulus: str) -> bool:
        """Returns whether it can now go with nothing lost."""
        try:
            await self._drain(worker, stimulus)
            await self._save_results(worker, stimulus)
            return await self._save_state(worker, may_stay, stimulus)
        except OSError:  # It has died, which is reported as any death is.
            return False

    async def _drain(self, worker: Any, stimulus: str) -> None:
        """Let the runs that have begun finish, and send the others elsewhere."""
        store, running = self._store, []
        if store.is_holder(worker.address):
            running = await self._scheduler.rpc(worker.address).anabranch_running()
        while self._is_present(worker) and (tasks := list(filter(store.owns, worker.processing))):
            for task in tasks:
                if task.key not in running and not store.has_begun(task.key):
                    self._scheduler._reschedule(task.key, worker.address, stimulus_id=stimulus)
            await asyncio.sleep(_POLL_SECONDS)

    async def _save_results(self, worker: Any, stimulus: str) -> None:
        """Bring here those that could not be made again, or that no worker is left to make.

        Dask's copies are not enough: the worker that gets them may be leaving too.
        """
        scheduler, store = self._scheduler, self._store
        unrepeatable = store.unrepeatable()
        keys = [
            task.key
            for task in filter(store.owns, worker.has_what)
            if not (task.who_has & scheduler.running or store.has_result(task.key))
            and (task.key in unrepeatable or not scheduler.running)
        ]
        while keys:
            reply = await get_data_from_worker(scheduler.rpc, keys, worker.address)
            if reply["status"] == "OK":
                store.keep_results({key: received(x) for key, x in reply["data"].items()}, stimulus)
                return
            await asyncio.sleep(_POLL_SECONDS)  # It is busy with other transfers.

    async def _save_state(self, worker: Any, may_stay: bool, stimulus: str) -> bool:
        store, address = self._store, worker.address
        programs = store.living_on(address)
        if not programs:
            return True
        if may_stay and not all(map(store.able_workers, programs)):
            log.warning("the worker %s stays: no other may take the state that it holds", address)
            return False
        host = self._scheduler.rpc(address)
        reply = await host.anabranch_save(programs=programs)
        for reason in reply["errors"]:
            log.warning("the worker %s holds state that cannot be moved: %s", address, reason)
        if may_stay and reply["errors"]:
            return False
        for program, package in reply["packages"].items():
            store.keep_state(program, package, stimulus)
        # Should it stay after all, its copies would be out of date.
        await host.anabranch_unload(programs=list(reply["packages"]))
        return not reply["errors"]
