"""A formula as the source of one CUDA kernel. Nothing but numbers comes from the graph.

Its arguments are the sizes of the axes, the number of parts if rows are split, and then each
operand and each result: a number by value, an array as a pointer and its strides in elements.

Without a reduction a thread computes one element. With one, a thread, a warp or a block computes
one row, or one part of it. A term in half precision is a float that has been rounded.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.kernels.formulas import (
    INFIX,
    REDUCTIONS,
    Formula,
    Term,
    identity_of,
    is_narrow,
)
from anabranch.engine.kernels.totals import totals_of
from anabranch.engine.ops.cuda_indexing import integer_type, offset, unravel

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
// Without fused multiply-adds, the library's own overflows at the largest double.
template <typename T> __device__ T length(T a, T b) {
  const T x = fabs(a), y = fabs(b);
  return y < x * T(1e-9) ? x : x < y * T(1e-9) ? y : hypot(x, y);
}
template <typename T> __device__ T gelu(T x) {
  return (erf(x * T(0.7071067811865476)) + T(1)) * T(0.5) * x;
}"""
# C leaves these undefined at the edges, and rounds a quotient towards zero.
_ON_INTEGERS = """\
typedef unsigned long long Wide;
template <typename T> __device__ T absolute(T a) { return a > 0 ? a : (T)(0 - (Wide)a); }
template <typename T> __device__ T left_shift(T a, T n) {
  return (Wide)n < 8 * sizeof(T) ? (T)((Wide)a << n) : 0;
}
template <typename T> __device__ T right_shift(T a, T n) {
  return (Wide)n < 8 * sizeof(T) ? a >> n : a > 0 || a == 0 ? 0 : -1;
}
template <typename T> __device__ T floor_divide(T a, T b) {
  if (b == 0 || (b < 1 && b == (T)-1)) return (T)((Wide)a * (Wide)b);
  return a / b - (a % b != 0 && (a < 1) != (b < 1));
}
template <typename T> __device__ T modulo(T a, T b) {
  return b == 0 ? 0 : (T)((Wide)a - (Wide)floor_divide(a, b) * (Wide)b);
}"""
# CUDA's headers for these types may not be installed, and take NVRTC long to read.
_HALVES = {
    "float16": """\
__device__ float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
template <typename T> __device__ unsigned short to_float16(T x) {
  unsigned short bits;
  if (sizeof(T) == 8) asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"((double)x));
  else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"((float)x));
  return bits;
}""",
    "bfloat16": """\
__device__ float from_bfloat16(unsigned short bits) { return __uint_as_float(bits * 0x10000u); }
__device__ unsigned short to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}""",
}
_PREFIX = {"invert": "~", "negative": "-", "not": "!"}
_FUNCTIONS = {"absolute": "fabs", "arctan2": "atan2", "hypot": "length", "power": "pow"}


class Form(NamedTuple):
    """All but the formula that a kernel's source depends on."""

    outer: int  # So many axes number the rows,
    inner: int  # and so many lie within one,
    per_row: int  # for which there are so many threads.
    is_array: Sequence[bool]  # For each operand.
    is_reduced: Sequence[bool]  # For each result.
    index_type: np.dtype[Any]
    is_split: bool  # Each part of a row gives totals of its own, which lie one after another.


def _type(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "iu":
        return integer_type(dtype)
    return "float" if is_narrow(dtype) else {"?": "bool", "f": "float", "d": "double"}[dtype.char]


def _stored(dtype: np.dtype[Any]) -> str:
    return "unsigned short" if is_narrow(dtype) else _type(dtype)


def _number(value: Any, dtype: np.dtype[Any]) -> str:
    if dtype.kind in "biu":
        return f"({_type(dtype)}){int(value) % (1 << 64)}ULL"
    if math.isfinite(value):
        return f"({_type(dtype)})({value!r})"
    (bits,) = struct.unpack("Q", struct.pack("d", value))
    return f"({_type(dtype)})__longlong_as_double({bits:#x}ULL)"


def source_of(formula: Formula, form: Form) -> str:
    outer, inner, per_row, is_array, is_reduced, index, is_split = form
    terms, rank, count = formula.terms, outer + inner, _type(index)
    parameters = [f"{count} n{axis}" for axis in range(rank)] + [f"{count} parts"] * is_split
    dtypes = {term.detail: term.dtype for term in terms if term.op == "operand"}
    for k, dtype in sorted(dtypes.items()):
        parameters.append(f"const {_stored(dtype)}{'*' * is_array[k]} p{k}")
        parameters += [f"long long s{k}_{axis}" for axis in range(rank) if is_array[k]]
    for k, goal in enumerate(formula.results):
        parameters.append(f"{_stored(terms[goal].dtype)}* out{k}")
        parameters += [f"long long sout{k}_{axis}" for axis in range(rank)]
    made = [terms[goal].args[0] for goal in formula.results]
    for total in totals_of(formula) if is_split else ():
        made[total.result] = total.term

    def compute(*goals: int) -> list[str]:
        """Each loop computes what it needs again, which costs less than a trip to memory."""
        needed = {i for goal in goals for i in formula.needed_by(goal, lambda index: False)}
        return [
            f"const {_type(terms[i].dtype)} t{i} = {_expression(terms[i], rank, is_array)};"
            for i in sorted(needed)
            if terms[i].op not in REDUCTIONS
        ]

    def write(are_reduced: bool) -> list[str]:
        """All are computed first, since one may take the place of an operand."""
        chosen = [k for k in range(len(made)) if is_reduced[k] == are_reduced]
        lines = compute(*(made[k] for k in chosen))
        for k in chosen:
            dtype, place = terms[made[k]].dtype, offset(f"out{k}", rank)
            result = f"to_{dtype.name}(t{made[k]})" if is_narrow(dtype) else f"t{made[k]}"
            place += " + part * items" * (is_split and are_reduced)
            is_masked = formula.mask is not None and k == len(made) - 1
            lines.append(f"if (t{formula.mask}) " * is_masked + f"out{k}[{place}] = {result};")
        return lines

    thread = f"(blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x) / {per_row}"
    parts = "parts" if is_split else "1"
    lines = [
        f"const {count} items = {' * '.join(f'n{axis}' for axis in range(outer))};",
        f"const {count} item = {thread} / {parts}, part = {thread} % {parts};",
        "if (item >= items) return;",
        *unravel(count, "item", range(outer)),
    ]
    if inner:
        lines.append(f"const {count} width = {' * '.join(f'n{a}' for a in range(outer, rank))};")
        first = f"part * {per_row} + threadIdx.x % {per_row}"
        loop = [f"for ({count} j = {first}; j < width; j += {per_row} * {parts}) {{"]
        loop += unravel(count, "j", range(outer, rank))
        for goal, term in enumerate(terms):
            if term.op in REDUCTIONS:
                lines += _reduction(goal, term, [*loop, *compute(term.args[0])], per_row)
        if not all(is_reduced):
            lines += [*loop, *write(False), "}"]
        if any(is_reduced):
            lines.append(f"if (threadIdx.x % {per_row} == 0) {{")
            lines += [*(f"const {count} i{a} = 0;" for a in range(outer, rank)), *write(True), "}"]
    else:
        lines += write(False)
    bounds = f"__launch_bounds__({per_row}) " * (per_row > WARP)
    header = f'extern "C" __global__ void {bounds}{ENTRY}({", ".join(parameters)}) {{'
    halves = dict.fromkeys(term.dtype.name for term in terms if is_narrow(term.dtype))
    helpers = [_HELPERS, _ON_INTEGERS, *map(_HALVES.__getitem__, halves)]
    return "\n".join([*helpers, header, *lines, "}"])


def _reduction(goal: int, term: Term, loop: list[str], per_row: int) -> list[str]:
    """After these lines, each thread of the row has its whole result."""
    total, kind, x, lost = f"t{goal}", _type(term.dtype), f"t{term.args[0]}", f"lost{goal}"

    def combine(*args: str) -> str:
        return _operation(REDUCTIONS[term.op], term.dtype, [f"({kind}){arg}" for arg in args])

    lines = [f"{kind} {total} = {_number(identity_of(term.op, term.dtype), term.dtype)};"]
    if term.op == "sum" and term.dtype.kind == "f":
        # What rounding lost is NaN once the total is infinite.
        lines += [f"{kind} {lost} = 0;", *loop, f"add_exactly({total}, {lost}, {x});", "}"]
        lines.append(f"if ({lost} == {lost}) {total} += {lost};")
    else:
        lines += [*loop, f"{total} = {combine(total, x)};", "}"]

    def among_lanes(count: int) -> str:
        others = f"__shfl_xor_sync(0xffffffffu, {total}, gap)"
        return f"for (int gap = {count // 2}; gap; gap /= 2) {total} = {combine(total, others)};"

    if per_row >= WARP:
        lines.append(among_lanes(WARP))
    if (warps := per_row // WARP) > 1:
        lines += [
            f"__shared__ {kind} parts{goal}[{warps}];",
            f"if (threadIdx.x % {WARP} == 0) parts{goal}[threadIdx.x / {WARP}] = {total};",
            "__syncthreads();",
            f"{total} = parts{goal}[threadIdx.x % {warps}];",
            among_lanes(warps),
        ]
    return lines


def _expression(term: Term, rank: int, is_array: Sequence[bool]) -> str:
    args = [f"t{index}" for index in term.args]
    match term.op:
        case "operand":
            k = term.detail
            read = f"p{k}[{offset(k, rank)}]" if is_array[k] else f"p{k}"
            return f"from_{term.dtype.name}({read})" if is_narrow(term.dtype) else read
        case "number":
            return _number(
                float.fromhex(term.detail) if term.dtype.kind == "f" else term.detail, term.dtype
            )
        case "width":
            return "width"
        case "cast" if is_narrow(term.dtype):
            return f"from_{term.dtype.name}(to_{term.dtype.name}({args[0]}))"
        case "cast" | "whole":
            return args[0]
        case "where":
            return f"{args[0]} ? {args[1]} : {args[2]}"
    return _operation(term.op, term.dtype, args)


def _operation(op: str, dtype: np.dtype[Any], args: list[str]) -> str:
    if is_integer := dtype.kind in "iu":
        if op in ("add", "subtract", "multiply", "negative"):  # Only unsigned ones wrap around.
            args = [f"({'Wide' if dtype.itemsize > 4 else 'unsigned'}){arg}" for arg in args]
        op = "modulo" if op == "remainder" else op
    if op in _PREFIX:
        return _PREFIX[op] + args[0]
    if op in INFIX:
        return f" {INFIX[op]} ".join(args)
    return f"{op if is_integer else _FUNCTIONS.get(op, op)}({', '.join(args)})"
