"""NumPy's common random draws as operators, which `compile(seed=...)` makes repeatable."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.ir.operators import define
from anabranch.engine.ops.draws import scaled_draw


@define("numpy.random.random", random=True, seconds_per_element=4e-9)
def _random(xp: Any, size: Any = (), *, rng: Any) -> Any:
    return rng.random(size)


@define("numpy.random.uniform", random=True, seconds_per_element=4e-9)
def _uniform(xp: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None, *, rng: Any) -> Any:
    return scaled_draw(rng, "random", _shape(size, low, high), high - low, low, np.float64)


@define("numpy.random.normal", random=True, seconds_per_element=1e-8)
def _normal(xp: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *, rng: Any) -> Any:
    return scaled_draw(rng, "standard_normal", _shape(size, loc, scale), scale, loc, np.float64)


@define("numpy.random.randint", random=True, seconds_per_element=4e-9)
def _randint(xp: Any, low: int, high: int | None = None, size: Any = (), *, rng: Any) -> Any:
    return rng.integers(low, high, size)


def _shape(size: Any, *parameters: Any) -> Any:
    if size is not None:
        return size
    return np.broadcast_shapes(*(getattr(item, "shape", ()) for item in parameters))
