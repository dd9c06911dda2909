import numpy as np
import pytest

import anabranch as ab
from tests.engine.frontends.text.comparing import exactly, round_trip

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_lists_are_packed_and_unpacked(engine):
    graph = ab.parse("""
        graph(%x, %1254):
    %xs[] = prim.ListPack(l0=%x, l1=%1254)
      %y = torch.ops.aten.cat.default(tensors=%xs[], dim=0)
    %a, %b = prim.ListUnpack(input=%xs)
    %one[] = prim.ListPack(l0=%b)
    %self = prim.ListUnpack(input=%one)
    %stacked = prim.VarStack(l0=%a, l1=%self, dim=1)
    %z = torch.ops.aten.clone.default(self=%stacked, memory_format=None)
    return (%y, %self, %z)  """)
    expected = np.concatenate([X, -X]), -X, np.stack([X, -X], 1)
    for found, wanted in zip(engine.compile(round_trip(graph))(X, -X), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5", 5),
        ("5.0", 5.0),
        ("1e-05", 1e-05),
        ("-inf", -np.inf),
        ("010", 8),
        ("0x10", 16),
        ("true", True),
        ("None", None),
        ("[1]", [1]),
        ("[1.0, 2.5]", [1.0, 2.5]),
        ("[true, false]", [True, False]),
        ("1 -2 3", [1, -2, 3]),
        (r'"a \"b\" \d"', r'a "b" \d'),
        ("Device{cuda:1}", ab.Device("cuda:1")),
        ("Device{cpu}", ab.Device("cpu")),
        ("Device{cpu:0}", ab.Device("cpu")),
        ("ScalarType::FLOAT", np.dtype("float32")),
        ("ScalarType::Long", np.dtype("int64")),
        ("ScalarType::ComplexDouble", np.dtype("complex128")),
        ("MemoryFormat::ContiguousFormat", None),
        ("MemoryFormat::Preserve", None),
        ("Layout::Strided", None),
    ],
)
def test_literals_as_its_parser_takes_them_and_its_printer_gives_them(text, expected):
    (node,) = ab.parse(f"graph(%x):\n%y = aten.foo(self=%x, W={text})\nreturn(%y)\n").nodes
    assert exactly(node.attributes) == exactly({"W": expected})


@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "Float8_e4m3fn"])
def test_narrow_floats(name):
    (node,) = ab.parse(f"graph(): = foo(dtype=ScalarType::{name}) return()").nodes
    assert (node.attributes["dtype"].name, node.outputs) == ("float8_e4m3fn", [])


def test_weights_and_foreign_targets_can_be_supplied():
    graph = ab.parse(
        "graph(%w, %x): %y = my.scale(x=%x, by=%w) return(%y)",
        constants={"w": np.float32(2)},
        functions={"my.scale": lambda x, by: x * by},
    )
    np.testing.assert_array_equal(ab.interpret(round_trip(graph), X), 2 * X)


def test_an_unknown_operator_is_refused_when_the_graph_is_to_run():
    graph = ab.parse("graph(%x): %y = torch.ops.quantized.linear.default(X=%x) return(%y)")
    with pytest.raises(ab.GraphError, match=r"torch\.ops\.quantized\.linear\.default"):
        ab.interpret(graph, X)
