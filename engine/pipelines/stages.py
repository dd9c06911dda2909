"""Each kind of pipeline stage, as a function from an item's future to the future of its result."""

from __future__ import annotations

import copy
import enum
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from anabranch.devices import Device
from anabranch.devices.fence import Fence
from anabranch.devices.structure import map_leaves
from anabranch.engine.engine import Engine
from anabranch.engine.ir import Graph, Task
from anabranch.engine.ir.task import Turnstile, bound
from anabranch.engine.ir.types import DictType, SequenceType, TensorType
from anabranch.engine.passes.ownership import returns_written_inputs
from anabranch.engine.programs.program import Program
from anabranch.engine.programs.runnable import RemoteResult, is_runnable
from anabranch.engine.runtime.arguments import PLAIN, futures_in
from anabranch.engine.runtime.jobs import Job
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.futures import Future, as_future
from anabranch.futures.lowlevel import SUCCEEDED, Loop, context_for_work


class Consumer(NamedTuple):
    """What the stages inherit from the loop over a pipeline, whichever thread starts them."""

    loop: Loop | None
    origin: Fence | None


# Takes the future of an item that is ready.
Start: TypeAlias = Callable[[Future[Any], Consumer], Future[Any]]


class Skip(enum.Enum):
    """An enumeration, so that it is still itself after a trip to another process."""

    SKIP = enum.auto()

    def __repr__(self) -> str:
        return "Pipeline.SKIP"


@dataclass(frozen=True, slots=True)
class WithOptions:
    """What `Pipeline.stage` returns."""

    work: Any
    depth: int | None
    flush: Callable[[], Any] | None


@dataclass(frozen=True, slots=True)
class Stage:
    label: str
    depth: int
    start: Start
    flush: Start | None
    # Told of the future that it will be started on. It may name an earlier sign that it can start.
    expect: Callable[[Future[Any]], Future[Any] | None] | None
    may_write: bool  # To its item. A plain function does not say.
    state_in: Callable[[Any], list[Any]] | None  # The parts of an item that it declares to write.
    returns_state: bool  # Whether its result may share memory with those.


def prepare(
    engine: Engine, stages: Iterable[Any], depth: int, placement: Mapping[Any, Any]
) -> Iterator[Stage]:
    scheduler, work = engine.work_scheduler, None
    for position, given in enumerate(stages):
        options = given if isinstance(given, WithOptions) else WithOptions(given, None, None)
        previous, work, flush = work, options.work, options.flush
        label, expect = f"stage {position}", None
        state_in: Callable[[Any], list[Any]] | None = None
        if isinstance(work, Graph):
            work = engine.compile(work, placement=placement)
        start: Start
        returns_state = False
        may_write = bool(work.op.writes) if isinstance(work, Task) else True
        if isinstance(work, Program):
            start = partial(_run, work)
            expect = _once_queued if work.compiled.streams else None
            if may_write := work.compiled.signature.writes:
                state_in = partial(_written_parts, work)
                returns_state = returns_written_inputs(work.compiled.graph)
        elif callable(getattr(work, "submit", None)):
            remote = _Remote(work, previous)
            start, expect = remote.start, remote.expect
        elif callable(work):
            label += f" ({getattr(work, '__name__', type(work).__name__)})"
            work = _placed(work, placement, keeps_state=flush is not None)
            start = partial(_call, scheduler, work)
            if isinstance(work, Task) and work.op.writes:
                state_in, returns_state = lambda item: [item], True
        else:
            raise TypeError(
                f"{label} must be a graph, a program, a task or a function, got {work!r}"
            )
        finish = flush and partial(_call, scheduler, _flusher(_placed(flush, placement), work))
        yield Stage(
            label, options.depth or depth, start, finish, expect, may_write, state_in, returns_state
        )


def _placed(fn: Any, placement: Mapping[Any, Any], keeps_state: bool = False) -> Any:
    """A task is copied. The copy keeps the turnstile, so it takes turns with the original."""
    fn = bound(fn)
    if isinstance(fn, Task):
        fn = copy.copy(fn)
    elif keeps_state:
        fn = Task(fn)
    else:
        return fn
    if fn.device in placement:
        fn.device = Device(placement[fn.device])
    if keeps_state and fn.turnstile is None:
        fn.turnstile = Turnstile()
    return fn


def _flusher(flush: Any, work: Any) -> Task:
    """`flush` as one more call of the stage `work`, on the stream that its state lives on."""
    fn = flush.fn if isinstance(flush, Task) else flush
    flusher = Task(lambda _: fn())
    for task in (flush, work):
        if isinstance(task, Task):
            flusher.device = flusher.device or task.device
            flusher.blocking |= task.blocking
            flusher.turnstile = task.turnstile or flusher.turnstile
    return flusher


def _call(scheduler: Scheduler, fn: Any, item: Future[Any], consumer: Consumer) -> Future[Any]:
    argument = _argument(item.value(), item.fence)
    return Job(scheduler, fn, (argument,), {}, context_for_work(consumer.loop), consumer.origin)


def _once_queued(result: Future[Any]) -> Future[Any] | None:
    """A run on a device need not wait for the checks of the run before it."""
    return None if (unchecked := result.for_device_run()) is result else unchecked


def _arguments(program: Program, value: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    types = list(program.compiled.signature.types.values())
    count = len(types)
    if isinstance(value, Mapping) and (count != 1 or isinstance(types[0], TensorType)):
        return (), value
    if count != 1 and isinstance(value, tuple):
        return value, {}
    return () if value is None and not count else (value,), {}


def _written_parts(program: Program, value: Any) -> list[Any]:
    return program.compiled.signature.written_among(*_arguments(program, value))


def _run(program: Program, item: Future[Any], consumer: Consumer) -> Future[Any]:
    item = item.for_device_run()
    inputs = program.compiled.signature.bind(*_arguments(program, item.value()))
    inputs = [_argument(part, item.fence) for part in inputs]
    return program.submit_bound(inputs, *consumer)


class _Remote:
    """A program that is not local. It is given futures, which may know where their values are.

    Between two such programs, a `RemoteResult` is passed on while it is still pending.
    """

    def __init__(self, program: Any, previous: Any) -> None:
        self._program = program
        if is_runnable(program):
            self._takes_one = len(program.interface().inputs) == 1
        else:
            kinds = [p.kind for p in inspect.signature(program.submit).parameters.values()]
            self._takes_one = (
                len(kinds) == 1 and kinds[0] <= inspect.Parameter.POSITIONAL_OR_KEYWORD
            )
        # The keys of the previous stage's result, where they are known without seeing it.
        self._keys: range | list[Any] | None = None
        match previous.interface().output if is_runnable(previous) else None:
            case SequenceType(kind, items) if issubclass(kind, tuple):
                self._keys = range(len(items))
            case DictType(items):
                self._keys = [key for key, _ in items]

    def expect(self, result: Any) -> Future[Any] | None:
        can_bind = self._takes_one or self._keys is not None
        return result.leave_in_place() if can_bind and isinstance(result, RemoteResult) else None

    def start(self, item: Future[Any], consumer: Consumer) -> Future[Any]:
        keys = self._keys
        if item.settle_state:
            value = item.value()
            keys = list(value) if isinstance(value, Mapping) else None
            keys = range(len(value)) if isinstance(value, tuple) else keys
        submit = self._program.submit
        if self._takes_one or keys is None:
            return as_future(submit(item))
        part = item.part if isinstance(item, RemoteResult) else partial(_part_of, item)
        if isinstance(keys, range):
            return as_future(submit(*map(part, keys)))
        return as_future(submit(**{name: part(name) for name in keys}))


def _part_of(item: Future[Any], key: Any) -> Future[Any]:
    return _carrying(item.value()[key], item.fence)


def _carrying(value: Any, fence: Fence | None) -> Future[Any]:
    """A future of `value`, which the device work behind `fence` produces."""
    future: Future[Any] = Future()
    future.settle_with(SUCCEEDED, value, fence)
    return future


def _argument(value: Any, fence: Fence | None) -> Any:
    """`value` as an argument whose reader follows `fence`, and gets the futures in it resolved."""
    if fence is None:
        return value
    if type(value) in PLAIN or not futures_in(value).found:
        return _carrying(value, fence)

    def wrap(leaf: Any) -> Any:
        return leaf if isinstance(leaf, Future) else _carrying(leaf, fence)

    return map_leaves(value, wrap, in_dataclasses=False)
