"""Python's own operators, for sizes and other plain numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from anabranch.engine.ir.operators import REQUIRED, Op, declare

BINARY = "add and_ eq floordiv ge gt le lshift lt matmul mod mul ne or_ pow rshift sub truediv xor"
UNARY = "abs invert neg not_ pos"
_MATH = "acos asin atan ceil cos cosh exp floor log2 sin sinh sqrt tan tanh trunc"


def _declare(name: str, function: Callable[..., Any], arguments: str, own: bool = True) -> None:
    """`own` makes `Graph.call(function, ...)` mean this operator."""
    op = Op(name, lambda xp: function, dict.fromkeys(arguments.split(), REQUIRED))
    declare(op, function if own else None)


def _keeping_float(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Unlike Python's, PyTorch's `max` and `min` give a float if either number is one."""
    return lambda a, b: float(choose(a, b)) if float in (type(a), type(b)) else choose(a, b)


for _name in BINARY.split():
    _declare(f"_operator.{_name}", getattr(operator, _name), "a b")
for _name in UNARY.split():
    _declare(f"_operator.{_name}", getattr(operator, _name), "a")
for _name in _MATH.split():
    _declare(f"math.{_name}", getattr(math, _name), "x")
_declare("builtins.round", round, "number", own=False)
_declare("torch.sym_float", float, "a", own=False)
_declare("torch.sym_int", int, "a", own=False)
_declare("torch.sym_not", operator.not_, "a", own=False)
_declare("torch.sym_max", _keeping_float(max), "a b", own=False)
_declare("torch.sym_min", _keeping_float(min), "a b", own=False)
_declare("torch.sym_ite", lambda b, t, f: t if b else f, "b t f", own=False)
for _name in ("torch.sym_sqrt", "torch._sym_sqrt"):
    _declare(_name, math.sqrt, "a", own=False)
declare(
    Op("_operator.getitem", lambda xp: operator.getitem, dict.fromkeys("ab", REQUIRED), ("a",)),
    operator.getitem,
)
