"""Kernels are compiled in the background by another process, and kept on disk."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels.numba import kernel_cache as module
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
from tests.engine.kernels.helpers import assert_same, compiled_calls, normal, warm_up
from tests.rigs import TIMEOUT


def function(x):
    return x * x + 1.25


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """An empty cache, and a list that gains an item for each compiling process."""
    kernel_cache.finish()
    monkeypatch.setenv("ANABRANCH_CACHE", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "_handles", {})
    started, build = [], module._build
    monkeypatch.setattr(module, "_build", lambda *args: started.append(args) or build(*args))
    return started


def runs_compiled(engine):
    """As a new process would find it."""
    kernel_cache._handles.clear()
    x = normal(1 << 20)
    program = engine.compile(ab.trace(function, x))
    warm_up(program, x)
    with compiled_calls() as calls:
        assert_same(program(x), function(x))
    return bool(calls)


def test_a_kernel_is_built_once_and_again_if_its_file_is_damaged(builds, tmp_path):
    with ab.Engine(threads=1) as engine:  # A loop that is shared needs a second kernel.
        assert runs_compiled(engine) and runs_compiled(engine) and len(builds) == 1
        (path,) = (tmp_path / "kernels").iterdir()
        path.write_bytes(path.read_bytes()[:-50])
        assert runs_compiled(engine) and len(builds) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(engine, builds, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANABRANCH_CACHE", str(tmp_path / "file"))
    assert runs_compiled(engine)


def test_answers_do_not_wait_for_the_compiler_and_outlive_its_failure(
    engine, builds, monkeypatch, logged
):
    has_begun, may_fail = threading.Event(), threading.Event()

    def stuck(handles, disk):
        has_begun.set()
        assert may_fail.wait(TIMEOUT)
        raise OSError("no such interpreter")

    monkeypatch.setattr(module, "_build", stuck)
    warnings = []
    monkeypatch.setattr(module.log, "warning", lambda *args: warnings.append(args))
    x = normal(1 << 20)
    program = engine.compile(ab.trace(function, x))
    assert_same(program(x), function(x))
    assert has_begun.wait(TIMEOUT)
    assert_same(program(x), function(x))
    may_fail.set()
    warm_up(program, x)
    assert len(warnings) == 1 and "no such interpreter" in warnings[0][1]


def test_light_use_and_jit_false_compile_nothing(engine, builds):
    x = normal(1 << 15)
    engine.compile(ab.trace(function, x))(x)
    large = normal(1 << 21)
    engine.compile(ab.trace(function, large), jit=False)(large)
    assert [handle.is_requested for handle in kernel_cache._handles.values()] == [False]


def test_a_kernel_releases_the_gil(engine):
    """With no switch ever forced, another thread can see a result half written only then."""
    x, out = np.ones(1 << 22, np.float32), np.zeros(1 << 22, np.float32)
    program = engine.compile(ab.trace(function, x))
    warm_up(program, x)
    (node,) = program.compiled.graph.find_nodes("fused.Loop")
    kernel, seen = node.attributes["0"], threading.Event()

    def compute():
        for _ in range(2000):
            x[0] = x[-1] = 3 - x[0]
            kernel(x, out=out)
            if seen.is_set():
                return

    thread, interval = threading.Thread(target=compute), sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        thread.start()
        while thread.is_alive():
            if out[0] != out[-1]:
                seen.set()
            thread.join(1e-4)
    finally:
        sys.setswitchinterval(interval)
    assert seen.is_set()


@pytest.mark.parametrize("has_numba", [True, False])
def test_the_serving_process_never_imports_numba(has_numba):
    script = f"""
import sys, numpy as np
if not {has_numba}:
    sys.modules["numba"] = sys.modules["llvmlite"] = None
import anabranch as ab
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
x = np.ones(1 << 20, "f4")
with ab.Engine() as engine:
    program = engine.compile(ab.trace(lambda x: x * x + 1.25, x))
    program(x), kernel_cache.finish()
    assert (program(x) == 2.25).all() and not sys.modules.get("numba")
    assert any(handle.function for handle in kernel_cache._handles.values()) == {has_numba}
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_frozen_application_loads_cached_kernels_and_builds_none(engine, builds, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert not runs_compiled(engine)
    sys.frozen = False
    assert runs_compiled(engine)
    sys.frozen = True
    assert runs_compiled(engine)


def test_runs_go_on_while_no_background_thread_can_start_and_the_work_is_not_lost(
    engine, monkeypatch
):
    def refuse(job):
        raise RuntimeError("can't start new thread")

    kernel_cache.finish()
    x, weights = normal(8, 300), normal(300, 300).T
    program = engine.compile(ab.trace(lambda x: x @ weights, x), jit=False)
    monkeypatch.setattr(module, "spawn", refuse)
    for _ in range(5):
        assert_same(program(x), x @ weights)
    assert len(kernel_cache._callbacks) == 1
    monkeypatch.setattr(module, "spawn", lambda job: job())
    assert_same(program(x), x @ weights)
    assert not kernel_cache._callbacks
