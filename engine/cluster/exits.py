"""What becomes of the runs of an unclosed Cluster when the interpreter exits, or forks."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import threading
import time
import weakref
from functools import partial
from typing import Any

import dask
import distributed
from dask.utils import parse_timedelta

from anabranch.devices.threads import after_fork
from anabranch.engine.cluster.session import POLL_SECONDS, Session
from anabranch.engine.ir.errors import EngineClosed
from anabranch.engine.runtime.core import Work, _end_without_callbacks
from anabranch.engine.runtime.exiting import _is_normal
from anabranch.futures import Future
from anabranch.futures.dependencies import upstream
from anabranch.futures.failure import Failure
from anabranch.futures.future import FAILED, SUCCEEDED

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def watch(session: Session) -> None:
    _sessions.add(session)


def _is_fed_by_an_engine(session: Session) -> bool:
    """Whether an input is being made in this process. Engines finish their work at exit too."""
    return any(
        isinstance(link, Work) and all(source._state for source in link._sources())
        for run in session.pending()
        if run._arrivals is not None
        for link, _ in upstream(run._arrivals)
    )


def _is_fed_by_dask(session: Session) -> bool:
    feeds = (feed for run in session.pending() for feed in run._feeds)
    return any(isinstance(feed, distributed.Future) and not feed.done() for feed in feeds)


async def _finish(session: Session, is_last_chance: bool) -> None:
    client, was_busy_at = session.client, time.monotonic()
    # Workers may be starting. If none comes, exit still must.
    patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    rests = 0
    # Twice running, since an input may be on its way from the thread that has just made it.
    while not session.refusal and rests < 2 and time.monotonic() < was_busy_at + patience:
        is_fed = _is_fed_by_an_engine(session)
        is_moving = is_fed or _is_fed_by_dask(session) or not session.is_at_rest()
        rests = 0 if is_moving else rests + 1
        if is_fed or session._announcing:
            was_busy_at = time.monotonic()
        elif is_moving and session.started._state:
            with contextlib.suppress(OSError):  # The session hears of that by itself.
                if await client.scheduler.anabranch_is_busy(client=client.id):
                    was_busy_at = time.monotonic()
        await asyncio.sleep(POLL_SECONDS)
    if is_last_chance or time.monotonic() >= was_busy_at + patience:
        for run in session.pending():
            if not run._is_left_in_place():
                run._give_up(EngineClosed("the interpreter exited before this run could begin"))


def _exit(is_last_chance: bool) -> None:
    sessions = [session for session in list(_sessions) if not session.refusal]
    try:
        for session in sessions:
            loop = session._loop
            if not loop.is_running():
                session._lose()
            elif not _is_normal():
                session.close(cancel=True)
            elif session.pending() or session._announcing:
                finished = asyncio.run_coroutine_threadsafe(_finish(session, is_last_chance), loop)
                while loop.is_running() and not finished.done():
                    time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        for session in sessions:
            session.close(cancel=True)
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
    for session in list(_sessions):
        session._refuse(refusal)
        session._closed._settle(SUCCEEDED, None, None)
        ended: list[Future[Any]] = [
            r for r in session.pending() if r._settle(FAILED, failure, None)
        ]
        _end_without_callbacks(ended, wake_waiters=False)


after_fork(_forked)
