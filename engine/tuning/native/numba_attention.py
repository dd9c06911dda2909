"""Attention as one kernel. Only the compiling process imports this.

Each head's keys and values are packed once. The scores of a few queries at a time then go through
both products and the softmax without leaving the cache.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.tuning.native.numba_math import accumulate, inlined, library, pointer
from anabranch.engine.tuning.native.numba_products import multiplier
from anabranch.engine.tuning.native.recipes import QUERY_BLOCK


def attention(real: Any, lanes: int, vectors: int) -> Any:
    """The kernel. `AttentionKernel` says what is in its table."""
    multiply, functions = multiplier(real, lanes, vectors), library(real)
    exp, maximum, order_key, from_key = map(
        functions.__getitem__, ("exp", "maximum", "order_key", "from_key")
    )
    size, tile, limits = np.dtype(real).itemsize, lanes * vectors, np.finfo(real)
    zero, one, lowest, tiny = map(real, (0, 1, limits.min, limits.tiny))

    @inlined  # type: ignore[untyped-decorator]
    def pack_keys(keys: int, step: int, span: int, depth: int, to: int) -> None:
        for position in range(span):
            key = pointer(keys + position * step, real)
            column = pointer(to + (position // tile * tile * depth + position % tile) * size, real)
            for index in range(depth):
                column[index * tile] = key[index]

    @inlined  # type: ignore[untyped-decorator]
    def pack_values(values: int, step: int, span: int, width: int, to: int) -> None:
        for first in range(0, width, tile):
            for position in range(span):
                value = pointer(values + position * step + first * size, real)
                row = pointer(to + (first * span + position * tile) * size, real)
                if first + tile <= width:  # With a known count, this becomes two vector moves.
                    for index in range(tile):
                        row[index] = value[index]
                else:
                    for index in range(width - first):
                        row[index] = value[index]

    @inlined  # type: ignore[untyped-decorator]
    def exponentiate(address: int, span: int, scale: Any, bias_address: int) -> Any:
        """The floors make a row that is masked throughout give zeros. Returns 1 / the sum."""
        row, bias, top = pointer(address, real), pointer(bias_address, real), order_key(lowest)
        if bias_address:
            for index in range(span):
                row[index] = score = row[index] * scale + bias[index]
                top = max(top, order_key(score))
        else:
            for index in range(span):
                row[index] = score = row[index] * scale
                top = max(top, order_key(score))
        largest, total = from_key(top), zero
        for index in range(span):
            row[index] = weight = exp(row[index] - largest)
            total = accumulate(total, weight)
        return one / maximum(total, tiny)

    @inlined  # type: ignore[untyped-decorator]
    def locate(table: Any, operand: int, i: int, j: int, k: int) -> tuple[int, int]:
        at = 9 + 5 * operand
        return table[at] + i * table[at + 1] + j * table[at + 2] + k * table[at + 3], table[at + 4]

    def kernel(table: Any) -> int:
        length, span, depth, width = table[3], table[4], table[5], table[6]
        scale, packed_keys = real(pointer(table[7], np.float64)[0]), table[8]
        wide_span, wide_width = -(-span // tile) * tile, -(-width // tile) * tile
        packed_values = packed_keys + wide_span * depth * size
        scores, score_step = packed_values + wide_width * span * size, wide_span * size
        sums, sum_step = scores + QUERY_BLOCK * score_step, wide_width * size
        factors = pointer(sums + QUERY_BLOCK * sum_step, real)
        for head in range(table[0] * table[1] * table[2]):
            i, j, k = head // (table[1] * table[2]), head // table[2] % table[1], head % table[2]
            queries, query_step = locate(table, 0, i, j, k)
            keys, key_step = locate(table, 1, i, j, k)
            values, value_step = locate(table, 2, i, j, k)
            out, out_step = locate(table, 3, i, j, k)
            bias, bias_step = locate(table, 4, i, j, k)
            pack_keys(keys, key_step, span, depth, packed_keys)
            pack_values(values, value_step, span, width, packed_values)
            for first in range(0, length, QUERY_BLOCK):
                count, rows = min(QUERY_BLOCK, length - first), queries + first * query_step
                multiply(
                    count, depth, wide_span, packed_keys, 0, rows, query_step, scores, score_step
                )
                for row in range(count):
                    own_bias = bias + (first + row) * bias_step
                    factors[row] = exponentiate(scores + row * score_step, span, scale, own_bias)
                multiply(
                    count, span, wide_width, packed_values, 0, scores, score_step, sums, sum_step
                )
                for row in range(count):
                    source, factor = pointer(sums + row * sum_step, real), factors[row]
                    target = pointer(out + (first + row) * out_step, real)
                    for index in range(width):
                        target[index] = source[index] * factor
        return 0

    return kernel
