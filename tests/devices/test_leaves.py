"""Finding the objects of one kind in nested containers, and replacing them."""

import dataclasses
from collections import OrderedDict, defaultdict, namedtuple

import pytest

from anabranch.devices.structure import Leaves, map_leaves

Pair = namedtuple("Pair", "left right")


class Mark:
    pass


def with_sevens(value):
    leaves = Leaves(value, Mark)
    return leaves.replaced([7] * len(leaves.found))


def test_leaves_are_found_in_order():
    a, b, c = Mark(), Mark(), Mark()
    assert Leaves([a, {"key": (1, b)}, object(), c, a], Mark).found == [a, b, c, a]


def test_only_the_containers_that_lead_to_a_replacement_are_new():
    plain = [[1], {"key": object()}]
    value = [plain, [Mark()]]
    made = with_sevens(value)
    assert made[0] is plain and made[1] == [7]
    assert isinstance(value[1][0], Mark)
    assert with_sevens(plain) is map_leaves(plain, lambda leaf: leaf) is plain


def test_a_shared_container_is_read_once_and_stays_shared():
    value = [Mark()]
    for _ in range(100):  # There are 2**100 paths to the mark.
        value = (value, value)
    assert len(Leaves(value, Mark).found) == 1
    made = with_sevens(value)
    for _ in range(100):
        assert id(made[0]) == id(made[1])
        made = made[0]
    assert made == [7]


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {0: x}])
def test_a_cycle_closes_on_the_copy(wrap):
    value = [Mark()]
    value.append(wrap(value))
    made = with_sevens(value)
    assert made[0] == 7 and made[1][0] is made
    assert value[1][0] is value


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {0: x}])
def test_depth_has_no_limit(wrap):
    value = Mark()
    for _ in range(5000):
        value = wrap(value)
    made = with_sevens(value)
    for _ in range(5000):
        made = made[0]
    assert made == 7


@pytest.mark.parametrize(
    "make",
    [lambda x: Pair(1, x), lambda x: OrderedDict(b=x, a=1), lambda x: defaultdict(list, a=x)],
    ids=["namedtuple", "OrderedDict", "defaultdict"],
)
def test_a_subclass_keeps_its_type(make):
    assert repr(with_sevens(make(Mark()))) == repr(make(7))


def test_a_dataclass_is_entered_only_on_request():
    frozen = dataclasses.make_dataclass("Frozen", ["part"], frozen=True)
    value = frozen(Mark())
    assert with_sevens(value) is value
    assert map_leaves(value, lambda leaf: 7) == frozen(7)


@pytest.mark.parametrize("mapping", [dict, OrderedDict])
def test_a_copy_has_what_the_container_held_when_it_was_read(mapping):
    items, entries = [Mark(), 1], mapping(a=Mark(), b=1)
    leaves = Leaves((items, entries), Mark)
    items.insert(0, Mark())
    entries["c"] = entries.pop("b")
    assert leaves.replaced([7, 8]) == ([7, 1], {"a": 8, "b": 1})


def test_a_dict_is_read_without_running_any_code_of_its_keys():
    class Key:
        def __hash__(self):
            calls.append(self)
            return 0

    calls = []
    cache = OrderedDict({Key(): (leaf := Key())})
    calls.clear()
    assert (Leaves(cache, Key).found, calls) == ([leaf], [])
