"""What only CUDA's own graphs can show. The replay suite that `sim` shares is elsewhere."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import lifetime
from anabranch.devices.capture import capture_for
from tests.engine.compiler.replay.helpers import WARM, X, branchy, chain, check, segments
from tests.rigs import TIMEOUT, until_quiet


def device_graphs(program):
    return list(segments(program)[0].cache.ready.values())


def compiled(rig, engine, function, *examples):
    graph = ab.trace(function, *examples)
    return engine.compile(graph, device=rig.device, capture=True, optimize=False)


def test_branches_have_no_edge_between_them(rig):
    with ab.Stream(rig.device) as stream:
        x = rig.full(1)
        with capture_for(stream.backend_stream) as capture:
            left, right = capture.add(lambda: x + 1), capture.add(lambda: x * 2)
            capture.add(lambda: -x, [left, right])
    edges = re.findall(r'"(\w+)" -> "(\w+)"', capture._graph.debug_dot_str())
    assert len(edges) == 2
    assert len({source for source, _ in edges}) == 2
    assert len({target for _, target in edges}) == 1


def test_a_replay_survives_heavy_allocation_and_an_emptied_pool(rig, cupy, engine):
    program = compiled(rig, engine, branchy, X)
    check(program, branchy, X)
    cupy.get_default_memory_pool().free_all_blocks()
    litter = ab.task(lambda: [rig.full(9, X.size) for _ in range(500)], device=rig.device)
    kept = ab.wait_all([engine.submit(litter) for _ in range(16)], TIMEOUT)
    check(program, branchy, X)
    assert device_graphs(program)
    cupy.cuda.Device().synchronize()
    assert all((cupy.stack(arrays) == 9).all() for arrays in kept)


def test_a_dropped_program_gives_its_memory_back(rig, cupy, engine):
    def used():
        until_quiet(engine)
        gc.collect()
        lifetime.release_held_memory()
        return cupy.get_default_memory_pool().used_bytes()

    before = used()
    program = compiled(rig, engine, branchy, X)
    check(program, branchy, X)
    assert used() >= before + sum(graph.nbytes for graph in device_graphs(program)) > before
    del program
    used()  # This lets go of the last run, which held the program.
    assert used() <= before


@pytest.mark.parametrize("function", [np.sort, np.argsort, np.cumsum, np.sum, np.var, np.argmax])
def test_kernels_from_thrust_and_cub(rig, engine, function):
    def around(x):
        return chain(function(chain(x), axis=1).astype(np.float32))

    program = compiled(rig, engine, around, X)
    check(program, around, X, calls=WARM + 2)
    assert device_graphs(program)


def test_no_fft_is_captured_when_the_plan_cache_is_off(rig, cupy):
    cache = cupy.fft.config.get_plan_cache()
    size = cache.get_size()
    cache.set_size(0)
    try:
        with ab.Stream(rig.device) as stream:
            x = rig.full(1)
            with (
                pytest.raises(ab.DeviceError, match="FFT"),
                capture_for(stream.backend_stream) as capture,
            ):
                capture.add(lambda: cupy.fft.fft(x))
    finally:
        cache.set_size(size)


def test_other_threads_use_the_gpu_during_a_capture(rig, engine):
    other = engine.compile(ab.trace(lambda x: chain(x) @ x, X), device=rig.device)
    capturing, finished = threading.Event(), threading.Event()

    def meanwhile():
        assert capturing.wait(TIMEOUT)
        try:
            check(other, lambda x: chain(x) @ x, X, calls=3)
        finally:
            finished.set()

    other(X)
    with ThreadPoolExecutor(1) as threads, ab.Stream(rig.device) as stream:
        rival, x = threads.submit(meanwhile), rig.full(1)
        with capture_for(stream.backend_stream) as capture:
            capture.add(lambda: x.__iadd__(1))
            capturing.set()
            assert finished.wait(TIMEOUT)
        rival.result()
        capture.launch()
        assert rig.read(x) == 2
