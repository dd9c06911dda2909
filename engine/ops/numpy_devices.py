"""Making NumPy's calls mean the same in CuPy, which spells some differently and lacks others."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from anabranch.devices import to_host
from anabranch.devices.cupy_surface import cupy_surface
from anabranch.engine.errors import GraphError
from anabranch.engine.ops import numpy_elements as elements
from anabranch.engine.ops import numpy_linalg as linalg
from anabranch.engine.ops import numpy_statistics as statistics
from anabranch.engine.ops.aten.cuda.products import numpy_matmul
from anabranch.engine.ops.aten.scattering import combine_at
from anabranch.engine.ops.bounds import check_indices, checked_index, require_within
from anabranch.engine.ops.cuda_lookups import indexed, taken

Arguments = tuple[list[Any], dict[str, Any]]

_RENAMED = {"correction": "ddof", "min": "a_min", "max": "a_max"}
# These choose an algorithm or a host class, and CuPy has one of each. Its sorts are stable.
_IGNORED = {"kind", "stable", "subok", "sorted", "device", "like"}
_UFUNC_KEYWORDS = {"casting", "dtype", "out", "where"}
_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}
# CuPy's ufuncs have every method, and refuse most of them only when called.
_UFUNCS_WITH = {
    "accumulate": "add multiply",
    "reduceat": "add",
    "at": "add subtract maximum minimum bitwise_and bitwise_or bitwise_xor",
}
# The values that a device takes for an argument, where those are fewer than NumPy's.
_CHOICES: dict[tuple[str, str], Callable[[Any], bool]] = {
    ("cov", "aweights"): lambda weights: weights is None,  # CuPy's centres without them.
    ("cov", "fweights"): lambda weights: weights is None,
    ("histogram", "bins"): lambda bins: not isinstance(bins, str),
    ("packbits", "axis"): lambda axis: axis is None,
    ("unpackbits", "axis"): lambda axis: axis is None,
    ("pad", "mode"): lambda mode: mode != "median",
    ("percentile", "method"): statistics.QUANTILE_METHODS.__contains__,
    ("quantile", "method"): statistics.QUANTILE_METHODS.__contains__,
}
# What CuPy lacks, though no signature shows it.
_ALSO_LACKING = {
    "clip": ("casting", "dtype", "order", "signature", "where"),
    "einsum": ("casting", "order"),
    "ndarray.astype": ("casting",),
}
_SPREADS = ("nanstd", "nanvar", "std", "var")
# These take an array with no axes for a vector.
_WITH_AXIS_OF_SCALAR = """all amax amin any argmax argmin argsort count_nonzero cumprod cumsum max
min nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmin nanprod nanstd nansum nanvar prod
ptp repeat squeeze sum take""".split()  # noqa: SIM905
# NumPy does not know that bfloat16 is a float, and so gives these other dtypes or values.
_NOT_FOR_BFLOAT16 = """einsum fft.fft fft.fft2 fft.fftn fft.ifft fft.ifft2 fft.ifftn fft.rfft
fft.rfft2 fft.rfftn i0 linalg.matrix_power linspace nan_to_num nanmedian""".split()  # noqa: SIM905


@cache
def parameters_of(function: Any) -> tuple[inspect.Parameter, ...]:
    try:
        return tuple(inspect.signature(function).parameters.values())
    except ValueError:  # Older versions of NumPy give no signature for functions written in C.
        return ()


def _lacking(keyword: str) -> GraphError:
    return GraphError(f"CuPy lacks its argument {keyword!r}")


def translate_function(path: str, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    """Required arguments by position and the others by name, which is where the two agree."""
    parameters = parameters_of(operator.attrgetter(path)(np))
    args, kwargs = list(args), dict(kwargs)
    if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        required = [p for p in parameters if p.default is p.empty or p.kind is p.POSITIONAL_ONLY]
        required = [p for p in required if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if path == "reshape":  # Before NumPy 2.4 its shape has a default, for an older spelling.
            required = list(parameters[:2])
        if parameters and path != "arange":  # Its first argument is the start or the stop.
            optional = (p.name for p in parameters[len(required) :])
            kwargs |= dict(zip(optional, args[len(required) :], strict=False))
            del args[len(required) :]
        args += [kwargs.pop(p.name) for p in required[len(args) :] if p.name in kwargs]
    space, _, name = path.rpartition(".")
    space = space if space == "ndarray" else f"cupy.{space}".rstrip(".")
    lacking = cupy_surface().get(space, {}).get(name, [])
    lacking = [*lacking, *_ALSO_LACKING.get(path, ())]
    defaults = {p.name: p.default for p in parameters}
    for keyword, item in list(kwargs.items()):
        if keyword in _IGNORED or (keyword in lacking and item is defaults.get(keyword)):
            del kwargs[keyword]
        elif keyword in _RENAMED and space != "ndarray":
            kwargs[_RENAMED[keyword]] = kwargs.pop(keyword)
        elif keyword in lacking and (name, keyword) != ("take", "mode"):
            raise _lacking(keyword)
        elif (path, keyword) in _CHOICES and not _CHOICES[path, keyword](item):
            raise GraphError(f"CuPy lacks {keyword}={item!r}")
    if lack := _unsupported_use(path, args, kwargs):
        raise GraphError(f"CuPy lacks {lack}")
    if path in _WITH_AXIS_OF_SCALAR:
        _drop_axis_of_scalar(args[0], kwargs)
    if path == "clip":
        args += [kwargs.pop("a_min", None), kwargs.pop("a_max", None)][len(args) - 1 :]
    return args, kwargs


def _unsupported_use(path: str, args: list[Any], kwargs: dict[str, Any]) -> str | None:
    """What it lacks that depends on the types of the arguments."""
    kinds, dtype = set(map(kind_of, args)), kwargs.get("dtype")
    if "c" in kinds and path.startswith(("histogram", "logspace")):
        return "it for complex numbers"
    if "V" in kinds and path in _NOT_FOR_BFLOAT16:
        return "NumPy's rules for it in bfloat16"
    if dtype is not None and path in (*_SPREADS, "nanprod", "nansum"):
        is_real = np.dtype(dtype).kind != "c"
        if ("c" in kinds and is_real) or (path in _SPREADS and np.dtype(dtype).kind != "f"):
            return f"dtype={np.dtype(dtype)} for this array"
    if path == "pad" and isinstance(args[1], dict):
        return "a dict of widths"
    if path.endswith(("flatten", "ravel", "reshape")) and _rank_of(args[0]) not in (0, 1):
        order = kwargs.get("order")
        if order in ("A", "K", "a", "k"):
            return f"NumPy's layouts in memory, which order={order!r} would follow"
    return None


def _drop_axis_of_scalar(array: Any, kwargs: dict[str, Any]) -> None:
    if _rank_of(array) == 0 and kwargs.get("axis") in (0, -1):
        kwargs["axis"] = None


def _rank_of(item: Any) -> int | None:
    shape = getattr(getattr(item, "type", None), "shape", None)
    return None if shape is None else len(shape)


def kind_of(item: Any) -> str | None:
    """That of a value's dtype, where the graph knows it."""
    return getattr(getattr(getattr(item, "type", None), "dtype", None), "kind", None)


def _is_long(item: Any) -> bool:
    return type(item) is int and not -(2**63) <= item < 2**64


def translate_ufunc(ufunc: np.ufunc, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    for keyword in kwargs.keys() - _UFUNC_KEYWORDS - {"subok"}:
        raise _lacking(keyword)
    if "where" in kwargs and ufunc.nout > 1:
        raise _lacking("where")
    if ufunc in (np.degrees, np.radians) and kind_of(args[0]) == "V":  # NumPy has no such loop.
        kwargs = {"dtype": np.float32} | kwargs
    if any(map(_is_long, args)):
        if not any(kind_of(item) in ("f", "c") for item in args):
            raise GraphError("CuPy lacks integers of more than 64 bits")
        args = [float(item) if _is_long(item) else item for item in args]
    return args, {keyword: item for keyword, item in kwargs.items() if keyword != "subok"}


def translate_reduction(name: str, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    positional = ("axis", "dtype", "out", "keepdims", "initial")
    kwargs = dict(zip(positional, args[1:], strict=False)) | kwargs
    for keyword in kwargs.keys() & {"initial", "where"}:
        raise _lacking(keyword)
    if name not in ("add", "multiply") and kwargs.pop("dtype", None) is not None:
        raise _lacking("dtype")
    _drop_axis_of_scalar(args[0], kwargs := {"axis": 0} | kwargs)
    return args[:1], kwargs


def masked_call(name: str, xp: Any, /, *args: Any, where: Any, **kwargs: Any) -> Any:
    """A ufunc with `where`. A device computes every element, and warns of none."""
    count = getattr(np, name).nin
    out = kwargs.pop("out", args[count] if len(args) > count else None)
    if name == "power" and isinstance(args[1], xp.ndarray) and args[1].dtype.kind == "i":
        args = (args[0], args[1] * where)  # A negative exponent that is left out is no error.
    result = elements.ufunc(name, xp)(*args[:count], **kwargs)
    if out is None:
        return result
    xp.copyto(out, result, kwargs.get("casting", "same_kind"), where)
    return out


def ufunc_method(name: str, method: str, xp: Any) -> Any:
    if xp is np:
        return getattr(getattr(np, name), method)
    if method == "reduce" and name in _REDUCTIONS:
        return getattr(xp, _REDUCTIONS[name])
    if method != "outer" and name not in _UFUNCS_WITH.get(method, "").split():
        raise AttributeError(f"CuPy has no {name}.{method}")
    kernel = getattr(getattr(xp, name), method)
    if method == "reduceat":
        return partial(statistics.add_reduceat, xp)
    own: Any = {"at": _at, "outer": _outer}.get(method)
    return partial(own, name, xp) if own else kernel


def _outer(name: str, xp: Any, a: Any, b: Any, **options: Any) -> Any:
    a, b = xp.asarray(a), xp.asarray(b)
    return elements.ufunc(name, xp)(a.reshape(a.shape + (1,) * b.ndim), b, **options)


def _casts_at_each_step(name: str, dtype: np.dtype[Any], values: Any) -> bool:
    """Whether the result depends on NumPy's cast after each value, and so on their order."""
    given = getattr(values, "dtype", None) or np.min_scalar_type(values)
    wraps_alike = {dtype.kind, given.kind} <= {"i", "u"} and name not in ("maximum", "minimum")
    return dtype.kind in "biu" and not (wraps_alike or np.can_cast(given, dtype))


def _at(name: str, xp: Any, array: Any, index: Any, values: Any) -> None:
    """CuPy's lacks most dtypes. Its extremes overlook NaN, and are rounded to float32."""
    if _casts_at_each_step(name, array.dtype, values):
        on_host = to_host(array)
        getattr(np, name).at(on_host, *to_host((index, values)))
        array[...] = xp.asarray(on_host)
        return
    index, dtype = checked_index(xp, array.shape, index), array.dtype
    if name == "subtract":
        name, values = "add", xp.negative(xp.asarray(values, dtype))
    if (dtype.kind in "iu" and dtype.itemsize >= 4) or (dtype.kind == "f" and name == "add"):
        getattr(xp, name).at(array, index, values)
        return
    positions = xp.arange(array.size).reshape(array.shape)[index]
    if positions.size:
        flat, values = array.flatten(), xp.broadcast_to(xp.asarray(values, dtype), positions.shape)
        combine_at(xp, name, flat, positions.reshape(-1), values.reshape(-1))
        array[...] = flat.reshape(array.shape)


def get_item(xp: Any, array: Any, index: Any) -> Any:
    if (found := indexed(xp, array, index if isinstance(index, tuple) else (index,))) is not None:
        return found
    parts = checked_index(xp, array.shape, index)
    result = array[parts]
    # NumPy gives a single element as a scalar, which a later write does not change.
    return result if result.ndim or any(part is ... for part in parts) else result.copy()


def set_item(xp: Any, array: Any, index: Any, value: Any) -> None:
    value = xp.asarray(value) if isinstance(value, list | tuple) else value
    array[checked_index(xp, array.shape, index)] = value


def take(
    xp: Any, a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Any:
    indices, size = xp.asarray(indices), a.size if axis is None else a.shape[axis]
    if mode == "raise":
        source, along = (a.reshape(-1), 0) if axis is None else (a, axis % a.ndim)
        if out is None and (found := taken(xp, source, indices, along)) is not None:
            return found
        check_indices(xp, indices, size)
    else:
        indices = indices.astype(np.int64, copy=False)
        indices = xp.clip(indices, 0, size - 1) if mode == "clip" else indices % size
    return xp.take(a, indices, axis, out=out)


def take_along_axis(xp: Any, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    check_indices(xp, indices, arr.size if axis is None else arr.shape[axis])
    return xp.take_along_axis(arr, indices, axis)


def put_along_axis(xp: Any, arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    check_indices(xp, indices, arr.size if axis is None else arr.shape[axis])
    xp.put_along_axis(arr, indices, values, axis)


def put(xp: Any, a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    indices = xp.asarray(ind)
    if mode == "raise":
        check_indices(xp, indices, a.size)
    elif mode == "clip":
        indices = xp.clip(indices.astype(np.int64, copy=False), 0, a.size - 1)
    xp.put(a, indices, v, mode="wrap")


def as_array(name: str, xp: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    """CuPy converts a list of its own arrays only if they are alike, and never beside numbers."""

    def stacked(item: Any) -> Any:
        if isinstance(item, list | tuple) and item:
            return xp.stack([stacked(part) for part in item])
        return xp.asarray(item)

    return getattr(xp, name)(stacked(a) if isinstance(a, list | tuple) else a, *args, **kwargs)


def choose(xp: Any, a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    if isinstance(choices, list | tuple):
        dtype = elements.common_dtype(*choices)
        choices = (xp.asarray(choice).astype(dtype, copy=False) for choice in choices)
        choices = xp.stack(xp.broadcast_arrays(a, *choices)[1:])
    if mode == "raise":
        require_within(a, len(choices), ValueError("invalid entry in choice array"))
    return statistics.stored(xp.choose(a, choices, None, "clip" if mode == "raise" else mode), out)


def unravel_index(xp: Any, indices: Any, shape: Any, order: str = "C") -> Any:
    sizes, rest = np.atleast_1d(shape).tolist(), xp.asarray(indices).astype(np.int64, copy=False)
    error = ValueError(f"an index is out of bounds for the shape {shape}")
    require_within(rest, math.prod(sizes), error)
    positions = []
    for size in sizes[::-1] if order == "C" else sizes:
        rest, position = xp.divmod(rest, size)
        positions.append(position)
    return tuple(positions[::-1] if order == "C" else positions)


def compress(xp: Any, condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Any:
    if condition.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return take(xp, a, xp.flatnonzero(condition), axis, out)


def delete(xp: Any, arr: Any, obj: Any, axis: int | None = None) -> Any:
    if not isinstance(obj, slice | int) and (indices := xp.asarray(obj)).dtype.kind in "iu":
        check_indices(xp, indices, arr.size if axis is None else arr.shape[axis])
    return xp.delete(arr, obj, axis)


def ravel_multi_index(
    xp: Any, multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C"
) -> Any:
    """CuPy's wraps by default."""
    indices, dims = list(map(xp.asarray, multi_index)), np.atleast_1d(dims).tolist()
    modes = [mode] * len(dims) if isinstance(mode, str) else mode
    for index, size, how in zip(indices, dims, modes, strict=True):
        if how == "raise":
            require_within(index, size, ValueError("invalid entry in coordinates array"))
    modes = tuple("clip" if how == "raise" else how for how in modes)
    return xp.ravel_multi_index(indices, dims, modes, order)


def ediff1d(xp: Any, ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    return xp.ediff1d(ary, *(None if x is None else xp.asarray(x) for x in (to_end, to_begin)))


def pad(xp: Any, array: Any, pad_width: Any, **options: Any) -> Any:
    """NumPy wraps a constant that an unsigned dtype cannot hold, where CuPy refuses it."""
    if "constant_values" in options and array.dtype.kind == "u":
        given = options["constant_values"]
        if not isinstance(given, xp.ndarray):
            options["constant_values"] = np.asarray(given).astype(array.dtype).tolist()
    return xp.pad(array, pad_width, **options)


def meshgrid(xp: Any, *xi: Any, **options: Any) -> Any:
    return xp.meshgrid(*(xp.asarray(x).reshape(-1) for x in xi), **options)


def arange(xp: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(item, float) and math.isinf(item) for item in args):
        return xp.asarray(np.arange(*args, **kwargs))  # An error, or at most one element.
    return xp.arange(*args, **kwargs)


def _then_stored(path: str, xp: Any, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """For those that take no `out` in CuPy, or leave it wrong."""
    return statistics.stored(getattr(xp, path)(*args, **kwargs), out)


def _in_same_dtype(path: str, xp: Any, m: Any, k: Any = 0) -> Any:
    """CuPy's make float32 of bfloat16."""
    return getattr(xp, path)(m, k).astype(m.dtype, copy=False)


def _on_the_host_if_empty(path: str, xp: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    """For those that CuPy gets wrong with no elements. No value has to be read then."""
    if getattr(a, "size", 1) or any(isinstance(x, xp.ndarray) and x.size for x in args):
        return _own_or_cupys(path, xp)(a, *args, **kwargs)
    out = kwargs.pop("out", None)
    given = [np.empty(x.shape, x.dtype) if isinstance(x, xp.ndarray) else x for x in (a, *args)]
    with np.errstate(all="ignore"):
        result = operator.attrgetter(path)(np)(*given, **kwargs)
    return statistics.stored(xp.asarray(result), out)


def _own_or_cupys(path: str, xp: Any) -> Any:
    return partial(_KERNELS[path], xp) if path in _KERNELS else operator.attrgetter(path)(xp)


def function_on(xp: Any, path: str) -> Any:
    """What a device calls for NumPy's function `path`. AttributeError means that it lacks it."""
    if path not in _KERNELS and isinstance(getattr(np, path, None), np.ufunc):
        return elements.ufunc(path, xp)
    function = _own_or_cupys(path, xp)
    return partial(_on_the_host_if_empty, path, xp) if path in _WRONG_IF_EMPTY else function


_WRONG_IF_EMPTY = {"inner", "linalg.matrix_rank", "linalg.pinv", "median", "partition"}
_WRONG_IF_EMPTY |= {"nanmean", "nanmedian", "nanstd", "nanvar"}
# What stands in for CuPy's function of the same name.
_KERNELS: dict[str, Callable[..., Any]] = {
    "angle": elements.angle,
    "arange": arange,
    "argmax": partial(elements.arg_extreme, "argmax"),
    "argmin": partial(elements.arg_extreme, "argmin"),
    "around": elements.rounded,
    "array": partial(as_array, "array"),
    "asarray": partial(as_array, "asarray"),
    "average": statistics.average,
    "choose": choose,
    "clip": elements.clip,
    "compress": compress,
    "convolve": partial(elements.convolve, "convolve"),
    "correlate": partial(elements.convolve, "correlate"),
    "delete": delete,
    "digitize": statistics.digitize,
    "ediff1d": ediff1d,
    "einsum": partial(_then_stored, "einsum"),
    "extract": lambda xp, condition, arr: compress(xp, condition.ravel(), arr),
    "histogram": statistics.histogram,
    "i0": elements.i0,
    "interp": elements.interp,
    "lexsort": statistics.lexsort,
    "linalg.cholesky": linalg.cholesky,
    "linalg.cond": linalg.cond,
    "linalg.eig": partial(linalg.eigen, "eig"),
    "linalg.eigvals": partial(linalg.eigen, "eigvals"),
    "linalg.inv": linalg.inv,
    "linalg.lstsq": partial(linalg.by_svd, "lstsq"),
    "linalg.matrix_power": linalg.matrix_power,
    "linalg.matrix_rank": partial(linalg.by_svd, "matrix_rank"),
    "linalg.norm": linalg.norm,
    "linalg.pinv": partial(linalg.by_svd, "pinv"),
    "linalg.solve": linalg.solve,
    "linalg.svd": partial(linalg.by_svd, "svd"),
    "linalg.tensorinv": linalg.tensorinv,
    "linalg.tensorsolve": linalg.tensorsolve,
    "matmul": numpy_matmul,
    "median": partial(_then_stored, "median"),
    "meshgrid": meshgrid,
    "nanargmax": partial(statistics.nan_arg_extreme, "argmax"),
    "nanargmin": partial(statistics.nan_arg_extreme, "argmin"),
    "nanmedian": statistics.nanmedian,
    "nanstd": partial(statistics.spread, "nanstd"),
    "nanvar": partial(statistics.spread, "nanvar"),
    "pad": pad,
    "percentile": partial(statistics.quantile, "percentile"),
    "polyval": elements.polyval,
    "put": put,
    "put_along_axis": put_along_axis,
    "quantile": partial(statistics.quantile, "quantile"),
    "ravel_multi_index": ravel_multi_index,
    "round": elements.rounded,
    "select": elements.select,
    "sinc": elements.sinc,
    "std": partial(statistics.spread, "std"),
    "take": take,
    "take_along_axis": take_along_axis,
    "tril": partial(_in_same_dtype, "tril"),
    "triu": partial(_in_same_dtype, "triu"),
    "unique": statistics.unique,
    "unravel_index": unravel_index,
    "unwrap": elements.unwrap,
    "var": partial(statistics.spread, "var"),
    "where": elements.where,
}
