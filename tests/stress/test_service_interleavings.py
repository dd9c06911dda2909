"""Timers, hedging, groups, priorities and limits, with every thread under the test's control."""

import contextlib
from functools import partial

import pytest

import anabranch as ab
from anabranch.futures.lowlevel import end_callbacks, late_failures
from tests.stress.explorer import controlled_engine, explore, hide_devices, sample
from tests.stress.harness import FORM, Injected, amount, single
from tests.stress.points import our_points

SCENARIOS, WITHOUT_AN_ENGINE = [], []
HOUR = 3600


def scenario(function):
    SCENARIOS.append(function)
    WITHOUT_AN_ENGINE.append(function)
    return function


def on_an_engine(threads, **options):
    def register(function):
        def play(race):
            engine, before = controlled_engine(threads, **options), {*end_callbacks, *late_failures}
            function(race, engine)
            race(engine.close)
            assert not engine.work_scheduler.pending
            assert before >= {*end_callbacks, *late_failures}
            counts = engine.statistics()
            assert (counts.queued, counts.running, counts.bytes_held) == (0, 0, 0)

        play.__name__ = function.__name__
        SCENARIOS.append(play)
        return function

    return register


def outcome(future):
    try:
        return future.wait()
    except (Injected, ab.Error, TimeoutError, ExceptionGroup) as error:
        return type(error)


def throw():
    raise Injected


@scenario
def two_threads_start_the_clock(race):
    assert race(lambda: ab.after(0.5, 1).wait(), lambda: ab.after(0, 2).wait()) == [1, 2]
    assert race.all_threads_have_ended()


@scenario
def a_timer_goes_ahead_of_one_that_the_clock_sleeps_on(race):
    (distant,) = race(partial(ab.after, HOUR))
    assert race(lambda: ab.after(0, 1).then(ab.Future.value).wait(), distant.cancel) == [1, True]
    assert race.all_threads_have_ended()


@scenario
def a_timer_is_cancelled_as_it_comes(race):
    def use():
        timer = ab.after(0, 1)
        timer.add_done_callback(calls.append)
        return timer.cancel(), outcome(timer)

    calls = []
    assert race(use)[0] in [(True, ab.FutureCancelled), (False, 1)]
    assert len(calls) == 1


@scenario
def a_limit_runs_out_as_the_value_comes(race):
    original = ab.Future()
    child = original.then(outcome)
    seen, _ = race(
        lambda: (outcome(original.within(0)), original.cancelled()), partial(original.set_result, 1)
    )
    assert (*seen, child.value()) in [(1, False, 1), (TimeoutError, True, ab.FutureCancelled)]
    assert not original.done_listeners


@scenario
def the_last_two_rivals_fail(race):
    rivals = [ab.Future(), ab.Future()]
    first = ab.first_success(rivals)
    race(*[partial(rival.set_exception, Injected()) for rival in rivals])
    assert len(first.exception().exceptions) == 2


@scenario
def a_rival_fails_as_another_succeeds(race):
    loser, winner = ab.Future(), ab.Future()
    seen, *_ = race(
        lambda: ab.first_success([loser, winner]).wait(),
        lambda: (loser.set_exception(Injected()), winner.set_result(1)),
    )
    assert (seen, loser.done_listeners, winner.done_listeners) == (1, {}, {})


@on_an_engine(threads=1)
def a_group_outlasts_a_task_that_it_cancels(race, engine):
    def block():
        with engine.group() as group:
            group.submit(lambda: (calls.append("in"), ab.stop_requested(), calls.append("out")))
            group.cancel()
        return calls.copy()

    calls = []
    assert race(block)[0] == calls


@on_an_engine(threads=1)
def a_group_outlasts_a_callback_a_lazy_and_a_run(race, engine):
    def work(_):
        calls.append(ab.stop_requested())
        calls.append(ab.stop_requested())

    def block():
        with engine.group() as group:
            group.add(child)
            group.add(program.submit(1))
            lazy.cancel()
            group.add(lazy)
            group.cancel()
        return calls.copy()

    calls, head, program = [], ab.Future(), engine.compile(single(work))
    child, lazy = head.then(work), ab.Lazy(work, 1)
    assert race(block, partial(head.set_result, 1), partial(outcome, lazy))[0] == calls


@on_an_engine(threads=1)
def a_member_fails_as_the_block_asks_for_it(race, engine):
    def block():
        with engine.group() as group:
            other = group.add(ab.Future())
            seen = outcome(group.submit(throw))
            other.set_result(1)
        return seen, other.value()

    assert race(block) == [(Injected, 1)]


@on_an_engine(threads=2)
def failures_that_nobody_asks_for_are_all_raised(race, engine):
    def fail():
        raised.append(error := Injected())
        raise error

    def block():
        with pytest.raises(ExceptionGroup) as caught, engine.group() as group:
            group.add(ab.Future())
            group.submit(fail)
            group.submit(fail)
        return set(caught.value.exceptions)

    raised = []
    assert race(block)[0] == set(raised)


@on_an_engine(threads=1)
def another_thread_adds_a_member_as_the_block_ends(race, engine):
    group, member = engine.group().__enter__(), ab.Future()

    def add():
        with contextlib.suppress(RuntimeError):
            group.add(member)
            member.set_result(1)
            return True

    was_done, was_added = race(lambda: (group.__exit__(None, None, None), member.done())[1], add)
    assert was_done or not was_added


@on_an_engine(threads=1)
def a_cancel_reaches_a_nested_group(race, engine):
    def branch():
        with engine.group() as inner:
            leaves.append(inner.add(ab.Future()))

    def block():
        with engine.group() as outer:
            outer.submit(branch)
            outer.cancel()
        return all(leaf.cancelled() for leaf in leaves)

    leaves = []
    assert race(block) == [True]


@on_an_engine(threads=1)
def an_executors_call_is_cancelled_as_it_starts(race, engine):
    executor, calls = engine.as_executor(), []
    call = executor.submit(calls.append, 1)
    was_cancelled, _ = race(call.cancel, executor.shutdown)
    assert (call.done(), call.cancelled(), not calls) == (True, was_cancelled, was_cancelled)


@on_an_engine(threads=1)
def an_engine_closes_as_an_executors_call_starts(race, engine):
    executor, calls = engine.as_executor(), []
    call = executor.submit(calls.append, 1)
    race(partial(engine.close, True), executor.shutdown)
    assert call.done()
    assert call.cancelled() != bool(calls)


@on_an_engine(threads=1)
def a_task_is_promoted_as_a_worker_takes_it(race, engine):
    def urgently():
        with ab.priority(1):
            return engine.submit(id, ab.first_success([slow.within(HOUR)])).wait()

    calls = []
    with ab.priority(-1):
        other, slow = engine.submit(calls.append, 1), engine.submit(calls.append, 2)
    race(urgently, other.wait)
    assert sorted(calls) == [1, 2]


@on_an_engine(threads=3)
def each_job_wakes_a_sleeping_worker_of_its_own(race, engine):
    def meet(arrived):
        arrived.append(None)
        race.wait_until(lambda: len(arrived) == 3)

    def submit(arrived, level, count):
        with ab.priority(level):
            ab.wait_all([engine.submit(partial(meet, arrived)) for _ in range(count)])

    for arrived in ([], []):  # The first round starts the workers, which then go to sleep.
        race(partial(submit, arrived, 0, 2), partial(submit, arrived, 1, 1))


@on_an_engine(threads=2)
def jobs_arrive_as_the_workers_go_to_sleep(race, engine):
    def meet():
        arrived.append(None)
        race.wait_until(lambda: len(arrived) == 2)

    def use():
        engine.submit(int).wait()
        engine.submit(meet).wait()

    arrived = []
    race(use, use)


@on_an_engine(threads=1, max_queued=1)
def two_threads_race_for_the_last_place_in_the_queue(race, engine):
    started, is_open = [], []
    engine.submit(lambda: (started.append(None), race.wait_until(lambda: is_open)))
    race(partial(race.wait_until, lambda: started))
    jobs = race(*[partial(engine.submit, abs, -1)] * 2)
    is_open.append(None)
    seen = race(*[partial(outcome, job) for job in jobs])
    assert ab.Overloaded in seen
    counts = engine.statistics()
    assert (counts.finished, counts.refused) == (1 + seen.count(1), seen.count(ab.Overloaded))


@on_an_engine(threads=1)
def a_close_runs_out_of_time_as_a_task_ends(race, engine):
    jobs = [engine.submit(abs, -1), engine.submit(abs, ab.Future())]
    race(partial(engine.close, timeout=0))
    assert (outcome(jobs[0]) in (1, ab.FutureCancelled), jobs[1].cancelled()) == (True, True)
    counts = engine.statistics()
    assert counts.finished + counts.cancelled == 2


@on_an_engine(threads=1)
def a_device_finishes_as_a_rival_succeeds(race, engine):
    on_device, rival = ab.Future(), ab.Future()
    with contextlib.ExitStack() as hold:
        hold.enter_context(ab.testing.hold("sim:0"))
        on_device.set_result(array := ab.Device("sim:0").xp.ones(1) + 1)
        first = ab.first_success([on_device, rival])
        seen, *_ = race(first.wait, hold.close, partial(rival.set_result, None))
    assert seen is None or seen is array


@on_an_engine(threads=1)
def a_device_finishes_as_its_limit_runs_out(race, engine):
    def read():
        with contextlib.suppress(TimeoutError):
            return on_device.within(0).result()

    on_device = ab.Future()
    with contextlib.ExitStack() as hold:
        hold.enter_context(ab.testing.hold("sim:0"))
        array = ab.Device("sim:0").xp.ones(1) + 1
        seen, *_ = race(read, partial(on_device.set_result, array), hold.close)
    assert seen is None or seen is array


@on_an_engine(threads=1)
def an_engine_closes_as_a_timer_comes(race, engine):
    def use():
        job = engine.submit(abs, ab.after(0).then_async(lambda _: ab.after(0, -1)))
        engine.close()
        return job.value()

    assert race(use) == [1]


def name_of(play):
    return play.__name__


@pytest.mark.parametrize("play", SCENARIOS, ids=name_of)
def test_random_interleavings(play, rng, monkeypatch):
    sample(play, rng, amount(15, 500))
    if "device" not in play.__name__:
        hide_devices(monkeypatch)
        sample(play, rng, amount(15, 200))


@pytest.mark.parametrize("play", SCENARIOS if FORM == "long" else WITHOUT_AN_ENGINE, ids=name_of)
def test_a_preemption_at_every_step(play):
    points = our_points(without=() if "device" in play.__name__ else ("devices",))
    assert explore(play, preemptions=1, vary_forced=False, points=points) > 20
