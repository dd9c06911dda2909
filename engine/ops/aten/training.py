"""Layers with dropout inside, or that update statistics, as a model in training mode has them.

They are operators of their own, so that the plain ones stay free of random draws and of writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from anabranch.engine.ir.operators import REGISTRY, Op, declare
from anabranch.engine.ops.aten.attention import mask_as_bias
from anabranch.engine.ops.aten.rules import Tensor, widened

_ATEN = "torch.ops.aten."


def _call(xp: Any, overload: str, *args: Any, **kwargs: Any) -> Any:
    return REGISTRY[_ATEN + overload].kernel_for(xp)(*args, **kwargs)


def _attention(xp: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, rng: Any) -> Tensor:
    mask, dropout, is_causal, scale, enable_gqa = rest
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if enable_gqa:
        key, value = (xp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = widened(query) @ widened(key).swapaxes(-1, -2) * scale
    if is_causal:
        mask = xp.tri(*scores.shape[-2:], dtype=bool)
    if (bias := mask_as_bias(xp, mask, scores.dtype)) is not None:
        scores = scores + bias
    weights = _call(xp, "_safe_softmax.default", scores, -1, None)
    weights = _call(xp, "dropout.default", weights, dropout, True, rng=rng)
    return (weights @ widened(value)).astype(query.dtype, copy=False)


def _layers(overload: str, xp: Any, x: Tensor, hx: Any, params: Any, *rest: Any, rng: Any) -> Any:
    """One layer at a time, since each but the last has dropout on its output."""
    has_biases, count, dropout, _, bidirectional, batch_first = rest
    each, directions, finals = len(params) // count, 1 + bidirectional, []
    for layer in range(count):
        if layer:
            x = _call(xp, "dropout.default", x, dropout, True, rng=rng)
        units = slice(layer * directions, (layer + 1) * directions)
        state = [part[units] for part in hx] if isinstance(hx, list | tuple) else hx[units]
        weights = params[layer * each : (layer + 1) * each]
        settings = has_biases, 1, 0.0, False, bidirectional, batch_first
        x, *final = _call(xp, overload, x, state, weights, *settings)
        finals.append(final)
    return x, *map(xp.concatenate, zip(*finals, strict=True))


def _instance_norm(xp: Any, x: Tensor, *rest: Any) -> Tensor:
    _, _, running_mean, running_var, _, momentum, _, _ = rest
    result = _call(xp, "instance_norm.default", x, *rest)
    if x.size:
        each = widened(x).reshape(*x.shape[:2], -1)
        for running, seen in (running_mean, each.mean(2)), (running_var, each.var(2, ddof=1)):
            old = widened(running)
            running[...] = (old + momentum * (seen.mean(0) - old)).astype(running.dtype)
    return result


def _declare(overload: str, kernel: Callable[..., Any], **traits: Any) -> Op:
    plain, name = REGISTRY[_ATEN + overload], f"training.{overload.partition('.')[0]}"
    return declare(replace(plain, name=name, kernel_for=partial(partial, kernel), **traits))


_KERNELS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention.default": _attention,
    **{
        f"{n}.input": partial(_layers, f"{n}.input")
        for n in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
}
# For each plain operator, the one that has its dropout.
WITH_DROPOUT = {_ATEN + name: _declare(name, fn, random=True) for name, fn in _KERNELS.items()}
IN_TRAINING = WITH_DROPOUT | {
    f"{_ATEN}instance_norm.default": _declare(
        "instance_norm.default", _instance_norm, writes=("running_mean", "running_var")
    )
}
