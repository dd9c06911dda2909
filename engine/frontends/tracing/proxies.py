"""The proxies that a traced function computes with."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from anabranch.devices.structure import Opaque
from anabranch.engine.errors import GraphError
from anabranch.engine.frontends.tracing.inference import NOTHING_KNOWN, DependsOn
from anabranch.engine.frontends.tracing.locations import is_users
from anabranch.engine.frontends.tracing.refusals import USE_A_TASK, refusal
from anabranch.engine.ir import Value, nodes
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.recording import recording, users_frame
from anabranch.engine.ir.types import ANY, TensorType, Type, type_of
from anabranch.engine.ops.numpy_elements import TAKES_ROOTS
from anabranch.engine.ops.prim import GET_ATTR, PROPERTY, SIZE, USES_WIDTH
from anabranch.engine.ops.python_ops import BINARY

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder

# Methods that take the same arguments as NumPy's function of that name.
_FUNCTION_METHODS = """all any argmax argmin argpartition argsort choose cumprod cumsum diagonal dot
max mean min nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace
var""".split()  # noqa: SIM905
_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "T": np.transpose,
    "mT": lambda array: np.swapaxes(array, -1, -2),
    "real": np.real,
    "imag": np.imag,
    "device": lambda array: "cpu",
    "to_device": lambda array: partial(_to_device, array),
    "itemsize": lambda array: array.dtype.itemsize,
    "nbytes": lambda array: array.size * array.itemsize,
}


def _to_device(array: Any, device: Any, /, **options: Any) -> Any:
    np.empty(0).to_device(device, **options)  # NumPy has one device, and refuses any other.
    return array


# The operator's own shortcuts, which round otherwise than `power`.
_COMPLEX_POWERS: dict[Any, Any] = {
    (int, 2): np.square,
    (int, -1): np.reciprocal,
    (float, 0.5): np.sqrt,
}


class Traced(Opaque):
    """A value that exists only at run time. It can be returned, or passed to a task.

    `_type` is what the tracer may rely on. It can differ from what the graph says of the value.
    """

    # Subclasses add none, so that each can become an `EscapedProxy`.
    __slots__ = ("__weakref__", "_depends", "_example", "_rebuild", "_recorder", "_type", "_value")

    def __init__(
        self, recorder: Recorder, value: Value, example: Any, type_: Type, depends_on: DependsOn
    ) -> None:
        self._recorder = recorder
        self._value = value
        self._example = example
        self._type: Any = type_
        self._depends = depends_on
        recorder.proxies.append(weakref.ref(self))

    def _is_plain_value(self) -> bool:
        """A number that a guard has fixed may outlive its trace, as the key of an `lru_cache`."""
        return recording.recorder is not self._recorder and self._value in self._recorder.guarded

    def _may_be_anything(self) -> bool:
        return self._type is ANY

    def _lacks(self, name: str) -> AttributeError:
        """The user's code may catch this, so the value must lack the attribute in each run."""
        is_asked_by_user = is_users(sys._getframe(2).f_globals.get("__name__"))
        if is_asked_by_user and self._may_be_anything() and not hasattr(self._example, name):
            self._guarded(f"has {name}")
        return AttributeError(f"a traced {type(self._example).__name__} has no attribute {name!r}")

    def _refuse_to_read(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._refusal(f"this needs a value that is known only at run time. {USE_A_TASK}")

    def __bool__(self) -> bool:
        raise self._refusal(
            "this branches on a value that is known only at run time. Use ab.cond(...), "
            f"ab.while_loop(...) or np.where(...). Or: {USE_A_TASK}"
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise self._refusal(
            "this hands a traced value to code that needs a plain array. If that is a NumPy call, "
            f"make its array with like=x, as in np.asarray(table, like=x). Or: {USE_A_TASK}"
        )

    __int__: Any = _refuse_to_read
    __index__: Any = _refuse_to_read
    __float__: Any = _refuse_to_read
    __complex__: Any = _refuse_to_read
    __hash__: Any = _refuse_to_read

    def __format__(self, spec: str) -> str:
        self._refuse_to_read()

    def __repr__(self) -> str:
        self._recorder.watcher.note_type_read(sys._getframe(1))
        return f"<traced {self._type}>"

    def _refusal(self, problem: str) -> GraphError:
        watcher, frame = self._recorder.watcher, users_frame()
        if recording.recorder is not None:
            return refusal(problem)
        # This is another thread, whose handlers cannot be seen.
        is_in_own_code = frame and is_users(frame.f_globals.get("__name__"))
        error = refusal(problem, None if is_in_own_code else watcher.handed_over_at)
        watcher.refuse(error)
        return error

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.call_ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._recorder.call_function(function, args, kwargs)

    def _guarded(self, name: str) -> Any:
        example = REGISTRY[PROPERTY].kernel_for(np)(self._example, name)
        what = f"the test {name!r}" if type(example) is bool else f"the {name} of a value"
        arguments = {"array": self._recorder.lower(self), "name": name}
        value = self._recorder.insert(PROPERTY, arguments, [type_of(example)]).output
        return self._recorder.require(value, example, what)


class TracedFuture(Traced):
    """A fork or a lazy. Its example is a proxy for the value, as that is inside the block."""

    __slots__ = ()
    _rebuild: Callable[[Value], Any]

    def wait(self, timeout: float | None = None) -> Any:
        recorder = self._recorder
        recorder.watcher.before_call(None)
        node = recorder.insert(nodes.WAIT, {"value": recorder.lower(self)}, [self._type.item])
        return self._rebuild(node.output)

    result = wait


class TracedObject(Traced):
    """Whatever else a task returns. Passed on whole, it may be anything in a later run."""

    __slots__ = ()
    __eq__: Any = Traced._refuse_to_read

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self._recorder.watcher.note_type_read(sys._getframe(1))  # As by a pattern of `match`.
        return TracedObject

    def __len__(self) -> int:
        return self._guarded("len")  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        return self._recorder.call(nodes.GET_ITEM, [self, key], known=NOTHING_KNOWN)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._example, dict):
            return iter(tuple(self._guarded("keys")))
        return (self[position] for position in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._example, name):
            raise self._lacks(name)
        if isinstance(self._example, dict) and name in ("keys", "values", "items"):
            return getattr({key: self[key] for key in self}, name)
        if callable(getattr(self._example, name)):
            raise refusal(f"the method {name} of a task's result is not traced. {USE_A_TASK}")
        return self._recorder.call(GET_ATTR, [self, name], known=NOTHING_KNOWN)


class TracedNumber(Traced):
    """A Python number. One that comes from a size or an input can be fixed by a guard."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._example)  # So that `isinstance` takes the branch that it would untraced.

    def _fixed(self) -> Any:
        if self._is_plain_value():
            return self._example
        if self._depends is DependsOn.VALUES:
            self._refuse_to_read()
        return self._recorder.guard(self, "a size or number")

    def __bool__(self) -> bool:
        if self._depends is not DependsOn.INPUTS:
            return Traced.__bool__(self)
        return not self._recorder.call("_operator.not_", [self])._fixed()

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._fixed(), dtype)


def _on_fixed(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self._fixed(), *args)


def _number_operator(target: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, *other: Any) -> Any:
        operands = [*other, self] if reflected else [self, *other]
        if self._is_plain_value():
            plain = (self._example if item is self else item for item in operands)
            return REGISTRY[target].kernel_for(np)(*plain)
        if other and isinstance(other[0], np.ndarray | np.generic):
            return NotImplemented  # The array's own operator records a ufunc.
        if other and isinstance(other[0], list | tuple | str):  # Such as [x] * n.
            fixed = (self._fixed() if item is self else item for item in operands)
            return REGISTRY[target].kernel_for(np)(*fixed)
        result = self._recorder.call(target, operands)
        if target == "_operator.pow" and type(operands[1]) is not int:
            result._type = ANY  # Its values decide between an int, a float and a complex.
        return result

    return method


_CONVERSIONS: Any = (operator.index, int, float, complex, hash, format, str, round)
for _function in _CONVERSIONS:
    setattr(TracedNumber, f"__{_function.__name__}__", _on_fixed(_function))
for _name in BINARY.split():
    _target, _stem = f"_operator.{_name}", _name.rstrip("_")
    setattr(TracedNumber, f"__{_stem}__", _number_operator(_target))
    setattr(TracedNumber, f"__r{_stem}__", _number_operator(_target, reflected=True))
for _name in ("abs", "invert", "neg", "pos"):
    setattr(TracedNumber, f"__{_name}__", _number_operator(f"_operator.{_name}"))
for _name in ("ceil", "floor", "trunc"):
    setattr(TracedNumber, f"__{_name}__", _number_operator(f"math.{_name}"))


class TracedArray(Traced, NDArrayOperatorsMixin):
    """An array. Whatever Python learns of its shape or dtype is either certain or guarded."""

    __slots__ = ()
    _type: TensorType

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._example)  # So that `isinstance` takes the branch that it would untraced.

    def _may_be_anything(self) -> bool:
        return self._type.dtype is None and self._type.shape is None

    @property
    def dtype(self) -> Any:
        dtype, recorder = self._type.dtype, self._recorder
        if dtype is None:
            return self._guarded("dtype")
        is_readable = (
            recording.recorder is recorder and self._value.producer.block in recorder.blocks
        )
        if dtype.kind in "iu" and is_readable:
            recorder.insert(USES_WIDTH, {"0": self._value}, [])
        return dtype

    @property
    def ndim(self) -> Any:
        return self._guarded("ndim") if self._type.shape is None else self._example.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = self._type.shape or (None,) * self.ndim
        return tuple(
            size if type(size) is int else self._recorder.call(SIZE, [self, axis])
            for axis, size in enumerate(sizes)
        )

    @property
    def size(self) -> Any:
        return self._example.size if self._type.is_static else self._recorder.call(SIZE, [self])

    def __len__(self) -> int:
        length, shape = len(self._example), self._type.shape
        return length if shape and shape[0] == length else self._guarded("len")

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self._recorder.get_item(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._recorder.set_item(self, index, value)

    def __round__(self, digits: int | None = None) -> Any:
        return self._refuse_to_read() if digits is None else np.round(self, digits)

    def __array_namespace__(self, /, **options: Any) -> Any:
        return np.empty(0).__array_namespace__(**options)

    def __copy__(self) -> Any:
        return np.copy(self)

    def __deepcopy__(self, memo: object) -> Any:
        return np.copy(self)

    def __pow__(self, other: Any) -> Any:
        # An array squares for the int 2, which gives bools another dtype than `power` does.
        is_mask = type(self._example) is np.ndarray and self._example.dtype == bool
        if is_mask and isinstance(other, int) and not isinstance(other, bool) and other == 2:
            return np.square(self)
        is_real = type(self._example) is np.ndarray and self._example.dtype.kind == "f"
        if is_real and not TAKES_ROOTS and type(other) is float and other == 0.5:
            return np.sqrt(self)  # As the operator does, even where `power` does not.
        is_complex = type(self._example) is np.ndarray and self._example.dtype.kind == "c"
        if is_complex and type(other) in (int, float) and (type(other), other) in _COMPLEX_POWERS:
            return _COMPLEX_POWERS[type(other), other](self)
        return np.power(self, other)

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return np.clip(self, min, max, **options)

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return np.compress(condition, self, axis)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise self._lacks(name)
        if name in _ATTRIBUTES:
            return _ATTRIBUTES[name](self)
        if name in _FUNCTION_METHODS:
            return partial(self._call_as_function, getattr(np, name))
        if (target := f"numpy.ndarray.{name}") in REGISTRY and not REGISTRY[target].on_host:
            return partial(self._recorder.call_method, target, self)
        raise refusal(f"the array attribute {name} is not supported. {USE_A_TASK}")

    def _call_as_function(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._recorder.call_function(function, (self, *args), kwargs)


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: TracedArray, other: Any) -> Any:
        # A NumPy scalar, such as a sum, is immutable: there `a += b` means `a = a + b`.
        prefix = "" if isinstance(self._example, np.generic) else "i"
        return getattr(NDArrayOperatorsMixin, f"__{prefix}{name}__")(self, other)

    return method


for _name in BINARY.split():
    if hasattr(NDArrayOperatorsMixin, _method := f"__i{_name.rstrip('_')}__"):
        setattr(TracedArray, _method, _in_place(_name.rstrip("_")))
