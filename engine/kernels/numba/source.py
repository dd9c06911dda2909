"""A formula as the source of a Numba kernel. Nothing but numbers comes from the graph.

`kernel(table)` gets integers: the sizes of three outer axes and of a row, and then for each
operand, for the result and for a scratch area, its address and its four strides in bytes. It
returns whether an element was beyond it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.formulas import BOOL, INFIX, REDUCTIONS, Formula, Term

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

    def text(self) -> str:
        return _Writer(self).write()

    def scratch_rows(self) -> int:
        return len(_Writer(self).saved)


def _stored_as(dtype: np.dtype[Any]) -> str:
    return "np.uint8" if dtype == BOOL else f"np.{dtype.name}"


class _Writer:
    """Loops along the row: for its reductions, and one for the result."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._terms = variant.formula.terms
        self._varies = variant.formula.varying(variant.kinds)
        self._lines: list[str] = []
        # A term is computed in the first loop that needs it, and saved if a later one does too.
        self._computed_in: dict[int, int] = {}
        self.saved: dict[int, int] = {}
        self._loops = [(goals, self._plan_loop(goals)) for goals in self._goals_by_loop()]

    def _goals_by_loop(self) -> list[list[int]]:
        """A sum shares the loop of the sums before it, unless it needs one of them."""
        loops: list[list[int]] = []
        for index, term in enumerate(self._terms):
            if term.op == "sum" and loops and self._terms[loops[-1][0]].op == "sum":
                needed = self._variant.formula.needed_by(term.args[0], lambda _: False)
                if set(needed).isdisjoint(loops[-1]):
                    loops[-1].append(index)
                    continue
            if term.op in REDUCTIONS:
                loops.append([index])
        return [*loops, [len(self._terms) - 1]]

    def _plan_loop(self, goals: list[int]) -> list[int]:
        """A loop goes by its first goal."""
        done, needed_by = self._computed_in, self._variant.formula.needed_by
        needed = {
            i for goal in goals for i in needed_by(self._terms[goal].args[0], done.__contains__)
        }
        for index in sorted(needed):
            if index in done and self._varies[index]:
                self.saved.setdefault(index, len(self.saved))
            elif self._terms[index].op != "operand" or not self._varies[index]:
                done.setdefault(index, goals[0])
        done.update(dict.fromkeys(goals, goals[0]))
        return sorted(needed)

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
        for goals, needed in self._loops:
            self._write_loop(goals, needed, count if overwritten is None else overwritten)
        self._emit(1, "return declines")
        return "\n".join(self._lines)

    def _write_loop(self, goals: list[int], needed: list[int], target: int) -> None:
        goal = goals[0]
        for index in needed:
            if not self._varies[index] and self._computed_in[index] == goal:
                self._compute(4, index)
        term = self._terms[goal]
        size, x, total = term.dtype.itemsize, f"t{term.args[0]}", f"total{goal}"
        if term.op == "sum":
            self._write_sums(goals, needed)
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

    def _write_sums(self, goals: list[int], needed: list[int]) -> None:
        def for_each(depth: int, line: str) -> None:
            for goal in goals:
                term = self._terms[goal]
                self._emit(depth, line.format(n=goal, x=term.args[0], dtype=term.dtype))

        block = self._block(needed)
        for_each(4, "total{n} = lost{n} = np.{dtype.name}(0)")
        self._emit(4, "start = 0")
        self._emit(4, "while True:")
        for_each(5, "t{n} = np.{dtype.name}(0)")
        self._emit(5, f"for n in range(min({block}, width - start)):")
        self._emit(6, "c = start + n")
        self._write_element(6, goals[0], needed)
        for_each(6, "t{n} = accumulate(t{n}, t{x})")
        self._emit(
            5, f"if width <= {block}: break"
        )  # The rest would delay a short row's next loop.
        for_each(5, "total{n}, lost{n} = add_exactly{dtype.itemsize}(total{n}, lost{n}, t{n})")
        for_each(5, "t{n} = total{n} + lost{n} if lost{n} == lost{n} else total{n}")
        self._emit(5, f"start += {block}")
        self._emit(5, "if start >= width: break")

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
