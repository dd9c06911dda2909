"""The archive's encodings of literals, dtypes, sizes and tensor types."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np

from anabranch.engine.errors import ArchiveError
from anabranch.engine.frontends.pt2.budget import CHARACTER, ITEM, Budget
from anabranch.engine.frontends.python_syntax import syntax_tree
from anabranch.engine.ir.sizes import Expression, Size, Symbol
from anabranch.engine.ir.spelling import dtype_named
from anabranch.engine.ir.types import Example, TensorType

T = TypeVar("T")

ATEN = "torch.ops.aten."
MAJOR_VERSION = 8
MAX_EXPRESSION_LENGTH = 50_000

# The schema's own numbering, which is not PyTorch's.
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
_COMPLEX32 = 9

# A size after many convolutions can nest more deeply than Python parses.
_MAX_MODELLED_CALLS = 150

_FUNCTIONS = {
    "Add": "add",
    "CleanDiv": "floordiv",
    "FloorDiv": "floordiv",
    "Max": "max",
    "Min": "min",
    "Mod": "mod",
    "Mul": "mul",
    "PythonMod": "mod",
}


def only_entry(union: Mapping[str, Any]) -> tuple[str, Any]:
    (entry,) = union.items()
    return entry


def expect(item: object, kind: type[T]) -> T:
    if type(item) is not kind:
        raise ValueError(f"expected {kind.__name__}, got {item!r:.40}")
    return item


def natural(item: object) -> int:
    if not 0 <= (number := expect(item, int)) < 2**63:
        raise ValueError(f"expected a size, got {number}")
    return number


def parse_expression(text: str) -> ast.expr:
    """The syntax tree of Python or SymPy text, which is never evaluated."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise SyntaxError(f"it is longer than the limit of {MAX_EXPRESSION_LENGTH:,} characters")
    try:
        return cast(ast.expr, syntax_tree(text, "eval").body)
    except (MemoryError, RecursionError):  # The parser's two ways to say so.
        raise SyntaxError("it is nested too deeply") from None


def dtype_of(code: int) -> np.dtype[Any]:
    if code in _DTYPES:
        return dtype_named(_DTYPES[code])
    name = "complex32" if code == _COMPLEX32 else f"number {code!r:.40}"
    raise ArchiveError(
        f"it uses the dtype {name}, which is not supported: convert those tensors before exporting"
    )


class Sizes:
    """Reads sizes, with the ranges of their symbols."""

    def __init__(self, ranges: Mapping[str, Any], budget: Budget) -> None:
        self._budget = budget
        self._ranges = ranges
        self._parsed: dict[str, Size] = {}

    def size(self, encoded: Mapping[str, Any]) -> Size:
        if "as_int" in encoded:
            return expect(encoded["as_int"], int)
        text = encoded["as_expr"]["expr_str"]
        if text not in self._parsed:
            self._budget.spend(CHARACTER * len(text))
            is_modelled = text.count("(") <= _MAX_MODELLED_CALLS
            self._parsed[text] = self._convert(_parse_size(text)) if is_modelled else None
        return self._parsed[text]

    def _convert(self, tree: ast.expr) -> Size:
        """None for what we do not model. Running needs no sizes: they serve checks and plans."""
        match tree:
            case ast.Call(ast.Name("Integer"), [ast.Constant(int(number))]):
                return number
            case ast.Call(
                ast.Name("Integer"), [ast.UnaryOp(ast.USub(), ast.Constant(int(number)))]
            ):
                return -number
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                return self._symbol(name)
            case ast.Call(ast.Name("Pow"), [base, exponent]):
                root, power = self._convert(base), self._convert(exponent)
                if isinstance(root, Symbol) and isinstance(power, int) and 2 <= power <= 8:
                    return Expression("mul", (root,) * power)
            case ast.Call(ast.Name(name), args) if name in _FUNCTIONS:
                operands = [size for arg in args if (size := self._convert(arg)) is not None]
                is_binary = _FUNCTIONS[name] in ("floordiv", "mod")
                if len(operands) == len(args) and (len(args) == 2 if is_binary else len(args) > 1):
                    return Expression(_FUNCTIONS[name], tuple(operands))
        return None

    def _symbol(self, name: str) -> Symbol:
        bounds = [self._ranges.get(name, {}).get(end) for end in ("min_val", "max_val")]
        low, high = (None if bound is None else expect(bound, int) for bound in bounds)
        # Export takes every size to be at least 2 while it traces, and records that. PyTorch
        # then accepts 0 and 1 all the same, and leaves it to the guards to refuse them.
        return Symbol(name, 0 if low == 2 else low, high)

    def tensor_type(self, meta: Mapping[str, Any]) -> TensorType:
        self._budget.spend(ITEM * len(meta["sizes"]))
        dtype = dtype_of(meta["dtype"])
        hints = list(map(hint_of, meta["sizes"]))
        example = None if None in hints else Example(tuple(map(natural, hints)), dtype.itemsize)
        return TensorType(dtype, tuple(map(self.size, meta["sizes"])), example)


def _parse_size(text: str) -> ast.expr:
    """SymPy's `srepr` has only numbers, symbols, and functions of those."""
    pending = [root := parse_expression(text)]
    while pending:
        match pending.pop():
            case ast.Call(ast.Name("Symbol" | "Dummy" | "Float"), [ast.Constant(str())]):
                pass
            case ast.Call(ast.Name(), operands) | ast.Tuple(operands):
                pending += operands
            case ast.UnaryOp(_, operand):
                pending.append(operand)
            case ast.Name() | ast.Constant(int() | float()):
                pass
            case _:
                raise ArchiveError(f"{text!r:.200} is not a size: export the model again")
    return root


def hint_of(size: Mapping[str, Any]) -> Any:
    """Its value in the example, or None."""
    return (size if "as_int" in size else size["as_expr"].get("hint") or {}).get("as_int")
