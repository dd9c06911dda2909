"""What NumPy never asks a proxy about: `np.asarray(x)`, `table[ids]` and `out[i] = x`.

The traced function runs as a rewritten copy, and so do the functions that it calls. These are the
copy's hooks. They leave alone whatever has no traced operand, so constants stay plain arrays.
"""

from __future__ import annotations

import abc
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.devices.structure import ATOMS
from anabranch.engine.frontends.tracing.bytecode import origin_of
from anabranch.engine.frontends.tracing.inference import DependsOn
from anabranch.engine.frontends.tracing.locations import is_users
from anabranch.engine.frontends.tracing.proxies import Traced, TracedArray, TracedNumber
from anabranch.engine.frontends.tracing.rewriting import Hooks, rewritten
from anabranch.engine.frontends.tracing.scratch import Cursor
from anabranch.engine.frontends.tracing.state import is_installed
from anabranch.engine.ir.operators import op_for_function
from anabranch.engine.ir.recording import recording

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder

Operands = tuple[Any, ...]

_JIT = "anabranch.engine.jit"
_SCALAR_TYPES = {id(kind) for kind in np.sctypeDict.values() if np.dtype(kind).kind in "biufc"}
# Each call in a hook stops the frame watcher too, so the common cases are told without any.
_UNTRACED = ATOMS | {np.ndarray, *np.sctypeDict.values()}
_DISPATCHER = type(np.sum)
_NUMPY = ("numpy", "numpy.fft", "numpy.linalg", "numpy.lib.stride_tricks")
_ITEMS: Any = type({}.items())


def intercepted(fn: Any, reaches_libraries: bool = True) -> Any:
    """What to call in place of `fn`. It has the same globals, closure and defaults."""
    kind = type(fn)
    if kind is MethodType:
        function = intercepted(fn.__func__, reaches_libraries)
        return fn if function is fn.__func__ else MethodType(function, fn.__self__)
    if kind is partial:
        function = intercepted(fn.func, reaches_libraries)
        return fn if function is fn.func else partial(function, *fn.args, **fn.keywords)
    module = fn.__globals__.get("__name__") if kind is FunctionType else kind.__module__
    if str(module).startswith(_JIT) and hasattr(fn, "__wrapped__"):
        return intercepted(fn.__wrapped__, reaches_libraries)
    if not is_users(module):
        return fn
    if kind is not FunctionType:
        call = _rewritten_method(kind, "__call__", reaches_libraries)
        return MethodType(call, fn) if call else fn
    code = fn.__code__
    if origin_of(code) or (is_installed(code) and not reaches_libraries):
        return fn
    code = rewritten(code, _HOOKS)
    copy = FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__, copy.__qualname__ = fn.__kwdefaults__, fn.__qualname__
    return copy


def _rewritten_method(kind: type, name: str, reaches_libraries: bool) -> Any:
    method = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if type(method) is not FunctionType and not type(method).__module__.startswith(_JIT):
        return None
    copy = intercepted(method, reaches_libraries)
    return copy if copy is not method and type(copy) is FunctionType else None


def _recorder() -> Recorder:
    return recording.recorder  # type: ignore[return-value]


def _holds_traced(items: Any, fixable_too: bool = False, depth: int = 8) -> bool:
    """Where NumPy asks for a size or an input's number, a guard fixes it, and it is a constant."""
    for item in items:
        kind = type(item)
        if kind in _UNTRACED:
            continue
        if issubclass(kind, Traced):
            is_fixable = kind is TracedNumber and item._depends is not DependsOn.VALUES
            if (fixable_too or not is_fixable) and not item._is_plain_value():
                return True
        elif depth and issubclass(kind, list | tuple | dict | slice):
            parts = (item.start, item.stop, item.step) if kind is slice else item
            parts = dict.values(item) if issubclass(kind, dict) else parts
            if not {*map(type, parts)} <= _UNTRACED and _holds_traced(
                parts, fixable_too, depth - 1
            ):
                return True
    return False


def _is_plain(item: Any) -> bool:
    """An array of objects can hold a proxy as it is."""
    return type(item) is np.ndarray and not item.dtype.hasobject and _recorder() is not None


# Calls


def _call(operands: Operands) -> Any:
    callee, arguments = operands[0], operands[1:]
    kind = type(callee)
    is_pythons = kind is BuiltinMethodType and callee.__module__ in ("builtins", "math")
    if is_pythons or (recorder := _recorder()) is None:
        return callee
    if callee is np.empty or callee is np.empty_like or callee is np.ndarray:
        return partial(_call_function if _holds_traced(arguments) else _cleared, callee)
    if callee is enumerate or callee is zip:
        is_needed = any(type(item) is map or _may_yield_arrays(item) for item in arguments)
        return callee if not is_needed else _zip if callee is zip else _enumerate
    if kind is BuiltinMethodType and _is_plain(array := callee.__self__):
        is_traced = _holds_traced(arguments) and not callee.__name__.startswith("_")
        return partial(_call_method, array, callee.__name__) if is_traced else callee
    if id(callee) in _SCALAR_TYPES:
        return partial(_convert, callee) if _holds_traced(arguments) else callee
    is_built_in = kind is BuiltinMethodType or kind is _DISPATCHER
    if (is_built_in or kind is FunctionType) and callee.__module__ in _NUMPY:
        is_traced = _holds_traced(arguments) and op_for_function(callee) is not None
        return partial(_call_function, callee) if is_traced else callee
    is_class = kind is type or kind is abc.ABCMeta
    if is_built_in or kind is np.ufunc or (is_class and not is_users(callee.__module__)):
        return callee
    was_on = recorder.watcher.pause()
    try:
        # Rewriting takes time, and a library that is given no traced value has no use for it.
        is_given_traced = _holds_traced(arguments, depth=2)
        # The order of keywords is followed only into a frame that the caller's own begins.
        is_direct = recorder.watcher.keywords and any(type(item) is dict for item in arguments)
        if is_class and not is_direct and callee.__new__ is object.__new__:
            initialise = _rewritten_method(callee, "__init__", is_given_traced)
            return partial(_construct, callee, initialise) if initialise else callee
        return intercepted(callee, is_given_traced)
    finally:
        if was_on:
            recorder.watcher.resume()


def _construct(kind: type, fn: Callable[..., None], /, *args: Any, **kwargs: Any) -> Any:
    instance: Any = object.__new__(kind)
    fn(instance, *args, **kwargs)
    return instance


def _cleared(make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What is left in a new array could be anything, and would make each trace another graph."""
    array = make(*args, **kwargs)
    if _is_plain(array) and array.base is None:
        array[...] = np.zeros((), array.dtype)
    return array


def _call_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "like" in kwargs:  # NumPy asks that one.
        return function(*args, **kwargs)
    return _recorder().call_function(function, args, kwargs)


def _call_method(array: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name in ("fill", "partition", "put", "sort"):
        array, args, kwargs = _recorder().make_writable(array, (array, args, kwargs))
    else:
        array = _recorder().constant(array)
    return getattr(array, name)(*args, **kwargs)


def _convert(kind: Any, value: Any, /) -> Any:
    array = _recorder().call_function(np.asarray, (value, kind), {})
    return array if array.ndim else array[()]


# Indexing


def _meets_traced(array: Any, others: Operands, fixable_too: bool = False) -> bool:
    is_plain = {*map(type, others)} <= _UNTRACED
    return not is_plain and _holds_traced(others, fixable_too) and _is_plain(array)


def _load(operands: Operands) -> Operands:
    if type(operands[0]) is np.ndarray and _meets_traced(operands[0], operands[1:]):
        operands = (_recorder().constant(operands[0]), *operands[1:])
    return operands[::-1]


def _store(operands: Operands) -> Operands:
    if type(operands[1]) is np.ndarray and _meets_traced(operands[1], operands):
        operands = _recorder().make_writable(operands[1], operands)
    return operands[::-1]


def _load_to_update(operands: Operands) -> Operands:
    if type(operands[0]) is np.ndarray and _meets_traced(operands[0], operands[1:]):
        operands = _recorder().make_writable(operands[0], operands)
    return operands[::-1]


def _update(operands: Operands) -> Operands:
    """The operator would ask the proxy, but by then the container is out of reach on the stack."""
    if type(operands[-2]) is np.ndarray and _meets_traced(operands[-2], operands[-1:], True):
        operands = _recorder().make_writable(operands[-2], operands)
    return operands[::-1]


# Loops. Python's own iterators would go on with a plain array after it has become a traced one.


def _may_yield_arrays(item: Any, depth: int = 2) -> bool:
    if depth and type(item) in (list, tuple):
        kinds = set(map(type, item)) - ATOMS
        return bool(kinds) and any(_may_yield_arrays(part, depth - 1) for part in item)
    return _is_plain(item) and item.ndim > 0


def _iterable(item: Any) -> Any:
    if type(item) is _ITEMS and type(source := gc.get_referents(item)[0]) is dict:
        has_arrays = _may_yield_arrays(list(source.values()))
        return map(_pack, source, source.values()) if has_arrays else item
    scratch = _recorder().scratch if _may_yield_arrays(item) else None
    return scratch.follow(Cursor(item)) if scratch else item


def _loop(operands: Operands) -> Operands:
    return (_iterable(operands[0]),)


def _pack(*items: Any) -> Operands:
    """Unlike `zip` and `enumerate`, a `map` keeps nothing of what it has yielded."""
    return items


def _enumerate(iterable: Any, start: Any = 0) -> Iterator[Operands]:
    return map(_pack, itertools.count(operator.index(start)), _iterable(iterable))


def _zip(*iterables: Any, strict: bool = False) -> Iterator[Operands]:
    are_sized = all(
        type(item) in (list, tuple, range, np.ndarray, TracedArray) for item in iterables
    )
    if not iterables or (strict and not (are_sized and len(set(map(len, iterables))) == 1)):
        return zip(*iterables, strict=strict)
    return map(_pack, *map(_iterable, iterables))


_HOOKS = Hooks(_call, _load, _store, _load_to_update, _update, _loop)
