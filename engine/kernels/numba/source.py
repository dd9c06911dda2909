"""A formula as the source of a Numba kernel. Nothing but numbers comes from the graph.

`kernel(table)` gets integers. First come addresses: of a scratch area, of a flag that it sets if an
element was beyond it, of each operand and of each result. Then come the sizes of the outer axes
and of a row, and then each array's strides along those, in bytes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.formulas import (
    ANGLES,
    BOOL,
    ELEMENTARY,
    INFIX,
    REALS,
    REDUCTIONS,
    Formula,
    Term,
    identity_of,
    is_narrow,
)
from anabranch.engine.kernels.numba.builder.abi import AREAS

AXES = 4  # At least, so that one kernel serves an array and its slices.
FIRST_ARRAY = 2
# How an array runs along a row: its step in elements, if that is small, and else `STRIDED`.
UNIFORM, DENSE, STRIDED = 0, 1, 5
LARGEST_ANGLE = 1e12
SCRATCH_ITEMSIZE = 8
_DIVISIONS = ("floor_divide", "remainder")
# A sum goes by blocks, so that each partial sum takes about 16 elements, as in NumPy. A loop
# over dense operands keeps vectors of partial sums, and one over strided operands may keep one.
_DENSE_BLOCK, _STRIDED_BLOCK = 512, 16
_FROM_NUMPY = ("absolute", "ceil", "copysign", "floor", "negative", "rint", "sqrt", "trunc")
_SCRATCH_AREA = AREAS - 1  # Each result has an area of its own.
# The result of these is not finite if an argument is not, so a check can wait for it.
_PASS_ON = {"absolute", "add", "multiply", "multiply_add", "negative", "sqrt", "subtract", "sum"}
_PASS_ON |= {"whole"}
_NEVER_REPORT = {"imag", "number", "operand", "real", "where", "whole", "width"}
_NEVER_REPORT |= {"max", "maximum", "min", "minimum"}


class Variant(NamedTuple):
    """A formula, and what its kernel may assume about the arrays."""

    formula: Formula
    kinds: tuple[int, ...]  # Of the operands, and then of the results.
    # Operands, each with the result whose memory it is. A sole result needs every operand before
    # it is written, so it may take the place of one without saying so.
    overwritten: tuple[tuple[int, int], ...] = ()
    axes: int = AXES
    width: int = 0  # Of a row, if that is so short that its loop had better be unrolled.
    checks: bool = False  # It declines wherever NumPy might report an error other than underflow.

    def text(self) -> str:
        return _Writer(self).write()

    def scratch_rows(self) -> int:
        return len(_Writer(self).saved) if self.formula.row else 0


def _checked_terms(formula: Formula) -> set[int]:
    """Floats that must be finite, if no overflow, division by zero or invalid value is to pass."""
    suspect: set[int] = set()
    checked: set[int] = set()
    for index, term in enumerate(formula.terms):
        if term.op not in _PASS_ON:
            checked |= suspect.intersection(term.args[term.op == "divide" :])
        is_copy = index in formula.results or term.op in _NEVER_REPORT
        if term.dtype in REALS and (not is_copy or (term.op == "whole" and suspect & {*term.args})):
            suspect.add(index)
    return checked


def _stored_as(dtype: np.dtype[Any]) -> str:
    """Numba has no halves, so they are held as their bits."""
    is_bits = dtype == BOOL or is_narrow(dtype)
    return f"np.uint{8 * dtype.itemsize}" if is_bits else f"np.{dtype.name}"


def _number(value: Any, dtype: np.dtype[Any]) -> str:
    return repr(value) if dtype == BOOL else f"np.{dtype.name}({value!r})"


class _Writer:
    """Loops along the row: for its reductions, and one for the results that need those."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._formula = formula = variant.formula
        self._terms = formula.terms
        self._count = len(variant.kinds) - formula.result_count  # Of the operands.
        self._varies = formula.varying(variant.kinds)
        self._checked = _checked_terms(formula) if variant.checks else set()
        self._lines: list[str] = []
        # A term is computed in the first loop that needs it, and saved if a later one does too.
        self._computed_in: dict[int, int] = {}
        self.saved: dict[int, int] = {}
        self._loops = [(goals, self._plan_loop(goals)) for goals in self._goals_by_loop()]

    def _array_of(self, goal: int) -> int:
        return self._count + goal - self._formula.results.start

    def _is_column(self, goal: int) -> bool:
        is_result = goal in self._formula.results
        return is_result and self._variant.kinds[self._array_of(goal)] == UNIFORM

    def _goals_by_loop(self) -> list[list[int]]:
        """A reduction shares the loop of those before it, unless it needs one of them."""
        formula = self._formula
        loops: list[list[int]] = []
        for index, term in enumerate(self._terms):
            if term.op in REDUCTIONS:
                needed = formula.needed_by(term.args[0], lambda _: False)
                if loops and set(needed).isdisjoint(loops[-1]):
                    loops[-1].append(index)
                else:
                    loops.append([index])
        columns = list(filter(self._is_column, formula.results))
        last = [goal for goal in formula.results if goal not in columns]
        if loops and formula.result_count > 1 and not formula.stores:
            is_late = formula.after_reductions()
            loops[0] += [goal for goal in last if not is_late[goal]]
            last = [goal for goal in last if is_late[goal]]
        return list(filter(None, [*loops, last, columns]))

    def _plan_loop(self, goals: list[int]) -> list[int]:
        """A loop goes by its first goal."""
        done, needed_by = self._computed_in, self._formula.needed_by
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
        kinds, axes = self._variant.kinds, self._variant.axes
        sizes, terms = FIRST_ARRAY + len(kinds), self._terms
        # A polynomial or a sum is one long chain, so several vectors must be under way to fill the
        # processor. Elsewhere that would only leave more of a short row to the scalar loop.
        is_chain = any(term.op in ELEMENTARY or term.op in REDUCTIONS for term in terms)
        self._emit(0, f"vectors = {4 if is_chain else 1}")
        self._emit(0, "def kernel(table):")
        width = self._variant.width or f"table[{sizes + axes - 1}]"
        self._emit(1, f"width, declines = {width}, False")
        dtypes = {position: terms[i].dtype for position, i in self._formula.operands.items()}
        for position, _ in self._variant.overwritten:
            dtypes.pop(position, None)
        dtypes |= {self._array_of(goal): terms[goal].dtype for goal in self._formula.results}
        for n, dtype in dtypes.items():
            if kinds[n] == STRIDED:
                self._emit(1, f"step{n} = table[{sizes + (n + 2) * axes - 1}] // {dtype.itemsize}")
        for index, row in self.saved.items():
            address = f"table[0] + {row * SCRATCH_ITEMSIZE} * width"
            self._emit(1, f"s{index} = pointer({address}, {_stored_as(terms[index].dtype)})")
        for axis in range(axes - 1):
            self._emit(axis + 1, f"for i{axis} in range(table[{sizes + axis}]):")
        self._emit(axes, f"at = {', '.join(f'i{axis}' for axis in range(axes - 1))}")
        for n, dtype in dtypes.items():
            places = f"{FIRST_ARRAY + n}, {sizes + (n + 1) * axes}"
            self._emit(axes, f"p{n} = row_at(table, {places}, at, {_stored_as(dtype)})")
        for goals, needed in self._loops:
            self._write_loop(axes, goals, needed)
        self._emit(1, "if declines: pointer(table[1], np.int64)[0] = 1")
        self._emit(1, "return 0")
        return "\n".join(self._lines)

    def _write_loop(self, depth: int, goals: list[int], needed: list[int]) -> None:
        for index in needed:
            if not self._varies[index] and self._computed_in[index] == goals[0]:
                self._compute(depth, index)
        if self._is_column(goals[0]):
            self._write_element(depth, goals, [])
            return
        reductions = [(n, self._terms[n]) for n in goals if self._terms[n].op in REDUCTIONS]
        sums = [(n, term) for n, term in reductions if term.op == "sum" and term.dtype in REALS]
        for n, term in reductions:
            start = _number(identity_of(term.op, term.dtype), term.dtype)
            if _is_ordered_by_keys(term):
                start = f"order_key{term.dtype.itemsize}({_number(-np.inf, term.dtype)})"
            self._emit(depth, f"{'key' if _is_ordered_by_keys(term) else 't'}{n} = {start}")
        if sums and not self._variant.width:
            self._write_blocks(depth, goals, needed, sums)
        else:
            self._emit(depth, "for c in range(width):")
            self._write_element(depth + 1, goals, needed)
        for n, term in reductions:
            if _is_ordered_by_keys(term):
                sign = "-" * (term.op == "min")
                self._emit(depth, f"t{n} = {sign}from_key{term.dtype.itemsize}(key{n})")
            self._check(depth, n)

    def _write_blocks(
        self, depth: int, goals: list[int], needed: list[int], sums: list[tuple[int, Term]]
    ) -> None:
        def for_each(depth: int, line: str) -> None:
            for n, term in sums:
                self._emit(depth, line.format(n=n, dtype=term.dtype))

        block = self._block(needed)
        for_each(depth, "total{n} = lost{n} = t{n}")
        self._emit(depth, "start = 0")
        self._emit(depth, "while True:")
        depth += 1
        for_each(depth, "t{n} = np.{dtype.name}(0)")
        self._emit(depth, f"for n in range(min({block}, width - start)):")
        self._emit(depth + 1, "c = start + n")
        self._write_element(depth + 1, goals, needed)
        # The rest would delay a short row's next loop.
        self._emit(depth, f"if width <= {block}: break")
        for_each(depth, "total{n}, lost{n} = add_exactly{dtype.itemsize}(total{n}, lost{n}, t{n})")
        for_each(depth, "t{n} = select(lost{n} == lost{n}, total{n} + lost{n}, total{n})")
        self._emit(depth, f"start += {block}")
        self._emit(depth, "if start >= width: break")

    def _block(self, needed: list[int]) -> int:
        terms = map(self._terms.__getitem__, needed)
        kinds = [self._variant.kinds[term.detail] for term in terms if term.op == "operand"]
        return _DENSE_BLOCK if {UNIFORM, DENSE}.issuperset(kinds) else _STRIDED_BLOCK

    def _write_element(self, depth: int, goals: list[int], needed: list[int]) -> None:
        for index in filter(self._varies.__getitem__, needed):
            if self._computed_in.get(index, goals[0]) != goals[0]:
                saved = f"read{_SCRATCH_AREA}(s{index}, c)"
                self._emit(depth, f"t{index} = {_loaded(saved, self._terms[index])}")
                continue
            self._compute(depth, index)
            if index in self.saved:
                self._emit(depth, f"write{_SCRATCH_AREA}(s{index}, c, t{index})")
        for goal in goals:
            term = self._terms[goal]
            if term.op in REDUCTIONS:
                self._emit(depth, self._reduction_step(goal, term))
            else:
                self._emit(depth, self._write(goal, term))

    def _write(self, goal: int, term: Term) -> str:
        n, mask = self._array_of(goal), self._formula.mask
        arguments = f"{self._element(n)}, t{term.args[0]}"
        line = f"write{n - self._count}({arguments})"
        if mask is None or goal != self._formula.results[-1]:
            return line
        if term.dtype.itemsize < 4:  # Few processors can store a vector of those under a mask.
            return f"write_if(t{mask}, {arguments})"
        return f"if t{mask}: {line}"

    def _reduction_step(self, goal: int, term: Term) -> str:
        if _is_ordered_by_keys(term):
            key = f"order_key{term.dtype.itemsize}({'-' * (term.op == 'min')}t{term.args[0]})"
            return f"key{goal} = integer_maximum(key{goal}, {key})"
        if term.op == "sum" and term.dtype in REALS and not self._variant.width:
            return f"t{goal} = accumulate(t{goal}, t{term.args[0]})"
        op = REDUCTIONS[term.op]
        if term.dtype == BOOL:
            op = "or" if op == "maximum" else "and"
        return f"t{goal} = {self._expression(Term(op, term.dtype, (goal, *term.args)))}"

    def _element(self, array: int) -> str:
        kind = self._variant.kinds[array]
        index = {UNIFORM: "0", DENSE: "c", STRIDED: f"c * step{array}"}.get(kind, f"c * {kind}")
        return f"p{array}, {index}"

    def _compute(self, depth: int, index: int) -> None:
        term = self._terms[index]
        args = [f"t{arg}" for arg in term.args]
        if self._formula.truncates(term):
            real, limits = self._terms[term.args[0]].dtype, np.iinfo(term.dtype)
            low, high = (_number(float(n), real) for n in (limits.min - 1, limits.max + 1))
            self._emit(depth, f"fits{index} = ({args[0]} > {low}) & ({args[0]} < {high})")
            self._emit(depth, f"declines |= not fits{index}")
            safe = f"select(fits{index}, {args[0]}, {_number(0, real)})"
            self._emit(depth, f"t{index} = np.{term.dtype.name}({safe})")
            return
        self._emit(depth, f"t{index} = {self._expression(term)}")
        if term.op in ANGLES:
            self._emit(depth, f"declines |= abs({args[0]}) > {LARGEST_ANGLE}")
        elif term.op == "fmod":
            self._emit(
                depth, f"declines |= not divides_exactly{term.dtype.itemsize}({', '.join(args)})"
            )
        elif term.op in _DIVISIONS and self._variant.checks:
            self._emit(depth, f"declines |= ({args[1]} == 0) | ({args[1]} == -1)")
        self._check(depth, index)

    def _check(self, depth: int, index: int) -> None:
        if index in self._checked:
            infinity = _number(np.inf, self._terms[index].dtype)
            self._emit(depth, f"declines |= not abs(t{index}) < {infinity}")

    def _expression(self, term: Term) -> str:
        op, args, kind = term.op, [f"t{index}" for index in term.args], f"np.{term.dtype.name}"
        match op:
            case "operand":
                result = dict(self._variant.overwritten).get(term.detail)
                if result is None:
                    return _loaded(f"read({self._element(term.detail)})", term)
                return _loaded(f"read{result}({self._element(self._count + result)})", term)
            case "number":
                is_real = term.dtype in REALS
                return _number(float.fromhex(term.detail) if is_real else term.detail, term.dtype)
            case "width":
                return f"{kind}(width)"
            case "real" | "imag":
                return f"{args[0]}.{op}"
            case "complex":
                return f"complex({', '.join(args)})"
            case "multiply_add":
                return f"exact_multiply_add({', '.join(args)})"
            case "whole":
                return args[0]
            case "cast":
                return _cast(args[0], self._terms[term.args[0]].dtype, term.dtype)
            case "where":
                return f"select({', '.join(args)})"
            case "not":
                return f"not {args[0]}"
        if term.dtype.kind in "iu":
            # LLVM makes a multiplication of a division by a known number.
            is_slow = op in _DIVISIONS and self._terms[term.args[1]].op != "number"
            suffix = "_as_doubles" * (is_slow and term.dtype.itemsize <= 4)
            return f"integer_{op}{suffix}({', '.join(args)})"
        if op in INFIX:
            return f" {INFIX[op]} ".join(args)
        function = f"np.{op}" if op in _FROM_NUMPY else f"{op}{term.dtype.itemsize}"
        return f"{function}({', '.join(args)})"


def _cast(x: str, source: np.dtype[Any], dtype: np.dtype[Any]) -> str:
    if is_narrow(source):
        return x if source == dtype else _cast(f"from_{source.name}({x})", REALS[0], dtype)
    if is_narrow(dtype):
        return f"to_{dtype.name}(np.float32({x}))"
    return f"{x} != 0" if dtype == BOOL else f"np.{dtype.name}({x})"


def _is_ordered_by_keys(term: Term) -> bool:
    return term.op in ("max", "min") and term.dtype in REALS


def _loaded(element: str, term: Term) -> str:
    return f"{element} != 0" if term.dtype == BOOL else element
