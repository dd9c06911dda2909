"""`ab.jit`, and the choice for each call between rewritten code and the function itself."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
import sys
from collections.abc import Awaitable, Callable
from time import perf_counter
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType, MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np

from anabranch.devices import CPU, Device, DeviceLike
from anabranch.devices.structure import ATOMS
from anabranch.engine.engine import Engine
from anabranch.engine.ir.recording import recording
from anabranch.engine.ir.task import Task, writing
from anabranch.engine.jit.context import Context
from anabranch.engine.jit.effects import only_read
from anabranch.engine.jit.explaining import explain
from anabranch.engine.jit.fast_paths import LEAST_SECONDS
from anabranch.engine.jit.functions import Functions, with_code
from anabranch.engine.jit.mirrors import call_on
from anabranch.engine.runtime.waits import await_or_cancel
from anabranch.futures import Future

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_LARGE = 1 << 11  # Elements. Calls with such an argument are judged apart from the others.
_CALLS_PER_PROBE = 100
_SURPRISE = 4  # A call that takes so many times as long as the probing one did leads to another.
_ARRAY = np.ndarray
_RESUMED = (AsyncGeneratorType, CoroutineType, GeneratorType)


class _Schedule:
    """When to probe next. Between probes, calls without worthy regions are plain."""

    __slots__ = ("credit", "is_plain", "limit")

    def __init__(self) -> None:
        self.is_plain = False
        self.credit = 0.0  # Seconds of calls until the next probe.
        self.limit = math.inf


class Jitted(Generic[P, T_co]):
    """What `ab.jit` returns. It is called as the function is, from any thread."""

    __slots__ = ("__dict__", "__weakref__", "__wrapped__", "_functions", "_large", "_small")
    __wrapped__: Callable[P, T_co]

    def __init__(self, fn: Callable[P, T_co], engine: Engine | None, device: Device | None) -> None:
        functools.update_wrapper(self, fn, updated=["__dict__"] * (type(fn) is FunctionType))
        context = Context(engine, None if device is CPU else device)
        package = str(getattr(fn, "__module__", None)).partition(".")[0]
        self._functions = Functions(context, package, functools.partial(_inside, context.device))
        self._small, self._large = _Schedule(), _Schedule()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T_co:
        """Call the function, and return what it returns. Nothing is left to be done later."""
        schedule = self._small
        for item in (*args, *kwargs.values()) if kwargs else args:
            if type(item) is _ARRAY and item.size >= _LARGE:
                schedule = self._large
                break
        if not schedule.is_plain:
            return self._call_rewritten(schedule, args, kwargs)  # type: ignore[no-any-return]
        start = perf_counter()
        result = self.__wrapped__(*args, **kwargs)
        seconds = perf_counter() - start
        schedule.credit -= seconds
        if schedule.credit < 0 or seconds > schedule.limit:
            schedule.is_plain, schedule.credit = False, 0.0
        return result

    def _call_rewritten(self, schedule: _Schedule, args: Any, kwargs: Any) -> Any:
        functions, context = self._functions, self._functions.context
        if recording.recorder is not None:
            return self.__wrapped__(*args, **kwargs)
        if context.device:
            return call_on(
                context.device, functions.rewritten(self.__wrapped__, True), args, kwargs
            )
        is_probing = schedule.credit <= 0
        functions.wake(is_probing)
        runs, changes = context.worthy_runs, context.changes
        function = functions.rewritten(self.__wrapped__, is_probing)
        spent, start = context.spent, perf_counter()
        result = function(*args, **kwargs)
        seconds = perf_counter() - start - (context.spent - spent)
        context.start()
        if type(result) in _RESUMED:  # Its work is still to come.
            schedule.credit = 0.0
        elif not is_probing:
            schedule.credit = 0.0 if seconds > schedule.limit else schedule.credit - seconds
        elif seconds < LEAST_SECONDS or context.changes == changes:
            schedule.is_plain = context.worthy_runs == runs
            schedule.credit = _CALLS_PER_PROBE * max(seconds, LEAST_SECONDS)
            schedule.limit = _SURPRISE * max(seconds, LEAST_SECONDS)
        return result

    @overload
    def submit(self: Jitted[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Future[T]: ...
    @overload
    def submit(self, /, *args: Any, **kwargs: Any) -> Future[T_co]: ...
    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Return a future of the call, made on a worker. Arguments may be futures.

        Calls keep their order on each argument, `self` too, that one of them might write.
        """
        function, call = self.__wrapped__, Task(self)
        if "_only_read" not in vars(self):
            self._only_read = only_read(function)
        if type(function) is MethodType:
            args, call = (function.__self__, *args), Task(self._without_receiver)
            call.name = getattr(self, "__name__", call.name)
        given = {**{str(place): item for place, item in enumerate(args)}, **kwargs}
        written = [name for name in given.keys() - self._only_read if _is_writable(given[name])]
        # Only a task that writes is ordered at all, so it is said to write a name that none has.
        task = writing(call, [*written, ""])
        return self._functions.context.engine.submit(task, *args, **kwargs)

    def _without_receiver(self, _: object, /, *args: Any, **kwargs: Any) -> T_co:
        return self(*args, **kwargs)

    @overload
    async def run(self: Jitted[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def run(self, /, *args: Any, **kwargs: Any) -> T_co: ...
    async def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """`submit`, awaited. Cancelling the awaiting task keeps a queued call from starting."""
        return await await_or_cancel(self.submit(*args, **kwargs), None)

    def explain(self) -> str:
        """By source line: what was fused, what ran plainly and why, and the measured gain."""
        return explain(getattr(self, "__qualname__", repr(self.__wrapped__)), self._functions)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Jitted[Concatenate[Any, Q], T], instance: object, owner: type | None = None
    ) -> Jitted[Q, T]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function: Any = self.__wrapped__
        if instance is None or not hasattr(function, "__get__") or type(function) is MethodType:
            return self
        bound = object.__new__(Jitted)
        bound.__wrapped__, bound.__dict__ = function.__get__(instance, owner), self.__dict__
        bound._functions, bound._small, bound._large = self._functions, self._small, self._large
        return bound

    # With these, `inspect` takes it for a function, and can tell a coroutine function.
    __code__ = property(operator.attrgetter("__wrapped__.__code__"))
    __defaults__ = property(operator.attrgetter("__wrapped__.__defaults__"))
    __kwdefaults__ = property(operator.attrgetter("__wrapped__.__kwdefaults__"))

    def __eq__(self, other: object) -> bool:
        """As for methods, which are bound anew at each look-up."""
        is_kin = isinstance(other, Jitted) and self._functions is other._functions
        return is_kin and self.__wrapped__ == other.__wrapped__  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return id(self._functions)

    def __reduce__(self) -> Any:
        """A decorator takes its function's name, under which `pickle` would look for that."""
        function, name = self.__wrapped__, getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(name)(sys.modules.get(self.__module__)) is self:
                if self.__module__ != "__main__":
                    return name
                function = self._renamed
        return jit, (function, None, self._functions.context.device)

    @property
    def _renamed(self) -> Any:
        """The function, under a name that finds it. `cloudpickle` sends it whole."""
        fn: Any = self.__wrapped__
        renamed = with_code(fn, fn.__code__)
        renamed.__qualname__ = f"{fn.__qualname__}._renamed"
        return vars(self).setdefault("_renamed", renamed)

    def __repr__(self) -> str:
        return f"<jit of {self.__wrapped__!r}>"


def _is_writable(item: Any) -> bool:
    return (
        item.flags.writeable
        if type(item) is np.ndarray
        else not (type(item) in ATOMS or inspect.isroutine(item))
    )


def _inside(device: Device | None, callee: Any) -> Any:
    """The function of a nested `ab.jit` that can share its caller's arrays on the device."""
    is_shared = device and type(callee) is Jitted
    return (
        callee.__wrapped__
        if is_shared and callee._functions.context.device in (None, device)
        else None
    )


@overload
def jit(
    fn: Callable[P, T], engine: Engine | None = None, device: DeviceLike | None = None
) -> Jitted[P, T]: ...
@overload
def jit(
    *, engine: Engine | None = None, device: DeviceLike | None = None
) -> Callable[[Callable[P, T]], Jitted[P, T]]: ...
def jit(fn: Any = None, engine: Engine | None = None, device: DeviceLike | None = None) -> Any:
    """Make NumPy code faster as it stands. Its Python runs on every call, with the same results.

    Runs of array operations are fused and shared among workers, where that is measured to pay.

    Args:
        engine: Whose workers help, and run `submit`. By default a shared one, made at first use.
        device: Where the array work goes. Results come back where the arguments were.
    """
    if engine is not None and not isinstance(engine, Engine):
        raise TypeError(f"engine must be an Engine or None, got {engine!r}")
    target = None if device is None else Device(device)
    if fn is None:
        return functools.partial(jit, engine=engine, device=target)
    if isinstance(fn, classmethod | staticmethod):
        return type(fn)(Jitted(fn.__func__, engine, target))
    if not callable(fn):
        raise TypeError(f"jit needs a function, got {fn!r}")
    return Jitted(fn, engine, target)
