"""A cache of daemon threads, for work that sleeps and must not wait behind other work."""

import logging
import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

log = logging.getLogger("anabranch")

_IDLE_SECONDS = 5.0

_jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
# One token per idle thread. Whoever pops a token owes the queue a job, or is that thread leaving.
_idle: list[None] = []


def spawn(job: Callable[[], object]) -> None:
    """Run `job` at once on a thread of its own."""
    try:
        _idle.pop()
    except IndexError:
        threading.Thread(target=_serve, name="anabranch-helper", daemon=True).start()
    _jobs.put(job)


def _serve() -> None:
    while True:
        try:
            job = _jobs.get(timeout=_IDLE_SECONDS)
        except Empty:
            try:
                _idle.pop()
            except IndexError:
                continue  # Our token has just been taken, so a job is on its way.
            return
        try:
            job()
        except BaseException:
            log.exception("a background job failed")
        del job
        _idle.append(None)


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child, which inherits our locks but none of our threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _forget_threads() -> None:
    global _jobs
    _jobs = SimpleQueue()
    _idle.clear()


after_fork(_forget_threads)
