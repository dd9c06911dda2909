"""NumPy's functions as operators. Each runs as the function of the same name on its device."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.operators import EVERY_ARGUMENT, Op, declare
from anabranch.engine.ir.types import SequenceType, TensorType, Type, type_of
from anabranch.engine.ops import numpy_devices as on_devices
from anabranch.engine.ops.costs import ProductCost

GET_ITEM = "numpy.ndarray.__getitem__"
SET_ITEM = "numpy.ndarray.__setitem__"
TO_LIST = "numpy.ndarray.tolist"

_ARITHMETIC = """absolute add bitwise_and bitwise_or bitwise_xor equal greater greater_equal invert
less less_equal logical_and logical_not logical_or maximum minimum multiply negative not_equal
positive sign square subtract""".split()  # noqa: SIM905

_FRESH = """all allclose amax amin angle any append arange argmax argmin argpartition argsort
array_equal array_equiv average bartlett blackman block choose clip column_stack concatenate
convolve copy corrcoef correlate count_nonzero cov cross cumprod cumsum cumulative_prod
cumulative_sum diagflat digitize dstack ediff1d empty empty_like eye fix full full_like gradient
hamming hanning hstack i0 identity interp isclose iscomplex isin isneginf isposinf isreal kron
lexsort linspace logspace max mean median min nan_to_num nanargmax nanargmin nancumprod nancumsum
nanmax nanmean nanmedian nanmin nanpercentile nanprod nanquantile nanstd nansum nanvar ones
ones_like outer packbits pad partition percentile polyfit polyval prod ptp quantile
ravel_multi_index resize roll searchsorted select sinc sort sort_complex stack std sum take
take_along_axis tile trace trapezoid tri tril triu unpackbits unravel_index unwrap vander var
vstack zeros zeros_like"""

_VIEWS = """array_split asanyarray asarray ascontiguousarray asfortranarray atleast_1d atleast_2d
atleast_3d broadcast_arrays broadcast_to diag diagonal dsplit expand_dims flip fliplr flipud hsplit
imag ix_ matrix_transpose moveaxis ravel real reshape rollaxis rot90 split squeeze swapaxes
transpose unstack vsplit lib.stride_tricks.sliding_window_view"""

_DATA_DEPENDENT = """argwhere bincount compress delete extract flatnonzero histogram histogram2d
insert intersect1d nonzero repeat setdiff1d union1d unique unique_all unique_counts
unique_inverse unique_values where"""

_WRITERS = {"copyto": "dst", "fill_diagonal": "a", "place": "arr", "put": "a", "putmask": "a"}
_WRITERS |= {"put_along_axis": "arr"}

_FFT = """fft fft2 fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn rfft
rfft2 rfftn"""

_LINALG = """cholesky cond cross det eig eigh eigvals eigvalsh inv lstsq matmul matrix_norm
matrix_rank multi_dot norm outer pinv qr slogdet solve svd svdvals tensorinv tensorsolve vecdot
vector_norm"""

# Methods that NumPy has no function for, or whose arguments differ from the function's.
_VIEW_METHODS = "reshape transpose view"
_FRESH_METHODS = "copy flatten"
_WRITING_METHODS = "fill partition sort"


def _spellings_of_out(function: Any) -> tuple[str, ...]:
    code = getattr(getattr(function, "_implementation", None), "__code__", None)
    positional = code.co_varnames[: code.co_argcount] if code else ()
    if function in (np.dot, np.concatenate):  # Written in C, so they have no code to look at.
        return ("out", "2")
    return ("out", str(positional.index("out"))) if "out" in positional else ("out",)


def _function_in(path: str, xp: Any) -> Any:
    return operator.attrgetter(path)(np) if xp is np else on_devices.function_on(xp, path)


def _declare(path: str, **traits: Any) -> None:
    try:
        function = _function_in(path, np)
    except AttributeError:
        return  # It came with a later version of NumPy.
    traits.setdefault("writes", _spellings_of_out(function))
    traits.setdefault("views", traits["writes"])
    traits.setdefault("cupy_arguments", partial(on_devices.translate_function, path))
    declare(Op(f"numpy.{path}", partial(_function_in, path), **traits), function)


def _declare_method(name: str, **traits: Any) -> None:
    def call(array: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name == "partition" and not array.size:  # CuPy's refuses an empty axis.
            array = np.empty(array.shape, array.dtype)
        return getattr(array, name)(*args, **kwargs)

    traits["cupy_arguments"] = partial(on_devices.translate_function, f"ndarray.{name}")
    declare(Op(f"numpy.ndarray.{name}", lambda xp: call, **traits), getattr(np.ndarray, name))


def _declare_ufunc(ufunc: np.ufunc) -> None:
    name, outs = ufunc.__name__, ("out", *map(str, range(ufunc.nin, ufunc.nargs)))
    traits: dict[str, Any] = {"elementwise": ufunc.nout == 1 and ufunc.signature is None}
    if ufunc.signature is not None:
        traits["cost"] = ProductCost("0")
    elif name not in _ARITHMETIC:
        traits["seconds_per_element"] = 4e-9
    _declare(name, writes=outs, cupy_arguments=partial(on_devices.translate_ufunc, ufunc), **traits)
    if not traits["elementwise"]:
        return
    writes: dict[str, tuple[str, ...]] = {"at": ("0",)}
    if ufunc.nin == 2:
        writes |= {"reduce": ("out", "3"), "accumulate": ("out", "3")}
        writes |= {"reduceat": ("out", "4"), "outer": ("out",)}
    for method, written in writes.items():
        kernel_for = partial(on_devices.ufunc_method, name, method)
        translate = partial(on_devices.translate_reduction, name) if method == "reduce" else None
        target = f"numpy.{name}.{method}"
        declare(Op(target, kernel_for, views=written, writes=written, cupy_arguments=translate))


def _copies_by_default(node: Node) -> bool:
    arguments = node.arguments
    return arguments.get("copy", True) is True and "4" not in arguments


def _multiplies_operands(node: Node) -> bool:
    arguments = node.arguments
    is_product = isinstance(arguments.get("0"), str) and "2" in arguments
    return is_product and "out" not in arguments


def _takes_differences(node: Node) -> bool:
    order = node.arguments.get("n", node.arguments.get("1", 1))
    return type(order) is int and order > 0


def _makes_kind(kinds: str, node: Node) -> bool:
    """For operators that return their input where they have nothing to do to its dtype."""
    dtype = getattr(node.outputs[0].type, "dtype", None)
    return dtype is not None and dtype.kind in kinds and not node.written()


def _is_advanced(part: Type) -> bool:
    if isinstance(part, TensorType):
        return bool(part.shape or (part.example and part.example.shape))
    return isinstance(part, SequenceType) and part.kind in (list, tuple)


def _indexes_with_arrays(node: Node) -> bool:
    index = node.arguments.get("1")
    type_ = index.type if isinstance(index, Value) else type_of(index)
    is_many = isinstance(type_, SequenceType) and issubclass(type_.kind, tuple)
    return any(map(_is_advanced, type_.items if is_many else [type_]))  # type: ignore[attr-defined]


for _ufunc in {member for member in vars(np).values() if isinstance(member, np.ufunc)}:
    _declare_ufunc(_ufunc)
for _name in _FRESH.split():
    _slow = any(word in _name for word in ("sort", "partition", "median", "tile", "conv", "corr"))
    _declare(_name, seconds_per_element=2e-8 if _slow else 1e-9)
for _name in _VIEWS.split():
    _declare(_name, views=EVERY_ARGUMENT, seconds_per_element=0)
for _name in ("array", "astype", "meshgrid"):
    _declare(_name, views=EVERY_ARGUMENT, is_copy=_copies_by_default)
for _name in ("around", "round"):
    _declare(_name, views=EVERY_ARGUMENT, is_copy=partial(_makes_kind, "fc"))
_declare("diff", views=EVERY_ARGUMENT, is_copy=_takes_differences)
_declare("einsum", views=EVERY_ARGUMENT, is_copy=_multiplies_operands, seconds_per_element=2e-8)
_declare("linalg.matrix_power", views=EVERY_ARGUMENT, seconds_per_element=5e-8)
for _name in _DATA_DEPENDENT.split():
    _declare(_name, data_dependent=True, seconds_per_element=4e-9)
for _name, _first in _WRITERS.items():
    _declare(_name, writes=("0", _first))
for _name in ("dot", "inner", "tensordot", "vdot"):
    _declare(_name, cost=ProductCost("0"))
for _name in _FFT.split():
    _declare(f"fft.{_name}", seconds_per_element=1e-8)
for _name in _LINALG.split():
    _declare(f"linalg.{_name}", seconds_per_element=5e-8)
for _name in _VIEW_METHODS.split():
    _declare_method(_name, views=("0",), seconds_per_element=0)
for _name in ("conj", "conjugate"):
    _declare_method(_name, views=("0",), is_copy=partial(_makes_kind, "c"))
_declare_method("astype", views=("0",), is_copy=_copies_by_default)
for _name in _FRESH_METHODS.split():
    _declare_method(_name)
for _name in _WRITING_METHODS.split():
    _declare_method(_name, writes=("0",), seconds_per_element=1e-9 if _name == "fill" else 2e-8)


def _indexing(on_host: Callable[..., Any], on_device: Callable[..., Any]) -> Any:
    return lambda xp: on_host if xp is np else partial(on_device, xp)


_get_item = _indexing(operator.getitem, on_devices.get_item)
declare(Op(GET_ITEM, _get_item, views=("0",), is_copy=_indexes_with_arrays))
declare(Op(SET_ITEM, _indexing(operator.setitem, on_devices.set_item), writes=("0",)))
declare(Op(TO_LIST, lambda xp: lambda array: np.asarray(array).tolist(), on_host=True))
