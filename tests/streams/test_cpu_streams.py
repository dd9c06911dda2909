"""Work follows the CPU stream of the thread that starts it, and no other thread's."""

import threading

import numpy as np
import pytest

import anabranch as ab
from tests.rigs import TIMEOUT


def test_a_job_on_the_default_stream_can_wait_for_a_task_that_transfers(engine):
    out, stream = [], ab.current_stream("cpu")

    def work():
        return ab.to_host(ab.to_device(np.ones(2), "sim:0")).sum()

    stream.submit(lambda: out.append(engine.submit(work).result(TIMEOUT)))
    stream.synchronize(TIMEOUT)
    assert out == [2]


def test_a_job_on_the_default_stream_can_wait_for_another_threads_array():
    out, stream, future = [], ab.current_stream("cpu"), ab.Future()
    stream.submit(lambda: out.append(future.result(TIMEOUT).sum()))
    threading.Thread(target=lambda: future.set_result(np.ones(2))).start()
    stream.synchronize(TIMEOUT)
    assert out == [2]


def test_a_callbacks_future_covers_what_it_queued_on_the_cpu_stream():
    x, parent, go = np.zeros(2), ab.Future(), threading.Event()

    def fill():
        go.wait(TIMEOUT)
        x.fill(5)

    ab.Stream("cpu").submit(int)
    child = parent.then(lambda _: ab.current_stream("cpu").submit(fill))
    parent.set_result(0)
    with pytest.raises(TimeoutError):
        child.result(0)
    go.set()
    child.result(TIMEOUT)
    assert x.tolist() == [5, 5]


def test_a_lazy_behind_a_busy_stream_blocks_no_reader():
    go = threading.Event()
    with ab.Stream("cpu") as stream:
        stream.submit(go.wait, TIMEOUT)
        lazy = ab.Lazy(go.is_set)
    with pytest.raises(TimeoutError):
        lazy.result(0)
    go.set()
    assert lazy.result(TIMEOUT) is True


def test_a_callback_behind_a_busy_stream_can_be_removed():
    go, future, calls = threading.Event(), ab.Future(), []
    with ab.Stream("cpu") as stream:
        stream.submit(go.wait, TIMEOUT)
        future.add_done_callback(calls.append)
        later = future.then(lambda _: None)
    future.set_result(1)
    assert future.remove_done_callback(calls.append) == 1
    go.set()
    later.result(TIMEOUT)
    assert calls == []


def test_close_waits_for_a_callback_behind_a_busy_stream():
    go, parent = threading.Event(), ab.Future()
    parent.set_result(0)
    with ab.Engine() as engine, ab.Stream("cpu") as stream:
        stream.submit(go.wait, TIMEOUT)
        child = parent.then(lambda _: 1, executor=engine)
        threading.Timer(0.05, go.set).start()
    assert child.result(TIMEOUT) == 1
