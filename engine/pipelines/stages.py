"""Each kind of pipeline stage. Most are a function from an item's future to that of its result."""

from __future__ import annotations

import copy
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from anabranch.devices import CPU, Device
from anabranch.devices.fence import Fence
from anabranch.devices.structure import map_leaves
from anabranch.engine.compiler.signature import Signature
from anabranch.engine.compiler.weights import snapshot
from anabranch.engine.engine import Engine
from anabranch.engine.errors import GraphError, InputError
from anabranch.engine.ir import Graph, Task
from anabranch.engine.ir.task import Turnstile, bound
from anabranch.engine.ir.types import DictType, SequenceType, TensorType
from anabranch.engine.programs.balancing import Balancer, replica_devices
from anabranch.engine.programs.interface import Interface
from anabranch.engine.programs.runnable import RemoteResult, Runnable, as_runnable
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
# The origin of a loop that began before any device was in use. With none, a call would take the
# current device of whichever thread started it.
_BEFORE_DEVICES = Fence()


class Skip(enum.Enum):
    """An enumeration, so that it is still itself after a trip to another process."""

    SKIP = enum.auto()

    def __repr__(self) -> str:
        return "Pipeline.SKIP"


SKIP = Skip.SKIP


@dataclass(frozen=True, slots=True)
class WithOptions:
    """What `Pipeline.stage` returns."""

    work: Any
    depth: int | None = None
    flush: Callable[[], Any] | None = None
    devices: Sequence[Any] | None = None
    expand: bool = False


@dataclass(frozen=True, slots=True)
class Branching:
    """What `Pipeline.branch` returns."""

    branches: Sequence[Sequence[Any]]
    names: Sequence[str]  # Empty if the results make a tuple.


@dataclass(slots=True)
class CallStage:
    name: str  # Of its function, if it has one.
    depth: int
    starts: Sequence[Start]  # One for each replica.
    replicas: int = 1  # A program may have its own.
    balancer: Balancer | None = None
    flush: Start | None = None
    expands: bool = False
    # Told of the future that it will be started on. It may name an earlier sign that it can start.
    expect: Callable[[Future[Any]], Future[Any] | None] | None = None
    interface: Interface | None = None
    is_placed: bool = True  # Otherwise it runs where its item lies.
    keeps_state: bool = False
    may_write: bool = True  # To its item. A plain function does not say.
    state_in: Callable[[Any], list[Any]] | None = None  # The parts of that which it says it writes.
    returns_state: bool = False  # Whether its result may share memory with those.

    @property
    def capacity(self) -> int:
        return self.depth * self.replicas


@dataclass(frozen=True, slots=True)
class BatchStage:
    """What `Pipeline.batch` returns."""

    size: int
    max_delay: float | None


@dataclass(frozen=True, slots=True)
class BranchStage:
    branches: Sequence[Sequence[CallStage | BranchStage]]
    names: Sequence[str]

    @property
    def capacity(self) -> int:
        return max(sum(stage.capacity for stage in branch) for branch in self.branches)


Stage: TypeAlias = CallStage | BatchStage | BranchStage


def labelled(
    stages: Sequence[Stage], prefix: str = "stage "
) -> Iterator[tuple[str, CallStage | BatchStage]]:
    """Depth first. `stage 2[left].0` is the first stage of the branch `left` of stage 2."""
    for position, stage in enumerate(stages):
        if isinstance(stage, BranchStage):
            for index, branch in enumerate(stage.branches):
                key = stage.names[index] if stage.names else index
                yield from labelled(branch, f"{prefix}{position}[{key}].")
        else:
            name = stage.name if isinstance(stage, CallStage) else "batch"
            yield f"{prefix}{position}{name and f' ({name})'}", stage


def call_stage(
    engine: Engine,
    options: WithOptions,
    label: str,
    depth: int,
    placement: Mapping[Any, Any],
    previous: Stage | None,
) -> CallStage:
    work, flush, scheduler = options.work, options.flush, engine.work_scheduler
    devices: Sequence[Device] = ()
    if options.devices is not None:
        devices = replica_devices([placement.get(device, device) for device in options.devices])
    stage = CallStage("", options.depth or depth, (), expands=options.expand)
    if isinstance(work, Graph):
        _run_on(stage, _compiled(engine, work, devices or [CPU], placement))
    elif callable(getattr(work, "submit", None)):
        if devices:
            raise TypeError(
                f"{label} has been compiled for its devices already: give stage() the graph, or "
                "give devices= to engine.compile"
            )
        if _is_local(work):
            _run_on(stage, [work])
        else:
            remote = _Remote(work, previous.interface if isinstance(previous, CallStage) else None)
            stage.starts, stage.expect = [remote.start], remote.expect
            stage.interface = remote.interface
            stage.keeps_state = bool(remote.interface and remote.interface.state)
    elif callable(work):
        stage.name = getattr(work, "__name__", type(work).__name__)
        work = _placed(work, placement, keeps_state=flush is not None)
        tasks = [_replica(work, device) for device in devices] or [work]
        stage.starts, work = [partial(_call, scheduler, task) for task in tasks], tasks[0]
        stage.is_placed = isinstance(work, Task) and work.device is not None
        if isinstance(work, Task):
            stage.keeps_state, stage.may_write = bool(work.turnstile), bool(work.op.writes)
            if work.op.writes:
                stage.state_in, stage.returns_state = lambda item: [item], True
    else:
        raise TypeError(f"{label} must be a graph, a program, a task or a function, got {work!r}")
    if flush:
        stage.flush = partial(_call, scheduler, _flusher(_placed(flush, placement), work))
        stage.keeps_state = True
    if len(devices) > 1:
        _refuse_state(stage, label)
        stage.replicas, stage.balancer = len(devices), Balancer(devices)
    return stage


def _is_local(program: Any) -> bool:
    """Not so a user's wrapper, or a program that no engine of this process runs."""
    interface = program.interface() if isinstance(program, Runnable) else None
    return interface is not None and interface.scheduler is not None and not interface.is_remote


def _compiled(
    engine: Engine, graph: Graph, devices: Sequence[Device], placement: Mapping[Any, Any]
) -> list[Runnable]:
    """A program for each device, since it is the flow that knows which replicas have room."""
    if len(devices) > 1:  # So that all share one host copy of the weights.
        graph = graph.copy()
        graph.constants = snapshot(graph.constants)
    programs = {
        d: engine.compile(graph, device=d, placement=placement) for d in dict.fromkeys(devices)
    }
    return [programs[device] for device in devices]


def _run_on(stage: CallStage, programs: Sequence[Runnable]) -> None:
    interfaces = [program.interface() for program in programs]
    interface = stage.interface = interfaces[0]
    signature = interface.signature
    stage.starts = [partial(_run, program, signature) for program in programs]
    stage.replicas, stage.keeps_state = interface.replicas, bool(interface.state)
    stage.expect = once_queued if all(each.uses_streams for each in interfaces) else None
    stage.may_write = bool(signature.writes)
    if signature.writes:
        stage.state_in = partial(_written_parts, signature)
        stage.returns_state = interface.returns_written_inputs


def _refuse_state(stage: CallStage, label: str) -> None:
    remedy = "so it needs all the items in order, and cannot have replicas: give it one device"
    if stage.interface and stage.interface.state:
        raise GraphError(f"{label} {stage.interface.state[0]}, {remedy}")
    if stage.keeps_state:
        raise ValueError(
            f"{label} is ordered or has a flush, {remedy}. For one call at a time on each replica, "
            "use depth=1"
        )


def _replica(fn: Any, device: Device) -> Task:
    task = copy.copy(fn) if isinstance(fn, Task) else Task(fn)
    task.device = device
    return task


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
    argument = item.settled_value if item.fence is None else _argument(item.value(), item.fence)
    loop, origin = consumer
    return Job(scheduler, fn, (argument,), {}, context_for_work(loop), origin or _BEFORE_DEVICES)


def once_queued(result: Future[Any]) -> Future[Any] | None:
    """A run on a device need not wait for the checks of the run before it."""
    return None if (unchecked := result.for_device_run()) is result else unchecked


def _arguments(signature: Signature, value: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    types = list(signature.types.values())
    count = len(types)
    if isinstance(value, Mapping) and (count != 1 or isinstance(types[0], TensorType)):
        return (), value
    if count != 1 and isinstance(value, tuple):
        return value, {}
    return () if value is None and not count else (value,), {}


def _written_parts(signature: Signature, value: Any) -> list[Any]:
    return signature.written_among(*_arguments(signature, value))


def _run(
    program: Runnable, signature: Signature, item: Future[Any], consumer: Consumer
) -> Future[Any]:
    item = item.for_device_run()
    value = item.value()
    try:
        inputs = signature.bind(*(arguments := _arguments(signature, value)))
    except InputError:  # A batched function shows only in this way that it has several inputs.
        if not (isinstance(value, tuple | Mapping) and arguments[0] and arguments[0][0] is value):
            raise
        inputs = signature.bind(*((value, {}) if isinstance(value, tuple) else ((), value)))
    inputs = [_argument(part, item.fence) for part in inputs]
    return program.submit_bound(inputs, *consumer)


class _Remote:
    """A program that is not local. It is given futures, which may know where their values are.

    Between two such programs, a `RemoteResult` is passed on while it is still pending.
    """

    def __init__(self, program: Any, previous: Interface | None) -> None:
        self._program = program
        self.interface = runnable.interface() if (runnable := as_runnable(program)) else None
        if self.interface:
            self._takes_one = len(self.interface.inputs) == 1
        else:
            kinds = [p.kind for p in inspect.signature(program.submit).parameters.values()]
            self._takes_one = (
                len(kinds) == 1 and kinds[0] <= inspect.Parameter.POSITIONAL_OR_KEYWORD
            )
        # The keys of the previous stage's result, where they are known without seeing it.
        self._keys: range | list[Any] | None = None
        match previous.output if previous else None:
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
    return carrying(item.value()[key], item.fence)


def carrying(value: Any, fence: Fence | None) -> Future[Any]:
    """A future of `value`, which the device work behind `fence` produces."""
    future: Future[Any] = Future()
    future.settle_with(SUCCEEDED, value, fence)
    return future


def _argument(value: Any, fence: Fence | None) -> Any:
    """`value` as an argument whose reader follows `fence`, and gets the futures in it resolved."""
    if fence is None:
        return value
    if type(value) in PLAIN or not futures_in(value).found:
        return carrying(value, fence)

    def wrap(leaf: Any) -> Any:
        return leaf if isinstance(leaf, Future) else carrying(leaf, fence)

    return map_leaves(value, wrap, in_dataclasses=False)
