"""Attention as one kernel.

Each head's keys and values are packed once. The scores of a few queries at a time then go through
both products and the softmax without leaving the cache. Halves are widened as they are packed.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .abi import CACHE_LINE, NUMBER_MASK, QUERY_BLOCK, TRUTH_MASK
from .elementary import inlined, ln2_in_parts, pointer
from .products import multiplier
from .storage import Storage
from .vectors import Vectors, prefetch


def _exponential(real: Any, v: Vectors) -> Any:
    """exp for a vector of numbers that are at most zero, or NaN."""
    limits, (ln2_high, ln2_low) = np.finfo(real), ln2_in_parts(real)
    # The power of two is made too large by `lift`, so that it is normal for the smallest result.
    lift = limits.nmant + 2
    rounder, drop = real(1.5 * 2**limits.nmant + limits.maxexp - 1 + lift), real(2.0**-lift)
    lowest, log2_e = real(-(limits.maxexp + limits.nmant) * math.log(2)), real(1 / math.log(2))
    powers = range(7 if real is np.float32 else 13, -1, -1)
    highest, *series = (real(drop / math.factorial(power)) for power in powers)
    others, zero = tuple(series), real(0)
    splat, add, multiply, multiply_add = v.splat, v.add, v.multiply, v.multiply_add
    choose_if_less, as_exponent = v.choose_if_less, v.as_exponent

    def exp(given: Any) -> Any:
        # Masked scores are common, and a result that underflows is slow on many processors.
        x = choose_if_less(given, splat(lowest), splat(zero), given)
        rounded = multiply_add(x, splat(log2_e), splat(rounder))
        n = add(rounded, splat(-rounder))
        rest = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x))
        result = splat(highest)
        for coefficient in others:
            result = multiply_add(result, rest, splat(coefficient))
        result = multiply(result, as_exponent(rounded))
        return choose_if_less(given, splat(lowest), splat(zero), result)

    return inlined(exp)


def _softmax(real: Any, lanes: int, v: Vectors) -> tuple[Any, Any]:
    """Its two passes over a row. The floors make a row that is masked throughout give zeros."""
    exp, limits, size = _exponential(real, v), np.finfo(real), np.dtype(real).itemsize
    zero, one, lowest, tiny, masked = map(real, (0, 1, limits.min, limits.tiny, -math.inf))
    load, store, splat, add = v.load, v.store, v.splat, v.add
    larger, largest, total, choose_by_bytes = v.larger, v.largest, v.total, v.choose_by_bytes

    def find_largest(row: int, span: int, mask: int, mask_kind: int) -> Any:
        """Masks the scores, and the rest of their last vector."""
        whole, tops = span // lanes * lanes, splat(lowest)
        for index in range(0, whole, lanes):
            biases = splat(zero)
            if mask_kind == TRUTH_MASK:
                biases = choose_by_bytes(mask + index, biases, splat(masked))
            elif mask_kind == NUMBER_MASK:
                biases = load(mask + index * size)
            scores = add(load(row + index * size), biases)
            store(row + index * size, scores)
            tops = larger(tops, scores)
        top, numbers = largest(tops), pointer(row, real)
        if whole < span:
            for index in range(whole, span):
                bias = zero
                if mask_kind == TRUTH_MASK:
                    bias = zero if pointer(mask, np.uint8)[index] else masked
                elif mask_kind == NUMBER_MASK:
                    bias = pointer(mask, real)[index]
                numbers[index] = score = numbers[index] + bias
                top = score if score > top else top
            store(row + span * size, splat(masked))
        return top

    def exponentiate(row: int, span: int, top: Any) -> Any:
        """Returns 1 / the sum."""
        sums = splat(zero)
        for at in range(row, row + span * size, lanes * size):
            weights = exp(add(load(at), splat(-top)))
            store(at, weights)
            sums = add(sums, weights)
        result = total(sums)
        return one / (tiny if result < tiny else result)

    return inlined(find_largest), inlined(exponentiate)


def _row_scaler(source: Storage, target: Storage, lanes: int) -> Any:
    reader, writer = Vectors(source, lanes), Vectors(target, lanes)
    load, load_one, splat, times = reader.load, reader.load_one, reader.splat, reader.multiply
    store, store_one, step, to_step = writer.store, writer.store_one, source.size, target.size

    def scale_row(row: int, count: int, factor: Any, to: int) -> None:
        whole = count // lanes * lanes
        for index in range(0, whole, lanes):
            store(to + index * to_step, times(load(row + index * step), splat(factor)))
        for index in range(whole, count):
            store_one(to + index * to_step, load_one(row + index * step) * factor)

    return inlined(scale_row)


def attention(stored: str, lanes: int, vectors: int) -> Any:
    """The kernel. `AttentionKernel` says what is in its table."""
    storage = Storage(stored)
    real, is_narrow, stored_size = storage.real, storage.is_narrow, storage.size
    wide = Storage(np.dtype(real).name)
    v, multiply = Vectors(wide, lanes), multiplier(wide, lanes, vectors)
    find_largest, exponentiate = _softmax(real, lanes, v)
    store, splat, given = v.store, v.splat, Vectors(storage, lanes)
    transpose, load_one = given.transpose, given.load_one
    size, tile, zero, one = wide.size, lanes * vectors, real(0), real(1)
    scale_row = read_row = write_row = _row_scaler(wide, wide, lanes)
    if is_narrow:
        read_row, write_row = _row_scaler(storage, wide, lanes), _row_scaler(wide, storage, lanes)

    @inlined  # type: ignore[untyped-decorator]
    def clear_last_panel(panels: int, columns: int, depth: int) -> None:
        """Stray denormal numbers in its padding would be slow to multiply."""
        if columns % tile:
            start = panels + columns // tile * tile * depth * size
            for at in range(start, start + tile * depth * size, lanes * size):
                store(at, splat(zero))

    @inlined  # type: ignore[untyped-decorator]
    def pack_keys(keys: int, step: int, span: int, depth: int, to: int) -> None:
        for first in range(0, span, lanes):
            columns = to + (first // tile * tile * depth + first % tile) * size
            squared = depth // lanes * lanes if first + lanes <= span else 0
            for index in range(0, squared, lanes):
                source = keys + first * step + index * stored_size
                transpose(source, step, columns + index * tile * size, tile * size)
            for position in range(min(lanes, span - first) if squared < depth else 0):
                key = keys + (first + position) * step
                for index in range(squared, depth):
                    pointer(columns, real)[index * tile + position] = load_one(
                        key + index * stored_size
                    )

    @inlined  # type: ignore[untyped-decorator]
    def pack_values(values: int, step: int, span: int, width: int, to: int) -> None:
        for first in range(0, width, tile):
            for position in range(span):
                value = values + position * step + first * stored_size
                row = to + (first * span + position * tile) * size
                read_row(value, min(tile, width - first), one, row)

    @inlined  # type: ignore[untyped-decorator]
    def locate(table: Any, operand: int, head: int) -> tuple[int, int]:
        i, j, k = head // (table[3] * table[4]), head // table[4] % table[3], head % table[4]
        at = 11 + 5 * operand
        return table[at] + i * table[at + 1] + j * table[at + 2] + k * table[at + 3], table[at + 4]

    def kernel(table: Any) -> int:
        begin, end, packed_keys = table[0], table[0] + table[1], table[2]
        length, span, depth, width, mask_kind = table[5], table[6], table[7], table[8], table[9]
        scale = real(pointer(table[10], np.float64)[0])
        wide_span, wide_width = -(-span // tile) * tile, -(-width // tile) * tile
        packed_values = packed_keys + wide_span * depth * size
        scores, score_step = packed_values + wide_width * span * size, (wide_span + lanes) * size
        sums, sum_step = scores + QUERY_BLOCK * score_step, wide_width * size
        factors = pointer(sums + QUERY_BLOCK * sum_step, real)
        wide_queries = sums + QUERY_BLOCK * (sum_step + size)
        clear_last_panel(packed_keys, span, depth)
        clear_last_panel(packed_values, width, span)
        for head in range(begin // length, -(-end // length)):
            queries, query_step = locate(table, 0, head)
            keys, key_step = locate(table, 1, head)
            values, value_step = locate(table, 2, head)
            out, out_step = locate(table, 3, head)
            mask, mask_step = locate(table, 4, head)
            pack_keys(keys, key_step, span, depth, packed_keys)
            # Scaled after the product, a finite score could have overflowed.
            scale_row(packed_keys, wide_span * depth, scale, packed_keys)
            pack_values(values, value_step, span, width, packed_values)
            coming = (
                locate(table, 0, head + 1),
                locate(table, 1, head + 1),
                locate(table, 2, head + 1),
                locate(table, 3, head + 1),
            )
            last = min(end - head * length, length)
            for first in range(max(begin - head * length, 0), last, QUERY_BLOCK):
                count, rows = min(QUERY_BLOCK, last - first), queries + first * query_step
                row_step = query_step
                if is_narrow:
                    for row in range(count):
                        to = wide_queries + row * depth * size
                        read_row(rows + row * query_step, depth, one, to)
                    rows, row_step = wide_queries, depth * size
                multiply(
                    count, depth, wide_span, packed_keys, 0, rows, row_step, scores, score_step
                )
                # A loop for each pass, so that one row need not wait for the end of the last.
                for row in range(count):
                    at, own_mask = scores + row * score_step, mask + (first + row) * mask_step
                    factors[row] = find_largest(at, span, own_mask, mask_kind)
                for row in range(count):
                    factors[row] = exponentiate(scores + row * score_step, span, factors[row])
                    # The rows of a head lie too far apart for the processor to fetch ahead.
                    for start, step in coming:
                        for offset in range(0, depth * stored_size, CACHE_LINE):
                            prefetch(start + (first + row) * step + offset)
                multiply(
                    count, span, wide_width, packed_values, 0, scores, score_step, sums, sum_step
                )
                for row in range(count):
                    target = out + (first + row) * out_step
                    write_row(sums + row * sum_step, width, factors[row], target)
        return 0

    return kernel
