"""What only CuPy and CUDA can show. The suites that it shares with the simulator are elsewhere."""

import asyncio
import contextlib
import gc
import sys
import threading
import time

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices import lifetime
from anabranch.devices.device import backend_of
from anabranch.devices.transfer import _pack
from tests.gpu.processes import run_script
from tests.rigs import SIZE, TIMEOUT, gpus, queued, until_quiet


def test_a_gpu_that_is_not_there_is_named_with_the_count():
    with pytest.raises(ab.DeviceError, match=f"no cuda:99: {len(gpus())} GPU"):
        ab.Stream("cuda:99")


def test_cupys_current_stream_is_ours(rig, cupy):
    with ab.Stream(rig.device) as ours:
        assert cupy.cuda.get_current_stream() is ours.native
        assert ours.native.is_non_blocking
        with cupy.cuda.Stream() as theirs:
            assert ab.current_stream().native is theirs
    assert ab.current_stream(rig.device).native.ptr == 0


def test_a_callback_does_not_undo_stream_use(rig, cupy):
    stream, future = cupy.cuda.Stream(), ab.Future()
    stream.use()
    try:
        child = future.then(lambda parent: parent.value() + 1)
        future.set_result(rig.full(1))
        assert ab.to_host(child.wait()[::2])[0] == 2
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("recorded", [False, True])
def test_the_pool_reuses_a_block_under_a_reader_unless_it_is_recorded(rig, recorded):
    producer, consumer = ab.Stream(rig.device), ab.Stream(rig.device)
    with producer:
        array = rig.full(1)
    consumer.wait(producer.record())
    with rig.stall(consumer):
        with consumer:
            copy = array.copy()
        if recorded:
            ab.record_stream(array, consumer)
        del array
        lifetime._loans.collect()
        producer.submit(lambda: [rig.full(9) for _ in range(8)])
    with consumer:
        assert rig.read(copy) == (1 if recorded else 9)


def test_held_memory_goes_back_to_the_pool(rig, cupy, engine):
    program = engine.compile(ab.trace(lambda x: (x + 1, x * 2), np.ones(SIZE)), device=rig.device)
    gc.collect()
    lifetime.release_held_memory()
    before = cupy.get_default_memory_pool().used_bytes()
    for _ in range(200):
        program(np.ones(SIZE))
    until_quiet(engine)
    lifetime.release_held_memory()
    assert cupy.get_default_memory_pool().used_bytes() <= before


def test_out_of_memory_releases_what_is_held_and_retries(rig, cupy, engine):
    pool, size = cupy.get_default_memory_pool(), 1 << 26
    lifetime.release_held_memory()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 6 * size)
    try:
        reader, array = ab.Stream(rig.device), cupy.empty(size, np.float32)
        reader.submit(rig.spin, 0.5)
        ab.record_stream(array, reader)
        del array
        allocate = ab.task(lambda: cupy.empty(size, np.float32), device=rig.device)
        kept = engine.submit(allocate).result(TIMEOUT)
        with pytest.raises(MemoryError):
            engine.submit(allocate).result(TIMEOUT)
        assert kept.size == size
    finally:
        pool.set_limit(0)


def test_same_shaped_ffts_on_two_streams_of_one_thread_share_no_plan(rig, cupy):
    length = 10_007 if "cuda_standin" in sys.modules else 1_000_003  # A GPU's must overlap.
    signals = np.random.default_rng(0).standard_normal((8, length)).astype(np.complex64)
    plans, all_queued = {}, ab.Future()

    def transform(signal):
        spectrum = cupy.fft.fft(signal)
        for _, node in cupy.fft.config.get_plan_cache():
            # The pool's streams keep the plans of earlier tests.
            if getattr(node.plan, "nx", None) == signal.size:
                plans.setdefault(node.plan, set()).add(ab.current_stream())
        return spectrum

    graph = ab.Graph()
    on_gpu = ab.task(transform, device=rig.device)
    graph.output(*(graph.call(on_gpu, signal) for signal in signals))
    with ab.Engine(threads=1) as engine:
        program = engine.compile(graph)
        program()
        made = len(plans)
        with rig.stall():  # So that all eight start together.
            all_queued = program.submit()
            queued(all_queued)
        spectra = ab.to_host(all_queued.result(TIMEOUT))
    np.testing.assert_allclose(spectra, np.fft.fft(signals), atol=0.05)
    assert [len(streams) for streams in plans.values()] == [1] * len(plans)
    assert made == len(plans) == 8  # The second run found them cached.


def test_a_users_cuda_graph_replays_rightly_after_heavy_unrelated_work(rig, cupy, engine):
    stream, x, y = ab.Stream(rig.device), rig.full(1), rig.full(0)
    cupy.add(x, x, out=y)
    cupy.cuda.Device(0).synchronize()
    program = engine.compile(ab.trace(lambda a: a * 2 + 1, np.ones(SIZE, "f4")), device=rig.device)
    result = program(x)
    with stream:
        stream.native.begin_capture()
        cupy.add(x, x, out=y)
        del result  # Our reaper looks at every user stream now, and must not spoil the capture.
        lifetime._loans.collect()
        replay = stream.native.end_capture()
    ab.gather([program.submit(np.ones(SIZE, "f4")) for _ in range(300)]).result(TIMEOUT)
    with stream:
        x += 1
        replay.launch()
        assert rig.read(y) == 4


def test_batched_bfloat16_products(rig, engine):
    import ml_dtypes

    a, b = np.random.default_rng(0).integers(-3, 4, (2, 3, 8, 8)).astype(ml_dtypes.bfloat16)
    graph = ab.Graph()
    graph.output(graph.call("torch.ops.aten.bmm.default", graph.input("a"), graph.input("b")))
    product = ab.to_host(engine.compile(graph, device=rig.device)(a, b))
    assert product.dtype == ml_dtypes.bfloat16
    assert np.array_equal(product.astype("f4"), a.astype("f4") @ b.astype("f4"))


def test_transfers_use_pinned_memory(rig, cupy, engine):
    program = engine.compile(ab.trace(np.negative, np.ones(SIZE)), device=0, output_device="cpu")
    host = program(np.ones(SIZE))
    attributes = cupy.cuda.runtime.pointerGetAttributes(host.ctypes.data)
    assert attributes.type == cupy.cuda.runtime.memoryTypeHost
    assert host[0] == -1


def test_a_users_own_download_completes_only_once_it_is_written(rig, engine):
    import cupyx

    pinned = cupyx.zeros_pinned(SIZE, np.float32)

    @ab.task(device=rig.device)
    def download(array):
        rig.spin(0.2)
        return array.get(out=pinned, blocking=False)

    assert engine.submit(download, np.ones(SIZE, "f4")).then(lambda f: f.value()[-1]).wait() == 1


def test_the_steps_of_a_copy_between_gpus_also_work_within_one(rig, cupy):
    with ab.Stream(rig.device) as stream:
        rig.lag()
        strided = cupy.arange(10)[::2]
        packed = _pack(strided, rig.device, stream.backend_stream)
        copy = backend_of(rig.device).copy_across(packed, rig.device)
        assert ab.to_host(copy).tolist() == [0, 2, 4, 6, 8]


def test_an_early_event_is_not_stuck_behind_a_later_one_on_its_stream(rig):
    stream = ab.Stream(rig.device)
    with contextlib.ExitStack() as first_stall:
        first_stall.enter_context(rig.stall(stream))
        early = stream.record()
        with rig.stall(stream):
            late = stream.record()
            with pytest.raises(TimeoutError):
                late.synchronize(0.05)
            first_stall.close()
            early.synchronize(TIMEOUT)
            assert not late.query()


def test_a_busy_stream_has_one_waiter_however_many_events(rig):
    stream, fired = ab.Stream(rig.device), []
    with rig.stall(stream):
        before = threading.active_count()
        events = [stream.record() for _ in range(200)]
        for index, event in enumerate(events):
            event.notify(lambda error, index=index: fired.append(index))
        assert threading.active_count() <= before + 1
        last = threading.Event()
        stream.record().notify(lambda error: last.set())
    assert last.wait(TIMEOUT)
    assert fired == list(range(200))


async def test_awaiting_a_long_kernel_burns_no_core(rig, engine):
    with rig.stall():
        future = engine.submit(ab.task(lambda: rig.spin(0), device=rig.device))
        waiter, start = asyncio.ensure_future(future), time.process_time()
        for _ in range(50):
            await asyncio.wait([waiter], timeout=0.02)
        assert not waiter.done()
        assert time.process_time() - start < 0.5
    await waiter


def test_branches_overlap_on_the_device(rig, engine):
    starts = []

    def begin_and_stall():
        starts.append(ab.current_stream().record())
        stalls.enter_context(rig.stall(ab.current_stream()))

    graph = ab.Graph()
    graph.output(graph.call(begin_and_stall), graph.call(begin_and_stall))
    with contextlib.ExitStack() as stalls:
        queued(run := engine.compile(graph, device=rig.device).submit())
        assert len(starts) == 2
        for start in starts:  # Neither branch can end, so each has begun beside the other.
            start.synchronize(TIMEOUT)
    run.result(TIMEOUT)


def test_a_torch_tensor_goes_in_by_dlpack_after_its_stream(rig, engine):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    program = engine.compile(ab.trace(lambda x: x * 2, np.ones(SIZE, "f4")), device=rig.device)
    tensor = torch.zeros(SIZE, device="cuda") + 0
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        future = program.submit(tensor + 1)
    assert rig.read(future.result(TIMEOUT)) == 2


FAULT = """
import os, cupy, numpy as np, anabranch as ab
crash = cupy.RawKernel('''extern "C" __global__ void crash(int* p) {
    for (long long end = clock64() + 1000000000; clock64() < end;) {}
    *p = 1;
}''', "crash")
with ab.Engine() as engine:
    program = engine.compile(ab.trace(np.negative, np.ones(4)), device="cuda:0")
    program(np.ones(4))
    culprit = engine.submit(ab.task(lambda: crash((1,), (1,), (np.uint64(8),)), device="cuda:0"))
    futures = [
        culprit,
        engine.submit(ab.task(lambda _: None, device="cuda:0"), culprit),
        ab.Future(devices=["cuda:0"]),
        program.submit(ab.Future()),
        engine.submit(ab.task(abs, device="cuda:0"), ab.Future()),
    ]
    for future in futures:
        try:
            future.result(30)
        except ab.DeviceError as error:
            print("cuda:0 has failed" in str(error))
    try:
        program(np.ones(4))
    except RuntimeError:
        print("refused")
    print(engine.submit(abs, -1).result(30))
"""


def test_a_fault_reaches_every_pending_future_and_spares_the_cpu():
    assert run_script(FAULT) == ["True"] * 5 + ["refused", "1"]


PER_THREAD = """
import sys, cupy, anabranch as ab
x = cupy.ones(1 << (16 if "cuda_standin" in sys.modules else 24))
for _ in range(50):
    x += 1
with ab.Engine() as engine:
    for _ in range(20):
        y = engine.submit(lambda a: a + 1, x).wait() + 1
print(float(y[-1]))
"""


def test_per_thread_default_streams():
    assert run_script(PER_THREAD, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1") == ["53.0"]


def test_no_visible_gpu_is_reported_as_such():
    script = "import anabranch as ab\ntry: ab.Stream(0)\nexcept ab.DeviceError as e: print(e)"
    assert "0 GPU(s) are visible" in " ".join(run_script(script, CUDA_VISIBLE_DEVICES=""))
