"""The archive's encodings of dtypes, sizes and tensor types."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from anabranch.engine.ir.errors import ArchiveError
from anabranch.engine.ir.sizes import Expression, Size, Symbol
from anabranch.engine.ir.types import Example, TensorType

MAJOR_VERSION = 8

# The schema's own numbering, which is not PyTorch's.
_NUMPY_DTYPES = {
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
    28: "uint16",
    34: "uint32",
    35: "uint64",
}
_BFLOAT16 = 13

_FUNCTIONS = {
    "Add": "add",
    "FloorDiv": "floordiv",
    "Max": "max",
    "Min": "min",
    "Mod": "mod",
    "Mul": "mul",
    "PythonMod": "mod",
}


def dtype_of(code: int) -> np.dtype[Any]:
    if code == _BFLOAT16:
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if code not in _NUMPY_DTYPES:
        raise ArchiveError(f"it uses the scalar type number {code}, which is not supported")
    return np.dtype(_NUMPY_DTYPES[code])


class Sizes:
    """Reads symbolic sizes. Their text is SymPy's, and is parsed but never evaluated."""

    def __init__(self, ranges: Mapping[str, Any]) -> None:
        self._ranges = ranges
        self._parsed: dict[str, Size] = {}

    def size(self, encoded: Mapping[str, Any]) -> Size:
        if "as_int" in encoded:
            return int(encoded["as_int"])
        text = encoded["as_expr"]["expr_str"]
        if text not in self._parsed:
            self._parsed[text] = self._convert(ast.parse(text, mode="eval").body)
        return self._parsed[text]

    def _convert(self, tree: ast.expr) -> Size:
        """None for what we do not model. Running needs no sizes: they serve checks and plans."""
        if not isinstance(tree, ast.Call) or not isinstance(tree.func, ast.Name):
            return None
        if tree.func.id == "Integer":
            return int(ast.literal_eval(tree.args[0]))
        if tree.func.id == "Symbol":
            name = str(ast.literal_eval(tree.args[0]))
            bounds = self._ranges.get(name, {})
            return Symbol(name, bounds.get("min_val"), bounds.get("max_val"))
        operands = [size for arg in tree.args if (size := self._convert(arg)) is not None]
        if tree.func.id not in _FUNCTIONS or len(operands) != len(tree.args):
            return None
        return Expression(_FUNCTIONS[tree.func.id], tuple(operands))

    def tensor_type(self, meta: Mapping[str, Any]) -> TensorType:
        dtype = dtype_of(meta["dtype"])
        hints = [size.get("as_int", _hint(size)) for size in meta["sizes"]]
        example = None if None in hints else Example(tuple(hints), dtype.itemsize)
        return TensorType(dtype, tuple(map(self.size, meta["sizes"])), example)


def _hint(size: Mapping[str, Any]) -> int | None:
    return (size.get("as_expr", {}).get("hint") or {}).get("as_int")
