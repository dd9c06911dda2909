"""The conditions on input sizes under which a program was exported, as nodes that check them.

A guard is Python source such as `L['x'].size()[0] % 3 == 0`. Its syntax tree is translated through
the tables below, and nothing else is accepted.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Mapping
from typing import Any

from anabranch.engine.errors import ArchiveError
from anabranch.engine.frontends.pt2.budget import CHARACTER, NODE, Budget
from anabranch.engine.frontends.pt2.schema import parse_expression
from anabranch.engine.ir import Graph, Value
from anabranch.engine.ir.nodes import type_of_argument
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.sizes import Size
from anabranch.engine.ir.types import LiteralType, ScalarType, TensorType
from anabranch.engine.ops.prim import GUARD, SIZE

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.And: "and_",
    ast.Or: "or_",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Not: "not_",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_UNARY = {
    "abs": "_operator.abs",
    "math.ceil": "math.ceil",
    "math.floor": "math.floor",
    "math.trunc": "math.trunc",
    "torch.sym_float": "torch.sym_float",
    "torch._sym_sqrt": "torch.sym_sqrt",
    "math.sqrt": "torch.sym_sqrt",
    "math.log2": "math.log2",
    "round": "builtins.round",
    "cast_symbool_to_symint_guardless": "torch.sym_int",
}
_FOLDS = {
    "max": "torch.sym_max",
    "min": "torch.sym_min",
    "torch.sym_max": "torch.sym_max",
    "torch.sym_min": "torch.sym_min",
}
# The results whose kind does not follow from the operands'.
_KINDS: dict[str, type] = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "not_"), bool),
    **dict.fromkeys(("ceil", "floor", "trunc", "round", "sym_int"), int),
    **dict.fromkeys(("truediv", "log2", "sym_float", "sym_sqrt"), float),
}
_BOOL = ScalarType(bool)
# No result here depends on how an input lies in memory.
_ABOUT_LAYOUT = (".stride()", ".storage_offset()")

Path = tuple[Any, ...]


def add_guards(
    graph: Graph, guards: list[str], inputs: Mapping[Path, Value], budget: Budget
) -> None:
    """`inputs` has each leaf under every path by which a guard may name it."""
    translator = _Translator(graph, inputs, budget)
    for text in dict.fromkeys(guards):
        if any(phrase in text for phrase in _ABOUT_LAYOUT):
            continue
        budget.spend(NODE + CHARACTER * len(text))
        try:
            translator.require(parse_expression(text))
        except SyntaxError as error:
            raise ArchiveError(
                f"its guard {text!r:.200} cannot be checked ({error.msg}): "
                "export the model again, with fixed shapes if need be"
            ) from None


class _Translator:
    def __init__(self, graph: Graph, inputs: Mapping[Path, Value], budget: Budget) -> None:
        self._graph = graph
        self._inputs = inputs
        self._budget = budget
        self._sizes: dict[Size, Value] = {}

    def require(self, guard: ast.expr) -> None:
        match guard:
            case ast.Compare(left, [ast.Eq()], [right]):
                value, expected = self._number(left), self._number(right)
            case _:
                value, expected = self._number(guard), True
        # Axes that share a symbol are compared when a call's inputs are accepted.
        if value != expected:
            message = f"the model was exported for inputs with {_readable(guard)}"
            self._graph.insert(
                GUARD, {"value": value, "expected": expected, "message": message}, []
            )

    def _number(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.Attribute(ast.Name("math"), "inf") | ast.Name("inf"):
                return math.inf
            case ast.Subscript(
                ast.Call(ast.Attribute(tensor, "size"), []), ast.Constant(int(axis))
            ):
                return self._size(tensor, axis)
            case ast.Subscript() | ast.Attribute():
                value = self._input(tree)
                if isinstance(value.type, ScalarType):
                    return value
                if isinstance(value.type, LiteralType) and isinstance(
                    value.type.value, int | float
                ):
                    return value.type.value
            case ast.BinOp(base, ast.Pow(), exponent):
                # In floats, since a tower of integer powers could take any time and memory.
                real = self._call("_operator.mul", self._number(base), 1.0)
                return self._call("_operator.pow", real, self._number(exponent))
            case ast.BinOp(left, operator, right):
                return self._operate(operator, left, right)
            case ast.Compare(left, [comparison], [right]):
                return self._operate(comparison, left, right)
            case ast.UnaryOp(unary, operand):
                return self._operate(unary, operand)
            case ast.BoolOp(connective, operands):
                return self._fold(f"_operator.{_OPERATORS[type(connective)]}", operands)
            case ast.IfExp(test, body, otherwise):
                return self._call("torch.sym_ite", *map(self._number, (test, body, otherwise)))
            case ast.Call(function, [operand], []) if ast.unparse(function) in _UNARY:
                return self._call(_UNARY[ast.unparse(function)], self._number(operand))
            case ast.Call(function, [_, _, *_] as operands, []) if ast.unparse(function) in _FOLDS:
                return self._fold(_FOLDS[ast.unparse(function)], operands)
        raise SyntaxError(f"{ast.unparse(tree):.80} is not arithmetic on sizes")

    def _operate(self, operator: ast.AST, *operands: ast.expr) -> Value:
        if type(operator) not in _OPERATORS:
            raise SyntaxError(f"the operator {type(operator).__name__} is not allowed")
        return self._call(f"_operator.{_OPERATORS[type(operator)]}", *map(self._number, operands))

    def _fold(self, target: str, operands: list[ast.expr]) -> Any:
        return functools.reduce(functools.partial(self._call, target), map(self._number, operands))

    def _call(self, target: str, *operands: Any) -> Value:
        self._budget.spend(NODE)
        arguments = REGISTRY[target].name_arguments(operands, {})
        kind = _KINDS.get(target.rpartition(".")[2])
        if kind is None:
            types = set(map(type_of_argument, operands))
            kind = float if ScalarType(float) in types else bool if types == {_BOOL} else int
        return self._graph.insert(target, arguments, [ScalarType(kind)]).output

    def _size(self, tensor: ast.expr, axis: int) -> Any:
        value = self._input(tensor)
        if not isinstance(value.type, TensorType) or axis >= len(value.type.shape or ()):
            raise SyntaxError(f"{ast.unparse(tensor):.80} has no axis {axis}")
        size = (value.type.shape or ())[axis]
        if isinstance(size, int):
            return size
        if size is None or size not in self._sizes:
            arguments = {"array": value, "axis": axis}
            self._sizes[size] = self._graph.insert(SIZE, arguments, [ScalarType(int, size)]).output
        return self._sizes[size]

    def _input(self, tree: ast.expr) -> Value:
        path = _path(tree)
        value = self._inputs.get(path) or self._inputs.get(path[1:])  # Or an item of **kwargs.
        if value is None:
            raise SyntaxError(f"{ast.unparse(tree):.80} is not an input")
        return value


def _path(tree: ast.expr) -> Path:
    match tree:
        case ast.Name("L"):
            return ()
        case ast.Subscript(container, ast.Constant(key)) | ast.Attribute(container, key):
            return (*_path(container), key)
        case ast.Subscript(container, ast.Tuple() | ast.UnaryOp() as literal):
            return (*_path(container), ast.literal_eval(literal))
    raise SyntaxError(f"{ast.unparse(tree):.80} is not an input")


class _AsNumPy(ast.NodeTransformer):
    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        match self.generic_visit(node):
            case ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
                return ast.Name(name)
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), axis):
                return ast.Subscript(ast.Attribute(tensor, "shape"), axis)
        return node


def _readable(guard: ast.expr) -> str:
    """The guard as its user would write it: `x.shape[0] % 3 == 0`."""
    return ast.unparse(_AsNumPy().visit(guard))
