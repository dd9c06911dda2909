"""NumPy's functions as operators. Each runs as the function of the same name on its device."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anabranch.engine.ir.operators import EVERY_ARGUMENT, REGISTRY, Op, declare, define
from anabranch.engine.ops.bounds import check_indices, checked_index
from anabranch.engine.ops.costs import product_cost

GET_ITEM = "numpy.ndarray.__getitem__"
SET_ITEM = "numpy.ndarray.__setitem__"

_ARITHMETIC = """absolute add bitwise_and bitwise_or bitwise_xor equal greater greater_equal invert
less less_equal logical_and logical_not logical_or maximum minimum multiply negative not_equal
positive sign square subtract"""

_FRESH = """all allclose amax amin angle any append arange argmax argmin argpartition argsort
array_equal average clip column_stack concatenate convolve copy corrcoef correlate
count_nonzero cov cross cumprod cumsum digitize dstack empty_like eye full full_like gradient
hstack interp isclose isin kron linspace max mean median min nan_to_num nanargmax nanargmin nanmax
nanmean nanmedian nanmin nanprod nanstd nansum nanvar ones ones_like outer pad partition percentile
polyval prod ptp quantile roll searchsorted select sinc sort stack std sum tile trace
trapezoid tril triu unwrap var vstack zeros zeros_like"""

_VIEWS = """array_split asarray ascontiguousarray asfortranarray atleast_1d atleast_2d atleast_3d
broadcast_arrays broadcast_to diag diagonal dsplit expand_dims flip fliplr flipud hsplit imag
meshgrid moveaxis ravel real reshape rollaxis rot90 split squeeze swapaxes transpose vsplit
lib.stride_tricks.sliding_window_view"""

# Usually fresh, but for some arguments these return their input.
_MAYBE_VIEWS = "around array diff round linalg.matrix_power"

_DATA_DEPENDENT = """argwhere bincount compress delete extract flatnonzero histogram nonzero repeat
unique where"""

_WRITERS = {"copyto": "dst", "fill_diagonal": "a", "place": "arr", "putmask": "a"}

_FFT = """fft fft2 fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn rfft
rfft2 rfftn"""

_LINALG = "cholesky det eigh eigvalsh inv lstsq norm pinv qr slogdet solve svd"

# Methods that NumPy has no function for, or whose arguments differ from the function's.
_VIEW_METHODS = "astype conj conjugate reshape transpose view"
_FRESH_METHODS = "copy flatten"
_WRITING_METHODS = "fill sort"


def _spellings_of_out(function: Any) -> tuple[str, ...]:
    code = getattr(getattr(function, "_implementation", None), "__code__", None)
    positional = code.co_varnames[: code.co_argcount] if code else ()
    if function in (np.dot, np.concatenate):  # Written in C, so they have no code to look at.
        return ("out", "2")
    return ("out", str(positional.index("out"))) if "out" in positional else ("out",)


def _declare(path: str, **traits: Any) -> None:
    find = operator.attrgetter(path)
    if "writes" not in traits:
        traits["writes"] = _spellings_of_out(find(np))
    traits.setdefault("views", traits["writes"])
    declare(Op(f"numpy.{path}", find, **traits), find(np))


def _declare_method(name: str, **traits: Any) -> None:
    def call(array: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    declare(Op(f"numpy.ndarray.{name}", lambda xp: call, **traits), getattr(np.ndarray, name))


def _declare_ufunc(ufunc: np.ufunc) -> None:
    outs = ("out", *map(str, range(ufunc.nin, ufunc.nargs)))
    traits: dict[str, Any] = {"elementwise": ufunc.nout == 1 and ufunc.signature is None}
    if ufunc.signature is not None:
        traits["cost"] = product_cost("0")
    elif ufunc.__name__ not in _ARITHMETIC.split():
        traits["seconds_per_element"] = 4e-9
    _declare(ufunc.__name__, writes=outs, views=outs, **traits)


for _ufunc in {member for member in vars(np).values() if isinstance(member, np.ufunc)}:
    _declare_ufunc(_ufunc)
for _name in _FRESH.split():
    _slow = any(word in _name for word in ("sort", "partition", "median", "tile", "conv", "corr"))
    _declare(_name, seconds_per_element=2e-8 if _slow else 1e-9)
for _name in _VIEWS.split():
    _declare(_name, views=EVERY_ARGUMENT, seconds_per_element=0)
for _name in _MAYBE_VIEWS.split():
    _declare(_name, views=EVERY_ARGUMENT)
for _name in _DATA_DEPENDENT.split():
    _declare(_name, data_dependent=True, seconds_per_element=4e-9)
for _name, _first in _WRITERS.items():
    _declare(_name, writes=("0", _first))
for _name in ("dot", "inner", "tensordot", "vdot"):
    _declare(_name, cost=product_cost("0"))
_declare("einsum", views=EVERY_ARGUMENT, seconds_per_element=2e-8)
for _name in _FFT.split():
    _declare(f"fft.{_name}", seconds_per_element=1e-8)
for _name in _LINALG.split():
    _declare(f"linalg.{_name}", seconds_per_element=5e-8)
for _name in _VIEW_METHODS.split():
    _declare_method(_name, views=("0",), seconds_per_element=1e-9 if _name[0] in "ac" else 0)
for _name in _FRESH_METHODS.split():
    _declare_method(_name)
for _name in _WRITING_METHODS.split():
    _declare_method(_name, writes=("0",), seconds_per_element=2e-8 if _name == "sort" else 1e-9)


def _indexing(on_host: Callable[..., Any], on_device: Callable[..., Any]) -> Any:
    return lambda xp: on_host if xp is np else partial(on_device, xp)


def _get_on_device(xp: Any, array: Any, index: Any) -> Any:
    parts = checked_index(xp, array.shape, index)
    result = array[parts]
    # NumPy gives a single element as a scalar, which a later write does not change.
    return result if result.ndim or any(part is ... for part in parts) else result.copy()


def _set_on_device(xp: Any, array: Any, index: Any, value: Any) -> None:
    value = xp.asarray(value) if isinstance(value, list | tuple) else value
    array[checked_index(xp, array.shape, index)] = value


declare(Op(GET_ITEM, _indexing(operator.getitem, _get_on_device), views=("0",)))
declare(Op(SET_ITEM, _indexing(operator.setitem, _set_on_device), writes=("0",)))


@define("numpy.take")
def _take(xp: Any, a: Any, indices: Any, axis: int | None = None) -> Any:
    if xp is not np:
        indices = xp.asarray(indices)
        check_indices(xp, indices, a.size if axis is None else a.shape[axis])
    return xp.take(a, indices, axis)


@define("numpy.take_along_axis")
def _take_along_axis(xp: Any, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    check_indices(xp, indices, arr.size if axis is None else arr.shape[axis])
    return xp.take_along_axis(arr, indices, axis)


for _function in (np.take, np.take_along_axis):
    declare(REGISTRY[f"numpy.{_function.__name__}"], _function)
