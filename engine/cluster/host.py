"""The part that lives in each Dask worker: its engine and its programs.

All of it runs on the worker's event loop, except compiling and closing, so it needs no lock.
"""

from __future__ import annotations

import asyncio
import copy
import gc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from distributed import Reschedule, WorkerPlugin, get_worker
from distributed.protocol import to_serialize

from anabranch.devices import to_host
from anabranch.devices.structure import map_leaves
from anabranch.engine.cluster.errors import RemoteError, cannot_repeat, state_lost
from anabranch.engine.cluster.package import Package
from anabranch.engine.cluster.payloads import Payload, error_as_bytes, wrap_error
from anabranch.engine.cluster.store import CLOSED, ELSEWHERE, GRANTED, LOST, NAME, program_of
from anabranch.engine.engine import Engine
from anabranch.engine.errors import EngineClosed
from anabranch.engine.pipelines.stages import Skip
from anabranch.engine.programs.program import Program
from anabranch.futures import Future, gather, priority


@dataclass(frozen=True, slots=True)
class Placeholder:
    """Marks where, among a run's inputs, the value of a future belongs."""

    index: int
    path: tuple[Any, ...]  # The keys that lead to the part of it that is meant.


class Skipped(Payload):
    """Of `Pipeline.SKIP`. Dask tells the client a result's type without being asked."""


@dataclass
class RunRequest:
    """One run, as the client asks for it."""

    key: str
    number: int
    resets: int  # How many came before it.
    inputs: Payload
    has_effects: bool
    topic: str  # Where its Cluster listens.
    priority: int


@dataclass(frozen=True, slots=True)
class _Loaded:
    program: Program
    package: Package | None  # Kept only if it has state, which may have to move.


class EnginePlugin(WorkerPlugin):  # type: ignore[misc]
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._engine: Engine | None = None
        self._programs: dict[str, asyncio.Task[_Loaded | RemoteError | None]] = {}
        self._runs: dict[str, Future[Any]] = {}
        worker.handlers.update(
            anabranch_running=self._running,
            anabranch_save=self._save,
            anabranch_unload=self._unload,
        )

    @classmethod
    async def of(cls, worker: Any) -> EnginePlugin:
        if NAME not in worker.plugins:
            await worker.plugin_add(plugin=cls(worker), name=NAME)
        return worker.plugins[NAME]  # type: ignore[no-any-return]

    async def program(self, name: str) -> _Loaded | RemoteError | None:
        """It is fetched and compiled once, however many runs ask meanwhile.

        None if it has state, and this worker is not the place for that.
        """
        if name not in self._programs:
            self._programs[name] = asyncio.create_task(self._load(name))
        loading = self._programs[name]
        return loading.result() if loading.done() else await asyncio.shield(loading)

    async def _load(self, name: str) -> _Loaded | RemoteError | None:
        worker = self._worker

        def build(engine: Engine) -> _Loaded | RemoteError:
            try:
                package = reply.pop("package").open()()
                return _Loaded(package.compile(engine), package if reply["has_state"] else None)
            except BaseException as error:
                error.add_note(f"while compiling on the worker {worker.address}")
                return wrap_error(error)

        try:
            reply = await worker.scheduler.anabranch_fetch(program=name, worker=worker.address)
            if reply["answer"] == CLOSED or name not in self._programs:
                raise EngineClosed("the cluster is closed")
            if reply["answer"] == LOST:
                raise state_lost(worker.address)
            if reply["answer"] == ELSEWHERE:
                del self._programs[name]
                return None
            self._engine = self._engine or _new_engine(worker.state.nthreads)
            return await asyncio.to_thread(build, self._engine)
        except Exception as error:  # No fault of the graph's, so the next run asks again.
            self._programs.pop(name, None)
            return wrap_error(error)

    async def run(self, request: RunRequest, sources: Sequence[Any]) -> Payload | RemoteError:
        worker = self._worker
        loaded = await self.program(program_of(request.key))
        if loaded is None:
            raise Reschedule
        if isinstance(loaded, RemoteError):
            return copy.copy(loaded)  # Raising it would add to its traceback.
        program = loaded.program
        if request.has_effects:
            answer = await worker.scheduler.anabranch_begin(key=request.key, worker=worker.address)
            if answer == ELSEWHERE:
                raise Reschedule
            if answer != GRANTED:
                return wrap_error(cannot_repeat())
        # Dask may withdraw a task and then want it again, so a stopped run must not count as done.
        if worker.state.tasks[request.key].state == "cancelled":
            raise Reschedule
        try:
            # The client numbers the runs, so that their random draws are the same on any worker.
            program.run_numbers = iter([request.number])
            program.resets = request.resets
            args, kwargs = program.compiled.signature.unbind(_filled(request.inputs, sources))
            with priority(request.priority):
                future = self._runs[request.key] = program.submit(*args, **kwargs)
        except Exception as error:
            return wrap_error(error)
        try:
            (outcome,) = await gather([future], return_exceptions=True)
        except Exception as error:  # From its device.
            return wrap_error(error)
        finally:
            del self._runs[request.key]
            future.cancel()
        if future.cancelled():
            raise Reschedule
        if not future.has_failed():
            return _packed(outcome, request)
        wrapper = wrap_error(outcome)
        # A cancel may be on its way here. Dask would then drop the error, and nobody would log it.
        worker.log_event(request.topic, {"failed": request.key, "error": error_as_bytes(wrapper)})
        return wrapper

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        """Dask only disowns a running task that nobody wants any more. This stops it."""
        if finish in ("released", "cancelled") and (future := self._runs.get(key)):
            future.cancel()

    def _running(self) -> list[str]:
        return list(self._runs)

    async def _save(self, programs: Sequence[str]) -> dict[str, Any]:
        """Packages that hold the present state of `programs`, and why any is missing."""
        packages, errors = dict[str, Any](), []
        for name in programs:
            loaded = await asyncio.shield(self._programs[name]) if name in self._programs else None
            if not (isinstance(loaded, _Loaded) and loaded.package):  # It has never run here.
                packages[name] = None
                continue
            try:
                payload = await asyncio.to_thread(loaded.package.with_state_of, loaded.program)
                packages[name] = to_serialize(payload)
            except Exception as error:
                errors.append(str(error))
        return {"packages": packages, "errors": errors}

    async def _unload(self, programs: Sequence[str]) -> None:
        for name in programs:
            self._programs.pop(name, None)
        for key, future in list(self._runs.items()):
            if program_of(key) in programs:
                future.cancel()
        if not self._programs and self._engine:
            engine, self._engine = self._engine, None
            await asyncio.to_thread(engine.close, cancel=True)
        await asyncio.to_thread(gc.collect)  # A graph is full of cycles, and holds the weights.

    async def teardown(self, worker: Any) -> None:
        await self._unload(list(self._programs))


def _new_engine(threads: int) -> Engine:
    """Only its worker ends it. In a client's process, an exit would have it refuse runs."""
    engine = Engine(threads)
    engine.work_scheduler.leave_to_owner()
    return engine


def _filled(inputs: Payload, sources: Sequence[Any]) -> Any:
    if not sources:
        return inputs.open()
    values = [source.open() if isinstance(source, Payload) else source for source in sources]

    def fill(item: Any) -> Any:
        if isinstance(item, Placeholder):
            return reduce(getitem, item.path, values[item.index])
        return item

    return map_leaves(inputs.open(), fill, in_dataclasses=False)


def _packed(outputs: Any, request: RunRequest) -> Payload | RemoteError:
    try:
        kind = Skipped if outputs is Skip.SKIP else Payload
        # A task with effects may return its own state, and change it before this has been read.
        return kind(to_host(outputs), copy=request.has_effects)
    except Exception as error:
        error.add_note("while sending the outputs of a run from its worker")
        return wrap_error(error)


async def load(name: str, dask_worker: Any) -> Payload | None:
    """For `Client.run`. Returns the error, if compiling fails."""
    program = await (await EnginePlugin.of(dask_worker)).program(name)
    return Payload(program) if isinstance(program, RemoteError) else None


async def warm_up(name: str, inputs: Payload, dask_worker: Any) -> Payload | None:
    """For `Client.run`. Returns the error, if there is one."""
    loaded = await (await EnginePlugin.of(dask_worker)).program(name)
    if not isinstance(loaded, _Loaded):  # Its state lives elsewhere, or it cannot be compiled.
        return None if loaded is None else Payload(loaded)
    try:
        args, kwargs = loaded.program.compiled.signature.unbind(inputs.open())
        await loaded.program.warm_up(*args, **kwargs)
    except Exception as error:
        return Payload(wrap_error(error))
    return None


async def run(request: RunRequest, *sources: Any) -> Payload:
    """The Dask task of a run. It takes one of the worker's slots, and the engine's threads."""
    outcome = await (await EnginePlugin.of(get_worker())).run(request, sources)
    if isinstance(outcome, RemoteError):
        raise outcome
    return outcome
