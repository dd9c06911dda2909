"""Keeping every worker busy, and running a test's coroutine on each kind of event loop."""

import contextlib
import threading

import anyio
import pytest

from tests.rigs import TIMEOUT

on_every_loop = pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio"])


def run_on(loop, main):
    if loop == "uvloop":
        pytest.importorskip("uvloop")
        return anyio.run(main, backend_options={"use_uvloop": True})
    return anyio.run(main, backend=loop)


@contextlib.contextmanager
def occupied(engine):
    started, gate = threading.Semaphore(0), threading.Event()
    try:
        for _ in range(engine.threads):
            engine.submit(lambda: started.release() or gate.wait(TIMEOUT))
            assert started.acquire(timeout=TIMEOUT)
        yield
    finally:
        gate.set()
