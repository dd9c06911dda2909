"""Arguments arrive as they were given."""

from collections import OrderedDict

import pytest

import anabranch as ab
from tests.engine.runtime.kinds import KINDS, all_workers_busy, same, submitter
from tests.futures.test_future import done
from tests.rigs import TIMEOUT

for_each_kind = pytest.mark.parametrize("kind", [k for k in KINDS if k != "batched request"])


class Rows(list):
    pass


def cyclic():
    value = [{}]
    value[0]["parent"] = value
    return value


def deep():
    value = []
    for _ in range(3000):
        value = [value]
    return value


def shared():
    value = []
    for _ in range(100):
        value = [value, value]
    return value


@for_each_kind
@pytest.mark.parametrize("make", [list, dict, Rows, OrderedDict, cyclic, deep, shared])
def test_a_container_without_futures_arrives_as_the_same_object(engine, kind, make):
    value = make()
    identity = id(value)
    assert submitter(kind, engine, id)(value).wait(TIMEOUT) == identity


@pytest.mark.parametrize("make", [list, cyclic, deep, shared])
def test_an_item_of_a_pipeline_arrives_as_the_same_object(engine, make):
    value = make()
    identity = id(value)
    assert list(ab.Pipeline(engine, [same, id]).map([value])) == [identity]


@for_each_kind
def test_a_container_that_changes_during_the_search_loses_no_write(engine, kind):
    class Growing(list):
        def __iter__(self):  # As another thread might, between any two reads.
            items = list.copy(self)
            self.append([])
            return iter(items)

    log = Growing([[]])
    submitter(kind, engine, lambda x: x[0].append("written"))([log, done(1)]).wait(TIMEOUT)
    assert "written" in log


@for_each_kind
def test_a_future_that_is_put_in_later_is_neither_awaited_nor_replaced(engine, kind):
    value, first, late = [], ab.Future(), ab.Future()
    future = submitter(kind, engine, lambda x: (x[0] is value, x[0][0] is late))([value, first])
    value.append(late)
    first.set_result(1)
    assert future.wait(TIMEOUT) == (True, True)


@for_each_kind
def test_a_container_with_a_future_arrives_with_what_it_held_at_submit(engine, kind):
    value = [first := ab.Future(), 2]
    with all_workers_busy(engine):
        future = submitter(kind, engine, str)(value)
        value[:] = [ab.Future()]
        first.set_result(1)
    assert future.wait(TIMEOUT) == "[1, 2]"


@for_each_kind
def test_a_future_inside_a_cycle_arrives_as_its_value(engine, kind):
    value = [*cyclic(), done(1)]
    value[0]["parent"] = value
    look = submitter(kind, engine, lambda x: (x[0]["parent"] is x, x[1]))
    assert look(value).wait(TIMEOUT) == (True, 1)
