"""TorchScript's text in forms other than a scripted function's: traced, or written by hand."""

import numpy as np
import pytest

import anabranch as ab
from tests.engine.frontends.text.comparing import round_trip

X = np.arange(-2, 4, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    ("type_", "given"),
    [
        ("Float(2, 3, strides=[3, 1], requires_grad=0, device=cpu)", X),
        ("Float(*, *)", X),
        ("Tensor[]", [X, X]),
        ("bool[]", [True, False]),
        ("int[]", [1, 2]),
        ("Tensor?", None),
        ("(int, str)", (1, "a")),
        ("Dict(str, int)", {"a": 1}),
    ],
)
def test_a_graph_without_calls(type_, given):
    graph = round_trip(ab.parse(f"graph(%x : {type_}):\n  return (%x)\n"))
    np.testing.assert_equal(ab.interpret(graph, given), given)


def test_a_fault_in_a_graph_without_calls_is_found_in_its_own_format():
    with pytest.raises(ab.ParseError, match="%y is not defined"):
        ab.parse("graph(%x : Float(*)):\n  return (%y)\n")


def test_types_that_are_left_out_still_choose_the_overloads(engine):
    graph = ab.parse("""
        graph(%x, %flag : bool):
          %zero = prim::Constant[value=0]()
          %one = prim::Constant[value=1]()
          %shape = aten::size(%x)
          %width = aten::__getitem__(%shape, %one)
          %trips = aten::sub(%width, %one)
          %rows = aten::unbind(%x, %zero)
          %top, %bottom = prim::ListUnpack(%rows)
          %chosen = prim::If(%flag)
            block0():
              -> (%top)
            block1():
              %scaled = aten::mul(%bottom, %width)
              -> (%scaled)
          %always = aten::gt(%one, %zero)
          %total = prim::Loop(%trips, %always, %chosen)
            block0(%i, %sum):
              %next = aten::add(%sum, %i, %one)
              -> (%always, %next)
          %parts = prim::ListConstruct(%total, %top)
          %joined = aten::cat(%parts, %zero)
          return (%joined)
    """)
    for device in ("cpu", "sim:0"):
        program = engine.compile(round_trip(graph), device=device, output_device="cpu")
        for flag, chosen in [(True, X[0]), (False, X[1] * 3)]:
            expected = np.concatenate([chosen + 1, X[0]])
            np.testing.assert_array_equal(program(X, flag), expected, strict=True)


def test_scopes_profiles_undefined_tensors_and_calls_without_outputs(capsys):
    graph = ab.parse("""
        graph(%x : Tensor):
          %bias : Tensor = prim::Constant(), scope: __module.a/__module.a.0 # model.py:3:0
          %seen : Tensor = prim::profile[profiled_type=Float(2, 3, device=cpu), seen_none=0](%x)
          %y : Tensor = aten::linear(%seen, %x, %bias), scope: __module.a
          %rank : int = aten::dim(%y)
          prim::Print(%rank)
          return (%y)
    """)
    np.testing.assert_array_equal(ab.interpret(graph, X), X @ X.T)
    assert capsys.readouterr().out == "2\n"


def test_an_unknown_operator_with_blocks_parses_and_compiling_names_it(engine):
    graph = ab.parse("graph(%x): %y, %z = my::twice(%x) block0(%a): -> (%a) return (%z)")
    with pytest.raises(ab.GraphError, match=r"my\.twice"):
        engine.compile(round_trip(graph))
