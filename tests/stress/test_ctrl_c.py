"""Real signals at random moments, in a process of their own.

A busy machine can keep any thread from running for longer than the 100 ms that Ctrl-C is given. So
these hold the two things that the time is made of: how long the main thread works before it raises,
and how long it sleeps. `benchmarks/interrupts.py` measures the time itself.
"""

import _thread
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import anabranch as ab
from anabranch.devices.threads import nap
from tests.stress import interrupted
from tests.stress.harness import amount, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads a thread's CPU clock")

BOUND = 0.1


@pytest.mark.parametrize("process", range(amount(1, 10)))
def test_ctrl_c_at_random_moments_arrives_and_the_next_run_works(process, rng):
    count = amount(80, 400)
    command = [sys.executable, "-m", interrupted.__name__, str(rng.getrandbits(32)), str(count)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(records) == count
    for record in records:
        assert record["cpu"] < BOUND / 2, record
        # A worker may have been past its check already.
        assert record["late_nodes"] <= interrupted.THREADS, record


@pytest.mark.parametrize("timeout", [None, 1e6])
def test_a_ctrl_c_that_does_not_wake_the_main_thread_is_noticed_within_the_bound(timeout):
    """So it is if it comes just before the thread sleeps, or is delivered to another."""
    assert nap(timeout) <= BOUND / 2
    never = ab.Future()

    def interrupt_without_a_signal():
        until(lambda: never.done_listeners)
        threading.Event().wait(0.01)
        _thread.interrupt_main()

    thread = threading.Thread(target=interrupt_without_a_signal)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            never.wait(timeout)
    finally:
        thread.join()
        signal.signal(signal.SIGINT, handler)
