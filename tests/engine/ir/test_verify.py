import contextlib
import random
import re

import numpy as np
import pytest

import anabranch as ab
from anabranch import ir
from anabranch.engine.ir.nodes import with_ends

BRANCHES = "{ block(): return(%i) block(): return(%s) }"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"%y: int = prim.If(%i) {BRANCHES}", "%y: expected int, got str from %s"),
        (f"%y = prim.If(%t) {BRANCHES}", "its condition: expected bool, got float32[2]"),
        (f"%y, %z = prim.If(%i) {BRANCHES}", "of [(0, 2), (0, 2)], got [(0, 1), (0, 1)]"),
        ("%y = prim.Loop(3, true) { block(%n): return(%i) }", "and its 1 values"),
        ("prim.Loop(%s, true) { block(%n): return(%i) }", "its trip count: expected float"),
        ("prim.Loop(3, true) { block(%n: str): return(%i) }", "%n: expected str, got int"),
        (
            "%y = prim.Loop(3, true, %t) { block(%n, %c: float32[3]): return(%i, %c) }",
            "%c: expected float32[3], got float32[2] from %t",
        ),
        (
            "%y = prim.Loop(3, true, 0) { block(%n, %c: int): return(%i, %s) }",
            "%c: expected int, got str from %s",
        ),
        ("%y = prim.Fork() { block(%a): return(%a) }", "of [(0, 1)], got [(1, 1)]"),
        ("%y, %z = prim.Lazy() { block(): return(%i) }", "expected one output, got 2"),
        ("%y: Future[str] = prim.Fork() { block(): return(%i) }", "got Future[int]"),
        ("%y: Lazy[int] = prim.Fork() { block(): return(%i) }", "expected Lazy[int], got Future"),
        ("%y = prim.Call(%i) { block(): return(%i) }", "of [(1, 1)], got [(0, 1)]"),
        ("%y = prim.Call(%i) { block(%a: str): return(%a) }", "%a: expected str, got int"),
        ("%y = numpy.sin(%t) { block(): return() }", "of [], got [(0, 0)]"),
        ("%y = prim.Wait(%t)", "expected a future or a lazy value, got float32[2]"),
        ("%y: list[int, ...] = prim.ListPack(%i, %s)", "got list[int, str]"),
        ("%y = prim.DictPack(%i, keys=())", "its keys: expected a tuple of 1"),
        ("%y = prim.GetItem(%p, 2)", "tuple[int, str] has no item 2"),
        ("%y: int = prim.GetItem(%p, -1)", "%y: expected int, got str"),
        ("%a, %b, %c = prim.ListUnpack(%p)", "expected 3 values to unpack, got tuple[int, str]"),
        ("%y: Optional[str] = prim.Literal(1)", "expected Optional[str], got int"),
        ('%y: float32[2] = prim.Constant("w")', "expected float32[2], got float64[2]"),
        ("%y = _operator.add(a=%i)", "needs the argument 'b'"),
    ],
)
def test_faults_of_shape_and_type(line, message):
    text = f"graph(%i: int, %s: str, %t: float32[2], %p: tuple[int, str]): {line} return()"
    with pytest.raises(ab.GraphError, match=re.escape(message)):
        ab.parse(text, {"w": np.ones(2)})


def two_nodes():
    graph = ab.Graph()
    with graph.in_scope("layer"):
        graph.output(graph.call(np.cos, graph.call(np.sin, graph.input("x"))))
    return graph, *graph.nodes


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda sin, cos: cos.move_before(sin), "%v0 is used before it is defined, at node %v1"),
        (lambda sin, cos: sin.outputs.clear(), "%v0 is used, but has been removed"),
        (lambda sin, cos: cos.outputs.append(sin.output), "%v0 is defined twice"),
        (lambda sin, cos: sin.output.use_set.clear(), "the use list of %v0 lacks a use"),
        (lambda sin, cos: sin.output.use_set.update({(sin, 0): None}), "%v0 has a stale entry"),
        (lambda sin, cos: setattr(cos.output, "name", "x"), "two values are named %x"),
        (lambda sin, cos: setattr(cos.output, "type", int), "expected a Type, got <class 'int'>"),
        (lambda sin, cos: setattr(cos, "device", "cpu"), "expected a Device or None, got 'cpu'"),
        (lambda sin, cos: cos.attributes.update(out=sin.output), "'out' is a value"),
        (lambda sin, cos: cos.attributes.update({"0": 1}), "two arguments have the same name"),
    ],
)
def test_damage_is_named_with_its_layer_and_line(damage, message):
    graph, sin, cos = two_nodes()
    damage(sin, cos)
    with pytest.raises(ab.GraphError, match=re.escape(message)) as caught:
        graph.verify()
    assert f"in layer layer, from {__file__}:" in str(caught.value)


def is_in_order(block, visible):
    """The rule of order and scope, from first principles."""
    visible = {*visible, *block.inputs}
    for node in block:
        if not visible.issuperset(node.inputs):
            return False
        if not all(is_in_order(nested, visible) for nested in node.blocks):
            return False
        visible.update(node.outputs)
    return visible.issuperset(block.outputs)


def edit_at_random(graph, draw):
    everything = list(with_ends(graph.block))
    node, other = draw.choices(everything, k=2)
    values = [value for each in everything for value in each.outputs]
    value, second = draw.choices(values, k=2)
    at_hand = [v for v in values if v.producer.dominates(node)] or [value]

    def insert():
        with draw.choice([graph.inserting_before, graph.inserting_after])(node):
            made = graph.insert("foo", {"a": draw.choice(at_hand), "b": [draw.choice(at_hand)]})
        if draw.random() < 0.3:
            made.add_block().add_input()

    edits = [
        *[insert] * 4,
        node.erase,
        lambda: node.move_before(other),
        lambda: node.move_after(other),
        lambda: value.replace_all_uses_with(second),
        lambda: value.replace_all_uses_with(second, after=second.producer),
        lambda: value.replace_all_uses_with(second, dominated_by=second.producer),
        lambda: node.target == "foo" and node.set_argument("a", draw.choice([*at_hand, 1])),
        lambda: node.target == "foo" and node.remove_argument("a"),
        lambda: node.block.add_output(draw.choice(at_hand)),
        lambda: node.block.outputs and node.block.remove_output(0),
        lambda: node.target == "foo" and node.outputs and node.remove_output(0),
        lambda: value.rename(draw.choice(["a", "v9", second.name])),
    ]
    with contextlib.suppress(ab.GraphError):  # A refused edit must leave the graph sound too.
        draw.choice(edits)()


@pytest.mark.parametrize("seed", range(20))
def test_after_random_edits_it_passes_just_the_graphs_that_are_in_order(seed):
    draw, graph, verdicts = random.Random(seed), ab.Graph(), set()
    graph.input("x", ir.Type())
    for _ in range(120):
        before = graph.copy()
        edit_at_random(graph, draw)
        everything = list(with_ends(graph.block))
        uses = [(v, n, i) for n in everything for i, v in enumerate(n.inputs)]
        listed = [(v, *use) for n in everything for v in n.outputs for use in v.uses]
        assert set(uses) == set(listed)
        verdicts.add(is_sound := is_in_order(graph.block, ()))
        if is_sound:
            graph.verify()
            assert all(v.producer.dominates(n) for v, n, _ in uses)
            assert str(graph.copy()) == str(graph)
        else:
            with pytest.raises(ab.GraphError, match=r"before it is defined|outside its block"):
                graph.verify()
            graph = before
    assert verdicts == {True, False}
