"""Python's own operators, for sizes and other plain numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from anabranch.engine.ir.operators import REQUIRED, Op, declare

BINARY = "add and_ eq floordiv ge gt le lshift lt matmul mod mul ne or_ pow rshift sub truediv xor"
UNARY = "abs invert neg not_ pos"


def _declare(name: str, function: Callable[..., Any], arity: int) -> None:
    declare(Op(name, lambda xp: function, dict.fromkeys("ab"[:arity], REQUIRED)), function)


for _name in BINARY.split():
    _declare(f"_operator.{_name}", getattr(operator, _name), 2)
for _name in UNARY.split():
    _declare(f"_operator.{_name}", getattr(operator, _name), 1)
for _name in ("ceil", "floor", "trunc"):
    _declare(f"math.{_name}", getattr(math, _name), 1)
declare(
    Op("_operator.getitem", lambda xp: operator.getitem, dict.fromkeys("ab", REQUIRED), ("a",)),
    operator.getitem,
)
