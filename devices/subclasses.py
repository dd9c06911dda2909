"""Telling the subclasses of ndarray that mean more than their elements."""

from __future__ import annotations

import numpy as np

# Overriding these changes how an array is made, stored or shown, and no result.
_HARMLESS = frozenset(
    """__array_finalize__ __array_priority__ __class_getitem__ __copy__ __deepcopy__ __doc__
    __format__ __hash__ __init__ __module__ __new__ __reduce__ __reduce_ex__ __repr__ __setstate__
    __str__""".split()  # noqa: SIM905
)
_BEHAVIOUR = frozenset(dir(np.ndarray)) - _HARMLESS


def lost_meaning(array: object) -> str | None:
    """Why `array` cannot be taken for a plain array, with the remedy. None if it can."""
    kind = type(array)
    if kind is np.ndarray or not issubclass(kind, np.ndarray):
        return None
    own = (base for base in kind.__mro__ if base not in (np.memmap, np.recarray))
    if all(_BEHAVIOUR.isdisjoint(vars(base)) for base in own if not issubclass(np.ndarray, base)):
        return None
    if hasattr(kind, "mask"):
        return (
            f"a {kind.__name__} would lose its mask: pass x.filled(value), or x.data and x.mask "
            "as two arrays"
        )
    return (
        f"a {kind.__name__} has operations of its own, and would lose its meaning: pass "
        "np.asarray(x) if a plain array's are meant"
    )
