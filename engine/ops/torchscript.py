"""What TorchScript's graphs need beyond ATen and Python's operators: its built-ins."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from anabranch.devices import CPU, device_of
from anabranch.engine.errors import GraphError
from anabranch.engine.ir.operators import EVERY_ARGUMENT, REQUIRED, Op, declare, define
from anabranch.engine.ir.spelling import dtype_named

PREFIX = "torchscript."

# TorchScript holds a dtype as one of these numbers.
DTYPE_CODES = {
    **dict(
        enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"])
    ),
    9: "complex64",
    10: "complex128",
    11: "bool",
    15: "bfloat16",
    23: "float8_e5m2",
    24: "float8_e4m3fn",
    27: "uint16",
    28: "uint32",
    29: "uint64",
}
# Unlike Python's, they give an infinity or NaN where there is no answer.
FLOAT_FUNCTIONS = {
    **{name: name for name in ("exp", "expm1", "log", "log10", "log1p", "sqrt", "fabs", "fmod")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "copysign")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: name for name in ("degrees", "radians", "isnan", "isinf", "isfinite")},
    "div": "divide",
    "pow": "power",
    "round": "rint",
}
STRING_METHODS = (
    *("lower", "upper", "strip", "lstrip", "rstrip", "split", "replace", "join"),
    *("isdigit", "isalpha", "title", "capitalize", "find", "startswith", "endswith"),
)

_CODES = {name: code for code, name in DTYPE_CODES.items()}


def _declare(
    name: str, parameters: str | None, function: Callable[..., Any], **traits: Any
) -> None:
    required = None if parameters is None else dict.fromkeys(parameters.split(), REQUIRED)
    declare(Op(PREFIX + name, lambda xp: function, required, **traits))


def dtype_for(code: int | None) -> np.dtype[Any] | None:
    if code is not None and code not in DTYPE_CODES:
        raise GraphError(f"TorchScript's dtype number {code} is not supported")
    return None if code is None else dtype_named(DTYPE_CODES[code])


def _plain(item: Any) -> Any:
    return item.item() if isinstance(item, np.ndarray | np.generic) else item


def _on_floats(ufunc: np.ufunc) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        with np.errstate(all="ignore"):
            result = ufunc(*(x if type(x) is complex else float(x) for x in operands[: ufunc.nin]))
            if ufunc is np.log and len(operands) == 2:
                result /= ufunc(float(operands[1]))
        return result.item()

    return function


def _string_method(name: str) -> Callable[..., Any]:
    def method(text: str, *args: Any) -> Any:
        if name in ("startswith", "endswith", "find") and len(args) == 3 and args[2] < 0:
            args = (*args[:2], len(text) + args[2] + 1)  # Here -1 is the end, not the last place.
        return getattr(str, name)(text, *args)

    return method


def _format(template: str, *items: Any) -> str:
    # Not str.format, whose fields could read attributes.
    first, *pieces = template.split("{}")
    if len(pieces) > len(items):
        raise ValueError(f"too few arguments for the format string {template!r}")
    return first + "".join(f"{item}{piece}" for item, piece in zip(items, pieces, strict=False))


def _is_a(value: Any, kind: str) -> bool:
    if kind.endswith("[]"):
        return isinstance(value, list) and all(_is_a(item, kind[:-2]) for item in value)
    if kind == "Tensor":
        return hasattr(value, "shape")
    return kind == ("None" if value is None else type(value).__name__)


def _only(container: Any) -> Any:
    (item,) = container
    return item


def _unwrap(item: Any) -> Any:
    if item is None:
        raise ValueError("expected a value, got None")
    return item


for _name, _ufunc in FLOAT_FUNCTIONS.items():
    _declare(_name, None, _on_floats(getattr(np, _ufunc)), structural=True)
for _name in STRING_METHODS:
    _declare(_name, None, _string_method(_name), structural=True)

_Table = list[tuple[str, str | None, Any]]  # Each with its parameters, if they are fixed.

_READ_NO_DATA: _Table = [
    ("dtype", "code", dtype_for),
    ("dtype_code", "tensor", lambda tensor: _CODES[tensor.dtype.name]),
    ("device", "tensor", lambda tensor: device_of(tensor) or CPU),
    ("device_kind", "device", lambda device: device.kind),
    ("is_cuda", "tensor", lambda tensor: (device_of(tensor) or CPU).kind == "cuda"),
    ("isinstance", "value kinds", lambda value, kinds: any(_is_a(value, kind) for kind in kinds)),
    ("ord", "text", ord),
    ("chr", "code", chr),
    ("divmod", "a b", divmod),
    ("factorial", "a", math.factorial),
    ("gcd", "a b", math.gcd),
    ("shape", "tensor", lambda tensor: list(tensor.shape)),
    ("is_floating_point", "tensor", lambda tensor: tensor.dtype.kind in "fV"),
    ("is", "a b", operator.is_),
    ("is_not", "a b", operator.is_not),
    ("range_length", "start stop step", lambda *bounds: len(range(*bounds))),
    ("derive_index", "index start step", lambda index, start, step: start + index * step),
    ("contains", "container key", operator.contains),
    ("index", "container key", lambda container, key: container.index(key)),
    ("count", "container key", lambda container, key: container.count(key)),
    ("keys", "container", list),
    ("sorted", "container", sorted),
    ("sum", "container", sum),
    ("any", "container", any),
    ("all", "container", all),
    ("min", None, min),
    ("max", None, max),
]
# Their results hold, or are, what their arguments hold.
_SHARE_ITEMS: _Table = [
    ("only", "container", _only),
    ("unwrap", "value", _unwrap),
    ("concat", "a b", operator.add),
    ("repeat", "a b", operator.mul),
    ("list", "container", list),
    ("copy", "container", lambda container: container.copy()),
    ("slice", "container start stop step", lambda container, *bounds: container[slice(*bounds)]),
    ("values", "container", lambda container: list(container.values())),
    ("items", "container", lambda container: list(container.items())),
    ("get", None, lambda container, *args: container.get(*args)),
]
# As in prim.Append, what they store in the container is named `item`.
_CHANGE_A_CONTAINER: _Table = [
    ("extend", "container item", lambda container, item: container.extend(item)),
    ("update", "container item", lambda container, item: container.update(item)),
    ("insert", "container key item", lambda container, *args: container.insert(*args)),
    ("setdefault", "container key item", lambda container, *args: container.setdefault(*args)),
    ("pop", "container key", lambda container, key: container.pop(key)),
    ("pop_or", "container key item", lambda container, *args: container.pop(*args)),
    ("remove", "container key", lambda container, key: container.remove(key)),
    ("delete", "container key", operator.delitem),
    ("clear", "container", lambda container: container.clear()),
    ("reverse", "container", lambda container: container.reverse()),
    ("sort", "container reverse", lambda container, reverse: container.sort(reverse=reverse)),
]
_READ_VALUES: _Table = [
    ("bool", "value", lambda value: bool(_plain(value))),
    ("int", "value", lambda value: int(_plain(value))),
    ("float", "value", lambda value: float(_plain(value))),
    ("item", "value", _plain),
    ("complex", "real imag", lambda real, imag: complex(_plain(real), _plain(imag))),
    ("tolist", "value", lambda value: value.tolist()),
    ("str", "value", str),
    ("format", None, _format),
]
for _row in _READ_NO_DATA:
    _declare(*_row, structural=True)
for _row in _SHARE_ITEMS:
    _declare(*_row, structural=True, views=EVERY_ARGUMENT)
for _row in _CHANGE_A_CONTAINER:
    _declare(*_row, structural=True, writes=("container",), views=("container", "item"))
for _row in _READ_VALUES:
    _declare(*_row, on_host=True)

# As checks they are never dropped, and keep their order.
_declare("print", None, print, on_host=True, check=True)
_declare("warn", "message", lambda message: warnings.warn(message, stacklevel=1), check=True)


@define(f"{PREFIX}tensor")
def _tensor(xp: Any, data: Any, dtype: Any = None) -> Any:
    array = np.asarray(data)
    if dtype is None:  # PyTorch's defaults are narrower than NumPy's.
        dtype = {"f": np.float32, "c": np.complex64}.get(array.dtype.kind, array.dtype)
    return xp.asarray(array.astype(dtype))
