"""Graphs survive pickle and deepcopy."""

import copy
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

import anabranch as ab
from tests.engine.frontends.pt2.samples import FOLDER, assert_answers, path_of

X = np.arange(3.0)


@pytest.fixture(params=[pickle, cloudpickle, copy], ids=lambda module: module.__name__)
def copied(request):
    module = request.param
    return copy.deepcopy if module is copy else lambda item: pickle.loads(module.dumps(item))


@ab.task(ordered=True, mutates=["x"])
def bump(x):
    x += 1


def double(x):
    return x * 2


class Counter:
    def __init__(self):
        self.count = 0
        self.graph = ab.Graph()
        self.graph.output(self.graph.call(self.step), self.graph.call(self.step))

    @ab.task(ordered=True)
    def step(self):
        self.count += 1
        return self.count


def test_a_long_graph_is_copied_and_is_independent(copied):
    graph = ab.Graph()
    value = graph.input("x")
    for _ in range(1500):
        value = graph.call(np.add, value, 1)
    graph.output(graph.call(np.multiply, value, X.copy()))
    twin = copied(graph)
    assert str(twin) == str(graph)
    assert twin.inputs[0].type is graph.inputs[0].type
    graph.nodes[0].set_argument("1", 7)
    graph.constants["constant"][:] = 0
    np.testing.assert_array_equal(ab.interpret(twin, X), (X + 1500) * X)


def test_every_archive_is_copied(copied):
    for name in (path.stem for path in FOLDER.glob("*.pt2") if "custom" not in path.stem):
        graph = ab.load(path_of(name), mmap=True)
        twin = copied(graph)
        twin.verify()
        assert str(twin) == str(graph)


@pytest.mark.parametrize("name", ["layouts", "shared_buffers", "branches", "mapped", "dtypes"])
def test_a_copy_of_an_archive_gives_its_answers(engine, copied, name):
    assert_answers(engine.compile(copied(ab.load(path_of(name)))), name)


def test_tasks_keep_their_options(engine, copied):
    graph = ab.Graph()
    x = graph.input("x")
    graph.call(bump, x)
    graph.output(graph.call(ab.task(double, pure=True, blocking=True), x))
    twin, given = copied(graph), X.copy()
    assert str(twin) == str(graph)
    assert twin.nodes[0].task is bump  # So both graphs take turns at it.
    np.testing.assert_array_equal(engine.compile(twin)(given), (X + 1) * 2)
    np.testing.assert_array_equal(given, X + 1)


class Doubler:
    @classmethod
    @ab.task
    def double(cls, x):
        return x * 2


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_decorated_tasks_go_by_name_in_every_protocol(protocol):
    graph = ab.trace(lambda x: (bump(x), Doubler.double(x))[1], X.copy())
    twin = pickle.loads(pickle.dumps(graph, protocol))
    np.testing.assert_array_equal(ab.interpret(twin, X.copy()), (X + 1) * 2)


def test_constants_keep_their_layout_and_stay_read_only(copied):
    graph, cube = ab.Graph(), np.arange(24.0).reshape(2, 3, 4)
    arrays = [cube.transpose(1, 2, 0), np.broadcast_to(X, (10**6, 3)), cube.copy()]
    arrays[2].flags.writeable = False
    graph.output(*map(graph.constant, arrays))
    for array, twin in zip(arrays, copied(graph).constants.values(), strict=True):
        assert (twin.strides, twin.flags.writeable) == (array.strides, array.flags.writeable)
        assert np.array_equal(twin, array)


def test_an_object_is_copied_with_the_graph_that_calls_its_method(engine, copied):
    counter = Counter()
    twin = copied(counter)
    assert engine.compile(twin.graph)() == (1, 2)
    assert (counter.count, twin.count) == (0, 2)
    first, second = (node.task.turnstile for node in twin.graph.nodes)
    assert first is second is not None
    assert engine.compile(copied(twin.graph))() == (3, 4)
    assert twin.count == 2


def test_parts_of_a_graph_belong_to_its_copy(copied):
    graph = ab.load(path_of("branches"))
    block = graph.find_nodes("prim.If")[0].blocks[1]
    value, node, inner, twin = copied((graph.inputs[0], graph.nodes[-1], block, graph))
    assert (value, node) == (twin.inputs[0], twin.nodes[-1])
    assert inner is twin.find_nodes("prim.If")[0].blocks[1]


SENDER = """
import sys, cloudpickle, anabranch as ab
@ab.task(pure=True)
def triple(x):
    return x * 3
sys.stdout.buffer.write(cloudpickle.dumps(ab.trace(lambda x: triple(x) + 1, 1.0)))
"""


def test_cloudpickle_brings_the_tasks_of_another_main_module():
    sent = subprocess.run([sys.executable, "-c", SENDER], capture_output=True, check=True).stdout
    assert ab.interpret(pickle.loads(sent), 2.0) == 7


def test_a_program_says_to_send_its_graph(engine, copied):
    with pytest.raises(TypeError, match="send or copy its graph, and compile that"):
        copied(engine.compile(ab.trace(double, X)))


def test_an_error_keeps_its_place_and_notes(copied):
    with pytest.raises(ab.ParseError) as caught:
        ab.parse("graph(%x):\n return(%y)")
    caught.value.add_note("a note")
    twin = copied(caught.value)
    assert (str(twin), twin.line, twin.__notes__) == (str(caught.value), 2, ["a note"])
