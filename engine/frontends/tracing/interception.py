"""What NumPy never asks a proxy about: `np.asarray(x)`, `table[ids]` and `out[i] = x`.

The traced function runs as a rewritten copy, and so do the functions that it calls. These are the
copy's hooks. They leave alone whatever has no traced operand, so constants stay plain arrays.
"""

from __future__ import annotations

import abc
import functools
import gc
import itertools
import keyword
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
from anabranch.engine.frontends.tracing.rewriting import UNTRACED, Hooks, rewritten
from anabranch.engine.frontends.tracing.scratch import Cursor
from anabranch.engine.frontends.tracing.state import is_installed
from anabranch.engine.ir.operators import op_for_function
from anabranch.engine.ir.recording import recording

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder

Operands = tuple[Any, ...]

_JIT = "anabranch.engine.jit"
_SCALAR_TYPES = {id(kind) for kind in np.sctypeDict.values() if np.dtype(kind).kind in "biufc"}
_DISPATCHER = type(np.sum)
_NUMPY = ("numpy", "numpy.fft", "numpy.linalg", "numpy.lib.stride_tricks")
# They have np.errstate, context managers and singledispatch, which put a function around another.
_DECORATORS = (np.seterr.__globals__["__name__"], "contextlib", "functools")
_MOST_HANDED_OVER = 15  # With more arguments, Python's compiler may pack them in a tuple again.
_ITEMS: Any = type({}.items())


def intercepted(fn: Any, arguments: Operands | None = None) -> Any:
    """What to call in place of `fn`. It has the same globals, closure and defaults."""
    kind = type(fn)
    if kind is MethodType:
        function = intercepted(fn.__func__, arguments)
        return fn if function is fn.__func__ else MethodType(function, fn.__self__)
    if kind is partial:
        function = intercepted(fn.func, arguments)
        return fn if function is fn.func else partial(function, *fn.args, **fn.keywords)
    module = fn.__globals__.get("__name__") if kind is FunctionType else kind.__module__
    if str(module).startswith(_JIT) and hasattr(fn, "__wrapped__"):
        return intercepted(fn.__wrapped__, arguments)
    if not is_users(module) and not (module in _DECORATORS and _wraps_users_code(fn)):
        return fn
    if kind is not FunctionType:
        call = _rewritten_method(kind, "__call__", arguments)
        return MethodType(call, fn) if call else fn
    code = fn.__code__
    if origin_of(code):
        return fn
    # Rewriting takes time, and a library that is given no traced value has no use for it.
    is_library = is_installed(code) and module not in _DECORATORS
    if is_library and arguments is not None and not _holds_traced(arguments, depth=2):
        return fn
    code = rewritten(code, _HOOKS)
    copy = FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__, copy.__qualname__ = fn.__kwdefaults__, fn.__qualname__
    return copy


def _wraps_users_code(fn: Any) -> bool:
    return type(fn) is FunctionType and "__wrapped__" in vars(fn) and is_users(fn.__module__)


def _rewritten_method(kind: type, name: str, arguments: Operands | None) -> Any:
    method = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if type(method) is not FunctionType and not type(method).__module__.startswith(_JIT):
        return None
    copy = intercepted(method, arguments)
    return copy if copy is not method and type(copy) is FunctionType else None


def _recorder() -> Recorder:
    return recording.recorder  # type: ignore[return-value]


def _holds_traced(items: Any, fixable_too: bool = False, depth: int = 8) -> bool:
    """Where NumPy asks for a size or an input's number, a guard fixes it, and it is a constant."""
    for item in items:
        kind = type(item)
        if kind in UNTRACED:
            continue
        if issubclass(kind, Traced):
            is_fixable = kind is TracedNumber and item._depends is not DependsOn.VALUES
            if (fixable_too or not is_fixable) and not item._is_plain_value():
                return True
        elif depth and issubclass(kind, list | tuple | dict | slice):
            parts = (item.start, item.stop, item.step) if kind is slice else item
            parts = dict.values(item) if issubclass(kind, dict) else parts
            if not {*map(type, parts)} <= UNTRACED and _holds_traced(parts, fixable_too, depth - 1):
                return True
    return False


def _is_plain(item: Any) -> bool:
    """An array of objects can hold a proxy as it is."""
    return type(item) is np.ndarray and not item.dtype.hasobject and _recorder() is not None


# Calls


def _call(operands: Operands) -> Any:
    callee, arguments = operands[0], operands[1:]
    kind = type(callee)
    if callee is id and arguments and _is_plain(arguments[0]) and (scratch := _recorder().scratch):
        scratch.note_identity(arguments[0])
    is_pythons = kind is BuiltinMethodType and callee.__module__ in ("builtins", "math")
    if is_pythons or (recorder := _recorder()) is None:
        return callee
    if callee is np.empty or callee is np.empty_like or callee is np.ndarray:
        return partial(_call_function if _holds_traced(arguments) else _cleared, callee)
    if callee is enumerate or callee is zip:
        is_needed = any(type(x) in (Zipped, Enumerated) or _may_yield_arrays(x) for x in arguments)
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
        # The order of keywords is followed only into a frame that the caller's own begins.
        is_direct = recorder.watcher.keywords and any(type(item) is dict for item in arguments)
        if is_class and not is_direct and callee.__new__ is object.__new__:
            initialise = _rewritten_method(callee, "__init__", arguments)
            return partial(_construct, callee, initialise) if initialise else callee
        return intercepted(callee, arguments)
    finally:
        if was_on:
            recorder.watcher.resume()


def _call_unpacking(operands: Operands) -> Any:
    """`fn(*args)` holds its arguments until it returns, where none of them could be replaced."""
    callee, args, kwargs = _call(operands), operands[1], operands[2] if operands[2:] else {}
    if callee is operands[0] or type(callee) not in (FunctionType, MethodType):
        return callee
    items = [*args, *kwargs.values()]
    if len(items) > _MOST_HANDED_OVER or not {*map(type, items)} & {np.ndarray, tuple}:
        return callee
    if (kwargs and _recorder().watcher.keywords) or not all(map(_can_be_spelled, kwargs)):
        return callee
    hand_over = _handing_over(len(args), tuple(kwargs))
    args.clear()
    kwargs.clear()
    return partial(hand_over, callee, items)


def _can_be_spelled(name: Any) -> bool:
    is_name = type(name) is str and name.isascii() and name.isidentifier()
    return is_name and not keyword.iskeyword(name) and name != "__debug__"


@functools.lru_cache(maxsize=256)
def _handing_over(count: int, names: tuple[str, ...]) -> Any:
    """Only a call that is spelled out gives its arguments away."""
    arguments = ["items.pop(0)"] * count + [f"{name}=items.pop(0)" for name in names]
    return eval(f"lambda fn, items: fn({', '.join(arguments)})", globals())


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


def _convert(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return kind(*args, **kwargs)
    array = _recorder().call_function(np.asarray, (*args, kind), {})
    return array if array.ndim else array[()]


# Indexing


def _meets_traced(array: Any, others: Operands, fixable_too: bool = False) -> bool:
    is_plain = {*map(type, others)} <= UNTRACED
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


class Zipped(map):  # type: ignore[type-arg]
    __slots__ = ()
    __class__: Any = zip  # For `isinstance`.


class Enumerated(map):  # type: ignore[type-arg]
    __slots__ = ()
    __class__: Any = enumerate


def _pack(*items: Any) -> Operands:
    """Unlike `zip` and `enumerate`, a `map` keeps nothing of what it has yielded."""
    return items


def _enumerate(iterable: Any, start: Any = 0) -> Iterator[Operands]:
    return Enumerated(_pack, itertools.count(operator.index(start)), _iterable(iterable))


def _zip(*iterables: Any, strict: bool = False) -> Iterator[Operands]:
    are_sized = all(
        type(item) in (list, tuple, range, np.ndarray, TracedArray) for item in iterables
    )
    if not iterables or (strict and not (are_sized and len(set(map(len, iterables))) == 1)):
        return zip(*iterables, strict=strict)
    return Zipped(_pack, *map(_iterable, iterables))


_HOOKS = Hooks(_call, _call_unpacking, _load, _store, _load_to_update, _update, _loop)
