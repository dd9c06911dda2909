"""A graph that has been sent to a cluster's workers."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from distributed.protocol import to_serialize

from anabranch.devices.threads import log
from anabranch.engine.cluster import host
from anabranch.engine.cluster.connection import Connection, enrol
from anabranch.engine.cluster.errors import state_lost
from anabranch.engine.cluster.payloads import Payload
from anabranch.engine.cluster.runs import RemoteRun, payload_of
from anabranch.engine.cluster.store import program_of
from anabranch.engine.errors import EngineClosed
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ordering.limiter import Limiter
from anabranch.engine.programs.ending import AllEndedOrStalled
from anabranch.engine.programs.interface import Interface
from anabranch.engine.programs.runnable import Resettable
from anabranch.engine.runtime.run_counts import RunCounts
from anabranch.futures import Future
from anabranch.futures.lowlevel import GuaranteedFuture, Misuse


class ClusterProgram(Resettable):
    """What `Cluster.compile` returns. It is called as a `Program` is, from any thread or loop.

    If the worker with its state has died, `reset` lets it start afresh on another.
    """

    belongs_to = "cluster"

    def __init__(
        self,
        connection: Connection,
        described: Interface,
        package: Payload,
        has_effects: bool,
        limiter: Limiter | None,
        workers: list[Any],
        resources: dict[str, float],
    ) -> None:
        # Dask keeps no order, so the worker with the state gets one run at a time.
        super().__init__([Turnstile()] if described.state else [], RunCounts())
        self._connection = connection
        self._described = described
        self._name = f"anabranch_{uuid.uuid4().hex}"
        self._has_effects = has_effects or bool(described.state)
        self._restrictions: dict[str, Any] = {"workers": workers, "resources": resources}
        self._resets_sent = 0  # The most that any run has brought to the workers.
        self._limiter = limiter
        self._loss: Callable[[], Exception] | None = None
        self._ready: Future[None] = Future([])  # Compiled on the workers that are there already.
        self._is_posted = False
        self._is_closed = False
        self._drop = weakref.finalize(self, connection.post, partial(connection.drop, self._name))
        self._drop.atexit = False
        enrol(connection.programs, self._name, self)
        connection.post(lambda: connection.start(self._prepare(package)))
        self._is_posted = True
        if connection.refusal:  # Closed or lost just now, by somebody who may have missed this.
            self._ready.abandon(connection.refusal())

    def interface(self) -> Interface:
        return self._described

    def new_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RemoteRun:
        self._require_open()
        return RemoteRun(self, self._described.signature.bind(args, kwargs))

    def session(self) -> NoReturn:
        """Refused, since a worker keeps one state for each program."""
        raise Misuse(
            "a program on a cluster has no sessions: call cluster.compile(graph) again for each "
            "state of its own, or serve sessions from an Engine in one process"
        )

    def warm_up(self, /, *args: Any, **kwargs: Any) -> Future[None]:
        """`Program.warm_up` on each worker that may run it now. The inputs may not be futures."""
        self._require_open()
        signature, connection = self._described.signature, self._connection
        inputs = payload_of(signature.accept(signature.bind(args, kwargs)).values)
        warm: Future[None] = GuaranteedFuture([])

        def begin() -> None:
            task = connection.start(self._warm_up(inputs, warm))
            task.add_done_callback(partial(_end_with_cluster, connection, warm))

        connection.post(begin)
        return self.note_warm_up(warm)

    def _require_open(self) -> None:
        if self._is_closed:
            raise EngineClosed("the program is closed")
        self._connection.require_open()

    def bytes_held(self) -> int:
        return 0  # Its weights and its state are on the workers.

    def let_go(self) -> None:
        self._is_closed = True

    def begin_closing(self, cancel: bool, will_wait: bool) -> Future[None]:
        ended, drop = super().begin_closing(cancel, will_wait=False), self._drop
        ended.add_done_callback(lambda _: drop())  # Accepted runs may have yet to be sent.
        return AllEndedOrStalled([ended]) if will_wait else ended

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {type_}" for name, type_ in self._described.inputs.items())
        return f"<Program ({inputs}) on a cluster>"

    # On the client's loop

    async def _prepare(self, package: Payload) -> None:
        connection = self._connection
        try:
            await connection.started
            if connection.refusal:
                raise connection.refusal()
            await self._load(package)
        except Exception as error:
            connection.drop(self._name)
            # Not logged: `compile` raises it, or else each run does.
            self._ready.abandon(connection.explain(error))
        else:
            self._ready.settle_as_signal()

    async def _load(self, package: Payload) -> None:
        """Leave the package with the scheduler, and have the present workers compile it."""
        client, restrictions = self._connection.client, self._restrictions
        able = await client.scheduler.anabranch_publish(
            program=self._name,
            client=client.id,
            topic=self._connection.topic,
            package=to_serialize(package),
            has_state=bool(self.turnstiles),
            **restrictions,
        )
        if not able:
            held = "".join(f" with {key}={item}" for key, item in restrictions.items() if item)
            log.warning("there is no worker%s yet: the runs of %r wait for one", held, self)
            return
        workers = list(able[:1] if self.turnstiles else able)
        await self._on_each(workers, host.load)

    async def _warm_up(self, inputs: Payload, warm: Future[None]) -> None:
        connection = self._connection
        try:
            await self._ready
            if able := await connection.client.scheduler.anabranch_able(program=self._name):
                await self._on_each(list(able), host.warm_up, inputs)
        except Exception as error:
            if warm.settle_error(connection.explain(error)):
                connection.announce(warm)
        else:
            connection.complete(warm)

    async def _on_each(self, workers: list[str], call: Callable[..., Any], *args: Any) -> None:
        client = self._connection.client
        replies = await client.run(call, self._name, *args, workers=workers, on_error="return")
        for worker, reply in replies.items():
            if isinstance(reply, Payload):
                raise reply.open()
            if reply is not None and not isinstance(reply, OSError):  # Or it has just gone.
                reply.add_note(f"on the worker {worker}, which needs anabranch installed")
                raise reply

    async def _require_state(self, resets: int) -> None:
        """For a run that is about to be sent, and that came after this many resets."""
        if loss := self._loss:
            if resets <= self._resets_sent:
                raise loss()
            await self._connection.client.scheduler.anabranch_restart(program=self._name)
            self._loss = None
        self._resets_sent = max(self._resets_sent, resets)

    def _lose_state(self, worker: str) -> None:
        self._loss = partial(state_lost, worker)
        for run in self._connection.pending():
            needs_it = program_of(run._key) == self._name and run.resets <= self._resets_sent
            # The value of one that has ended may have been copied to another worker.
            if needs_it and not run._ended.settle_state:
                run._give_up(state_lost(worker))


def _end_with_cluster(connection: Connection, future: Future[None], task: object) -> None:
    """A closing cluster cancels its tasks, some before they have begun."""
    if future.preempt(EngineClosed("the cluster is closed")):
        connection.announce(future)
