"""A formula as the source of a Numba kernel. Nothing but numbers comes from the graph.

`kernel(table)` gets integers: the sizes of three outer axes and of a row, and then for each
operand, for the result and for a scratch area, its address and its four strides in bytes. It
returns whether an element was beyond it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.tuning.formulas import BOOL, INFIX, REDUCTIONS, Formula, Term

AXES = 4
UNIFORM, DENSE, STRIDED = range(3)  # How an operand runs along a row.
LARGEST_ANGLE = 1e12
ANGLES = ("sin", "cos")
SCRATCH_ITEMSIZE = 8
# A sum goes by blocks, so that each partial sum takes about 16 elements, as in NumPy. A loop
# over dense operands keeps vectors of partial sums, and one over strided operands may keep one.
_DENSE_BLOCK, _STRIDED_BLOCK = 512, 16
_FROM_NUMPY = ("absolute", "ceil", "floor", "negative", "rint", "sqrt")


class Variant(NamedTuple):
    """A formula, and what its kernel may assume about the operands."""

    formula: Formula
    kinds: tuple[int, ...]
    # The operand whose memory takes the result. LLVM would otherwise find that two pointers
    # overlap, and choose its scalar loop.
    overwritten: int | None

    def source(self) -> str:
        return _Writer(self).write()

    def scratch_rows(self) -> int:
        return len(_Writer(self).saved)


def _stored_as(dtype: np.dtype[Any]) -> str:
    return "np.uint8" if dtype == BOOL else f"np.{dtype.name}"


class _Writer:
    """One loop along the row per reduction, and one for the result."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._terms = terms = variant.formula.terms
        self._varies = variant.formula.varying(variant.kinds)
        self._lines: list[str] = []
        self._goals = [
            *(i for i, term in enumerate(terms) if term.op in REDUCTIONS),
            len(terms) - 1,
        ]
        # A term is computed in the first loop that needs it, and saved if a later one does too.
        self._computed_in: dict[int, int] = {}
        self.saved: dict[int, int] = {}
        self._loops = [self._plan_loop(goal) for goal in self._goals]

    def _plan_loop(self, goal: int) -> list[int]:
        done = self._computed_in
        needed = self._variant.formula.needed_by(self._terms[goal].args[0], done.__contains__)
        for index in needed:
            if index in done and self._varies[index]:
                self.saved.setdefault(index, len(self.saved))
            elif self._terms[index].op != "operand" or not self._varies[index]:
                done.setdefault(index, goal)
        done[goal] = goal
        return needed

    def _emit(self, depth: int, line: str) -> None:
        self._lines.append(" " * depth + line)

    def write(self) -> str:
        count, overwritten = len(self._variant.kinds), self._variant.overwritten
        self._emit(0, "def kernel(table):")
        self._emit(1, "width, declines = table[3], False")
        for depth, name in enumerate("ijk", 1):
            self._emit(depth, f"for {name} in range(table[{depth - 1}]):")
        dtypes = {term.detail: term.dtype for term in self._terms if term.op == "operand"}
        for position, dtype in (dtypes | {count: self._terms[-1].dtype}).items():
            base = AXES + position * (AXES + 1)
            offsets = "".join(f" + {i} * table[{base + n}]" for n, i in enumerate("ijk", 1))
            self._emit(4, f"p{position} = pointer(table[{base}]{offsets}, {_stored_as(dtype)})")
            self._emit(4, f"step{position} = table[{base + AXES}] // {dtype.itemsize}")
        for index, row in self.saved.items():
            address = f"table[{AXES + (count + 1) * (AXES + 1)}] + {row * SCRATCH_ITEMSIZE} * width"
            self._emit(4, f"s{index} = pointer({address}, {_stored_as(self._terms[index].dtype)})")
        for goal, needed in zip(self._goals, self._loops, strict=True):
            self._write_loop(goal, needed, count if overwritten is None else overwritten)
        self._emit(1, "return declines")
        return "\n".join(self._lines)

    def _write_loop(self, goal: int, needed: list[int], target: int) -> None:
        for index in needed:
            if not self._varies[index] and self._computed_in[index] == goal:
                self._compute(4, index)
        term = self._terms[goal]
        size, x, total = term.dtype.itemsize, f"t{term.args[0]}", f"total{goal}"
        if term.op == "sum":
            zero, block = f"np.{term.dtype.name}(0)", self._block(needed)
            part, lost = f"part{goal}", f"lost{goal}"
            self._emit(4, f"{total} = {lost} = {zero}")
            self._emit(4, "start = 0")
            self._emit(4, "while start < width:")
            self._emit(5, f"{part} = {zero}")
            self._emit(5, f"for n in range(min({block}, width - start)):")
            self._emit(6, "c = start + n")
            self._write_element(6, goal, needed)
            self._emit(6, f"{part} = accumulate({part}, {x})")
            self._emit(5, f"{total}, {lost} = add_exactly{size}({total}, {lost}, {part})")
            self._emit(5, f"start += {block}")
            self._emit(4, f"t{goal} = {total} + {lost} if {lost} == {lost} else {total}")
        elif term.op in REDUCTIONS:
            sign = "-" * (term.op == "min")
            self._emit(4, f"{total} = order_key{size}(np.{term.dtype.name}(-inf))")
            self._emit(4, "for c in range(width):")
            self._write_element(5, goal, needed)
            self._emit(5, f"{total} = max({total}, order_key{size}({sign}{x}))")
            self._emit(4, f"t{goal} = {sign}from_key{size}({total})")
        else:
            self._emit(4, "for c in range(width):")
            self._write_element(5, goal, needed)
            self._emit(5, f"p{target}[c] = {x}")

    def _block(self, needed: list[int]) -> int:
        terms = map(self._terms.__getitem__, needed)
        kinds = [self._variant.kinds[term.detail] for term in terms if term.op == "operand"]
        return _STRIDED_BLOCK if STRIDED in kinds else _DENSE_BLOCK

    def _write_element(self, depth: int, goal: int, needed: list[int]) -> None:
        for index in filter(self._varies.__getitem__, needed):
            if self._computed_in.get(index, goal) != goal:
                self._emit(depth, f"t{index} = {_loaded(f's{index}[c]', self._terms[index])}")
                continue
            self._compute(depth, index)
            if index in self.saved:
                self._emit(depth, f"s{index}[c] = t{index}")

    def _compute(self, depth: int, index: int) -> None:
        term = self._terms[index]
        self._emit(depth, f"t{index} = {self._expression(term)}")
        if term.op in ANGLES:
            self._emit(depth, f"declines |= abs(t{term.args[0]}) > {LARGEST_ANGLE}")

    def _expression(self, term: Term) -> str:
        args, kind = [f"t{index}" for index in term.args], f"np.{term.dtype.name}"
        match term.op:
            case "operand":
                column = ("0", "c", f"c * step{term.detail}")[self._variant.kinds[term.detail]]
                return _loaded(f"p{term.detail}[{column}]", term)
            case "number":
                return f"{kind}({float.fromhex(term.detail)!r})"
            case "width":
                return f"{kind}(width)"
            case "cast":
                return f"{args[0]} != 0" if term.dtype == BOOL else f"{kind}({args[0]})"
            case "where":
                return f"{args[1]} if {args[0]} else {args[2]}"
            case "not":
                return f"not {args[0]}"
        if term.op in INFIX:
            return f" {INFIX[term.op]} ".join(args)
        function = f"np.{term.op}" if term.op in _FROM_NUMPY else f"{term.op}{term.dtype.itemsize}"
        return f"{function}({', '.join(args)})"


def _loaded(element: str, term: Term) -> str:
    return f"{element} != 0" if term.dtype == BOOL else element
