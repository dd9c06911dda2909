"""Random draws and dropout. They follow PyTorch's distributions, not its streams of numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.engine.ir import Node, Value
from anabranch.engine.ops.aten.activations import leaky_relu
from anabranch.engine.ops.aten.creation import LIKE, chosen, factory
from anabranch.engine.ops.aten.declaring import PLACEMENT, aten, schema
from anabranch.engine.ops.aten.rules import BOOL, FLOAT32, INT64, Tensor, is_half, limits, widened
from anabranch.engine.ops.draws import CounterGenerator, scaled_draw

_RANDOM: dict[str, Any] = {"random": True, "seconds_per_element": 1e-8}
_GENERATOR: dict[str, Any] = {"ignores": {"generator": None}, **_RANDOM}


def _drawn_as(dtype: Any) -> Any:
    return np.float64 if dtype == np.float64 else np.float32


def _uniform(xp: Any, rng: Any, size: Sequence[int], dtype: Any = FLOAT32) -> Tensor:
    if dtype.kind == "c":
        return _scaled(rng, "random", size, 1, 0, dtype)
    if not is_half(dtype):
        return rng.random(tuple(size), dtype=_drawn_as(dtype)).astype(dtype, copy=False)
    spacing = float(limits(dtype).epsneg)  # Rounding to the nearest would reach 1.
    if isinstance(rng, CounterGenerator):
        return rng.draw("random", size, FLOAT32, dtype, "floor(x / a) * a", spacing)
    return (xp.floor(rng.random(tuple(size), dtype=np.float32) / spacing) * spacing).astype(dtype)


def _normal(xp: Any, rng: Any, size: Sequence[int], dtype: Any) -> Tensor:
    if dtype.kind == "c":
        return _scaled(rng, "standard_normal", size, 1, 0, dtype)
    if isinstance(rng, CounterGenerator):
        return rng.draw("standard_normal", size, _drawn_as(dtype), dtype)
    return rng.standard_normal(tuple(size), dtype=_drawn_as(dtype)).astype(dtype, copy=False)


def _scaled(rng: Any, method: str, size: Any, scale: Any, shift: Any, dtype: Any) -> Tensor:
    if dtype.kind != "c":
        return scaled_draw(rng, method, tuple(size), scale, shift, dtype, _drawn_as(dtype))
    # Each part is drawn, and shifted by a number. The parts of a normal draw share its variance.
    share = 0.5**0.5 if method == "standard_normal" else 1
    parts = _scaled(rng, method, (*size, 2), share, 0, np.finfo(dtype).dtype)
    shift = shift if hasattr(shift, "dtype") else complex(shift, shift)
    return (parts.view(dtype)[..., 0] * scale + shift).astype(dtype, copy=False)


def _declare_draw(name: str, draw: Callable[..., Tensor]) -> None:
    factory(name, **_RANDOM)(
        lambda xp, size, dtype=None, *, rng: draw(xp, rng, size, chosen(dtype))
    )
    factory(f"{name}_like", ignores=LIKE, **_RANDOM)(
        lambda xp, self, dtype=None, *, rng: draw(xp, rng, self.shape, chosen(dtype, self.dtype))
    )


_declare_draw("rand", _uniform)
_declare_draw("randn", _normal)


@factory("randint.low", **_RANDOM)
def _integers(xp: Any, low: int, high: int, size: Any, dtype: Any = INT64, *, rng: Any) -> Tensor:
    return rng.integers(low, high, tuple(size)).astype(chosen(dtype, INT64), copy=False)


factory("randint", **_RANDOM)(
    lambda xp, high, size, dtype=INT64, *, rng: _integers(xp, 0, high, size, dtype, rng=rng)
)


@factory("randint_like.low_dtype", ignores=LIKE, **_RANDOM)
def _integers_like(
    xp: Any, self: Tensor, low: int, high: int, dtype: Any = None, *, rng: Any
) -> Tensor:
    return _integers(xp, low, high, self.shape, chosen(dtype, self.dtype), rng=rng)


factory("randint_like", ignores=LIKE, **_RANDOM)(
    lambda xp, self, high, dtype=None, *, rng: _integers_like(xp, self, 0, high, dtype, rng=rng)
)
factory("randperm", **_RANDOM)(
    lambda xp, n, dtype=INT64, *, rng: rng.random((n,)).argsort().astype(chosen(dtype, INT64))
)


@aten("normal.Tensor_Tensor normal.float_Tensor", **_GENERATOR)
@aten("normal.Tensor_float", schema("mean", std=1.0), **_GENERATOR)
def _normal_around(xp: Any, mean: Any, std: Any, *, rng: Any) -> Tensor:
    tensors = [item for item in (mean, std) if hasattr(item, "dtype")]
    shape, dtype = np.broadcast_shapes(*(t.shape for t in tensors)), tensors[0].dtype
    return _scaled(rng, "standard_normal", shape, std, mean, dtype)


@aten("normal.float_float", ignores=PLACEMENT, **_RANDOM)
def _normal_of_size(
    xp: Any,
    mean: float,
    std: float,
    size: Any,
    generator: Any = None,
    dtype: Any = None,
    *,
    rng: Any,
) -> Tensor:
    return _scaled(rng, "standard_normal", size, std, mean, chosen(dtype))


@aten("normal_functional", in_place="normal_", **_GENERATOR)
def _normal_like(xp: Any, self: Tensor, mean: float = 0.0, std: float = 1.0, *, rng: Any) -> Tensor:
    return _scaled(rng, "standard_normal", self.shape, std, mean, self.dtype)


@aten("uniform", schema("self", **{"from": 0.0, "to": 1.0}), in_place=True, **_GENERATOR)
def _uniform_like(xp: Any, self: Tensor, low: float, high: float, *, rng: Any) -> Tensor:
    return _scaled(rng, "random", self.shape, high - low, low, self.dtype)


@aten("exponential", in_place=True, **_GENERATOR)
def _exponential(xp: Any, self: Tensor, lambd: float = 1.0, *, rng: Any) -> Tensor:
    if isinstance(rng, CounterGenerator):
        wide = _drawn_as(self.dtype)
        return rng.draw("standard_exponential", self.shape, wide, self.dtype, "x / a", lambd)
    return (rng.standard_exponential(self.shape) / lambd).astype(self.dtype)


@aten("bernoulli.p", **_GENERATOR)
@aten("bernoulli.Tensor", in_place=True, **_GENERATOR)
@aten("", schema("self", p=0.5), in_place="bernoulli_.float", **_GENERATOR)
def _bernoulli(xp: Any, self: Tensor, p: Any, *, rng: Any) -> Tensor:
    if isinstance(rng, CounterGenerator):
        return rng.draw("random", self.shape, FLOAT32, self.dtype, "R(x < a)", p)
    chance = widened(p) if hasattr(p, "dtype") else p
    return (_uniform(xp, rng, self.shape) < chance).astype(self.dtype)


aten("bernoulli", **_GENERATOR)(lambda xp, self, *, rng: _bernoulli(xp, self, self, rng=rng))


@aten("multinomial", widen=True, **_GENERATOR)
def _multinomial(
    xp: Any, self: Tensor, num_samples: int, replacement: bool = False, *, rng: Any
) -> Tensor:
    is_invalid = ~(xp.isfinite(self) & (self >= 0)).all() | (self.sum(axis=-1) <= 0).any()
    fail_if(is_invalid, ValueError("weights must be finite, not negative, and not all zero"))
    if not replacement:
        if num_samples > self.shape[-1]:
            raise ValueError(f"cannot draw {num_samples} of {self.shape[-1]} without replacement")
        # Each category arrives after an exponential time, at its own rate.
        arrivals = rng.standard_exponential(self.shape) / self
        return arrivals.argsort(axis=-1)[..., :num_samples].copy()
    edges = xp.atleast_2d(self.cumsum(axis=-1, dtype=np.float64))
    points = rng.random((len(edges), num_samples)) * edges[:, -1:]
    rows = [xp.searchsorted(row, at, "right") for row, at in zip(edges, points, strict=True)]
    return xp.stack(rows).reshape((*self.shape[:-1], num_samples))


_SLOPES = {"lower": 0.125, "upper": 1 / 3, "training": False}


@aten("rrelu", schema("self", **_SLOPES), in_place=True, widen=True, **_GENERATOR)
def _random_relu(
    xp: Any, self: Tensor, lower: float, upper: float, training: bool, *, rng: Any
) -> Tensor:
    slope = _uniform_like(xp, self, lower, upper, rng=rng) if training else (lower + upper) / 2
    return leaky_relu(xp, self, slope)


@aten("rrelu_with_noise_functional", schema("self noise", **_SLOPES), widen=True, **_GENERATOR)
def _random_relu_with_slopes(
    xp: Any, self: Tensor, noise: Tensor, lower: float, upper: float, training: bool, *, rng: Any
) -> tuple[Tensor, Tensor]:
    if not training:
        return leaky_relu(xp, self, (lower + upper) / 2), noise.copy()
    slopes = xp.where(self > 0, 1, _uniform_like(xp, self, lower, upper, rng=rng))
    return self * slopes, slopes


@aten("native_dropout", **_RANDOM)
def _drop(
    xp: Any, input: Tensor, p: float, train: bool | None, *, rng: Any, by_channel: bool = False
) -> tuple[Tensor, Tensor]:
    if train is False:
        return input.copy("K"), xp.ones(input.shape, BOOL)
    shape = input.shape[:2] + (1,) * (input.ndim - 2) if by_channel else input.shape
    if isinstance(rng, CounterGenerator) and input.dtype.kind in "fV":
        kept = rng.draw("random", shape, FLOAT32, BOOL, "x >= a", p)
        wide, operands = _drawn_as(input.dtype), (input, kept, _gain(p))
        return rng.draw("random", (), wide, input.dtype, "a * b * c", *operands), kept
    kept = _uniform(xp, rng, shape) >= p
    result = widened(input) * kept * _gain(p)
    return result.astype(input.dtype) if is_half(input.dtype) else result, kept


def _gain(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0


def _drop_to_saturation(xp: Any, input: Tensor, p: float, rng: Any, by_channel: bool) -> Tensor:
    """Alpha dropout: a dropped unit takes SELU's lowest value. Mean and variance are kept."""
    lowest = -1.7580993408473766
    _, kept = _drop(xp, input, p, True, rng=rng, by_channel=by_channel)
    scale = ((1 - p) * (1 + p * lowest**2)) ** -0.5 if p < 1 else 0
    return (xp.where(kept, input, lowest) - p * lowest) * scale


def _input_unless_training(node: Node) -> Value | None:
    arguments = node.arguments
    given = arguments.get("input", arguments.get("self"))
    return given if arguments["train"] is False and isinstance(given, Value) else None


def _declare_dropout(name: str) -> None:
    by_channel = name.startswith("feature")

    def kernel(xp: Any, input: Tensor, p: float, train: bool, *, rng: Any) -> Tensor:
        if not train or p == 0:
            return input
        if name == "dropout" and isinstance(rng, CounterGenerator) and input.dtype.kind in "fV":
            wide, formula = _drawn_as(input.dtype), "a * (x >= b) * c"
            return rng.draw("random", input.shape, wide, input.dtype, formula, input, p, _gain(p))
        if "alpha" in name:
            result = _drop_to_saturation(xp, widened(input), p, rng, by_channel)
        else:
            result, _ = _drop(xp, input, p, True, rng=rng, by_channel=by_channel)
        return result.astype(input.dtype, copy=False)

    traits: dict[str, Any] = {"random": True, "passes_on": _input_unless_training}
    aten(name, views=("input",), **traits)(kernel)
    aten("", schema("self p train"), in_place=f"{name}_", **traits)(kernel)


for _name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    _declare_dropout(_name)
