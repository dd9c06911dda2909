"""Telling the arrays that mean more than their elements."""

from __future__ import annotations

import numpy as np

from anabranch.devices.structure import Opaque

# Overriding these changes how an array is made, stored or shown, and no result.
_HARMLESS = frozenset(
    """__array_finalize__ __array_priority__ __class_getitem__ __copy__ __deepcopy__ __doc__
    __format__ __hash__ __init__ __module__ __new__ __reduce__ __reduce_ex__ __repr__ __setstate__
    __str__""".split()  # noqa: SIM905
)
_BEHAVIOUR = frozenset(dir(np.ndarray)) - _HARMLESS


def _has_own_operations(kind: type) -> bool:
    if issubclass(kind, np.ndarray):
        bases = (base for base in kind.__mro__ if base not in (np.memmap, np.recarray))
        own = (base for base in bases if not issubclass(np.ndarray, base))
        return not all(_BEHAVIOUR.isdisjoint(vars(base)) for base in own)
    # Labels or units, as in pandas, xarray and Pint. A tensor of a device has neither.
    takes_over = getattr(kind, "__array_ufunc__", None) or hasattr(kind, "__array_function__")
    is_tensor = hasattr(kind, "__dlpack__") or issubclass(kind, Opaque)
    return bool(takes_over) and hasattr(kind, "__array__") and not is_tensor


def lost_meaning(array: object) -> str | None:
    """Why `array` cannot be taken for a plain array, with the remedy. None if it can."""
    kind = type(array)
    if kind is np.ndarray or not _has_own_operations(kind):
        return None
    if issubclass(kind, np.ndarray) and hasattr(kind, "mask"):
        return (
            f"a {kind.__name__} would lose its mask: pass x.filled(value), or x.data and x.mask "
            "as two arrays"
        )
    return (
        f"a {kind.__name__} has operations of its own, and would lose its meaning: pass "
        "np.asarray(x) if a plain array's are meant"
    )
