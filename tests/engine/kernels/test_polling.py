"""Workers take the parts of a launch. Python callbacks stand in for the kernels."""

import ctypes
import threading

import pytest

import anabranch as ab
from anabranch.engine.kernels.numba import part_queue
from anabranch.engine.kernels.numba.call_lists import (
    FIRST_ROW,
    SCRATCH,
    CallList,
    KernelCall,
    Piece,
    given,
)
from anabranch.engine.kernels.numba.kernel_cache import KernelHandle, has_numba, kernel_cache
from anabranch.engine.kernels.numba.polling import run_launch
from anabranch.engine.threads import parallel
from tests.engine.threads.test_parallel import blas_threads, refuse_to_post
from tests.rigs import TIMEOUT, until_quiet

pytestmark = pytest.mark.skipif(not has_numba(), reason="needs the jit extra")
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


def launch_of(part, phases, threads, seconds=1e-3):
    """A function that calls `part(index, scratch)`, for each list of indices in turn."""
    kernel = KERNEL(lambda table: (part(table[0], table[1]), 0)[1])
    handle = KernelHandle(None, kernel, ctypes.cast(kernel, ctypes.c_void_p).value)
    calls = CallList([KernelCall(handle, [FIRST_ROW * 2 + given(0) + 3, SCRATCH])])
    if not calls.is_ready(1):
        kernel_cache.finish()
    assert calls.is_ready(1)
    pieces = [(range(1), [Piece(index, 1) for index in phase]) for phase in phases]
    launch = calls.launch(pieces, threads, 50, seconds)
    return lambda: run_launch(launch, [-3])


@pytest.fixture
def two_workers(monkeypatch):
    """Whose helper would poll for good."""
    monkeypatch.setattr(part_queue, "_POLL_NANOSECONDS", 10**15)
    with ab.Engine(threads=2) as engine:
        yield engine
        engine.submit(int).result(TIMEOUT)


@pytest.mark.parametrize("is_profiled", [False, True])
def test_each_thread_has_its_own_scratch_memory_and_phases_take_turns(engine, is_profiled):
    everyone, events = threading.Barrier(4, timeout=TIMEOUT), []

    def part(index, scratch):
        events.append((index // 8, scratch))
        everyone.wait()
        events.append((index // 8, scratch))

    run = launch_of(part, [range(4), range(4, 8), range(8, 12)], 4)
    if is_profiled:
        with engine.profile():
            engine.submit(run).result(TIMEOUT)
    else:
        engine.submit(run).result(TIMEOUT)
    assert [phase for phase, _ in events] == [0] * 8 + [1] * 8 + [2] * 8 and not everyone.broken
    places = sorted({scratch for _, scratch in events})
    assert places == [places[0] + 64 * slot for slot in range(4)] and not places[0] % 64


def test_a_phase_waits_for_the_slowest_part_of_the_last(engine):

    ended = []
    phases = [range(start, start + 3) for start in range(0, 900, 3)]
    engine.submit(launch_of(lambda index, _: ended.append(index // 6), phases, 4)).result(TIMEOUT)
    assert ended == [phase for phase in range(300) for _ in range(3)]


def test_a_helper_stays_for_the_next_launch_and_leaves_blas_its_threads(two_workers, monkeypatch):
    both, workers, posted = (
        threading.Barrier(2, timeout=TIMEOUT),
        two_workers.work_scheduler.workers,
        [],
    )
    run, post = launch_of(lambda *_: both.wait(), [range(2)], 2), workers.post

    def lead():
        alone = blas_threads()
        with monkeypatch.context() as patch:
            patch.setattr(workers, "post", lambda job: posted.append(job) or post(job))
            for _ in range(5):
                run()
        return len(posted), parallel.available_threads(), blas_threads() == alone

    assert two_workers.submit(lead).result(TIMEOUT) == (1, 2, True) and not both.broken


def test_a_polling_helper_keeps_no_other_work_waiting(two_workers):
    both, has_run = threading.Barrier(2, timeout=TIMEOUT), threading.Event()
    run = launch_of(lambda *_: both.wait(), [range(2)], 2)

    def lead():
        run()
        two_workers.submit(has_run.set)
        return has_run.wait(TIMEOUT)

    assert two_workers.submit(lead).result(TIMEOUT) and not both.broken


def test_a_helper_leaves_once_launches_stop_coming(engine):
    both = threading.Barrier(2, timeout=TIMEOUT)
    engine.submit(launch_of(lambda *_: both.wait(), [range(2)], 2)).result(TIMEOUT)
    until_quiet(engine)
    assert not both.broken and not parallel.polling[engine.work_scheduler.workers].idle()


def test_the_leader_never_waits_for_a_busy_worker():
    release, done = threading.Event(), []
    run = launch_of(lambda index, _: done.append(index), [range(3), range(3, 5)], 2)
    with ab.Engine(threads=2) as engine:
        engine.submit(release.wait, TIMEOUT)
        engine.submit(run).result(TIMEOUT)
        release.set()
    assert done == [0, 2, 4, 6, 8]


def test_a_second_leader_gets_helpers_too(engine):
    everyone = threading.Barrier(4, timeout=TIMEOUT)
    run = launch_of(lambda *_: everyone.wait(), [range(2)], 2)
    ab.collect_all([engine.submit(run), engine.submit(run)]).result(TIMEOUT)
    assert not everyone.broken


@pytest.mark.parametrize("threads", [1, 2])
def test_no_part_of_a_long_launch_begins_after_a_cancel_and_the_next_launch_is_whole(
    logged, threads
):
    has_begun, is_cancelled, begun = threading.Event(), threading.Event(), []

    def part(index, _):
        begun.append(index)
        has_begun.set()
        assert is_cancelled.wait(TIMEOUT)

    run = launch_of(part, [range(6)], threads, seconds=60)
    with ab.Engine(threads=1) as engine:
        future = engine.submit(run)
        assert has_begun.wait(TIMEOUT) and future.cancel()
        is_cancelled.set()
        engine.submit(run).result(TIMEOUT)
    assert begun == [0, 0, 2, 4, 6, 8, 10] and not logged()


def test_a_slot_whose_helper_could_not_be_started_is_offered_again(engine, monkeypatch):
    both, done = threading.Barrier(2, timeout=TIMEOUT), []
    alone = launch_of(lambda index, _: done.append(index), [range(2)], 2)
    together = launch_of(lambda *_: both.wait(), [range(2)], 2)

    def lead():
        with monkeypatch.context() as patch:
            patch.setattr(engine.work_scheduler.workers, "post", refuse_to_post)
            alone()
        together()

    engine.submit(lead).result(TIMEOUT)
    assert done == [0, 2] and not both.broken
