"""The future's state machine, under every interleaving with a few preemptions."""

import contextlib
from functools import partial

import pytest

import anabranch as ab
from anabranch.futures import future as future_module
from anabranch.futures import links
from tests.stress.explorer import Stuck, explore, hide_devices, sample
from tests.stress.harness import Injected, amount
from tests.stress.points import Points, our_points

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def outcome(future):
    try:
        return future.wait()
    except (Injected, ab.Error) as error:
        return type(error)


@scenario
def two_completers_and_a_cancel(race, value=1):
    future = ab.Future()

    def attempt(complete):
        return complete(), future.done()

    ways = [partial(future.try_set_result, value), partial(future.try_set_exception, Injected())]
    wins, seen_done = zip(
        *race(*[partial(attempt, way) for way in [*ways, future.cancel]]), strict=True
    )
    assert sum(wins) == 1
    assert all(seen_done), "whoever is told that it was complete must find it so"
    assert outcome(future) is [value, Injected, ab.FutureCancelled][wins.index(True)]


@scenario
def two_completers_and_a_cancel_on_a_device(race):
    two_completers_and_a_cancel(race, ab.Device("sim:0").xp.ones(1))


@scenario
def a_producer_never_notices_a_cancel(race):
    future = ab.Future()
    _, was_cancelled = race(partial(future.set_result, 1), future.cancel)
    assert outcome(future) == (ab.FutureCancelled if was_cancelled else 1)


@scenario
def a_waiter_is_woken(race):
    future = ab.Future()
    assert race(future.wait, partial(future.set_result, 1)) == [1, None]
    assert not future.done_listeners


@scenario
def a_timeout_detaches_only_its_waiter(race):
    future = ab.Future()
    child = future.then(ab.Future.value)

    def impatient():
        with contextlib.suppress(TimeoutError):
            return future.wait(1)

    seen, _ = race(impatient, partial(future.set_result, 1))
    assert (seen in (None, 1), child.value(), future.done_listeners) == (True, 1, {})


@scenario
def a_callback_is_added(race):
    future, calls = ab.Future(), []
    future.then(lambda parent: calls.append("first"))
    race(partial(future.add_done_callback, calls.append), partial(future.set_result, 1))
    assert (len(calls), set(calls)) == (2, {"first", future})


@scenario
def a_callback_is_withdrawn(race):
    future, calls = ab.Future(), []
    future.add_done_callback(calls.append)
    removed, _ = race(partial(future.remove_done_callback, calls.append), future.cancel)
    assert removed + len(calls) == 1


@scenario
def a_chain_grows_and_is_waited_for(race):
    head = ab.Future()
    child = head.then(lambda parent: parent.value() + 1)
    value, _ = race(lambda: child.then(ab.Future.value).wait(), partial(head.set_result, 1))
    assert value == 2


@scenario
def a_child_is_cancelled(race):
    head, calls = ab.Future(), []
    child = head.then(calls.append)
    grandchild = child.then(ab.Future.value)
    was_cancelled, _ = race(child.cancel, partial(head.set_result, 1))
    assert outcome(grandchild) == (ab.FutureCancelled if was_cancelled else None)
    assert calls == [head] or (was_cancelled and calls == [])


@scenario
def then_async_follows_its_inner_future(race):
    head, inner = ab.Future(), ab.Future()
    child = head.then_async(lambda parent: inner)
    grandchild = child.then(ab.Future.value)
    race(partial(head.set_result, 1), partial(inner.set_result, 2))
    assert grandchild.value() == 2


@scenario
def a_cancelled_then_async_leaves_its_inner_future(race):
    head, inner = ab.Future(), ab.Future()
    child = head.then_async(lambda parent: inner)
    race(partial(head.set_result, 1), child.cancel)
    assert (child.cancelled(), inner.done(), inner.done_listeners) == (True, False, {})


@scenario
def gather_is_made_while_its_members_complete(race):
    one, other = ab.Future(), ab.Future()
    both, _ = race(
        partial(ab.gather, [one, other]), lambda: (other.set_result(2), one.set_result(1))
    )
    assert both.value() == [1, 2]


@scenario
def the_last_member_completes_gather_once(race):
    one, other, calls = ab.Future(), ab.Future(), []
    ab.gather([one, other]).then(lambda both: calls.append(both.value()))
    race(partial(one.set_result, 1), partial(other.set_result, 2))
    assert calls == [[1, 2]]


@scenario
def gather_is_cancelled_while_its_members_complete(race):
    members = [ab.Future() for _ in range(3)]
    together = ab.gather(members)
    completions = [partial(member.set_result, index) for index, member in enumerate(members)]
    was_cancelled, *_ = race(
        together.cancel, completions[0], lambda: [c() for c in completions[1:]]
    )
    assert outcome(together) == (ab.FutureCancelled if was_cancelled else [0, 1, 2])
    assert [member.done_listeners for member in members] == [{}] * 3


@scenario
def gather_lists_an_error_that_races_with_a_value(race):
    one, other, error = ab.Future(), ab.Future(), Injected()
    both = ab.gather([one, other], return_exceptions=True)
    race(partial(one.set_result, 1), partial(other.set_exception, error))
    assert both.value() == [1, error]


@scenario
def a_failed_gather_leaves_its_other_members(race):
    fails, never = ab.Future(), ab.Future()
    both, _ = race(partial(ab.gather, [fails, never]), partial(fails.set_exception, Injected()))
    assert (type(both.exception()), never.done_listeners) == (Injected, {})


@scenario
def collect_any_takes_one_and_leaves_the_rest(race):
    one, other, never = ab.Future(), ab.Future(), ab.Future()
    first = ab.collect_any([one, other, never])
    race(partial(one.set_result, 1), partial(other.set_result, 2))
    assert (first.value() in (1, 2), never.done_listeners) == (True, {})


@scenario
def as_completed_misses_none(race):
    one, other = ab.Future(), ab.Future()
    arrivals = ab.as_completed([one, other])
    seen, _ = race(partial(list, arrivals), lambda: (other.cancel(), one.set_result(1)))
    assert seen == [other, one]


@scenario
def a_lazy_runs_once(race):
    calls = []
    lazy = ab.Lazy(lambda: calls.append(1) or 5)
    assert race(lazy.wait, lazy.wait) == [5, 5]
    assert calls == [1]


@scenario
def a_dropped_promise_wakes_its_waiter(race):
    promises = [ab.Promise()]
    future = promises[0].future
    # Called, since without a GIL only the thread that made an object frees it at once.
    assert race(partial(outcome, future), promises[0].__del__)[0] is ab.BrokenPromise


@scenario
def two_readers_wait_for_a_device(race):
    future, held = ab.Future(), contextlib.ExitStack()
    with held:
        held.enter_context(ab.testing.hold("sim:0"))
        future.set_result(array := ab.Device("sim:0").xp.ones(1))

        def release_and_read():
            held.close()
            return future.result()

        assert all(read is array for read in race(future.result, release_and_read))


@pytest.mark.parametrize("play", SCENARIOS, ids=lambda function: function.__name__)
def test_every_interleaving(play, rng, monkeypatch):
    # Two preemptions among the many steps of `devices` would make millions of schedules.
    assert explore(play, amount(1, 2), points=our_points(without=("devices",))) > 10
    explore(play, preemptions=amount(0, 1))
    sample(play, rng, amount(30, 1000))
    if not play.__name__.endswith("a_device"):
        hide_devices(monkeypatch)
        assert explore(play, preemptions=amount(1, 2)) > 10


def test_the_explorer_finds_a_lost_callback(monkeypatch):
    def look_and_then_register(self, callback):
        child = links.Then(self, callback)
        if self.settle_state:
            future_module.dispatch(self)
        self.done_listeners[child] = True
        return child

    def play(race):
        future = ab.Future()
        race(lambda: future.done() or future.then(id).wait(), partial(future.set_result, 1))

    explore(play, preemptions=1)
    monkeypatch.setattr(ab.Future, "then", look_and_then_register)
    explore(play, preemptions=0)
    with pytest.raises(Stuck):
        explore(play, preemptions=1)


def test_the_explorer_switches_inside_a_line():
    class Counter:
        count = 0

        def add(self):
            self.count += 1

    def play(race):
        counter = Counter()
        race(counter.add, counter.add)
        counts.add(counter.count)

    counts = set()
    explore(play, preemptions=1, points=Points([__file__]))
    assert counts == {1, 2}
