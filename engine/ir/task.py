"""Any Python function as one opaque node."""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Collection, Iterable
from types import MethodType
from typing import Any, SupportsIndex, TypeVar, overload

from anabranch.devices import Device, DeviceLike
from anabranch.devices.backend import BackendStream
from anabranch.devices.structure import Opaque
from anabranch.engine.ir.operators import EVERY_ARGUMENT, Op
from anabranch.engine.ir.recording import recording
from anabranch.futures import Future
from anabranch.futures.lowlevel import ready

Function = TypeVar("Function", bound=Callable[..., Any])

TASK = "task"


class Turnstile:
    """Something that serves one run or call at a time, in the order of submission."""

    def __init__(self) -> None:
        self.last_turn: Future[None] = ready(None)
        # Weakly, the work that has its turn, if that cannot end before the work does.
        self.occupant: Callable[[], Future[Any] | None] | None = None
        # State that a task keeps stays on one stream, so that stream's pool may reuse it freely.
        self.streams: dict[Device, BackendStream] = {}

    def __reduce__(self) -> tuple[type[Turnstile], tuple[()]]:
        return Turnstile, ()  # The queue of calls stays behind.


class Task(Opaque):
    """A function with the options of `task`. Called outside a trace, it just runs."""

    def __init__(
        self,
        fn: Callable[..., Any],
        device: DeviceLike | None = None,
        pure: bool = False,
        ordered: bool = False,
        mutates: Iterable[int | str] | int | str = (),
        blocking: bool = False,
        returns: Any = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"a task needs a function, got {fn!r}")
        if isinstance(fn, Task):
            fn = fn.fn
        functools.update_wrapper(self, fn, updated=())
        self.fn: Callable[..., Any] = fn
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        self.device = None if device is None else Device(device)
        self.pure = pure
        self.blocking = blocking
        self.returns = returns
        self.turnstile = Turnstile() if ordered else None
        writes = _argument_names(fn, [mutates] if isinstance(mutates, int | str) else mutates)
        if pure and (ordered or writes):
            raise ValueError(f"the task {self.name} cannot be pure, and also ordered or mutating")
        self.op = _op_for(fn, writes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if recording.recorder is not None:
            return recording.recorder.call_task(self, args, kwargs)
        return self.fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<task {self.name}>"

    def __getstate__(self) -> tuple[dict[str, Any], Collection[str]]:
        derived = ("op", "_finder", "__wrapped__", "__annotations__")
        return {key: item for key, item in vars(self).items() if key not in derived}, self.op.writes

    def __setstate__(self, state: tuple[dict[str, Any], Collection[str]]) -> None:
        fields, writes = state
        vars(self).update(fields)
        fn = self.fn
        # A pickled method is looked up by name, which finds the task that decorates it.
        if type(fn) is MethodType and isinstance(original := fn.__func__, Task):
            fn = self.fn = MethodType(original.fn, fn.__self__)
        self.__wrapped__ = fn
        self.op = _op_for(fn, writes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Task:
        # A function is never copied, so those who share its state must share its turns too.
        if (fn := copy.deepcopy(self.fn, memo)) is self.fn:
            return self
        if id(self) not in memo:  # The function's object may hold this task.
            duplicate = memo[id(self)] = copy.copy(self)
            fields, writes = self.__getstate__()
            duplicate.__setstate__((copy.deepcopy(fields, memo) | {"fn": fn}, writes))
        return memo[id(self)]  # type: ignore[no-any-return]

    @property
    def _finder(self) -> Callable[[], Task]:
        """A function that gives this task, and that can be imported wherever the task can."""

        def find() -> Task:
            return self

        find.__module__, find.__qualname__ = (
            self.__module__,
            f"{vars(self)['__qualname__']}._finder",
        )
        return vars(self).setdefault("_finder", find)  # type: ignore[no-any-return]


def _op_for(fn: Callable[..., Any], writes: Collection[str]) -> Op:
    return Op(TASK, lambda xp: fn, views=EVERY_ARGUMENT, writes=writes)


class _ByName:
    """Unpickles as the task. `pickle` stores the name of its finder, and `cloudpickle` stores
    the task itself if the other process could not import it."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if operator.index(protocol) < 4:  # These would store the task to find its finder.
            return _named, (self._task.__module__, vars(self._task)["__qualname__"])
        return operator.call, (self._task._finder,)


def _named(module: str, name: str) -> object:
    return _inside(importlib.import_module(module), name)


def _inside(found: object, name: str) -> object:
    for part in name.split("."):
        found = getattr(found, part, None)
    return found.__func__ if type(found) is MethodType else found  # A class method is bound.


def for_pickle(task: Task) -> object:
    """A decorator takes its function's name, under which `pickle` would look for that function."""
    found = _inside(sys.modules.get(task.__module__), getattr(task, "__qualname__", ""))
    return _ByName(task) if found is task else task


def bound(fn: Any) -> Any:
    """A task's bound method as a task, which takes turns with the original. Else `fn` itself."""
    if type(fn) is not MethodType or not isinstance(fn.__func__, Task):
        return fn
    task = copy.copy(fn.__func__)
    task.fn = MethodType(task.fn, fn.__self__)
    writes = frozenset(str(int(name) - 1) if name.isdecimal() else name for name in task.op.writes)
    task.op = _op_for(task.fn, writes)
    return task


def writing(task: Task, names: Iterable[str]) -> Task:
    """A task like this one, and taking turns with it, that also writes these arguments."""
    duplicate = copy.copy(task)
    duplicate.pure = False
    duplicate.op = dataclasses.replace(task.op, writes=frozenset([*task.op.writes, *names]))
    return duplicate


def _argument_names(fn: Callable[..., Any], arguments: Iterable[int | str]) -> frozenset[str]:
    """Each argument by position and by keyword, since a call may pass it either way."""
    names = set(map(str, arguments))
    try:
        parameters = list(inspect.signature(fn).parameters.values()) if names else []
    except ValueError:  # Some built-ins have no signature.
        return frozenset(names)
    known: set[str] = set()
    for position, parameter in enumerate(parameters):
        spellings = {parameter.name}
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            spellings.add(str(position))
        known |= spellings
        if spellings & names:
            names |= spellings
    takes_any = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    if not takes_any and (unknown := names - known):
        raise ValueError(f"mutates names the argument {unknown.pop()!r}, which {fn!r} lacks")
    return frozenset(names)


@overload
def task(
    fn: Function,
    device: DeviceLike | None = None,
    pure: bool = False,
    ordered: bool = False,
    mutates: Iterable[int | str] = (),
    blocking: bool = False,
    *,
    returns: Any = None,
) -> Function: ...
@overload
def task(
    *,
    device: DeviceLike | None = None,
    pure: bool = False,
    ordered: bool = False,
    mutates: Iterable[int | str] = (),
    blocking: bool = False,
    returns: Any = None,
) -> Callable[[Function], Function]: ...
def task(
    fn: Callable[..., Any] | None = None,
    device: DeviceLike | None = None,
    pure: bool = False,
    ordered: bool = False,
    mutates: Iterable[int | str] = (),
    blocking: bool = False,
    *,
    returns: Any = None,
) -> Any:
    """Make `fn` one opaque node of a graph, or give it options for `Engine.submit`.

    Args:
        device: Where it runs. It gets its arrays there, with a stream current, and need not
            synchronise.
        pure: It has no effects, so calls may be merged or dropped.
        ordered: It keeps state. Ordered tasks of a run keep program order, and each takes one
            call at a time across runs, in the order of submission.
        mutates: The positions or names of the arguments that it writes.
        blocking: It waits on I/O, so it runs outside the budget of cores.
        returns: An example of its result. Tracing then does not call it to find out.
    """

    def wrap(function: Callable[..., Any]) -> Task:
        return Task(function, device, pure, ordered, mutates, blocking, returns)

    return wrap if fn is None else wrap(fn)
