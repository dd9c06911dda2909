"""Random draws on CUDA in one launch each, with the arithmetic that follows them.

An element's bits are Philox4x32-10 of its position, keyed by the seed. So no state has to be
cleared or seeded, and the numbers do not depend on the GPU or the stream.
"""

from __future__ import annotations

import operator
from functools import lru_cache
from typing import Any

import numpy as np

_PHILOX = """
typedef unsigned long long Word;
struct Bits { Word first, second; };
__device__ Bits philox(Word key, Word position, Word draw) {
  unsigned c0 = position, c1 = position >> 32, c2 = draw, c3 = draw >> 32, k0 = key, k1 = key >> 32;
  for (int step = 0; step < 10; step++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    const Word left = 0xD2511F53ull * c0, right = 0xCD9E8D57ull * c2;
    c0 = right >> 32 ^ c1 ^ k0, c1 = right, c2 = left >> 32 ^ c3 ^ k1, c3 = left;
  }
  return {(Word)c0 << 32 | c1, (Word)c2 << 32 | c3};
}
// In [0, 1).
template <typename R> __device__ R unit(Word bits) {
  const int digits = sizeof(R) == 4 ? 24 : 53;
  return R(bits >> (64 - digits)) * (R(1) / R(1ull << digits));
}
// Finite, since the logarithm's argument is never 0. Small arguments keep all their digits.
template <typename R> __device__ R exponential(Word bits) {
  return fabs(log((R(bits) + R(0.5)) * R(5.421010862427522e-20)));
}
// The high word of a product of 128 bits and 64, so that no number is noticeably more likely.
__device__ Word at_most(Bits bits, Word last) {
  const Word count = last + 1, low = bits.first * count;
  if (!count) return bits.first;
  return __umul64hi(bits.first, count) + (low + __umul64hi(bits.second, count) < low);
}
"""
_DISTRIBUTIONS = {
    "random": "unit<R>(bits.first)",
    "standard_exponential": "exponential<R>(bits.first)",
    "standard_normal": "sqrt(2 * exponential<R>(bits.first)) * cospi(2 * unit<R>(bits.second))",
    "integers": "at_most(bits, b)",
}
_COMPUTED_AS = {"float32": "float", "float64": "double", "int64": "long long"}
_INT64 = np.iinfo(np.int64)


class CounterGenerator:
    """The methods of NumPy's generator that the built-in operators use."""

    def __init__(self, xp: Any, seed: int) -> None:
        self._xp, self._key, self._draws = xp, np.uint64(seed), 0

    def draw(
        self, method: str, size: Any, wide: Any, dtype: Any, formula: str = "x", *operands: Any
    ) -> Any:
        """An array of `formula`, which is C++ of the draw `x` and the operands `a`, `b` and `c`.

        They all have the type `wide`. An operand is a number or an array.
        """
        xp, wide = self._xp, np.dtype(wide)
        given = [x if isinstance(x, xp.ndarray) else np.asarray(x, wide)[()] for x in operands]
        given = [xp.asarray(x) if type(x) is np.ndarray else x for x in given]
        shape = np.broadcast_shapes(() if size is None else size, *(x.shape for x in given))
        kernel = _kernel(xp, method, wide, formula, *(type(x) is xp.ndarray for x in given))
        self._draws += 1
        return kernel(self._key, np.uint64(self._draws - 1), *given, xp.empty(shape, dtype))

    def random(self, size: Any, dtype: Any = np.float64) -> Any:
        return self.draw("random", size, dtype, dtype)

    def standard_exponential(self, size: Any) -> Any:
        return self.draw("standard_exponential", size, np.float64, np.float64)

    def integers(self, low: int, high: int | None, size: Any) -> Any:
        low, high = map(operator.index, (0, low) if high is None else (low, high))
        if not _INT64.min <= low < high <= _INT64.max + 1:
            raise ValueError(f"cannot draw 64-bit integers from {low} up to {high}")
        last = np.uint64(high - low - 1).view(np.int64)
        return self.draw(
            "integers", size, np.int64, np.int64, "(long long)(x + (Word)a)", low, last
        )


@lru_cache(maxsize=64)
def _kernel(xp: Any, method: str, wide: np.dtype[Any], formula: str, *is_array: bool) -> Any:
    names = "abc"[: len(is_array)]
    lines = [
        f"typedef {_COMPUTED_AS[wide.name]} R;",
        *(f"const R {name} = static_cast<R>(given_{name});" for name in names),
        "const Bits bits = philox(key, i, number);",
        f"const R x = {_DISTRIBUTIONS[method]};",
        f"out = static_cast<T>({formula});",
    ]
    parameters = ["uint64 key", "uint64 number"]
    for name, has_own_type in zip(names, is_array, strict=True):
        parameters.append(f"{name.upper() if has_own_type else wide.name} given_{name}")
    return xp.ElementwiseKernel(
        ", ".join(parameters), "T out", "\n".join(lines), "draw", preamble=_PHILOX
    )


def scaled_draw(
    rng: Any, method: str, size: Any, scale: Any, shift: Any, dtype: Any, wide: Any = np.float64
) -> Any:
    """`rng.method(size, wide) * scale + shift` as `dtype`, on any device."""
    if isinstance(rng, CounterGenerator):
        return rng.draw(method, size, wide, dtype, "x * a + b", scale, shift)
    return (getattr(rng, method)(size, dtype=wide) * scale + shift).astype(dtype, copy=False)
