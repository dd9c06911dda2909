"""Recording one call: running it on the examples, and adding its node to the graph."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anabranch.devices import CPU, device_of
from anabranch.devices.structure import ATOMS, Opaque, find_arrays, map_leaves
from anabranch.engine.errors import GraphError
from anabranch.engine.frontends.tracing import control, numpy_calls, subgraphs
from anabranch.engine.frontends.tracing.captures import WRITES_CAPTURED, Captures
from anabranch.engine.frontends.tracing.failures import ARRAY_LIBRARIES, possible_errors
from anabranch.engine.frontends.tracing.inference import (
    ALL_KNOWN,
    NOTHING_KNOWN,
    DependsOn,
    Known,
    fields_of,
    known_of,
    type_for,
    with_fields,
)
from anabranch.engine.frontends.tracing.input_dicts import InputDict, dict_for
from anabranch.engine.frontends.tracing.numpy_calls import unwatched
from anabranch.engine.frontends.tracing.proxies import (
    Traced,
    TracedArray,
    TracedNumber,
    TracedObject,
)
from anabranch.engine.frontends.tracing.refusals import refusal
from anabranch.engine.frontends.tracing.scratch import ScratchArrays
from anabranch.engine.frontends.tracing.state import ReachableState
from anabranch.engine.frontends.tracing.task_state import identity_of
from anabranch.engine.frontends.tracing.task_writes import needed_writable, written_arguments
from anabranch.engine.frontends.tracing.watcher import FrameWatcher
from anabranch.engine.ir import Block, Graph, Node, Task, Value, nodes
from anabranch.engine.ir.contents import contents
from anabranch.engine.ir.operators import REGISTRY, Op
from anabranch.engine.ir.recording import recording, users_line
from anabranch.engine.ir.task import writing
from anabranch.engine.ir.types import (
    ANY,
    NUMBERS,
    DictType,
    LiteralType,
    ObjectType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
    sequence_of,
    type_of,
)
from anabranch.engine.ops.direct_call import call_directly
from anabranch.engine.ops.prim import COPY, GET_ATTR, GUARD, LEN, OBJECT_PACK, SIZE
from anabranch.futures import Future

_NEW_BUFFERS = {f"numpy.{name}{like}" for name in ("empty", "zeros") for like in ("", "_like")}


class Recorder(Opaque):
    def __init__(
        self, graph: Graph, watcher: FrameWatcher, earlier: Recorder | None = None
    ) -> None:
        self.graph = graph
        self.watcher = watcher
        self.captures = Captures()
        self.scratch: ScratchArrays | None = None  # Without it, no plain array can be written.
        self.guarded: set[Value] = set()
        self.proxies: list[weakref.ref[Traced]] = earlier.proxies if earlier else []
        self._needed_writable: dict[Any, list[str]] = {}  # For each way of calling a task.
        # A second trace of a function takes the outcomes of its tasks from the first.
        self._outcomes: list[Any] = []
        self._earlier_outcomes = earlier and iter(earlier._outcomes)
        self.blocks = [graph.block]  # Those whose values can be read now, outermost first.
        self.lazies: dict[Future[Any], Any] = {}

    @contextlib.contextmanager
    def inside(self, *blocks: Block) -> Iterator[None]:
        """Record into the last of `blocks`, each of which is nested in the one before."""
        outer, self.blocks = self.blocks, list(blocks)
        token = control.open_block.set(blocks[-1])
        try:
            with _recording_by(self), self.graph.inserting_before(blocks[-1]):
                yield
        finally:
            control.open_block.reset(token)
            self.blocks = outer

    def insert(self, target: str | Task, arguments: dict[str, Any], types: list[Type]) -> Node:
        node = self.graph.insert(target, arguments, types)
        node.origin, node.errstate = users_line(), self.watcher.errstate
        return node

    def note_refusal(self, error: GraphError) -> None:
        self.watcher.note_refusal(error)

    # From values to proxies

    def proxy(self, value: Value, example: Any, known: Known = ALL_KNOWN) -> Any:
        """What the traced function sees of `value`. Containers of fixed size are taken apart."""
        type_ = value.type
        if isinstance(type_, TensorType):
            self.captures.note_view(example)
            return TracedArray(self, value, example, type_, min(known.depends_on, DependsOn.COUNTS))
        if isinstance(type_, LiteralType):
            return example
        if isinstance(type_, ScalarType) and type_.kind is not str:
            depends_on = DependsOn.VALUES if known is NOTHING_KNOWN else known.depends_on
            return TracedNumber(self, value, example, type_ if known.dtype else ANY, depends_on)
        if isinstance(type_, DictType):
            parts = {key: self.part(value, key, item) for key, item in type_.items}
            by_key = {key: self.proxy(part, example[key], known) for key, part in parts.items()}
            return dict_for(self, value, by_key)
        if isinstance(type_, ObjectType) and known is ALL_KNOWN:
            parts = {name: self.field(value, name, item) for name, item in type_.attributes}
            fields = {name: self.proxy(v, getattr(example, name)) for name, v in parts.items()}
            return with_fields(type_.kind, fields)
        if not isinstance(type_, SequenceType):
            return TracedObject(self, value, example, ANY, DependsOn.VALUES)
        if known is NOTHING_KNOWN and len(type_.items) > 1:  # Unpacking checks the length.
            values = self.insert(nodes.UNPACK, {"input": value}, list(type_.items)).outputs
        else:
            values = [self.part(value, key, item) for key, item in enumerate(type_.items)]
        items = [self.proxy(*pair, known) for pair in zip(values, example, strict=True)]
        return sequence_of(type_.kind, items)

    def part(self, container: Value, key: Any, type_: Type) -> Value:
        return self.insert(nodes.GET_ITEM, {"container": container, "key": key}, [type_]).output

    def field(self, owner: Value, name: str, type_: Type) -> Value:
        return self.insert(GET_ATTR, {"object": owner, "name": name}, [type_]).output

    # From proxies to values

    @unwatched
    def lower(self, item: Any) -> Any:
        """`item` as the graph takes it: proxies become values, and arrays snapshots."""
        return self.split(item, [])[0]

    def split(self, item: Any, operands: list[Traced]) -> tuple[Any, Any]:
        """`item` as the graph takes it, and its example. Its proxies are added to `operands`."""
        kind = type(item)
        if kind in ATOMS:
            return item, item
        if issubclass(kind, Traced):
            if item._is_plain_value():
                return self.split(item._example, operands)
            if item._recorder is not self or recording.recorder is not self:
                raise item._refusal(
                    "a traced value is used outside the trace or thread that made it"
                )
            if item._value.producer.block not in self.blocks:
                raise refusal("a value from a branch, loop or fork is used outside it: return it")
            self.captures.require_current(item._example)
            operands.append(item)
            return item._value, item._example
        if issubclass(kind, list | tuple | dict | slice):
            return self._split_container(item, operands)
        if issubclass(kind, np.ndarray) or device_of(item):
            snapshot = self.captures.snapshot(item)
            return snapshot, snapshot
        if issubclass(kind, Future) and (future := control.traced_future(self, item)) is not None:
            return self.split(future, operands)
        if not find_arrays(item, (Traced,)):
            return item, item
        if (fields := fields_of(item)) is None:
            raise refusal(f"a {kind.__name__} holds traced values: use a dataclass, tuple or dict")
        lowered, examples = self.split(fields, operands)
        arguments = nodes.by_position(lowered.values())
        node = self.insert(OBJECT_PACK, arguments | {"kind": kind, "keys": tuple(fields)}, [ANY])
        return node.output, with_fields(kind, examples)

    def _split_container(self, item: Any, operands: list[Traced]) -> tuple[Any, Any]:
        make: Callable[[Any], Any]
        if isinstance(item, InputDict):  # Whoever gets it whole sees its order.
            item.fix_order()
        if isinstance(item, dict):
            parts, make = list(item.values()), lambda new: dict(zip(item, new, strict=True))
        elif isinstance(item, slice):
            parts, make = [item.start, item.stop, item.step], lambda new: slice(*new)
        else:
            parts, make = item, getattr(item, "_make", list if isinstance(item, list) else tuple)
        pairs = [self.split(part, operands) for part in parts]
        if all(pair[0] is part for pair, part in zip(pairs, parts, strict=True)):
            return item, item
        return make([pair[0] for pair in pairs]), make([pair[1] for pair in pairs])

    def adopt(self, plain: Any) -> TracedArray:
        """A traced copy of a plain array, made afresh in each run."""
        snapshot = self.captures.snapshot(plain)
        node = self.insert(COPY, {"value": snapshot}, [type_of(snapshot)])
        example = np.array(snapshot)
        self.captures.replace(plain, example)
        return TracedArray(self, node.output, example, node.output.type, DependsOn.INPUTS)

    @unwatched
    def constant(self, plain: Any) -> Any:
        """A proxy for reading a plain array."""
        snapshot = self.captures.snapshot(plain)
        return self.proxy(self.graph.constant(snapshot), snapshot)

    @unwatched
    def make_writable(self, plain: Any, operands: Any, keeps_values: bool = True) -> Any:
        """Make a plain array traced, if the function has made it. It is replaced in `operands`."""
        if self.scratch is None:
            raise refusal(WRITES_CAPTURED)
        return self.scratch.make_traced(self, plain, operands, keeps_values)

    def _named_arguments(self, op: Op, args: Any, kwargs: Any) -> dict[str, Any]:
        """The arrays among them that `op` writes are all traced."""
        arguments = op.name_arguments(args, kwargs)
        is_ours = op.name.startswith(ARRAY_LIBRARIES)
        for name in sorted(arguments.keys() & op.writes) if recording.recorder is self else ():
            while plain := _plain_arrays(arguments[name]):
                others = [item for key, item in arguments.items() if key != name]
                is_overwritten = name == "out" and is_ours and "where" not in arguments
                keeps_values = not is_overwritten or _overlap(plain, others)
                items = self.make_writable(plain[0], tuple(arguments.values()), keeps_values)
                arguments = dict(zip(arguments, items, strict=True))
        return arguments

    def _note_writes(self, op: Op, examples: Mapping[str, Any]) -> None:
        for name in examples.keys() & op.writes:
            for array in find_arrays(examples[name], (np.ndarray,)):
                if not array.flags.writeable:
                    raise refusal(WRITES_CAPTURED)
                self.captures.note_write(array)

    # Calls

    call_ufunc = numpy_calls.call_ufunc
    call_function = numpy_calls.call_function
    call_method = numpy_calls.call_method
    get_item = numpy_calls.get_item
    set_item = numpy_calls.set_item
    call_graph = unwatched(subgraphs.call_graph)

    def _split_arguments(
        self, op: Op, arguments: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any], list[Traced]]:
        lowered, examples, operands = {}, {}, []  # type: ignore[var-annotated]
        for name, item in arguments.items():
            lowered[name], examples[name] = self.split(item, operands)
        self._note_writes(op, examples)
        return lowered, examples, operands

    def compute(self, op: Op, examples: Mapping[str, Any]) -> Any:
        """The example of a call's result."""
        args, kwargs = op.arrange(examples)
        return op.kernel_for(np)(*args, **kwargs)

    @unwatched
    def call(
        self,
        target: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        is_sized: bool = False,
        is_counted: bool = False,
        known: Known | None = None,
    ) -> Any:
        """Record an operator, and return proxies for its result."""
        op = REGISTRY[target]
        arguments = self._named_arguments(op, args, kwargs or {})
        lowered, examples, operands = self._split_arguments(op, arguments)
        if known is NOTHING_KNOWN:
            self.watcher.before_call(None)
        elif target != SIZE:
            self.watcher.before_call(possible_errors(op, lowered, operands, is_sized))
        result = self.compute(op, examples)
        if result is None and known is None:
            self.insert(target, lowered, [])
            return None
        if op.on_host:
            known = NOTHING_KNOWN
        elif op.structural:
            known = known or Known(True, True, True, operands[0]._depends)
        elif type(result) in NUMBERS and not target.startswith("numpy."):
            is_typed = all(operand._type is not ANY for operand in operands)
            known = Known(is_typed, True, True, max(operand._depends for operand in operands))
        else:
            known = known_of(op, operands, is_sized=is_sized, is_counted=is_counted)
            if not isinstance(result, np.ndarray):  # CuPy has arrays for NumPy's numbers.
                result = _with_numpy_scalars(result)
        value = self.insert(target, lowered, [type_for(result, known)]).output
        count_varies = is_sized or not known.rank or (target == "numpy.unstack" and not known.shape)
        if count_varies and isinstance(result, list | tuple) and known is not NOTHING_KNOWN:
            whole = TracedObject(self, value, result, ANY, DependsOn.INPUTS)
            self.guard(self.call(LEN, [whole]), "the number of results")
        for name in op.writes:  # Such as `out`, which comes back as the very same array.
            if name in arguments and examples[name] is result:
                return arguments[name]
        return self.proxy(value, result, known)

    @unwatched
    def call_task(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.watcher.before_call(None)
        held = self.scratch.tasks if self.scratch else {}
        held[id(task.fn)] = task.fn
        arguments = self._named_arguments(task.op, args, kwargs)
        lowered, examples, _ = self._split_arguments(task.op, arguments)
        held |= {id(item): item for item in lowered.values() if callable(item)}
        undeclared = [
            name
            for name, item in examples.items()
            if name not in task.op.writes and type(item) is np.ndarray and item.flags.writeable
        ]
        views, written, needed = None, [], []
        if task.returns is None:
            if self._earlier_outcomes is None:
                self._outcomes.append(self._run_task(task, lowered, examples, undeclared))
            result, views, written, needed = next(
                self._earlier_outcomes or reversed(self._outcomes)
            )
        else:
            result = map_leaves(task.returns, lambda x: x.copy() if type(x) is np.ndarray else x)
        declared = [examples[name] for name in examples.keys() & task.op.writes]
        written = [name for name in written if not _overlap(examples[name], declared)]
        if written and task.pure:
            raise refusal(
                f"the pure task {task.name} writes its argument {written[0]}: declare that "
                "with ab.task(..., mutates=[...]) in place of pure=True"
            )
        apart = [name for name in undeclared if not _overlap(examples[name], declared)]
        needed = [name for name in needed if name in apart]
        if written := [*written, *needed, *written_arguments(task.fn, apart)]:
            task = writing(task, written)
            self._note_writes(task.op, examples)
        # A task is free to return another shape or dtype next time.
        node = self.insert(task, lowered, [type_for(result, NOTHING_KNOWN)])
        node.task_views = views
        return self.proxy(node.output, result, NOTHING_KNOWN)

    def _run_task(
        self, task: Task, lowered: Mapping[str, Any], examples: Mapping[str, Any], arrays: list[str]
    ) -> Any:
        """Its result, the arguments which that views, and those that it wrote or may write."""
        # A pure task may still fill a cache on an object that it is given.
        read = _array_contents if task.pure else contents
        before = {
            name: read(item)
            for name, item in examples.items()
            if name not in task.op.writes and item is not lowered[name]
        }
        fixed = [item for name, item in examples.items() if item is lowered[name]]
        device = task.device or self.graph.default_device
        # Only what a task is said to write comes back from its device.
        called = writing(task, arrays) if device else task
        flags = (item for item in fixed if type(item) in (bool, str, type(None)))
        way = (identity_of(task), *arrays, None, *flags)
        is_tried = bool(arrays) and way not in self._needed_writable
        is_tried = is_tried and device in (None, CPU) and not task.blocking
        with self.untraced([task], fixed, note_effects=is_tried) as state:
            try:
                result, views = call_directly(called, device, examples)
            except ValueError as error:
                if "read-only" not in str(error) or not find_arrays(fixed, (np.ndarray,)):
                    raise
                problem = (
                    f"the task {task.name} writes to an array that is captured or not traced. If "
                    "the function has made it, say so with ab.task(..., mutates=[...])"
                )
                raise refusal(problem) from error

        def is_written(name: str) -> bool:
            # What a task puts in a new buffer may happen to be the zeros that were there.
            given = lowered[name]
            is_new = type(given) is Value and given.producer.target in _NEW_BUFFERS
            if is_new and not task.pure and (result is None or result is examples[name]):
                return True
            return bool(read(examples[name]) != before[name])

        written = list(filter(is_written, before))
        changed = [examples[name] for name in examples.keys() & {*written, *task.op.writes}]
        is_repeatable = all(type(item) is np.ndarray for item in changed)
        if is_tried and is_repeatable and not self.watcher.task_had_effects:
            with _recording_by(None):
                self._needed_writable[way] = needed_writable(task, examples, arrays, state)
        return result, views, written, self._needed_writable.setdefault(way, [])

    @contextlib.contextmanager
    def untraced(
        self, tasks: Iterable[Task | None], given: Sequence[Any] = (), *, note_effects: bool = False
    ) -> Iterator[ReachableState]:
        """For running these tasks on examples. They may keep state in what they are `given`."""
        with (
            self.watcher.tasks(list(filter(None, tasks)), given, note_effects) as state,
            _recording_by(None),
        ):
            yield state

    @unwatched
    def guard(self, traced: Traced, what: str) -> Any:
        """Let Python have the example's value, and make any run with another one fail."""
        message = f"{what} was fixed when the function was traced, at {users_line()}"
        arguments = {"value": self.lower(traced), "expected": traced._example, "message": message}
        self.insert(GUARD, arguments, [])
        self.guarded.add(traced._value)
        return traced._example

    def require(self, value: Value, example: Any, what: str) -> Any:
        """`guard` for a value that the traced function never holds."""
        return self.guard(Traced(self, value, example, value.type, DependsOn.INPUTS), what)


def _plain_arrays(item: Any) -> list[Any]:
    return [part for part in (item if type(item) is tuple else [item]) if type(part) is np.ndarray]


def _array_contents(item: Any) -> Any:
    return contents(item if type(item) in (np.ndarray, list, tuple) else None)


def _overlap(one: Any, other: Any) -> bool:
    firsts, seconds = (find_arrays(item, (np.ndarray,)) for item in (one, other))
    return any(np.may_share_memory(first, second) for first in firsts for second in seconds)


def _with_numpy_scalars(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_with_numpy_scalars, result))
    return np.asarray(result)[()] if type(result) in NUMBERS else result


@contextlib.contextmanager
def _recording_by(recorder: Recorder | None) -> Iterator[None]:
    outer, recording.recorder = recording.recorder, recorder
    try:
        yield
    finally:
        recording.recorder = outer
