import asyncio
import concurrent.futures
import gc
import threading
import tracemalloc
import weakref

import pytest

import anabranch as ab
from tests.futures.test_future import MyError, Payload, done, failed, throw
from tests.rigs import TIMEOUT


def test_results_come_in_input_order_whatever_the_order_of_completion():
    futures = [ab.Future() for _ in range(3)]
    members = [*futures, futures[0], done(9)]
    collected, gathered = ab.collect_all(iter(members)), ab.gather(members)
    for index in (2, 0, 1):
        assert not collected.done()
        threading.Thread(target=futures[index].set_result, args=(index,)).start()
    assert collected.wait(TIMEOUT) == members
    assert gathered.wait(TIMEOUT) == ab.wait_all(members) == [0, 1, 2, 0, 9]


def test_nothing_to_wait_for():
    assert ab.collect_all([]).value() == ab.gather([]).value() == ab.wait_all([]) == []
    assert ab.collect_any([]).value() is None
    assert list(ab.as_completed([])) == []


@pytest.mark.parametrize("join", [ab.collect_all, ab.gather])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("how", ["set", "raised", "cancelled"])
def test_the_first_failure_ends_the_wait_at_once(join, order, how):
    never, trigger = ab.Future(), ab.Future()
    fails = trigger.then(lambda parent: throw(MyError())) if how == "raised" else trigger
    joined = join([never, fails][::order])
    {"set": lambda: trigger.set_exception(MyError()), "raised": lambda: trigger.set_result(1)}.get(
        how, trigger.cancel
    )()
    assert joined.exception() is fails.exception()
    assert not never.done_listeners
    with pytest.raises((MyError, ab.FutureCancelled)):
        ab.wait_all([never, fails][::order])


def test_among_finished_members_the_first_listed_decides():
    one, other = failed(MyError()), failed(KeyError())
    assert ab.collect_all([ab.Future(), one, other]).exception() is one.exception()
    assert ab.collect_any([ab.Future(), other, done(1)]).exception() is other.exception()


def test_gather_can_list_the_errors():
    late, error = ab.Future(), MyError()
    gathered = ab.gather([failed(error), late], return_exceptions=True)
    late.set_result(1)
    assert gathered.value() == [error, 1]


def test_collect_any_keeps_the_first_outcome_and_leaves_the_losers_running():
    winner, loser = ab.Future(), ab.Future()
    first = ab.collect_any([loser, winner])
    winner.set_result("won")
    assert (loser.done(), loser.done_listeners) == (False, {})
    loser.set_result("lost")
    assert first.value() == "won"


@pytest.mark.parametrize("join", [ab.collect_all, ab.collect_any, ab.gather])
def test_cancelling_a_collector_leaves_its_members(join):
    member = ab.Future()
    join([member]).cancel()
    assert (member.done(), member.done_listeners) == (False, {})


@pytest.mark.parametrize("join", [ab.collect_all, ab.collect_any, ab.wait_all, ab.as_completed])
def test_a_member_that_is_no_future_is_refused(join):
    with pytest.raises(RuntimeError, match="expected a future, got NoneType"):
        join([done(1), None])


def test_a_hundred_thousand_lost_races_leave_memory_flat():
    shutdown = ab.Future()

    def race(times):
        for _ in range(times):
            work = ab.Future()
            first = ab.collect_any([shutdown, work])
            work.set_result(payload := Payload())
        return first, weakref.ref(payload)

    race(90_000)
    tracemalloc.start()
    first, payload = race(10_000)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del first
    assert (payload(), shutdown.done_listeners) == (None, {})
    assert grown < 20_000


def test_as_completed_yields_futures_as_they_finish():
    futures = [ab.Future(), ab.Future(), done(0)]
    arrivals = ab.as_completed(futures)
    assert next(arrivals) is futures[2]
    futures[1].cancel()
    futures[0].set_result(1)
    assert list(arrivals) == [futures[1], futures[0]]


async def test_as_completed_in_async_for():
    futures = [ab.Future() for _ in range(3)]
    for future in reversed(futures):
        asyncio.get_running_loop().call_soon(future.set_result, None)
    assert [future async for future in ab.as_completed(futures)] == futures[::-1]
    with pytest.raises(TimeoutError):
        await anext(ab.as_completed([ab.Future()], timeout=0.01))


def test_timed_out_and_abandoned_joins_detach():
    never = ab.Future()
    for wait in (lambda: ab.wait_all([never], 0.01), lambda: next(ab.as_completed([never], 0.01))):
        with pytest.raises(TimeoutError):
            wait()
    gc.collect()
    assert not never.done_listeners


def test_concurrent_futures_come_in_and_go_out():
    theirs = [concurrent.futures.Future() for _ in range(3)]
    ours = list(map(ab.as_future, theirs))
    back = [future.to_concurrent() for future in ours]
    theirs[0].set_result(1)
    theirs[1].set_exception(error := MyError())
    theirs[2].cancel()
    assert not concurrent.futures.wait(back, TIMEOUT).not_done
    assert (back[0].result(), back[1].exception(), ours[2].cancelled()) == (1, error, True)
    assert ab.as_future(ours[0]) is ours[0]


def test_cancelling_a_converted_future_only_detaches_it():
    future = ab.Future()
    converted = future.to_concurrent()
    converted.cancel()
    assert not concurrent.futures.wait([converted], TIMEOUT).not_done
    assert (future.done(), future.done_listeners) == (False, {})


def test_races_against_a_foreign_future_leave_one_callback_on_it():
    shutdown = concurrent.futures.Future()
    for _ in range(100):
        assert ab.collect_any([shutdown, done(1)]).value() == 1
    assert len(shutdown._done_callbacks) == 1
