"""A proxy that outlives its trace where it cannot be replaced, as in a log record."""

from __future__ import annotations

import copy
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from anabranch.devices.structure import map_leaves
from anabranch.engine.frontends.tracing.proxies import Traced, TracedFuture
from anabranch.engine.ops.python_ops import BINARY
from anabranch.futures.lowlevel import ready


class EscapedProxy(Traced):
    """It passes everything on to its example's value."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._example)

    def _is_plain_value(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._example, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self._example], 0)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._example, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return _on_examples(getattr(ufunc, method))(*args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _on_examples(function)(*args, **kwargs)


def mark_escaped(proxies: Iterable[weakref.ref[Traced]]) -> None:
    for reference in proxies:
        if (item := reference()) is not None:
            if type(item) is TracedFuture:
                item._example = ready(item._example)
            # A proxy's own `__class__` hides this.
            vars(object)["__class__"].__set__(item, EscapedProxy)


def _example_of(item: Any) -> Any:
    return item._example if type(item) is EscapedProxy else item


def _on_examples(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves((args[::-1] if reflected else args, kwargs), _example_of)
        return function(*args, **kwargs)

    return call


_BUILT_IN: Any = (bool, int, float, complex, hash, repr, str, format, len, iter, reversed, round)
_OTHERS: Any = (divmod, math.floor, math.ceil, math.trunc, copy.copy, operator.call)
for _function in (*_BUILT_IN, *_OTHERS):
    setattr(EscapedProxy, f"__{_function.__name__}__", _on_examples(_function))
for _name in f"{BINARY} abs invert neg pos index contains getitem setitem delitem".split():
    _stem, _function = _name.rstrip("_"), getattr(operator, _name)
    setattr(EscapedProxy, f"__{_stem}__", _on_examples(_function))
    if hasattr(operator, f"i{_stem}"):
        setattr(EscapedProxy, f"__i{_stem}__", _on_examples(getattr(operator, f"i{_stem}")))
        setattr(EscapedProxy, f"__r{_stem}__", _on_examples(_function, reflected=True))
