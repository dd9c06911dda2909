"""Symbolic sizes: the axes that may vary, and arithmetic on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias


@dataclass(frozen=True, slots=True)
class Symbol:
    """A size that is fixed by a run's inputs or data, within inclusive bounds."""

    name: str
    low: int | None = field(default=None, compare=False)
    high: int | None = field(default=None, compare=False)

    def allows(self, size: int) -> bool:
        """Whether `size` is within the bounds."""
        return (self.low is None or size >= self.low) and (self.high is None or size <= self.high)

    def __str__(self) -> str:
        return self.name


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}
_INFIX = {"add": " + ", "mul": "*", "floordiv": "//", "mod": "%"}


@dataclass(frozen=True, slots=True)
class Expression:
    """One of `FUNCTIONS`, applied to sizes."""

    function: str
    operands: tuple[int | Symbol | Expression, ...]

    def __str__(self) -> str:
        if self.function in _INFIX:
            return f"({_INFIX[self.function].join(map(str, self.operands))})"
        return f"{self.function}({', '.join(map(str, self.operands))})"


# None is a size about which nothing is known.
Size: TypeAlias = int | Symbol | Expression | None


def evaluate(size: Size, bindings: Mapping[Symbol, int]) -> int | None:
    """The size's value, or None if it needs a symbol that is not bound."""
    if isinstance(size, Symbol):
        return bindings.get(size)
    if not isinstance(size, Expression):
        return size
    operands = [evaluate(operand, bindings) for operand in size.operands]
    if None in operands:
        return None
    try:
        return int(FUNCTIONS[size.function](*operands))
    except ZeroDivisionError:
        return None


def symbols_in(size: Size) -> Iterator[Symbol]:
    if isinstance(size, Symbol):
        yield size
    elif isinstance(size, Expression):
        for operand in size.operands:
            yield from symbols_in(operand)
