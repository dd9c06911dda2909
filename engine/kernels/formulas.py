"""What a fused loop computes, as arithmetic on single elements and reductions of rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

BOOL = np.dtype(bool)
REALS = (np.dtype(np.float32), np.dtype(np.float64))
REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
COMPARISONS = {
    "equal": "==",
    "greater": ">",
    "greater_equal": ">=",
    "less": "<",
    "less_equal": "<=",
    "not_equal": "!=",
}
INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "or": "|"}
INFIX |= {"xor": "^"} | COMPARISONS
_ON_TRUTHS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_PASSES = {"operand": 0, "number": 0, "cast": 0, "width": 0, "whole": 0, "gelu": 15, "erf": 15}
_PASSES |= dict.fromkeys(("complex", "imag", "real"), 0)
# In additions, as compiled for the host.
_COSTS = {"operand": 1, "number": 0, "cast": 0, "width": 0, "whole": 0, "divide": 4, "sqrt": 6}
_COSTS |= dict.fromkeys(("floor_divide", "fmod", "remainder", "hypot"), 10)
ANGLES = ("sin", "cos")
ELEMENTARY = frozenset(
    "arctan2 cos erf exp expm1 gelu log log10 log1p log2 power sin tanh".split()  # noqa: SIM905
)
_COSTS |= dict.fromkeys(ELEMENTARY, 20)


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Formulas only load, store and round to these two. Arithmetic on them is in float32."""
    return dtype.itemsize == 2 and dtype.type.__name__ in ("float16", "bfloat16")


def computed_as(stored: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which kernels multiply floats, or weights of int8."""
    return REALS[0] if stored.itemsize < 4 else stored


class Unsupported(Exception):
    """A node has no formula."""


class Term(NamedTuple):
    """One step. `detail` is an operand's position, an integer, or a float in hexadecimal.

    `whole` gives its argument, which must have the loop's full shape: a mask does not broadcast.
    """

    op: str
    dtype: np.dtype[Any]
    args: tuple[int, ...] = ()
    detail: Any = None


@dataclass(frozen=True, slots=True)
class Formula:
    """Terms that refer to earlier ones by position. The last ones are the results."""

    terms: tuple[Term, ...]
    result_count: int = 1
    stores: bool = False  # The last result goes into the last operand, which is the *target*.
    row: tuple[int, ...] = ()  # The axes that every reduction covers, counted from the end.
    # The operands and results that lack those axes, as a reduction does without `keepdims`.
    dropped: frozenset[int] = frozenset()
    # For a Python int that becomes a narrower integer: its position, and the range that fits.
    limits: tuple[tuple[int, int, int], ...] = ()
    # The term that picks the elements of a store. Another thread may be writing the others.
    mask: int | None = None
    # The rest follows from those. It is kept, since each new layout of operands needs it.
    # By position, the terms of the operands that are read. A target need not be.
    operands: dict[int, int] = field(init=False, compare=False)
    passes: int = field(init=False, compare=False)  # How often an array library goes over the data.
    # The same with regard to time. Some functions are slow, and so are masks and rows.
    host_passes: int = field(init=False, compare=False)
    cost: int = field(init=False, compare=False)  # Of an element, in additions of bytes.
    # A compiled kernel learns only as it goes of a huge angle or quotient, or of a float that
    # fits no integer.
    may_decline: bool = field(init=False, compare=False)
    _hash: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        terms = self.terms
        used = {index for term in terms for index in term.args}
        passes = sum(_PASSES.get(term.op, 1) for term in terms)
        slow = sum(t.op in ELEMENTARY or t.op in REDUCTIONS or t.op == "whole" for t in terms)
        widest = max(term.dtype.itemsize for term in terms if term.op != "operand")
        derived = {
            "operands": {
                t.detail: i for i, t in enumerate(terms) if t.op == "operand" and i in used
            },
            "passes": passes,
            "host_passes": max(passes, 1) + self.stores + 4 * slow,
            "cost": (sum(_COSTS.get(term.op, 1) for term in terms) + self.result_count) * widest,
            "may_decline": any(
                term.op in (*ANGLES, "fmod") or self.truncates(term) for term in terms
            ),
            "_hash": hash(terms),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return self._hash

    @property
    def results(self) -> range:
        return range(len(self.terms) - self.result_count, len(self.terms))

    @property
    def has_rows(self) -> bool:
        return bool(self.row)

    def truncates(self, term: Term) -> bool:
        is_to_integer = term.op == "cast" and term.dtype.kind in "iu"
        return is_to_integer and self.terms[term.args[0]].dtype in REALS

    def with_all_axes(self, arrays: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """The shapes and strides of the operands, with a last axis for those that lack it."""
        return [
            ((*own, 1), (*steps, 0)) if position in self.dropped and own else (own, steps)
            for position, (own, steps) in enumerate(arrays)
        ]

    def for_stage(self) -> Formula:
        """It writes every element, and gives any mask as one more result."""
        if self.mask is None:
            return self
        terms = (*self.terms, Term("cast", BOOL, (self.mask,)))
        return replace(self, terms=terms, result_count=self.result_count + 1, mask=None)

    def after_reductions(self) -> list[bool]:
        """Which terms are reductions, or need one."""
        found: list[bool] = []
        for term in self.terms:
            found.append(term.op in REDUCTIONS or any(found[index] for index in term.args))
        return found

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
        self.row: tuple[int, ...] = ()
        self.mask: int | None = None
        self._terms: dict[Term, int] = {}
        self._python_ints: dict[int, int] = {}  # Their positions, by their terms.
        self._halves: dict[int, Element] = {}  # By the terms that widen them.
        self._int_limits: dict[tuple[int, int, int], None] = {}

    def term(self, op: str, dtype: np.dtype[Any], *args: Element, detail: Any = None) -> Element:
        term = Term(op, dtype, tuple(arg.index for arg in args), detail)
        return Element(self, self._terms.setdefault(term, len(self._terms)), dtype)

    def operand(self, position: int, dtype: np.dtype[Any], is_python: bool = False) -> Element:
        element = self.term("operand", _supported(dtype), detail=position)
        if is_python and dtype.kind == "i":
            self._python_ints[element.index] = position
        return element

    def cast(self, item: Any, dtype: np.dtype[Any]) -> Element:
        if "c" in (dtype.kind, getattr(item, "dtype", dtype).kind):
            return self._complex(item, dtype)
        if not isinstance(item, Element):
            return self.term("number", _supported(dtype), detail=_spelled(item, dtype))
        if item.index in self._python_ints and item.dtype != dtype:
            if dtype.kind in "iu":
                limits = np.iinfo(dtype)
                self._int_limits[self._python_ints[item.index], limits.min, limits.max] = None
            elif dtype != BOOL:  # NumPy makes a double of it first.
                item = self.term("cast", REALS[1], item)
        if item.dtype == dtype:
            return item  # type: ignore[no-any-return]
        if item.index in self._halves and self._halves[item.index].dtype == dtype:
            return self._halves[item.index]
        result = self.term("cast", _supported(dtype), item)
        if dtype in REALS and is_narrow(item.dtype):
            self._halves[result.index] = item
        return result

    def _complex(self, item: Any, dtype: np.dtype[Any]) -> Element:
        if _supported(dtype).kind != "c":  # NumPy warns that the imaginary part is lost.
            raise Unsupported
        if isinstance(item, Element) and item.dtype == dtype:
            return item
        if isinstance(item, Element):
            parts = item.parts() if item.dtype.kind == "c" else (item, 0)
        else:
            parts = (
                (item.real, item.imag) if isinstance(item, complex | np.complex64) else (item, 0)
            )
        return self.term("complex", dtype, *(self.cast(x, np.finfo(dtype).dtype) for x in parts))

    def parts(self, x: Element) -> tuple[Element, Element]:
        """Those of a complex number. Terms only load, join and store whole ones."""
        op, _, args, _ = list(self._terms)[x.index]
        dtype = np.finfo(x.dtype).dtype
        if op == "complex":
            return Element(self, args[0], dtype), Element(self, args[1], dtype)
        return self.term("real", dtype, x), self.term("imag", dtype, x)

    def finish(
        self, results: Sequence[Element], stores: bool = False, dropped: Iterable[int] = ()
    ) -> Formula:
        """In `dropped`, the results are numbered after the operands."""
        terms = (*self._terms, *(Term("cast", x.dtype, (x.index,)) for x in results))
        limits = (*self._int_limits,)
        return Formula(terms, len(results), stores, self.row, frozenset(dropped), limits, self.mask)


def _supported(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if not (dtype.kind in "biufc" or is_narrow(dtype)) or dtype.char in "gG" or not dtype.isnative:
        raise Unsupported
    return dtype


def _spelled(number: Any, dtype: np.dtype[Any]) -> Any:
    """Operators differ in what they make of a number that does not fit, so that has no formula."""
    if not isinstance(number, int | float | np.integer | np.floating | np.bool_):
        raise Unsupported
    if dtype == BOOL:
        return bool(number)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if isinstance(number, float | np.floating) or not limits.min <= int(number) <= limits.max:
            raise Unsupported
        return int(number)
    size = abs(number if isinstance(number, int) else float(number))
    if dtype.kind != "f" or float(np.finfo(dtype).max) < size < math.inf:
        raise Unsupported
    return float(dtype.type(number)).hex()


def identity_of(reduction: str, dtype: np.dtype[Any]) -> Any:
    if reduction in ("sum", "prod"):
        return dtype.type(reduction == "prod").item()
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max
    if dtype == BOOL:
        return reduction == "min"
    return -math.inf if reduction == "max" else math.inf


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
        if self.dtype == BOOL:
            op = _ON_TRUTHS.get(op, op)
        return self.builder.term(op, BOOL if op in COMPARISONS else self.dtype, self, *args)

    def choose(self, if_true: Any, if_false: Any, dtype: np.dtype[Any]) -> Element:
        cast = self.builder.cast
        choices = cast(if_true, dtype), cast(if_false, dtype)
        if dtype.kind == "c":
            pairs = zip(choices[0].parts(), choices[1].parts(), strict=True)
            return self.builder.term(
                "complex", dtype, *(self.choose(a, b, a.dtype) for a, b in pairs)
            )
        return self.builder.term("where", dtype, cast(self, BOOL), *choices)

    def parts(self) -> tuple[Any, Any]:
        return self.builder.parts(self)

    def mean(self) -> Element:
        return self.apply("sum") / self.builder.term("width", self.dtype)  # type: ignore[no-any-return]

    def __neg__(self) -> Element:
        return self.apply("negative")

    __add__, __radd__ = _infix("add"), _infix("add", True)
    __sub__, __rsub__ = _infix("subtract"), _infix("subtract", True)
    __mul__, __rmul__ = _infix("multiply"), _infix("multiply", True)
    __truediv__, __rtruediv__ = _infix("divide"), _infix("divide", True)
    __gt__, __lt__ = _infix("greater"), _infix("less")
