"""The functions of `scipy.special` on a device, mended where CuPy's give something else."""

from __future__ import annotations

import math
from typing import Any

from anabranch.devices import device_of
from anabranch.devices.device import backend_of

# CuPy multiplies the unscaled function by an exponential, and so overflows near 700.
_SCALED_BESSEL = ("i0e", "i1e", "k0e", "k1e")
_FAR, _TERMS = 80, 10  # From here on, that many terms of their expansion are exact in float64.
_NAN_AT_INFINITY = ("i0", "i1", "j0", "j1", "y0", "y1")
_NAN_FOR_NAN = ("gammainc", "gammaincc", "xlog1py")


def on_device(name: str, xp: Any, *arrays: Any) -> Any:
    device: Any = device_of(x := arrays[0])
    kernel: Any = backend_of(device).special_function(name)
    result = kernel(*arrays)
    if name in _SCALED_BESSEL:
        is_far = (abs(x) if name[0] == "i" else x) > _FAR
        result = xp.where(is_far, _far_bessel(name, xp, x), result)
    if name in ("i1", "i1e"):
        result = xp.where(x == 0, 0, result)  # With no sign.
    if name in _NAN_AT_INFINITY:
        return xp.where(xp.isinf(x), math.nan, result)
    if name in _NAN_FOR_NAN:
        return xp.where(xp.isnan(x) | xp.isnan(arrays[1]), math.nan, result)
    return result


def _far_bessel(name: str, xp: Any, x: Any) -> Any:
    """Hankel's expansion."""
    order, grows, size = int(name[1]), name[0] == "i", abs(x)
    step, series = (-0.125 if grows else 0.125) / size, 1
    for term in range(_TERMS, 0, -1):
        series = 1 + series * step * ((4 * order**2 - (2 * term - 1) ** 2) / term)
    result = series * math.sqrt(1 / (2 * math.pi) if grows else math.pi / 2) / xp.sqrt(size)
    return xp.copysign(result, x) if name == "i1e" else result
