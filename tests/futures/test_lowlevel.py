"""A subclass and a listener, written from the documentation of the low level alone."""

import inspect

import pytest

import anabranch as ab
from anabranch.futures import lowlevel


class Doubled(ab.Future):
    """Twice the value of another future. It is its own listener."""

    is_waiter = False

    def __init__(self, source):
        super().__init__()
        self.source, self.was_expedited = source, False
        source.add_listener(self)

    def on_done(self, source, thread):
        if source.has_failed():
            settled = self.settle_as(source)
        else:
            settled = self.settle_value(2 * source.settled_value, source.fence)
        return self if settled else None

    def on_abandon(self):
        self.source.done_listeners.pop(self, False)

    def source_futures(self):
        return [self.source]

    def on_expedite(self):
        self.was_expedited = True


class Log(list):
    is_waiter = False
    __hash__ = object.__hash__

    def on_done(self, source, thread):
        self.append(source.settle_state)


def test_a_chain_of_subclasses_needs_no_stack():
    first = last = ab.Future()
    for _ in range(5000):
        last = Doubled(last)
    first.set_result(1)
    assert last.value() == 2**5000
    assert Doubled(first).value() == 2


def test_an_error_passes_through():
    source, error = ab.Future(), KeyError()
    doubled = Doubled(source)
    source.set_exception(error)
    assert doubled.exception() is error


def test_one_settler_wins_and_listeners_hear_once_it_is_announced():
    future, log = ab.Future(), Log()
    assert future.listen_if_pending(log)
    assert future.settle_value(1, None)
    assert not future.settle_error(KeyError())
    assert (future.value(), log) == (1, [])
    future.announce(True)
    future.announce(True)
    assert log == [lowlevel.SUCCEEDED]


def test_on_a_done_future_subscribe_calls_and_listen_does_not():
    future, log = lowlevel.ready(1), Log()
    assert not future.listen_if_pending(log)
    assert log == []
    future.add_listener(log)
    assert log == [lowlevel.SUCCEEDED]


def test_the_hooks_hear_of_a_cancel_and_show_what_is_awaited():
    source = ab.Future()
    middle = Doubled(source)
    last = Doubled(middle)
    assert lowlevel.wait_graph([last]) == {last: [middle], middle: [source], source: []}
    lowlevel.expedite(last)
    assert middle.was_expedited
    assert middle.cancel()
    assert not source.done_listeners
    assert isinstance(last.exception(), ab.FutureCancelled)


def test_every_method_of_the_low_level_is_documented():
    methods = inspect.getmembers(lowlevel.FutureBase, inspect.isfunction)
    assert [name for name, method in methods if not (name[0] == "_" or method.__doc__)] == []


@pytest.mark.parametrize("base", [ab.Future, ab.Engine])
def test_everyday_attributes_of_a_users_subclass_change_nothing(base):
    words = "status state outcome listeners sources candidates runner lease scheduler name"
    item = type("Mine", (base,), dict.fromkeys(["settle", "subscribe", "signal", "listen"]))()
    vars(item).update(dict.fromkeys(words.split(), "mine"))
    assert not any(hasattr(base, word) for word in words.split())
    if base is ab.Engine:
        with item:
            assert item.submit(abs, -1).result(10) == 1
    else:
        child = item.then(lambda parent: parent.value() + 1)
        assert not item.done()
        item.set_result(1)
        assert child.value() == 2
