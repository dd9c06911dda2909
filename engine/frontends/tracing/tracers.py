"""The stand-ins that a traced function computes with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from anabranch.engine.ir import Value
from anabranch.engine.ir.errors import GraphError
from anabranch.engine.ir.operators import REGISTRY, op_for_function
from anabranch.engine.ir.recording import users_line
from anabranch.engine.ir.types import TensorType
from anabranch.engine.ops.numpy_ops import GET_ITEM, SET_ITEM
from anabranch.engine.ops.prim import PROPERTY, SIZE
from anabranch.engine.ops.python_ops import BINARY

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder

_USE_A_TASK = "Wrap that code in ab.task(...), which runs it on real values"

# Methods that take the same arguments as NumPy's function of that name.
_FUNCTION_METHODS = """all any argmax argmin argpartition argsort clip cumprod cumsum diagonal dot
max mean min nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var"""
_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {"T": np.transpose, "real": np.real, "imag": np.imag}
_ANSWERED_BY_ATTRIBUTE = {np.shape: "shape", np.ndim: "ndim", np.size: "size"}


def refusal(problem: str) -> GraphError:
    return GraphError(f"cannot trace {users_line()}: {problem}")


class Traced:
    """A value that exists only at run time. It can be returned, or passed to a task."""

    __slots__ = ("_example", "_recorder", "_value")
    _dtype_is_known = False

    def __init__(self, recorder: Recorder, value: Value, example: Any) -> None:
        self._recorder = recorder
        self._value = value
        self._example = example

    def _refuse_to_read(self, *args: object, **kwargs: object) -> NoReturn:
        raise refusal(f"this needs a value that is known only at run time. {_USE_A_TASK}")

    __bool__: Any = _refuse_to_read
    __int__: Any = _refuse_to_read
    __index__: Any = _refuse_to_read
    __float__: Any = _refuse_to_read
    __complex__: Any = _refuse_to_read
    __array__: Any = _refuse_to_read
    __hash__ = None  # type: ignore[assignment]

    def __format__(self, spec: str) -> NoReturn:
        self._refuse_to_read()

    def __repr__(self) -> str:
        return f"<traced {self._value.type}>"


class TracedObject(Traced):
    """Whatever else a task returns."""

    __slots__ = ()
    __eq__: Any = Traced._refuse_to_read


class _TakesPartInNumPy(Traced):
    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        op = op_for_function(ufunc)
        if op is None or method != "__call__":
            name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            raise refusal(f"the ufunc {name} is not supported. {_USE_A_TASK}")
        if len(kwargs.get("out", ())) == 1:
            kwargs["out"] = kwargs["out"][0]
        # Devices take no lists as operands.
        operands = [_as_operand(self._recorder, item) for item in args]
        return self._recorder.call(op.name, operands, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _ANSWERED_BY_ATTRIBUTE and len(args) == 1 and not kwargs:
            return getattr(args[0], _ANSWERED_BY_ATTRIBUTE[function])
        op = op_for_function(function)
        if op is None:
            name = f"{function.__module__}.{function.__name__}"
            raise refusal(f"{name} is not supported. {_USE_A_TASK}")
        if kwargs.get("overwrite_input") or (function is np.nan_to_num and "copy" in kwargs):
            raise refusal(f"{function.__name__} cannot work in place here. {_USE_A_TASK}")
        return self._recorder.call(op.name, args, kwargs)


def _as_operand(recorder: Recorder, item: Any) -> Any:
    if not isinstance(item, list | tuple):
        return item
    if any(isinstance(part, Traced) for part in item):
        return recorder.call("numpy.asarray", [item])
    return np.asarray(item)


class TracedNumber(_TakesPartInNumPy):
    """A Python number. One that comes from a size or an input can be fixed by a guard."""

    __slots__ = ("_dtype_is_known",)

    def __init__(self, recorder: Recorder, value: Value, example: Any) -> None:
        super().__init__(recorder, value, example)
        self._dtype_is_known = True

    def _fixed(self) -> Any:
        if not self._dtype_is_known:
            self._refuse_to_read()
        return self._recorder.guard(self, "a size or number")

    def __bool__(self) -> bool:
        return bool(self._fixed())

    def __index__(self) -> int:
        return operator.index(self._fixed())

    def __int__(self) -> int:
        return int(self._fixed())

    def __float__(self) -> float:
        return float(self._fixed())

    def __complex__(self) -> complex:
        return complex(self._fixed())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._fixed(), dtype)


def _number_operator(target: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, *other: Any) -> Any:
        if other and isinstance(other[0], TracedArray):
            return NotImplemented
        if other and isinstance(other[0], list | tuple | str):  # Such as [x] * n.
            function = REGISTRY[target].kernel_for(np)
            return (
                function(other[0], self._fixed()) if reflected else function(self._fixed(), *other)
            )
        return self._recorder.call(target, [*other, self] if reflected else [self, *other])

    return method


for _name in BINARY.split():
    _target, _stem = f"_operator.{_name}", _name.rstrip("_")
    setattr(TracedNumber, f"__{_stem}__", _number_operator(_target))
    setattr(TracedNumber, f"__r{_stem}__", _number_operator(_target, reflected=True))
for _name in ("abs", "invert", "neg", "pos"):
    setattr(TracedNumber, f"__{_name}__", _number_operator(f"_operator.{_name}"))
for _name in ("ceil", "floor", "trunc"):
    setattr(TracedNumber, f"__{_name}__", _number_operator(f"math.{_name}"))


class TracedArray(_TakesPartInNumPy, NDArrayOperatorsMixin):
    """An array. Whatever Python learns of its shape or dtype is either certain or guarded."""

    __slots__ = ()

    @property
    def _type(self) -> TensorType:
        assert isinstance(self._value.type, TensorType)
        return self._value.type

    @property
    def _dtype_is_known(self) -> bool:  # type: ignore[override]
        return self._type.dtype is not None

    @property
    def _shape_is_known(self) -> bool:
        return self._type.is_static

    def _property(self, name: str) -> Any:
        recorder = self._recorder
        return recorder.guard(recorder.call(PROPERTY, [self, name]), f"an array's {name}")

    @property
    def dtype(self) -> Any:
        return self._type.dtype if self._dtype_is_known else self._property("dtype")

    @property
    def itemsize(self) -> Any:
        return self.dtype.itemsize

    @property
    def ndim(self) -> Any:
        return self._property("ndim") if self._type.shape is None else self._example.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = self._type.shape or (None,) * self.ndim
        return tuple(
            size if type(size) is int else self._recorder.call(SIZE, [self, axis])
            for axis, size in enumerate(sizes)
        )

    @property
    def size(self) -> Any:
        return self._example.size if self._shape_is_known else self._recorder.call(SIZE, [self])

    def __len__(self) -> int:
        length = len(self._example)
        return (
            length if self._type.shape and self._type.shape[0] == length else self._property("len")
        )

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self._recorder.call(GET_ITEM, [self, index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self._recorder.call(SET_ITEM, [self, index, value])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        if name in _ATTRIBUTES:
            return _ATTRIBUTES[name](self)
        if name in _FUNCTION_METHODS.split():
            return partial(getattr(np, name), self)
        if (target := f"numpy.ndarray.{name}") in REGISTRY:
            return lambda *args, **kwargs: self._recorder.call(target, [self, *args], kwargs)
        raise refusal(f"the array attribute {name} is not supported. {_USE_A_TASK}")


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: TracedArray, other: Any) -> Any:
        # A NumPy scalar, such as a sum, is immutable: there `a += b` means `a = a + b`.
        prefix = "" if isinstance(self._example, np.generic) else "i"
        return getattr(NDArrayOperatorsMixin, f"__{prefix}{name}__")(self, other)

    return method


for _name in BINARY.split():
    if hasattr(NDArrayOperatorsMixin, _method := f"__i{_name.rstrip('_')}__"):
        setattr(TracedArray, _method, _in_place(_name.rstrip("_")))
