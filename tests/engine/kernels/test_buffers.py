"""Idle buffers have one bound for the process, and are given back."""

import queue
import threading
import types
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.kernels import buffers
from anabranch.engine.kernels.buffers import Buffers, pool
from tests.rigs import TIMEOUT

SHAPE, BYTE = (1 << 18,), np.dtype("u1")


def memory_of(array):
    return weakref.ref(array.base.base.obj)


@pytest.fixture
def sweeps(monkeypatch):
    """The sweeps that have been asked for, which the test runs itself."""
    asked = []
    monkeypatch.setattr(buffers, "spawn", asked.append)
    return asked


def test_idle_buffers_have_one_bound_for_all_programs(engine, monkeypatch):
    x = np.ones((512, 512), "f4")
    monkeypatch.setattr(buffers, "_MAX_KEPT_BYTES", 3 * x.nbytes)
    pool.forget()
    programs = [engine.compile(ab.trace(lambda x: x * 2 + 1, x), jit=False) for _ in range(4)]
    results = [program(x) for program in programs for _ in range(3)]
    blocks = list(map(memory_of, results))
    assert all((result == 3).all() for result in results)
    engine.close()
    del results
    assert sum(block() is not None for block in blocks) <= 3


def test_buffers_are_given_back_after_a_quiet_spell_and_no_thread_stays(sweeps, monkeypatch):
    own, naps = Buffers(), []
    idle, busy, held = (own.empty((SHAPE[0] << n,), BYTE) for n in range(3))
    held[:] = 7
    blocks = [memory_of(array) for array in (idle, busy, held)]
    del idle, busy

    def nap(seconds):
        if threading.current_thread() is threading.main_thread():
            naps.append([block() is not None for block in blocks])
            if len(naps) == 1:
                assert memory_of(own.empty((SHAPE[0] << 1,), BYTE))() is blocks[1]()

    monkeypatch.setattr(buffers, "time", types.SimpleNamespace(sleep=nap))
    (sweep,) = sweeps
    sweep()
    assert naps == [[True, True, True], [False, True, True]]
    assert blocks[1]() is None and (held == 7).all()
    own.empty(SHAPE, BYTE)
    assert len(sweeps) == 2


def test_nothing_is_kept_if_no_thread_could_give_it_back(monkeypatch):
    def refuse(job):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(buffers, "spawn", refuse)
    own = Buffers()
    block = memory_of(own.empty(SHAPE, BYTE))
    assert block() is None


def test_idle_buffers_make_room_when_memory_runs_out(sweeps, monkeypatch):
    own, allocate = Buffers(), buffers.aligned_empty
    idle = memory_of(own.empty(SHAPE, BYTE))

    def allocate_if_room(*args):
        if idle() is not None:
            raise MemoryError
        return allocate(*args)

    monkeypatch.setattr(buffers, "aligned_empty", allocate_if_room)
    assert own.empty((1 << 20,), BYTE).size == 1 << 20


def test_two_threads_that_find_the_same_free_block_do_not_both_get_it(sweeps):
    own, both, got = Buffers(), threading.Barrier(2, timeout=TIMEOUT), queue.SimpleQueue()
    own.empty(SHAPE, BYTE)
    ((number, block, _),) = own._loans.values()
    own._loans[number] = number, block, lambda: (both.wait(), None)[1]
    for _ in range(2):
        threading.Thread(target=lambda: got.put(own.empty(SHAPE, BYTE))).start()
    assert not np.shares_memory(got.get(timeout=TIMEOUT), got.get(timeout=TIMEOUT))
