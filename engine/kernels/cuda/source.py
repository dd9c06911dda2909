"""A formula as the source of one CUDA kernel. Nothing but numbers comes from the graph.

Its arguments are the sizes of the axes, the result's strides, and then each operand: a number as a
double, an array as a pointer and its strides in elements. The result comes last, in C order.

Without a reduction a thread computes one element. With one, a thread, a warp or a block computes
one row. A term in half precision is a float that has been rounded.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.engine.kernels.formulas import INFIX, REDUCTIONS, Formula, Term, is_narrow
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
template <typename T> __device__ T gelu(T x) {
  return (erf(x * T(0.7071067811865476)) + T(1)) * T(0.5) * x;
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
_COMBINE = {"sum": "{} + {}", "max": "maximum({}, {})", "min": "minimum({}, {})"}
_START = {"sum": 0.0, "max": -math.inf, "min": math.inf}


def _type(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "iu":
        return integer_type(dtype)
    return "float" if is_narrow(dtype) else {"?": "bool", "f": "float", "d": "double"}[dtype.char]


def _stored(dtype: np.dtype[Any]) -> str:
    return "unsigned short" if is_narrow(dtype) else _type(dtype)


def _number(value: float, dtype: np.dtype[Any]) -> str:
    if math.isfinite(value):
        return f"({_type(dtype)})({value!r})"
    (bits,) = struct.unpack("Q", struct.pack("d", value))
    return f"({_type(dtype)})__longlong_as_double({bits:#x}ULL)"


def source_of(
    formula: Formula,
    outer: int,
    inner: int,
    per_row: int,
    is_array: Sequence[bool],
    index: np.dtype[Any],
) -> str:
    """For `outer` axes that number the rows, and `inner` ones within a row of `per_row` threads."""
    terms, rank, count = formula.terms, outer + inner, _type(index)
    parameters = [f"{count} n{axis}" for axis in range(rank)]
    parameters += [f"long long sout_{axis}" for axis in range(rank)]
    dtypes = {term.detail: term.dtype for term in terms if term.op == "operand"}
    for k, dtype in sorted(dtypes.items()):
        parameters.append(f"const {_stored(dtype)}* p{k}" if is_array[k] else f"double p{k}")
        parameters += [f"long long s{k}_{axis}" for axis in range(rank) if is_array[k]]
    parameters.append(f"{_stored(terms[-1].dtype)}* out")

    def compute(goal: int) -> list[str]:
        """Each loop computes what it needs again, which costs less than a trip to memory."""
        needed = formula.needed_by(terms[goal].args[0], lambda index: False)
        return [
            f"const {_type(terms[i].dtype)} t{i} = {_expression(terms[i], rank, is_array)};"
            for i in needed
            if terms[i].op not in REDUCTIONS
        ]

    thread = "(blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x)"
    lines = [
        f"const {count} item = {thread} / {per_row};",
        f"if (item >= {' * '.join(f'n{axis}' for axis in range(outer))}) return;",
        *unravel(count, "item", range(outer)),
    ]
    result = f"t{terms[-1].args[0]}"
    if is_narrow(terms[-1].dtype):
        result = f"to_{terms[-1].dtype.name}({result})"
    if inner:
        lines.append(f"const {count} width = {' * '.join(f'n{a}' for a in range(outer, rank))};")
        loop = [f"for ({count} j = threadIdx.x % {per_row}; j < width; j += {per_row}) {{"]
        loop += unravel(count, "j", range(outer, rank))
        for goal, term in enumerate(terms):
            if term.op in REDUCTIONS:
                lines += _reduction(goal, term, [*loop, *compute(goal)], per_row)
        lines += [*loop, *compute(len(terms) - 1), f"out[{offset('out', rank)}] = {result};", "}"]
    else:
        lines += [*compute(len(terms) - 1), f"out[item] = {result};"]
    bounds = f"__launch_bounds__({per_row}) " * (per_row > WARP)
    header = f'extern "C" __global__ void {bounds}{ENTRY}({", ".join(parameters)}) {{'
    halves = dict.fromkeys(term.dtype.name for term in terms if is_narrow(term.dtype))
    return "\n".join([_HELPERS, *map(_HALVES.__getitem__, halves), header, *lines, "}"])


def _reduction(goal: int, term: Term, loop: list[str], per_row: int) -> list[str]:
    """After these lines, each thread of the row has its whole result."""
    total, combine = f"t{goal}", _COMBINE[term.op].format
    kind, x, lost = _type(term.dtype), f"t{term.args[0]}", f"lost{goal}"
    lines = [f"{kind} {total} = {_number(_START[term.op], term.dtype)};"]
    if term.op == "sum":  # What rounding lost is NaN once the total is infinite.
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
            return _number(float.fromhex(term.detail), term.dtype)
        case "width":
            return "width"
        case "cast" if is_narrow(term.dtype):
            return f"from_{term.dtype.name}(to_{term.dtype.name}({args[0]}))"
        case "cast":
            return args[0]
        case "where":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        case "not" | "negative":
            return ("!" if term.op == "not" else "-") + args[0]
    if term.op in INFIX:
        return f" {INFIX[term.op]} ".join(args)
    return f"{'fabs' if term.op == 'absolute' else term.op}({', '.join(args)})"
