"""What Python may evaluate ahead of a region's array work, and the checks that keep it so.

Nothing that is evaluated here runs foreign code or changes anything, so it may be done again.
"""

from __future__ import annotations

import collections
from types import (
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from anabranch.devices import device_of
from anabranch.engine.frontends.tracing.failures import words
from anabranch.engine.kernels.buffers import address_of

ARRAY_ATTRIBUTES = words("T dtype itemsize mT ndim real shape size")
_NUMPY_NUMBERS = {kind for kind in np.sctypeDict.values() if np.dtype(kind).kind in "biufc"}
NUMBERS = frozenset([bool, int, float, complex, *_NUMPY_NUMBERS])
_INTEGERS = frozenset([int, *(kind for kind in _NUMPY_NUMBERS if issubclass(kind, np.integer))])
_BOUNDS = _INTEGERS | {type(None)}
_INDICES = _BOUNDS | {type(...)}
_FIELDS = (MemberDescriptorType, type(collections.namedtuple("Pair", "first").first))  # type: ignore[attr-defined]
_PLAIN_LOOKUPS = {
    kind.__getattribute__ for kind in (object, list, tuple, ModuleType, SimpleNamespace)
}
_SETTINGS = frozenset([bool, int, float, str, type(None), type(...), type])


def is_array(value: Any) -> bool:
    """No subclass, whose operators may do anything."""
    return type(value) is np.ndarray or bool(device_of(value) and hasattr(value, "strides"))


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.isnative and dtype.metadata is None


def is_basic_index(index: Any) -> bool:
    """Whether it selects a view or one element."""
    if type(index) is tuple:
        return all(type(part) is not tuple and is_basic_index(part) for part in index)
    if type(index) is slice:
        return _BOUNDS.issuperset(map(type, (index.start, index.stop, index.step)))
    return type(index) in _INDICES


def is_same_view(one: Any, other: Any) -> bool:
    """Of host arrays that can be written."""
    if not (type(one) is type(other) is np.ndarray and other.flags.writeable):
        return False
    layouts = [(address_of(x), x.dtype, x.shape, x.strides) for x in (one, other)]
    return layouts[0] == layouts[1]


def is_setting(value: Any) -> bool:
    """Whether it may be fixed in a graph, as an axis or a dtype is."""
    if type(value) is tuple:
        return all(map(is_setting, value))
    if type(value) is slice:
        return is_basic_index(value)
    return type(value) in _SETTINGS or type(value) in _INTEGERS or isinstance(value, np.dtype)


def is_same_setting(value: Any, expected: Any) -> bool:
    """`==` alone takes 1 for True and for 1.0, and 0.0 for -0.0."""
    if type(value) is not type(expected):
        return False
    if type(value) is tuple:
        return len(value) == len(expected) and all(map(is_same_setting, value, expected))
    return is_setting(value) and value == expected and repr(value) == repr(expected)


def class_attribute(kind: type, name: str) -> Any:
    """As it stands in the class, or None. No descriptor is run."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def is_class_constant(owner: Any, name: str) -> bool:
    value = (
        class_attribute(owner, name) if type(owner) is type and not hasattr(type, name) else None
    )
    return value is not None and not class_attribute(type(value), "__get__")


def _only_binds(kind: type) -> bool:
    return kind in (FunctionType, MethodDescriptorType, staticmethod) or kind.__module__.startswith(
        "anabranch."
    )


def is_stored_attribute(owner: Any, name: str) -> bool:
    """Whether reading it from an object of this type runs no code, as a property would."""
    if class_attribute(type(owner), "__getattribute__") not in _PLAIN_LOOKUPS:
        return False
    shared = class_attribute(type(owner), name)
    is_plain = isinstance(shared, _FIELDS) or _only_binds(type(shared))
    if not is_plain and class_attribute(type(shared), "__get__"):
        return False
    try:
        object.__getattribute__(owner, name)
    except AttributeError:  # `__getattr__` may supply it.
        return False
    return True
