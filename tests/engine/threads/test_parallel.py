"""Workers share the parts of one node."""

import math
import threading
import time

import pytest
from threadpoolctl import threadpool_info

import anabranch as ab
from anabranch.engine.kernels.attention import Attention
from anabranch.engine.threads import parallel
from anabranch.engine.threads.blas import budget
from anabranch.engine.threads.parallel import available_threads, parallel_for
from tests.engine.kernels.helpers import Builder, normal
from tests.rigs import TIMEOUT, until_quiet


def in_parallel(task, parts):
    parallel_for(task, parts, available_threads())


def blas_threads():
    return {found["num_threads"] for found in threadpool_info() if found["user_api"] == "blas"}


def test_idle_workers_take_parts_with_one_blas_thread_each(engine):
    everyone, seen, before = threading.Barrier(4, timeout=TIMEOUT), [], blas_threads()

    def part(index):
        seen.append((index, available_threads(), blas_threads()))
        everyone.wait()

    engine.submit(in_parallel, part, range(8)).result(TIMEOUT)
    assert sorted(seen) == [(index, 1, {1}) for index in range(8)]
    engine.close()
    assert blas_threads() == before


def test_the_blas_limit_holds_whichever_worker_sets_it(engine):
    everyone, turn, seen = threading.Barrier(4, timeout=TIMEOUT), threading.Lock(), []

    def look():
        everyone.wait()
        with turn:
            # Unless the budget sees all as idle for a moment, it has no limit to set.
            budget.adjust(4, -4)
            seen.append(blas_threads())
            budget.adjust(4, +4)
            seen.append(blas_threads())
        everyone.wait()

    before = blas_threads()
    ab.wait_all([engine.submit(look) for _ in range(4)], TIMEOUT)
    assert seen == [before, {1}] * 4


def test_the_caller_never_waits_for_a_busy_worker():
    release, done = threading.Event(), []
    with ab.Engine(threads=2) as engine:
        engine.submit(release.wait, TIMEOUT)
        engine.submit(in_parallel, done.append, range(5)).result(TIMEOUT)
        release.set()
    assert done == list(range(5))


def test_an_error_comes_once_the_other_parts_have_ended_and_no_more_begin():
    both, callers, ended = threading.Barrier(2, timeout=TIMEOUT), [], []

    def part(index):
        both.wait()
        if threading.current_thread() not in callers:
            raise KeyError(index)
        deadline = time.monotonic() + TIMEOUT
        while len(engine.work_scheduler.workers._unfinished) > 1:  # Until the helper has left.
            assert time.monotonic() < deadline
            time.sleep(0.001)
        ended.append(index)

    def node():
        callers.append(threading.current_thread())
        in_parallel(part, range(6))

    with ab.Engine(threads=2) as engine, pytest.raises(KeyError):
        engine.submit(node).result(TIMEOUT)
    assert len(ended) == 1 and not both.broken


def test_no_part_begins_after_a_cancel(logged):
    has_begun, is_cancelled, begun = threading.Event(), threading.Event(), []

    def part(index):
        begun.append(index)
        has_begun.set()
        assert is_cancelled.wait(TIMEOUT)

    with ab.Engine(threads=1) as engine:
        future = engine.submit(in_parallel, part, range(6))
        assert has_begun.wait(TIMEOUT) and future.cancel()
        is_cancelled.set()
        until_quiet(engine)
    assert begun == [0] and not logged()


def test_a_helper_sees_a_cancel_in_a_nested_loop(logged):
    both_have_begun, is_cancelled, begun = threading.Barrier(3), threading.Event(), []

    def part(index):
        begun.append(index)
        if index == 0:
            both_have_begun.wait(TIMEOUT)
            assert is_cancelled.wait(TIMEOUT)

    with ab.Engine(threads=2) as engine:
        future = engine.submit(parallel_for, lambda _: in_parallel(part, range(6)), range(2), 2)
        both_have_begun.wait(TIMEOUT)
        assert future.cancel()
        is_cancelled.set()
        until_quiet(engine)
    assert begun == [0, 0] and not logged()


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("length", [128, 1024])  # One block of scores, and several.
def test_attention_that_runs_alone_wakes_no_blas_thread_among_helpers(monkeypatch, is_warm, length):
    b = Builder()
    x = b.input(normal(1, 2, length, 32))
    graph = b.finish(b.scaled_dot_product_attention(x, x, x))
    seen, attend, before = set(), Attention._attend, blas_threads()
    monkeypatch.setattr(Attention, "_attend", lambda *a: seen.update(blas_threads()) or attend(*a))
    monkeypatch.setattr(
        parallel, "available_threads", lambda: 1
    )  # As when a helper's last job is still queued.
    monkeypatch.setattr(parallel, "_last_helped", math.inf if is_warm else -math.inf)
    with ab.Engine() as engine:
        engine.compile(graph, jit=False).submit(*b.inputs).result(TIMEOUT)
    assert seen == ({1} if is_warm else before)


def refuse_to_post(job):
    raise RuntimeError("can't start new thread")


def test_the_caller_does_all_parts_if_no_helper_can_be_started(engine, monkeypatch):
    def node():
        with monkeypatch.context() as patch:
            patch.setattr(engine.work_scheduler.workers, "post", refuse_to_post)
            parallel_for(done.append, range(5), 4)

    done = []
    engine.submit(node).result(TIMEOUT)
    assert done == list(range(5))


def test_any_thread_can_be_helped_and_sees_no_cancel_meanwhile(engine):
    everyone, workers = threading.Barrier(4, timeout=TIMEOUT), engine.work_scheduler.workers
    with parallel.helped_by(workers):
        in_parallel(lambda _: everyone.wait(), range(4))
    assert available_threads() == 1
    has_begun, is_cancelled, done = threading.Event(), threading.Event(), []

    def task():
        has_begun.set()
        assert is_cancelled.wait(TIMEOUT)
        with parallel.helped_by(workers):
            in_parallel(done.append, range(3))

    future = engine.submit(task)
    assert has_begun.wait(TIMEOUT) and future.cancel()
    is_cancelled.set()
    engine.close()
    assert sorted(done) == [0, 1, 2]
