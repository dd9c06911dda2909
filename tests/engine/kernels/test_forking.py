"""A forked child has its collector and its kernels, whatever other threads were doing."""

import gc
import os
import subprocess
import sys
import textwrap

import pytest

from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.kernels.numba.kernel_cache import has_numba

PRELUDE = """
import faulthandler, gc, os, sys, threading, traceback

def in_a_child(check):
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(50, exit=True)
        try:
            check()
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script):
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_forked_child_has_the_collector_as_the_user_left_it():
    run("""
    from anabranch.engine.ir.bulk import collector_paused

    def compile():
        with collector_paused():
            both.wait(), both.wait()

    def check():
        assert gc.isenabled() == is_wanted

    for is_wanted in (True, False):
        gc.enable() if is_wanted else gc.disable()
        both, thread = threading.Barrier(2), threading.Thread(target=compile)
        thread.start(), both.wait()
        assert not gc.isenabled()
        in_a_child(check)
        both.wait(), thread.join(), check()
    """)


def test_compiling_and_running_on_the_cpu_import_nothing_whose_lock_a_fork_could_copy():
    run("""
    import numpy as np, anabranch as ab

    x, engine = np.ones((256, 256), "f4"), ab.Engine()
    graph = ab.trace(lambda y: np.tanh(y @ x) * 2 + 1, x)
    from anabranch.engine.late_imports import importing

    class Finder:
        def find_spec(name, *rest):
            lock = getattr(importing(), "_lock", importing())
            (guarded if lock._is_owned() else unguarded).append(name)

    guarded, unguarded = [], []
    sys.meta_path.insert(0, Finder)
    engine.compile(graph, jit=False).submit(x).result()
    assert guarded and not unguarded, unguarded
    """)


def test_a_pause_that_begins_as_another_ends_leaves_the_collector_on(monkeypatch):
    first, is_enabled = collector_paused(), gc.isenabled
    first.__enter__()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", lambda: (is_enabled(), first.__exit__(None, None, None))[0])
        with collector_paused():
            pass
    assert gc.isenabled()


@pytest.mark.skipif(not has_numba(), reason="needs the jit extra")
def test_a_forked_child_gets_its_kernels_at_whatever_stage_they_were():
    run("""
    import time, numpy as np, anabranch as ab
    from anabranch.engine.kernels.numba.part_queue import PartQueue
    from anabranch.engine.threads import parallel
    from anabranch.engine.kernels.numba import kernel_cache as module

    w, x = np.ones((256, 256), "f4") / 256, np.ones((512, 256), "f4")
    engine = ab.Engine(threads=2)
    program = engine.compile(ab.trace(lambda x: x @ w * 2 + 1, x))
    launched, post = [], PartQueue.post
    PartQueue.post = lambda *args: launched.append(1) or post(*args)

    def until_compiled():
        launched.clear()
        while not launched:
            assert np.allclose(program.submit(x).result(), 3)
            time.sleep(0.01)

    in_a_child(until_compiled)  # Nothing has been requested.

    parent, fill = os.getpid(), module._fill
    has_begun, may_end = threading.Event(), threading.Event()
    def slow_fill(handles):
        if os.getpid() == parent:
            has_begun.set(), may_end.wait()
        fill(handles)
    module._fill = slow_fill
    while not module.kernel_cache._callbacks:
        program(x)
    has_begun.wait()
    in_a_child(until_compiled)  # Kernels are under way, and the weights wait for them.

    may_end.set()
    until_compiled()
    for pollers in parallel.polling.values():
        pollers.leading.acquire()
    module._fill = None
    in_a_child(until_compiled)  # They have come.
    """)


def test_a_fork_waits_for_a_step_that_holds_locks():
    run("""
    from anabranch.engine.kernels.numba import building

    lock, is_inside, is_forking = threading.Lock(), threading.Event(), threading.Event()
    os.register_at_fork(before=is_forking.set)

    def load():
        with building.fork_held_off(), lock:
            is_inside.set(), is_forking.wait()

    def check():
        assert not lock.locked()
        thread = threading.Thread(target=load)
        thread.start(), thread.join()

    threading.Thread(target=load).start()
    is_inside.wait()
    in_a_child(check), check()
    """)
