"""What a fused loop computes, as arithmetic on single elements and sums along a row."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

BOOL = np.dtype(bool)
REALS = (np.dtype(np.float32), np.dtype(np.float64))
REDUCTIONS = ("sum", "max", "min")
COMPARISONS = {
    "equal": "==",
    "greater": ">",
    "greater_equal": ">=",
    "less": "<",
    "less_equal": "<=",
    "not_equal": "!=",
}
INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "or": "|"}
INFIX |= COMPARISONS
_PASSES = {"operand": 0, "number": 0, "cast": 0, "width": 0, "gelu": 15, "erf": 15}


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Formulas only load, store and round to these two. Arithmetic on them is in float32."""
    return dtype.itemsize == 2 and dtype.name in ("float16", "bfloat16")


class Unsupported(Exception):
    """A node has no formula."""


class Term(NamedTuple):
    """One step. `detail` is an operand's position, or a number in hexadecimal."""

    op: str
    dtype: np.dtype[Any]
    args: tuple[int, ...] = ()
    detail: Any = None


class Formula(NamedTuple):
    """Terms that refer to earlier ones by position. The last is the result."""

    terms: tuple[Term, ...]

    @property
    def has_rows(self) -> bool:
        return any(term.op in REDUCTIONS for term in self.terms)

    @property
    def passes(self) -> int:
        """About how often an array library goes over the data to compute it."""
        return sum(_PASSES.get(term.op, 1) for term in self.terms)

    def varying(self, operands: tuple[Any, ...]) -> list[bool]:
        """Which terms differ along a row, given which operands do."""
        varies: list[bool] = []
        for term in self.terms:
            if term.op == "operand":
                varies.append(bool(operands[term.detail]))
            else:
                varies.append(term.op not in REDUCTIONS and any(varies[i] for i in term.args))
        return varies

    def needed_by(self, goal: int, is_known: Any) -> list[int]:
        """The terms to compute for `goal`, in order. Reductions and known terms end the search."""
        needed = {goal}
        for index in range(goal, -1, -1):
            term = self.terms[index]
            if index in needed and term.op not in REDUCTIONS and not is_known(index):
                needed.update(term.args)
        return sorted(needed)


class Axes(NamedTuple):
    """How a formula lies over its first operand, where rows along the last axis do not say it."""

    row: tuple[int, ...]  # The axes that a reduction covers.
    by_channel: bool = False  # Vectors run along axis 1.
    groups: int = 0  # If there are any, axis 1 counts as two: the group, and the channel in it.


class FormulaBuilder:
    """Collects terms, each once."""

    def __init__(self) -> None:
        self._terms: dict[Term, int] = {}

    def term(self, op: str, dtype: np.dtype[Any], *args: Element, detail: Any = None) -> Element:
        term = Term(op, dtype, tuple(arg.index for arg in args), detail)
        return Element(self, self._terms.setdefault(term, len(self._terms)), dtype)

    def operand(self, position: int, dtype: np.dtype[Any]) -> Element:
        if (
            not (dtype.kind in "biuf" or is_narrow(dtype))
            or dtype.char == "g"
            or not dtype.isnative
        ):
            raise Unsupported
        return self.term("operand", dtype, detail=position)

    def cast(self, item: Any, dtype: np.dtype[Any]) -> Element:
        if isinstance(item, Element):
            return item if item.dtype == dtype else self.term("cast", dtype, item)
        if dtype.kind != "f" or not isinstance(item, int | float | np.integer | np.floating):
            raise Unsupported
        largest = float(np.finfo(dtype).max)
        if (
            largest < abs(item if isinstance(item, int) else float(item)) < math.inf
        ):  # Operators differ in what they make of that.
            raise Unsupported
        return self.term("number", dtype, detail=float(dtype.type(item)).hex())

    def finish(self, result: Element) -> Formula:
        return Formula((*self._terms, Term("cast", result.dtype, (result.index,))))


def _infix(op: str, reflected: bool = False) -> Any:
    def method(self: Element, other: Any) -> Element:
        other = self.builder.cast(other, self.dtype)
        return other.apply(op, self) if reflected else self.apply(op, other)

    return method


class Element:
    """A term, with Python's operators."""

    def __init__(self, builder: FormulaBuilder, index: int, dtype: np.dtype[Any]) -> None:
        self.builder = builder
        self.index = index
        self.dtype = dtype

    def apply(self, op: str, *others: Any) -> Element:
        args = [self.builder.cast(other, self.dtype) for other in others]
        return self.builder.term(op, BOOL if op in COMPARISONS else self.dtype, self, *args)

    def choose(self, if_true: Any, if_false: Any, dtype: np.dtype[Any]) -> Element:
        cast = self.builder.cast
        choices = cast(if_true, dtype), cast(if_false, dtype)
        return self.builder.term("where", dtype, cast(self, BOOL), *choices)

    def mean(self) -> Element:
        return self.apply("sum") / self.builder.term("width", self.dtype)  # type: ignore[no-any-return]

    def __neg__(self) -> Element:
        return self.apply("negative")

    __add__, __radd__ = _infix("add"), _infix("add", True)
    __sub__, __rsub__ = _infix("subtract"), _infix("subtract", True)
    __mul__, __rmul__ = _infix("multiply"), _infix("multiply", True)
    __truediv__, __rtruediv__ = _infix("divide"), _infix("divide", True)
    __gt__, __lt__ = _infix("greater"), _infix("less")
