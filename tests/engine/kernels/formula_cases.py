"""Graphs that between them use every formula, on operands with all the awkward values."""

import numpy as np

import anabranch as ab
from tests.engine.kernels.helpers import Builder

WIDTH = 67  # No multiple of a vector.


def awkward(dtype, seed):
    limits, rng = np.finfo(dtype), np.random.default_rng(seed)
    edges = [0, np.inf, np.nan, 1, 0.5, 2.5, limits.max, limits.tiny, limits.smallest_subnormal]
    edges += [np.log(limits.max), -np.log(limits.tiny) + 5, np.pi, np.pi / 2, 1e6, 1 + limits.eps]
    spread = np.exp(rng.uniform(-20, 7, 1500)), np.exp(rng.uniform(-87, 87, 300))
    sizes = np.concatenate([np.repeat(edges, 12), *spread, rng.uniform(0, 6, 3000)])
    values = np.resize(sizes * rng.choice([-1, 1], len(sizes)), (75, WIDTH))
    return rng.permuted(values.astype(dtype))


def _angle(x):
    return np.clip(x, -1e9, 1e9)


def _divisor(y):
    return np.where((np.abs(y) > 0.01) & np.isfinite(y), y, 0.1)


NUMPY = {
    "elementary": lambda x, y: [
        *(f(x) for f in (np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sqrt, np.abs)),
        np.sin(_angle(x)),
        np.cos(_angle(x)),
        np.sinh(x),
        np.cosh(x),
    ],
    "more elementary": lambda x, y: [
        *(f(x) for f in (np.log2, np.log10, np.exp2, np.arctan, np.arcsin, np.arccos, np.sign)),
        *(np.arctan2(x, y), np.hypot(x, y), np.power(x, y), np.power(x, np.rint(y))),
        *(np.tan(_angle(x)), np.power(x, -1.5), np.power(x, 2.5), np.copysign(np.trunc(x), y)),
        np.degrees(x),
    ],
    "arithmetic": lambda x, y: [
        *(x + y, x - y, x * y, x / y, x * y + x, 2 / x, x**3, np.power(x, 4), np.power(x, -1)),
        *(np.maximum(x, y), np.minimum(x, y), np.clip(x, -1, y), x + np.inf),
    ],
    "zeros": lambda x, y: [
        *(np.clip(x, 0.0, 1), np.clip(x, -1, -0.0), np.clip(x, y * 0, 1), np.clip(x, 0, None)),
        *(np.maximum(x, 0), np.maximum(0, x), np.minimum(x, y * 0), x + 0, 0 - x, x * -0.0),
    ],
    "rounding and logic": lambda x, y: [
        *(f(x) for f in (np.ceil, np.floor, np.rint, np.negative, np.square, np.reciprocal)),
        np.where((x < y) & ~(x >= 1), x, y),
        np.where((x == y) | np.isnan(x), 1, y),
        np.where(np.logical_and(x != y, x <= 0), y, np.nan),
        np.where(x, y, 3) * (x > y),
        *(f(np.clip(x, -1e3, 1e3), _divisor(y)) for f in (np.remainder, np.floor_divide)),
        np.round(x, 2),
    ],
}

ATEN = {
    "activations": lambda b, x, y: [
        *(b.relu(x), b.relu6(x), b.sigmoid(x), b.silu(x), b.hardswish(x), b.hardsigmoid(x)),
        *(b.gelu(x), b.gelu(x, "tanh"), b.erf(x), b.leaky_relu(x, 0.2), b.hardtanh(x), b.rsqrt(x)),
    ],
    "scaled": lambda b, x, y: [
        *(b.add__Tensor(x, y, 2), b.sub__Tensor(x, y, 0.5), b.rsub__Scalar(x, 1, 3)),
        *(b.pow__Tensor_Scalar(x, power) for power in (0.5, -0.5, 2, 3.0)),
        *(b.clamp(x, 0, 1), b.clamp_min(x, 0), b.clamp_max(x, 0)),
        *(b.clamp(x, None, 1), b.masked_fill__Scalar(x, b.gt__Tensor(x, y), -np.inf)),
    ],
}
ELEMENTWISE = [*NUMPY, *ATEN]


def elementwise(name, dtype):
    """One group, whose result has a slice for each function. Also its inputs."""
    x, y = (np.broadcast_to(awkward(dtype, seed), (16, 75, WIDTH)) for seed in (0, 1))
    if name == "zeros":  # In older versions, the layout decides which zero `np.clip` gives.
        x, y = x.copy(), y.copy()
    inputs = np.arange(16, dtype=dtype)[:, None, None], x, y
    if name in ATEN:
        b = Builder()
        which, *operands = map(b.input, inputs)
        result, *others = ATEN[name](b, *operands)
        which = b.expand(which, list(x.shape))
        for index, other in enumerate(others, 1):
            result = b.where__self(b.eq__Scalar(which, index), other, result)
        return b.finish(result), inputs

    def select(which, x, y):
        result, *others = NUMPY[name](x, y)
        which = np.broadcast_to(which, x.shape)
        for index, other in enumerate(others, 1):
            result = np.where(which == index, other, result)
        return result

    with np.errstate(all="ignore"):
        return ab.trace(select, *inputs), inputs


def _statistics(x, weight):
    top, bottom = x.max(-1, keepdims=True), np.min(x, axis=2, keepdims=True)
    centred = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    return centred * weight + top - bottom + x.sum(-1, keepdims=True) / x.var(-1, keepdims=True)


ROWS = {
    "statistics": None,
    "softmax": lambda b, x, w: b.softmax__int(b.mul__Tensor(x, w), -1),
    "log_softmax": lambda b, x, w: b.log_softmax__int(b.add__Tensor(x, w), 2),
    "safe_softmax": lambda b, x, w: b._safe_softmax(b.add__Tensor(x, w), -1),
    "norms": lambda b, x, w: b.rms_norm(b.layer_norm(x, [WIDTH], w, w), [WIDTH], w),
}


def rows(name, dtype):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(3, 2, (3, 40, WIDTH)).astype(dtype), rng.random(WIDTH).astype(dtype)
    x[0, 0], x[0, 1, 5], x[0, 2, -1], x[0, 3, :60], x[0, 4, 0] = (
        -np.inf,
        np.nan,
        np.inf,
        -np.inf,
        -np.nan,
    )
    if ROWS[name] is None:
        with np.errstate(all="ignore"):
            return ab.trace(_statistics, x, weight), (x, weight)
    b = Builder()
    return b.finish(ROWS[name](b, b.input(x), b.input(weight))), (x, weight)


def assert_as_unfused(name, actual, expected):
    """To a few units in the last place. Where terms cancel, that is of the terms."""
    assert actual.dtype == expected.dtype
    eps = np.finfo(expected.dtype).eps
    floor = 4 * eps if name == "activations" else 64 * eps if name in ROWS else 0
    tiny = 2 * np.finfo(expected.dtype).smallest_subnormal
    np.testing.assert_allclose(actual, expected, rtol=(32 if floor else 5) * eps, atol=floor + tiny)
    zeros = (actual == 0) & (expected == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))
