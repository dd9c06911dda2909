"""Formulas that end at their reductions, which can therefore be taken in parts and in any order."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.formulas import (
    REALS,
    REDUCTIONS,
    Element,
    Formula,
    FormulaBuilder,
    identity_of,
)


class Total(NamedTuple):
    """A result that is a reduction, or a mean."""

    result: int  # Its number among the results.
    term: int  # The reduction's.
    op: str
    dtype: np.dtype[Any]
    is_mean: bool

    @property
    def identity(self) -> Any:
        return identity_of(self.op, self.dtype)

    def finish(self, xp: Any, parts: Any, out: Any, width: int) -> None:
        """`parts` has a row of partial results for each part, or is `out` itself."""
        if parts is not out:
            getattr(xp, self.op)(parts, axis=0, out=out)
        if self.is_mean:
            xp.divide(out, width, out=out)


def totals_of(formula: Formula) -> list[Total]:
    """Empty unless every result that needs a reduction is one, and no reduction needs another."""
    terms, is_late, found = formula.terms, formula.after_reductions(), []
    for result, index in enumerate(formula.results):
        (index,) = terms[index].args
        if is_mean := terms[index].op == "divide" and terms[terms[index].args[1]].op == "width":
            index = terms[index].args[0]
        if is_late[index]:
            op, dtype, args, _ = terms[index]
            if formula.stores or op not in REDUCTIONS or is_late[args[0]]:
                return []
            found.append(Total(result, index, op, dtype, is_mean))
    return found


def is_compensated(total: Total, along_rows: bool) -> bool:
    """Across rows NumPy adds one after another too. Along them it adds in pairs."""
    return along_rows and total.op == "sum" and total.dtype in REALS


def accumulating(
    formula: Formula, count: int, along_rows: bool
) -> tuple[Formula, tuple[tuple[int, int], ...]]:
    """A formula that combines each total with what its result holds already, and which results are
    thus operands too. Those follow the `count` operands that there are.

    With `along_rows` the innermost loop is a reduction, and a sum has one more result, after all
    the others, for what rounding has lost. Otherwise the formula has no reduction left.
    """
    builder, is_late = FormulaBuilder(), formula.after_reductions()
    known: dict[int, Element] = {}
    for index, (op, dtype, args, detail) in enumerate(formula.terms[: formula.results.start]):
        if not is_late[index]:
            known[index] = builder.term(op, dtype, *map(known.__getitem__, args), detail=detail)
    results: list[Any] = [known.get(formula.terms[index].args[0]) for index in formula.results]
    pairs: list[tuple[int, int]] = []

    def held_by(result: int, dtype: np.dtype[Any]) -> Any:
        pairs.append((count + len(pairs), result))
        return builder.operand(pairs[-1][0], dtype)

    for total in totals_of(formula):
        x: Any = known[formula.terms[total.term].args[0]]
        x, before = x.apply(total.op) if along_rows else x, held_by(total.result, total.dtype)
        after = results[total.result] = before.apply(REDUCTIONS[total.op], x)
        if is_compensated(total, along_rows):
            taken = after - before
            lost = (before - (after - taken)) + (x - taken)  # NaN once the total is infinite.
            lost = lost.apply("equal", lost).choose(lost, 0, total.dtype)
            results.append(held_by(len(results), total.dtype) + lost)
    builder.row = (-1,) * along_rows
    return builder.finish(results), tuple(pairs)
