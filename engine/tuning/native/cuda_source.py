"""A formula as the source of one CUDA kernel. Nothing but numbers comes from the graph.

Its arguments are the sizes of the axes, and then each operand: a number as a double, an array as
a pointer and its strides in elements. The result comes last, and is C-contiguous.

Without a reduction a thread computes one element. With one, a warp computes one row.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.engine.tuning.formulas import INFIX, REDUCTIONS, Formula, Term

ENTRY = "fused"
WARP = 32
# A fused multiply-add does not overflow where its product alone would.
OPTIONS = ("--fmad=false",)

_HELPERS = """\
template <typename T> __device__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> __device__ T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <typename T> __device__ void add_exactly(T& total, T& lost, T x) {
  const T result = total + x, taken = result - total;
  lost += (total - (result - taken)) + (x - taken);
  total = result;
}
template <typename T> __device__ T gelu(T x) {
  return (erf(x * T(0.7071067811865476)) + T(1)) * T(0.5) * x;
}"""
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_COMBINE = {"sum": "{} + {}", "max": "maximum({}, {})", "min": "minimum({}, {})"}
_START = {"sum": 0.0, "max": -math.inf, "min": math.inf}


def _type(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "iu":
        return f"{'un' * (dtype.kind == 'u')}signed {_INTEGERS[dtype.itemsize]}"
    return {"?": "bool", "f": "float", "d": "double"}[dtype.char]


def _number(value: float, dtype: np.dtype[Any]) -> str:
    if math.isfinite(value):
        return f"({_type(dtype)})({value!r})"
    (bits,) = struct.unpack("Q", struct.pack("d", value))
    return f"({_type(dtype)})__longlong_as_double({bits:#x}ULL)"


def source_of(formula: Formula, rank: int, is_array: Sequence[bool]) -> str:
    terms, last = formula.terms, rank - 1
    parameters = [f"unsigned n{axis}" for axis in range(rank)]
    dtypes = {term.detail: term.dtype for term in terms if term.op == "operand"}
    for k, dtype in sorted(dtypes.items()):
        parameters.append(f"const {_type(dtype)}* p{k}" if is_array[k] else f"double p{k}")
        parameters += [f"long long s{k}_{axis}" for axis in range(rank) if is_array[k]]
    parameters.append(f"{_type(terms[-1].dtype)}* out")

    def compute(goal: int) -> list[str]:
        """Each loop computes what it needs again, which costs less than a trip to memory."""
        needed = formula.needed_by(terms[goal].args[0], lambda index: False)
        return [
            f"const {_type(terms[i].dtype)} t{i} = {_expression(terms[i], rank, is_array)};"
            for i in needed
            if terms[i].op not in REDUCTIONS
        ]

    outer = last if formula.has_rows else rank
    thread = "(blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x)"
    lines = [
        f"const unsigned item = {thread} / {WARP if formula.has_rows else 1};",
        f"if (item >= {' * '.join(f'n{axis}' for axis in range(outer))}) return;",
        "unsigned rest = item;",
        *(f"const unsigned i{a} = rest % n{a}; rest /= n{a};" for a in range(outer - 1, 0, -1)),
        "const unsigned i0 = rest;",
    ]
    result, index = f"t{terms[-1].args[0]}", f"i{last}"
    loop = f"for (unsigned {index} = threadIdx.x % {WARP}; {index} < n{last}; {index} += {WARP}) {{"
    for goal, term in enumerate(terms):
        if term.op in REDUCTIONS:
            total, combine = f"t{goal}", _COMBINE[term.op].format
            others = f"__shfl_xor_sync(0xffffffffu, {total}, gap)"
            kind, x, lost = _type(term.dtype), f"t{term.args[0]}", f"lost{goal}"
            lines.append(f"{kind} {total} = {_number(_START[term.op], term.dtype)};")
            if term.op == "sum":  # What rounding lost is NaN once the total is infinite.
                lines += [f"{kind} {lost} = 0;", loop, *compute(goal)]
                lines += [f"add_exactly({total}, {lost}, {x});", "}"]
                lines.append(f"if ({lost} == {lost}) {total} += {lost};")
            else:
                lines += [loop, *compute(goal), f"{total} = {combine(total, x)};", "}"]
            lines.append(
                f"for (int gap = {WARP // 2}; gap; gap /= 2) {total} = {combine(total, others)};"
            )
    if formula.has_rows:
        lines += [loop, *compute(len(terms) - 1), f"out[item * n{last} + {index}] = {result};", "}"]
    else:
        lines += [*compute(len(terms) - 1), f"out[item] = {result};"]
    header = f'extern "C" __global__ void {ENTRY}({", ".join(parameters)}) {{'
    return "\n".join([_HELPERS, header, *lines, "}"])


def _expression(term: Term, rank: int, is_array: Sequence[bool]) -> str:
    args = [f"t{index}" for index in term.args]
    match term.op:
        case "operand":
            k = term.detail
            offset = " + ".join(f"i{axis} * s{k}_{axis}" for axis in range(rank))
            return f"p{k}[{offset}]" if is_array[k] else f"p{k}"
        case "number":
            return _number(float.fromhex(term.detail), term.dtype)
        case "width":
            return f"n{rank - 1}"
        case "cast":
            return args[0]
        case "where":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        case "not" | "negative":
            return ("!" if term.op == "not" else "-") + args[0]
    if term.op in INFIX:
        return f" {INFIX[term.op]} ".join(args)
    return f"{'fabs' if term.op == 'absolute' else term.op}({', '.join(args)})"
