"""Futures with asyncio: chaining, a race, a timeout and cancelling."""

import asyncio
import threading
import time

import numpy as np

import anabranch as ab

GPUS = ab.available_devices()[1:]
DEVICE = GPUS[0] if GPUS else ab.Device("sim:0")


@ab.task(device=DEVICE)
def gram(rows):
    """It gets `rows` on the device, with a stream current, and need not synchronise."""
    return rows @ rows.T


@ab.task(blocking=True)
def fetch(rows, answered):
    """Stands in for a server. A blocking task waits without taking a core's place."""
    while not answered.is_set():
        if ab.stop_requested():
            return None
        time.sleep(0.001)
    return rows


async def main():
    print(f"Running on {DEVICE}, {'a GPU' if GPUS else 'a simulated GPU'}")
    rows = np.random.default_rng(0).random((64, 32))
    expected = np.trace(rows @ rows.T)
    at_once, never = threading.Event(), threading.Event()
    at_once.set()

    async with ab.Engine() as engine:
        # A future as an argument, and a callback: no thread waits between the three steps.
        fetched = engine.submit(fetch, rows, at_once)
        trace = engine.submit(gram, fetched).then(lambda done: done.value().trace())
        np.testing.assert_allclose(ab.to_host(await trace), expected)
        print(f"chain:   the trace is {expected:.3f}, as computed serially")

        slow, fast = engine.submit(fetch, -rows, never), engine.submit(fetch, rows, at_once)
        np.testing.assert_array_equal(await ab.collect_any([slow, fast]), rows)
        print("race:    the fast server won")

        # A timeout ends this one wait. The work goes on, since others may be waiting for it.
        try:
            await asyncio.wait_for(slow, 0.05)
        except TimeoutError:
            print("timeout: gave up on the slow one, which is still running")
        assert not slow.done()

        dependent = engine.submit(gram, slow)
        slow.cancel()
        (outcome,) = await ab.gather([dependent], return_exceptions=True)
        assert isinstance(outcome, ab.FutureCancelled)
        print("cancel:  stopped it, and the step that needed it never ran")


if __name__ == "__main__":
    asyncio.run(main())
