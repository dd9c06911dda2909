"""A formula as a function that calls NumPy on matrices. Only numbers come from the graph.

An operator's own kernel checks and promotes its operands in Python, which holds the GIL for about
as long as a block's arithmetic takes. Workers that share a region would queue for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from anabranch.engine.kernels.formulas import REDUCTIONS, Formula
from anabranch.engine.ops.aten import special
from anabranch.engine.ops.aten.reductions import DOT_BLOCK, row_sums

_UFUNCS = {"and": "logical_and", "or": "logical_or", "not": "logical_not"}
_UFUNCS |= {"max": "maximum", "min": "minimum"}
_WITHOUT_OUT = {"operand", "number", "width", "cast", "where", "erf", *REDUCTIONS}
_BY_ROW, _BY_COLUMN = 1, 2
FULL = _BY_ROW | _BY_COLUMN


def extent(differs_by_row: bool, differs_by_column: bool) -> int:
    return _BY_ROW * differs_by_row | _BY_COLUMN * differs_by_column


@lru_cache(256)
def ufunc_function(
    formula: Formula, width: int, extents: Sequence[int], overwritten: int | None
) -> Callable[..., None]:
    """`function(out, *operands)` fills a dense matrix, which may be the operand `overwritten`.

    An operand is a matrix too, or a vector if its extent has no rows.
    """
    names: dict[str, Any] = {"np": np, "special": special, "row_sums": row_sums}
    exec(_Writer(formula, width, extents, overwritten, names).source(), names)
    return names.pop("function")  # type: ignore[no-any-return]


class _Writer:
    def __init__(
        self,
        formula: Formula,
        width: int,
        extents: Sequence[int],
        overwritten: int | None,
        names: dict[str, Any],
    ) -> None:
        self._terms, self._width, self._names = formula.terms, width, names
        self._operand_extents, self._overwritten = extents, overwritten
        (self._goal,) = formula.terms[-1].args
        self._args = [self._arguments(index) for index in range(self._goal + 1)]
        self._last_reader = {self._goal: self._goal}
        for index in range(self._goal, -1, -1):
            for arg in self._args[index] if index in self._last_reader else ():
                self._last_reader.setdefault(arg, index)
        self._extents: dict[int, int] = {}
        self._owned: set[int] = set()  # Terms whose memory may be written.

    def _arguments(self, index: int) -> tuple[int, ...]:
        """A sum reads the factors of a product itself, as a dot product."""
        term = self._terms[index]
        if term.op == "sum" and (summed := self._terms[term.args[0]]).op == "multiply":
            return summed.args if len(set(summed.args)) == 1 else term.args
        return term.args

    def source(self) -> str:
        operands = "".join(f", x{position}" for position in range(len(self._operand_extents)))
        lines, is_out_free = [f"def function(out{operands}):"], self._overwritten is None
        for index in sorted(self._last_reader):
            term, args = self._terms[index], self._args[index]
            self._extents[index] = self._extent(index)
            dying = [arg for arg in dict.fromkeys(args) if self._last_reader[arg] == index]
            spares = (
                f"t{arg}" for arg in dying if arg in self._owned and self._are_alike(arg, index)
            )
            buffer = "out" if index == self._goal else next(spares, "None")
            fits_out = self._extents[index] == FULL and term.dtype == self._terms[-1].dtype
            if buffer == "None" and is_out_free and fits_out and term.op not in _WITHOUT_OUT:
                buffer, is_out_free = "out", False
            lines.append(f"t{index} = {self._expression(index, buffer)}")
            lines += [f"del t{arg}" for arg in dying]
            is_shared = term.op in ("operand", "number", "width", "cast")
            if not is_shared or (term.op == "operand" and term.detail == self._overwritten):
                self._owned.add(index)
        lines.append(f"if t{self._goal} is not out: out[...] = t{self._goal}")
        return "\n ".join(lines)

    def _are_alike(self, one: int, other: int) -> bool:
        is_as_large = self._extents[one] == self._extents[other] != 0  # Else it may be a scalar.
        return is_as_large and self._terms[one].dtype == self._terms[other].dtype

    def _extent(self, index: int) -> int:
        term, result = self._terms[index], 0
        for arg in self._args[index]:
            result |= self._extents[arg]
        if term.op == "operand":
            return self._operand_extents[term.detail]  # type: ignore[no-any-return]
        return result & _BY_ROW if term.op in REDUCTIONS else result

    def _bound(self, index: int, item: Any) -> str:
        self._names[f"b{index}"] = item
        return f"b{index}"

    def _expression(self, index: int, buffer: str) -> str:
        term, args = self._terms[index], [f"t{arg}" for arg in self._args[index]]
        match term.op:
            case "operand":
                return f"x{term.detail}"
            case "number":
                return self._bound(index, np.array(float.fromhex(term.detail), term.dtype))
            case "width":
                return self._bound(index, np.array(self._width, term.dtype))
            case "cast":
                return f"{args[0]}.astype({self._bound(index, term.dtype)})"
            case "sum" if self._width > DOT_BLOCK:
                return f"row_sums({args[0]}, squared={len(args) == 2})"
            case "sum" if len(args) == 2:
                return f"np.vecdot({args[0]}, {args[1]}, keepdims=True)"
            case "sum":  # As a product, it is several times faster than NumPy's reduction.
                return f"{args[0]} @ {self._bound(index, np.ones((self._width, 1), term.dtype))}"
            case "erf":
                return f"special.erf({args[0]})"
            case "gelu" if term.dtype == np.float32 and self._extents[index] == FULL:
                return f"special.gelu_of_block({args[0]}, {buffer})"
            case "gelu":
                return f"special.gelu(np, {args[0]})"
            case "where":
                return f"np.where({', '.join(args)})"
        ufunc = self._bound(index, getattr(np, _UFUNCS.get(term.op, term.op)))
        if term.op in REDUCTIONS:
            return f"{ufunc}.reduce({args[0]}, -1, keepdims=True)"
        return f"{ufunc}({', '.join(args)}, out={buffer})"
