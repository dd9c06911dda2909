"""What a rule is given to make the formula of one node, and the table of those rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import aten, tensor_of
from anabranch.engine.kernels.formulas import (
    BOOL,
    REALS,
    Element,
    FormulaBuilder,
    Unsupported,
    is_narrow,
)
from anabranch.engine.kernels.operators import SAME_SHAPE
from anabranch.engine.ops.aten.rules import FLOAT32, limits
from anabranch.engine.ops.numpy_ops import SET_ITEM

# PyTorch refuses a number for these arguments if it does not fit the result's type.
_STORED = {"alpha", "max", "max_val", "min", "min_val", "value"}


def _computed_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return FLOAT32 if is_narrow(dtype) else dtype


class Site:
    """The node that is being lowered, as its rule sees it: with halves as float32."""

    def __init__(self, builder: FormulaBuilder, node: Node, has_axes: bool) -> None:
        self.node = node
        self.has_axes = has_axes  # Its kernel is told which axes make a row.
        self.is_numpy = is_numpys(node)
        self._builder = builder
        type_ = tensor_of(subject_of(node))
        self.own_dtype = _loop_dtype(node) if "out" in node.operand_names else type_.dtype
        self.dtype, self.shape = _computed_as(self.own_dtype), type_.shape
        dtypes = [tensor.dtype for tensor in map(tensor_of, node.operands) if tensor]
        dtypes = dtypes if self.own_dtype == BOOL else [self.own_dtype]
        self.half: Any = next(filter(is_narrow, dtypes), None)

    def argument(self, name: str, known: dict[Value, Element]) -> Any:
        """Widened, after the rounding that the node's own kernel gives it."""
        given = self.node.arguments[name]
        item = known[given] if isinstance(given, Value) else given
        is_number = type(given) in (int, float) or (item is not given and not tensor_of(given))
        if self.half is not None and is_number:
            item = self._number(name, item)
        elif not is_number and item is not given and item.dtype.kind in "iu" and rank_of(given):
            item = self.rounded(item)
        if isinstance(item, Element):
            return self._builder.cast(item, _computed_as(item.dtype))
        return item

    def _number(self, name: str, item: Any) -> Any:
        """PyTorch's arithmetic keeps a number's precision. Its comparisons and NumPy do not."""
        is_rounded = self.is_numpy or self.dtype == BOOL
        if is_rounded and isinstance(item, Element):
            return self.rounded(item)
        if is_rounded or name in _STORED or ".where." in self.node.target:
            require(not isinstance(item, Element))
            require(not float(limits(self.half).max) < abs(item) < math.inf)
        nearest = float(self.half.type(item)) if is_rounded else item
        return item if nearest == item else nearest

    def rounded(self, x: Element) -> Element:
        return x if self.half is None else self._builder.cast(x, self.half)

    def real(self, item: Any) -> Any:
        """An operand as the result's floating-point type, in which both libraries compute."""
        require(self.dtype in REALS)
        return self._builder.cast(item, self.dtype)

    def number(self, item: Any) -> Any:
        """An operand as the result's type. Only NumPy's rules for integers are known."""
        return self.cast(item, self.dtype) if self.is_numpy else self.real(item)

    def joined(self, real: Element, imag: Element) -> Element:
        return self._builder.term("complex", self.dtype, real, imag)

    def cast(self, item: Any, dtype: np.dtype[Any]) -> Any:
        return self._builder.cast(item, dtype)

    def compared(self, *items: Any) -> list[Element]:
        """PyTorch promotes mixed operands in its own way, so those have no formula."""
        if self.is_numpy and self.half is None:
            given = [x for name, x in self.node.arguments.items() if name != "out"]
            kinds = list(map(_promoted_as, given))
            common = np.result_type(*(kind(0) if type(kind) is type else kind for kind in kinds))
            # NumPy compares int64 with uint64 exactly, which no common type does.
            require(common.kind != "f" or any(np.dtype(kind).kind == "f" for kind in kinds))
            return [self.cast(item, np.dtype("u1") if common == BOOL else common) for item in items]
        dtypes = {tensor_of(value).dtype for value in self.node.operands if tensor_of(value)}
        dtypes |= {item.dtype for item in items if isinstance(item, np.generic)}
        require(len(dtypes) == 1 and (dtype := _computed_as(*dtypes)) in REALS)
        return [self._builder.cast(item, dtype) for item in items]

    def row(self, x: Any, axis: Any, keepdims: Any = True) -> Any:
        """`x`, if the node works along its last axis."""
        require(isinstance(x, Element) and x.dtype == self.dtype)
        if self.half is not None:  # Asked for in half precision, it would be rounded first.
            require(tensor_of(self.node.operands[0]).dtype == self.half)
        if self.has_axes:
            self._builder.row = (-1,)
            return self.real(x)
        require(keepdims is True and self.cover(axis) == (-1,))
        # A fused loop tells rows from the columns beside them by their example lengths.
        require(
            all(tensor_of(v).example.shape[-1:] != (1,) for v in self.node.operands if tensor_of(v))
        )
        return self.real(x)

    def cover(self, axis: Any) -> tuple[int, ...]:
        """Note the axes of its first operand that the node reduces. A formula has one such set."""
        rank = rank_of(self.node.operands[0])
        axes = range(rank) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
        require(axes and all(type(each) is int and -rank <= each < rank for each in axes))
        row = tuple(sorted({each % rank - rank for each in axes}))
        require(len(row) == len(axes) and self._builder.row in ((), row))
        self._builder.row = row
        return row


def is_numpys(node: Node) -> bool:
    return node.target.startswith(("numpy.", SAME_SHAPE))


def rank_of(item: object) -> int:
    return len(type_.shape) if (type_ := tensor_of(item)) else 0


def target_of(node: Node) -> Any:
    """The array that a store writes: by assignment, or as a ufunc's `out`."""
    if node.target == SET_ITEM:
        return node.arguments.get("0")
    is_store = "out" in node.operand_names and node.op.elementwise
    return node.arguments["out"] if is_store and node.target.startswith("numpy.") else None


def subject_of(node: Node) -> Any:
    """What the node makes or writes."""
    target = target_of(node)
    return node.outputs[0] if target is None else target


def _promoted_as(item: Any) -> Any:
    """A dtype, or one of Python's numbers, which yield to an array's."""
    if tensor := tensor_of(item):
        return tensor.dtype
    kind = getattr(item.type, "kind", None) if isinstance(item, Value) else type(item)
    require(kind in (bool, int, float, complex) or isinstance(item, np.number | np.bool_))
    return kind if kind in (int, float, complex) else np.dtype(kind)


def _loop_dtype(node: Node) -> Any:
    """What a ufunc computes in, before it casts the result for `out`."""
    ufunc = getattr(np, node.target.removeprefix("numpy."), None)
    args, kwargs = node.op.arrange(node.arguments)
    if not isinstance(ufunc, np.ufunc):
        raise Unsupported
    try:
        return ufunc.resolve_dtypes(tuple(map(_promoted_as, [*args, kwargs["out"]])))[-1]
    except TypeError:  # The casting rule forbids it.
        raise Unsupported from None


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule_for(numpy: str = "", torch: str = "") -> Callable[[Rule], Rule]:
    """In `torch`, a trailing * stands for the overloads for a tensor and for a number."""
    overloads = [
        overload
        for name in torch.split()
        for overload in ([f"{name[:-1]}.Tensor", f"{name[:-1]}.Scalar"] if "*" in name else [name])
    ]

    def register(rule: Rule) -> Rule:
        names = [*(f"numpy.{name}" for name in numpy.split()), *map(aten, overloads)]
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register
