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


def with_constant(type_, value):
    return f"graph():\n  %self.w : {type_} = prim::Constant[value={value}]()\n  return (%self.w)"


@pytest.mark.parametrize(
    ("type_", "value", "expected"),
    [
        ("Long(2, strides=[1])", " 0 -2 [ CPULongType{2} ]", np.array([0, -2])),
        ("Bool(1, 2)", " 1  0 [ CPUBoolType{1,2} ]", np.array([[True, False]])),
        (
            "Float(2, 1, 1)",
            "(1,.,.) =   3  (2,.,.) =   4 [ CPUFloatType{2,1,1} ]",
            np.float32([[[3]], [[4]]]),
        ),
        ("Float(0, 3)", "[ CPUFloatType{0,3} ]", np.empty((0, 3), np.float32)),
        ("Double(1, 1, strides=[1, 1], device=cpu)", "{2.5}", np.array([[2.5]])),
        ("Double(device=cpu)", "{2.5}", np.array(2.5)),
    ],
)
def test_a_tensor_that_is_printed_exactly(type_, value, expected):
    graph = round_trip(ab.parse(with_constant(type_, value)))
    np.testing.assert_array_equal(ab.interpret(graph), expected, strict=True)


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ("Float(2, 3)", "<Tensor>"),
        ("Float(2)", " 0.3333  1.0000 [ CPUFloatType{2} ]"),
        ("Float(2)", "1e-07 *  1.0000  2.0000 [ CPUFloatType{2} ]"),
        ("ComplexFloat(2)", " 0  2 [ CPUComplexFloatType{2} ]"),
        ("ComplexFloat()", "{0}"),
    ],
)
def test_any_other_tensor_is_passed_or_refused(engine, type_, value):
    text = with_constant(type_, value)
    graph = round_trip(ab.parse(text))
    with pytest.raises(ab.GraphError, match=r"%self\.w.* line 2 .*constants=\{'self\.w': array\}"):
        engine.compile(graph)
    np.testing.assert_array_equal(engine.compile(round_trip(ab.parse(text, {"self.w": X})))(), X)


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ("Tensor[]", "[<Tensors>]"),
        ("(Tensor, int)", "(<Tensor>, 1)"),
        ("Enum<__torch__.Colour>", "__torch__.Colour.RED"),
        ("__torch__.Cache", "object(0x55d0c0)"),
        ("Device", '"meta"'),
    ],
)
def test_other_constants_that_cannot_be_read(type_, value):
    graph = round_trip(ab.parse(with_constant(type_, value)))
    with pytest.raises(ab.GraphError, match=r"cannot run:\s+%self\.w = prim::Constant, on line 2"):
        ab.interpret(graph)


def test_a_constant_dict():
    graph = ab.parse(with_constant("Dict(str, float[])", '{"a": [1.], "b": []}'))
    assert ab.interpret(round_trip(graph)) == {"a": [1.0], "b": []}


def test_an_if_with_one_block(capsys):
    text = "graph(%x : bool): {} = prim::If(%x) block0(): prim::Print(%x) -> ({}) return (%x)"
    graph = ab.parse(text.format("", ""))
    assert [ab.interpret(graph, flag) for flag in (False, True)] == [False, True]
    assert capsys.readouterr().out == "True\n"
    graph = round_trip(ab.parse(text.format("%y", "%x")))
    with pytest.raises(ab.GraphError, match=r"%y = prim::If.*no block1"):
        ab.interpret(graph, True)


def test_a_call_of_python():
    text = "graph(%x.1 : Tensor):\n  %2 : Tensor = ^{}(%x.1) # a.py:2:1\n  return (%2)"
    functions = {"flip": np.negative}
    assert (ab.interpret(ab.parse(text.format("flip[]()"), None, functions), X) == -X).all()
    graph = round_trip(ab.parse(text.format("flip[]()")))
    with pytest.raises(ab.GraphError, match=r"functions=\{'flip'"):
        ab.interpret(graph, X)
    graph = ab.parse(text.format("flip[inplace=0, Subgraph=<Graph>](2, a)b)"), None, functions)
    with pytest.raises(ab.GraphError, match="the arguments of flip"):
        ab.interpret(graph, X)


def test_a_group_that_the_optimiser_made():
    graph = ab.parse("""
        graph(%x : Tensor):
          %y : Tensor = prim::DifferentiableGraph_0(%x)
          return (%y)
        with prim::DifferentiableGraph_0 = graph(%y : Tensor(requires_grad=0)):
          %x : Tensor = aten::neg(%y)
          return (%x, %y)
    """)
    np.testing.assert_array_equal(ab.interpret(graph, X), -X)
