"""What becomes of the runs of an unclosed Cluster when the interpreter exits, or forks."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any

import dask
import distributed
from dask.utils import parse_timedelta

from anabranch.devices.threads import after_fork
from anabranch.engine.cluster.connection import POLL_SECONDS, Connection
from anabranch.engine.cluster.runs import RemoteRun
from anabranch.engine.errors import EngineClosed
from anabranch.engine.runtime.exiting import finish_accepted_work, is_normal, threads_at_work
from anabranch.engine.runtime.scheduler import all_schedulers
from anabranch.futures import Future
from anabranch.futures.lowlevel import FAILED, SUCCEEDED, Failure, Process, end_without_callbacks

_EXITED = "the interpreter exited before this run could begin"
_IDLE_POLL_SECONDS = 0.2
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def watch(connection: Connection) -> None:
    _connections.add(connection)


def _is_any_engine_busy() -> bool:
    return any(
        scheduler.counter.tokens and scheduler.give_up_at is None for scheduler in all_schedulers()
    )


def _is_up_to_dask(run: RemoteRun) -> bool:
    is_fed = any(isinstance(feed, distributed.Future) and not feed.done() for feed in run._feeds)
    return is_fed or not (run._is_stalled() or run._is_left_in_place())


def _is_moving(connection: Connection) -> bool:
    return not connection.is_at_rest() or any(map(_is_up_to_dask, connection.pending()))


def _end_the_rest(connection: Connection) -> bool:
    runs = [run for run in connection.pending() if not run._is_left_in_place()]
    for run in runs:
        run._give_up(EngineClosed(_EXITED))
    return bool(runs)


async def _give_up_without_workers(connection: Connection) -> None:
    """Workers may be starting. If none comes, exit still must, whoever waits for the runs."""
    client, since = connection.client, dict[RemoteRun, float]()
    patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    while not connection.refusal:
        if since and connection.started.settle_state:
            with contextlib.suppress(OSError):  # The connection hears of that by itself.
                if await client.scheduler.anabranch_is_busy(client=client.id):
                    since.clear()
        now, runs = time.monotonic(), connection.pending()
        since = {run: since.get(run, now) for run in runs if _is_up_to_dask(run)}
        overdue = {run for run in since if now > since[run] + patience}
        # The runs in line behind these would each wait as long.
        unserved = {run._program for run in overdue if not run._is_stalled()} - {None}
        for run in runs:
            if run in overdue or run._program in unserved:
                run._give_up(EngineClosed(_EXITED))
        await asyncio.sleep(POLL_SECONDS)


async def _guard_the_engines_exit(connection: Connection) -> None:
    """They finish their work when the other threads have ended, and it may wait for a run."""
    while not (Process.is_exiting or connection.refusal):
        await asyncio.sleep(_IDLE_POLL_SECONDS)
    await _give_up_without_workers(connection)


def _on_each_loop(connections: list[Connection], call: Callable[[Connection], bool]) -> bool:
    """Returns whether any call returned True."""

    async def ask(connection: Connection) -> bool:
        return call(connection)

    is_any = False
    for connection in connections:
        if connection._loop.is_running() and not connection.refusal:
            answer = asyncio.run_coroutine_threadsafe(ask(connection), connection._loop)
            while connection._loop.is_running() and not wait([answer], POLL_SECONDS).done:
                pass
            is_any |= answer.done() and not answer.cancelled() and answer.result()
    return is_any


def _finish(connections: list[Connection], is_last_chance: bool) -> None:
    """Engines and clusters together, since the work of each may feed or start the other's."""
    guards = [
        asyncio.run_coroutine_threadsafe(_give_up_without_workers(connection), connection._loop)
        for connection in connections
    ]
    try:
        rests, is_alone = 0, False
        # Twice running, since an input may be on its way from the thread that has just made it.
        while rests < 2:
            # While the program goes on in another thread, engines are not told of the exit. Once
            # it has ended, a pool's thread that Dask wakes must not seem to revive it.
            was_alone, is_alone = is_alone, is_alone or not threads_at_work()
            if is_alone and (not was_alone or _is_any_engine_busy()):
                finish_accepted_work()
                rests = 0
            else:
                time.sleep(POLL_SECONDS)
                rests = 0 if _on_each_loop(connections, _is_moving) else rests + 1
            may_clear = rests == 2 and (is_alone or is_last_chance)
            if may_clear and _on_each_loop(connections, lambda c: c.clear_the_way(_EXITED)):
                rests = 0
        if is_last_chance:
            _on_each_loop(connections, _end_the_rest)
        elif not is_alone:
            _on_each_loop(connections, lambda c: bool(c.start(_guard_the_engines_exit(c))))
    finally:
        for guard in guards:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                guard.cancel()


def _exit(is_last_chance: bool) -> None:
    connections = [connection for connection in list(_connections) if not connection.refusal]
    try:
        for connection in connections:
            if not connection._loop.is_running():
                connection._lose()
            elif not is_normal():
                connection.close(cancel=True)
        if going_on := [connection for connection in connections if not connection.refusal]:
            _finish(going_on, is_last_chance)
    except KeyboardInterrupt:
        for connection in connections:
            connection.close(cancel=True)
        raise


# First before Python shuts down the thread pools, which Dask needs. Then again once the other
# threads have ended, and before Dask closes its client, whose hook was registered earlier.
with contextlib.suppress(RuntimeError):  # The first has passed already.
    threading._register_atexit(_exit, False)  # type: ignore[attr-defined]
atexit.register(_exit, True)


def _forked() -> None:
    """The client's loop has stayed in the parent, so nothing could complete a future here."""
    refusal = partial(EngineClosed, "this cluster stayed in the process that was forked")
    failure = Failure(refusal())
    failure.silence()
    for connection in list(_connections):
        connection.refuse(refusal)
        connection.closed.settle_with(SUCCEEDED, None, None)
        runs = connection.pending()
        ended: list[Future[Any]] = [run for run in runs if run.settle_with(FAILED, failure, None)]
        end_without_callbacks(ended, wake_waiters=False)


after_fork(_forked)
