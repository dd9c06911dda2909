"""`after` and `within`. No test waits on an upper bound of time: a timer is due, or an hour off."""

import gc
import math
import threading
import time
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.futures import timers
from tests.engine.runtime.kinds import Door, all_workers_busy, is_freed, on_every_loop, until
from tests.engine.runtime.test_process import output_of
from tests.futures.test_future import MyError, done, failed
from tests.rigs import TIMEOUT

HOUR = 3600


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timers, "clock", timers.Clock())
    return timers.clock


def test_a_timer_is_never_early():
    began = time.monotonic()
    assert ab.after(0.02, "late").result(TIMEOUT) == "late"
    assert time.monotonic() - began >= 0.02


@on_every_loop
def test_timers_and_limits_can_be_awaited(run):
    async def main():
        never = ab.Future()
        with pytest.raises(TimeoutError, match=r"within 0\.001 s"):
            await never.within(0.001)
        assert never.cancelled()
        return await ab.after(0.001), await ab.after(0, 2).within(HOUR)

    assert run(main) == (None, 2)


def test_timers_complete_in_the_order_of_their_deadlines(clock, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timers, "monotonic", lambda: now[0])
    waiting = {seconds: ab.after(seconds * HOUR) for seconds in (3, 1, 4, 2)}
    for hour in sorted(waiting):
        now[0] = hour * HOUR
        ab.after(0).result(TIMEOUT)
        assert {seconds for seconds in waiting if waiting[seconds].done()} == {*range(1, hour + 1)}


@pytest.mark.parametrize("seconds", [0, -1, -math.inf, np.float32(1e-3), np.int64(0)])
def test_any_real_number_will_do(seconds):
    assert ab.after(seconds, 1).result(TIMEOUT) == 1


@pytest.mark.parametrize("make", [ab.after, ab.Future().within, done(1).within])
def test_what_is_no_duration_is_refused(make):
    for seconds, error in [("1", TypeError), (None, TypeError), (math.nan, ValueError)]:
        with pytest.raises(error, match="expected a number of seconds"):
            make(seconds)


def test_one_that_never_comes_holds_up_no_other():
    never = ab.after(math.inf)
    ab.after(0.001).result(TIMEOUT)
    assert never.cancel()


def test_a_value_that_is_a_future_stays_one():
    inner = ab.Future()
    assert ab.after(0, inner).result(TIMEOUT) is inner


def test_a_hundred_thousand_timers_take_one_thread_and_leave_nothing():
    script = """
        from anabranch.futures.timers import clock
        pending = [ab.after(3600) for _ in range(100_000)]
        ab.after(0).result()
        print(threading.active_count())
        for timer in pending:
            timer.cancel()
        while len(clock._heap) + len(clock._new) > 1000:
            time.sleep(0.001)
    """
    assert output_of(script) == ["2"]


def test_a_cancelled_timer_is_freed_at_once():
    value = np.zeros(1)
    timer = ab.after(HOUR, value)
    ab.after(0).result(TIMEOUT)
    references = [weakref.ref(thing) for thing in (value, timer)]
    gc.disable()
    try:
        timer.cancel()
        del value, timer
        assert all(map(is_freed, references))
    finally:
        gc.enable()


def test_a_timer_that_nobody_keeps_still_calls_back():
    called = threading.Event()
    ab.after(0.005).add_done_callback(lambda _: called.set())
    gc.collect(0)
    assert called.wait(TIMEOUT)


def test_slow_callbacks_hold_up_neither_timers_nor_callbacks_nor_limits(clock, monkeypatch):
    offset, door = [0], Door()
    monkeypatch.setattr(timers, "monotonic", lambda: time.monotonic() + offset[0])
    slow = [ab.after(HOUR).then(door) for _ in range(20)]
    offset[0] = HOUR
    for _ in slow:
        door.await_caller()
    ab.after(0.001).result(TIMEOUT)
    assert ab.after(0.001, 1).then(ab.Future.value).result(TIMEOUT) == 1
    with pytest.raises(TimeoutError, match="within"):
        ab.Future().within(0.001).result(TIMEOUT)
    assert not any(child.done() for child in slow)
    door.open()
    ab.wait_all(slow, TIMEOUT)


def test_a_callback_may_wait_for_another_timer():
    chained = ab.after(0.001).then(lambda _: ab.after(0.001, 1).then(ab.Future.value).wait())
    assert chained.result(TIMEOUT) == 1


def test_the_clock_gives_its_thread_back_and_starts_again(clock):
    for _ in range(2):
        ab.after(0).result(TIMEOUT)
        until(lambda: not clock._has_thread)


def test_without_a_thread_a_timer_is_refused_and_the_next_one_works(clock, monkeypatch):
    def refuse(job):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
        patch.setattr(timers, "spawn", refuse)
        ab.after(0)
    assert ab.after(0, 1).result(TIMEOUT) == 1


def test_timers_stay_behind_at_a_fork_and_do_not_hold_up_the_exit():
    script = """
        timer = ab.after(3600)
        child = timer.then(lambda _: print("called"))
        limited = ab.Future().within(3600)
        if not os.fork():
            print(*[type(future.exception()).__name__ for future in (timer, child, limited)])
            print(ab.after(0.001, "works").result(), flush=True)
            os._exit(0)
        os.wait()
        print(timer.done(), ab.after(0.001, "works").result())
    """
    assert output_of(script) == [*["BrokenPromise"] * 3, "works", "False", "works"]


def test_within_takes_the_outcome_and_frees_its_timer():
    error = MyError()
    assert done(1).within(0).value() == 1
    assert failed(error).within(0).exception() is error
    for complete, outcome in [(ab.Future.set_result, 1), (ab.Future.set_exception, error)]:
        original = ab.Future()
        limited = original.within(HOUR)
        (timer,) = limited.awaited()
        complete(original, outcome)
        assert (limited.exception() or limited.value()) is outcome
        assert timer.cancelled()


def test_cancelling_the_limit_leaves_the_original_and_the_reverse_fails_it():
    original = ab.Future()
    limited = original.within(HOUR)
    (timer,) = limited.awaited()
    limited.cancel()
    assert (timer.cancelled(), original.done(), original.done_listeners) == (True, False, {})
    limited = original.within(HOUR)
    original.cancel()
    assert isinstance(limited.exception(), ab.FutureCancelled)


def test_a_timeout_keeps_a_queued_task_from_running(engine):
    calls = []
    with all_workers_busy(engine), pytest.raises(TimeoutError, match="within"):
        engine.submit(calls.append, 1).within(0.001).result(TIMEOUT)
    engine.close()
    assert not calls


def test_a_slow_callback_of_the_original_does_not_delay_the_timeout():
    door, original = Door(), ab.Future()
    child = original.then(door)
    with pytest.raises(TimeoutError, match="within"):
        original.within(0.001).result(TIMEOUT)
    door.await_caller()
    door.open()
    assert child.result(TIMEOUT) is original


def test_the_limit_covers_a_lazy_that_it_starts():
    ended = threading.Event()
    lazy = ab.Lazy(ended.wait, TIMEOUT)
    lazy.add_done_callback(lambda _: ended.set())
    with pytest.raises(TimeoutError, match="within"):
        lazy.within(0.001).result(TIMEOUT)


def test_a_task_that_waits_for_a_limit_on_itself_is_refused(engine):
    own = ab.Future()
    job = engine.submit(lambda: own.wait().within(HOUR).wait())
    own.set_result(job)
    with pytest.raises(RuntimeError, match="its own future"):
        job.result(TIMEOUT)


@pytest.mark.parametrize("way", ["after", "within"])
def test_device_events_are_forwarded(rig, way):
    producer, array, original = ab.Stream(rig.device), rig.full(0), ab.Future()
    ab.current_stream(rig.device).synchronize()
    with rig.stall(producer):
        with producer:
            array += 1
            future = ab.after(0, array) if way == "after" else original.within(HOUR)
            original.set_result(array)
        doubled = future.then(lambda parent: parent.value() * 2).wait(TIMEOUT)
        assert not future.device_completion().done()
    assert rig.read(doubled) == 2


def test_after_a_timeout_the_reader_follows_the_kernels_that_were_queued(rig, engine):
    array, door = rig.full(0), Door()

    def write(array):
        rig.lag()
        array += 1
        door()

    job = engine.submit(write, array)
    door.await_caller()
    with pytest.raises(TimeoutError, match="within"):
        job.within(0).result(TIMEOUT)
    assert rig.read(array) == 1
    door.open()


def on_device(rig, stream):
    future = ab.Future()
    with stream:
        future.set_result(rig.full(0) + 1)
    return future


LIMITED = {
    "itself": lambda future: future,
    "again": lambda future: future.within(HOUR),
    "gathered": lambda future: ab.gather([ab.gather([future, done(1)]), done(1)]),
    "any": lambda future: ab.collect_any([future]),
    "returned": lambda future: done(1).then_async(lambda _: future),
    "adapted": lambda future: future.to_concurrent(),
}


@pytest.mark.parametrize("link", LIMITED.values(), ids=LIMITED)
@pytest.mark.parametrize("is_queued", [False, True])
def test_the_limit_holds_for_whoever_waits_for_the_device(rig, link, is_queued, clock, monkeypatch):
    offset, stream, original = [0], ab.Stream(rig.device), ab.Future()
    monkeypatch.setattr(timers, "monotonic", lambda: time.monotonic() + offset[0])
    with rig.stall(stream):
        queued = on_device(rig, stream)
        limited = (queued if is_queued else original.then_async(lambda _: queued)).within(HOUR / 2)
        original.set_result(None)
        assert limited.done()
        last, offset[0] = link(limited), HOUR / 2
        clock._wakes.put(None)
        with pytest.raises(TimeoutError, match="device work did not finish within 1800 s"):
            last.result(TIMEOUT)
    assert rig.read(queued.result(TIMEOUT)) == 1
    with pytest.raises(TimeoutError, match="within"):
        limited.result(TIMEOUT)


@on_every_loop
def test_a_device_that_is_late_fails_an_await_and_loses_a_race(rig, run):
    async def main():
        with pytest.raises(TimeoutError, match="within"):
            await late
        with pytest.raises(ExceptionGroup) as caught:
            await ab.first_success([late])
        return caught.value.exceptions[0], *await ab.gather([late, done(1)], return_exceptions=True)

    with rig.stall(stream := ab.Stream(rig.device)):
        late = on_device(rig, stream).within(0.001)
        assert list(map(type, run(main))) == [TimeoutError, TimeoutError, int]


def test_a_device_that_is_in_time_frees_the_timer(rig, clock):
    with rig.stall(stream := ab.Stream(rig.device)):
        queued = on_device(rig, stream)
        limited = queued.within(HOUR)
    assert rig.read(limited.result(TIMEOUT)) == rig.read(queued.within(0).result(TIMEOUT)) == 1
    assert not any(entry[2] for entry in [*clock._new, *clock._heap])
