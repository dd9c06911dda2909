"""New tensors: ranges, fills and random draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.ops.aten.rules import FLOAT32, aten, default_dtype


@aten("arange")
def _arange(
    xp: Any,
    end: Any,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
) -> Any:
    return xp.arange(end, dtype=default_dtype(end) if dtype is None else dtype)


@aten("new_ones")
def _new_ones(
    xp: Any,
    self: Any,
    size: list[int],
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
) -> Any:
    return xp.ones(size, self.dtype if dtype is None else dtype)


def _draw(name: str, method: str) -> None:
    @aten(name, random=True, seconds_per_element=1e-8)
    def kernel(
        xp: Any,
        size: list[int],
        dtype: Any = None,
        layout: Any = None,
        device: Any = None,
        pin_memory: Any = None,
        *,
        rng: Any,
    ) -> Any:
        dtype = FLOAT32 if dtype is None else np.dtype(dtype)
        drawn_as = np.float64 if dtype == np.float64 else np.float32
        return getattr(rng, method)(tuple(size), dtype=drawn_as).astype(dtype, copy=False)


_draw("rand", "random")
_draw("randn", "standard_normal")
