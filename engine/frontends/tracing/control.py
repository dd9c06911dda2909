"""Control flow that a trace can record. Outside a trace, each of these just runs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from anabranch.devices import Device, DeviceLike
from anabranch.devices.structure import find_arrays
from anabranch.engine.frontends.tracing.inference import NOTHING_KNOWN, DependsOn, type_for
from anabranch.engine.frontends.tracing.interception import intercepted
from anabranch.engine.frontends.tracing.proxies import (
    Traced,
    TracedArray,
    TracedFuture,
    TracedNumber,
    TracedObject,
)
from anabranch.engine.frontends.tracing.refusals import refusal
from anabranch.engine.ir import Block, Node, Value, nodes
from anabranch.engine.ir.nodes import NO_TRIP_LIMIT
from anabranch.engine.ir.recording import recording
from anabranch.engine.ir.type_rules import common_type
from anabranch.engine.ir.types import (
    ANY,
    NUMBERS,
    FutureType,
    LazyType,
    ScalarType,
    TensorType,
    sequence_of,
)
from anabranch.engine.ops.prim import READY
from anabranch.futures import Future, Lazy
from anabranch.futures.lowlevel import ready

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder

T = TypeVar("T")

# A Lazy keeps the context that it was made in, and so tells which block it belongs to.
open_block: ContextVar[Block] = ContextVar("open_block")


def _recorder() -> Recorder | None:
    return cast("Recorder | None", recording.recorder)


@contextlib.contextmanager
def on_device(device: DeviceLike) -> Iterator[None]:
    """Place what is traced inside the block on `device`. Outside a trace it does nothing."""
    target, recorder = Device(device), recording.recorder
    with recorder.graph.on_device(target) if recorder else contextlib.nullcontext():
        yield


def cond(pred: Any, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Any) -> T:
    """`if_true(*operands) if pred else if_false(*operands)`, where `pred` may be traced.

    Both branches are then traced, and must return the same structure. Each run takes only one.
    """
    recorder = _recorder()
    if recorder is None or not isinstance(pred, Traced):
        return (if_true if pred else if_false)(*operands)
    node = recorder.insert(nodes.IF, {"condition": _condition(recorder, pred)}, [])
    results = []
    for branch in (if_true, if_false):
        watched = recorder.watcher.block(branch, *operands)
        with recorder.inside(*recorder.blocks, node.add_block()), watched:
            results.append(_Flattened(recorder, intercepted(branch)(*operands)))
            results[-1].end_block()
    first, second = results
    first.require_like(second, "the branches of ab.cond return different structures")
    merged = []
    for one, other in zip(first.leaves, second.leaves, strict=True):
        output = node.add_output(common_type(one._value.type, other._value.type))
        taken, untaken = (one, other) if pred._example else (other, one)
        merged.append(_either(recorder, output, taken, untaken))
    return cast(T, first.rebuild(iter(merged)))


def while_loop(test: Callable[..., Any], body: Callable[..., Any], *carried: Any) -> Any:
    """While `test(*carried)` holds, replace `carried` with `body(*carried)`, and return the last.

    One carried value is returned as it is, by `body` too, and several as a tuple. In a trace the
    body is recorded once, however many trips a run makes.
    """
    recorder = _recorder()
    if recorder is None:
        while test(*carried):
            carried = _next_carried(carried, body(*carried))
    else:
        carried = _record_loop(recorder, test, body, carried)
    return carried[0] if len(carried) == 1 else carried


def fork(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
    """A future of `fn(*args)`. In a graph it runs beside what follows; elsewhere it runs now.

    Either way its error is raised by `join`, and not here.
    """
    recorder = _recorder()
    if recorder is None:
        return Lazy(fn, *args, **kwargs).then(Future.value)  # Chaining runs it now.
    node = recorder.insert(nodes.FORK, {}, [])
    future = _record_deferred(recorder, node, recorder.blocks, partial(fn, *args, **kwargs))
    return cast("Future[T]", future)


def join(future: Future[T]) -> T:
    """The value of a fork or a lazy. In a graph, waiting for it holds no thread."""
    waited: Any = future
    recorder = _recorder()
    if recorder is not None and isinstance(future, Lazy) and not future.done():
        waited = traced_future(recorder, future)
        waited = future if waited is None else waited
    if not isinstance(waited, Future | TracedFuture):
        raise TypeError(f"expected a fork, a Lazy or a Future, got {type(future).__name__}")
    return cast(T, waited.wait())


def traced_future(recorder: Recorder, future: Future[Any]) -> TracedFuture | None:
    """The proxy for a Lazy that was made in this trace. It is recorded when first needed."""
    if future in recorder.lazies:
        return cast(TracedFuture, recorder.lazies[future])
    if future.done() and not future.exception() and find_arrays(future.value(), (Traced,)):
        result = _Flattened(recorder, future.value())
        node = recorder.insert(READY, {"value": result.pack()}, [])
        return result.as_future(node, LazyType)
    calls: list[Any] = future.unstarted if isinstance(future, Lazy) else []
    home = calls[0].func.__self__.get(open_block) if calls else None
    if home not in recorder.blocks:
        return None
    # Joined inside a branch or a loop, it still runs at most once: its node goes before those.
    depth = recorder.blocks.index(home) + 1
    nested = recorder.blocks[depth:]
    with recorder.graph.inserting_before((nested and nested[0].owner) or home):
        node = recorder.insert(nodes.LAZY, {}, [])
    call = calls.pop()
    body = partial(*call.args, **call.keywords)
    with recorder.watcher.block(body):
        traced = _record_deferred(recorder, node, recorder.blocks[:depth], body)
    recorder.lazies[future] = traced
    calls.append(traced.wait)
    return traced


def _record_deferred(
    recorder: Recorder, node: Node, enclosing: list[Block], body: Callable[[], Any]
) -> TracedFuture:
    with recorder.inside(*enclosing, block := node.add_block()):
        result = _Flattened(recorder, intercepted(body)())
        block.add_output(result.pack())
    return result.as_future(node, FutureType if node.target == nodes.FORK else LazyType)


def _next_carried(carried: tuple[Any, ...], result: Any) -> tuple[Any, ...]:
    if len(carried) == 1:
        is_wrapped = type(result) is tuple and len(result) == 1 and type(carried[0]) is not tuple
        return result if is_wrapped else (result,)
    result = () if result is None else result
    if type(result) not in (tuple, list) or len(result) != len(carried):
        raise TypeError(f"the body of ab.while_loop must return its {len(carried)} carried values")
    return tuple(result)


def _record_loop(recorder: Recorder, test: Any, body: Any, carried: Any) -> tuple[Any, ...]:
    initial = _Flattened(recorder, carried)
    starts = _condition(recorder, intercepted(test)(*initial.rebuild(iter(initial.leaves))))
    operands = (NO_TRIP_LIMIT, starts, *map(recorder.lower, initial.leaves))
    node = recorder.insert(nodes.LOOP, nodes.by_position(operands), [])
    block = node.add_block()
    block.add_input(ScalarType(int))
    # The body is traced once for all trips, so it may rely on nothing that the first one has.
    parameters = [_uncertain(leaf, block.add_input) for leaf in initial.leaves]
    with recorder.inside(*recorder.blocks, block), recorder.watcher.block(test, body):
        given = initial.rebuild(iter(parameters))
        following = _Flattened(recorder, _next_carried(given, intercepted(body)(*given)))
        initial.require_like(following, "the body of ab.while_loop changes what is carried")
        goes_on = intercepted(test)(*following.rebuild(iter(following.leaves)))
        block.add_output(recorder.graph.value_of(_condition(recorder, goes_on)))
        following.end_block()
    _widen_parameters(block)
    finals = [
        _either(recorder, node.add_output(inside._value.type), last, inside)
        for inside, last in zip(parameters, following.leaves, strict=True)
    ]
    return cast("tuple[Any, ...]", initial.rebuild(iter(finals)))


def _widen_parameters(block: Block) -> None:
    """A carried number may have become an array. Then so may all that is computed from it."""
    pending = [
        parameter
        for parameter, following in zip(block.inputs[1:], block.outputs[1:], strict=True)
        if type(parameter.type) is not type(following.type)
        or (isinstance(parameter.type, ScalarType) and parameter.type != following.type)
    ]
    while pending:
        value = pending.pop()
        value.type = ANY
        for user, position in value.uses:
            owner = user.block.owner
            if user is not user.block.output_node or owner is None:
                results = [] if user.op.structural else user.outputs
            elif owner.target == nodes.LOOP:
                results = [user.block.inputs[position], *owner.outputs[position - 1 : position]]
            else:
                results = owner.outputs
            if user.target == nodes.LOOP:
                results = [*results, *user.blocks[0].inputs[1:]]
            pending += (result for result in results if isinstance(result.type, ScalarType))


def _condition(recorder: Recorder, pred: Any) -> Any:
    if not isinstance(pred, Traced):
        return bool(pred)
    if np.size(pred._example) != 1:
        raise refusal(
            "a condition must be one value: use .any(), .all() or np.where(...)", jit_helps=False
        )
    return recorder.lower(pred)


def _uncertain(leaf: Traced, make_value: Callable[[Any], Value]) -> Traced:
    type_ = type_for(leaf._example, NOTHING_KNOWN)
    if type(leaf) is TracedArray:
        value = make_value(type_ if isinstance(leaf._value.type, TensorType) else ANY)
        return _like(leaf, value, type_)
    if type(leaf) is TracedNumber:
        value = make_value(leaf._value.type)
        return TracedNumber(leaf._recorder, value, leaf._example, ANY, DependsOn.VALUES)
    return _like(leaf, make_value(ANY), leaf._type)


def _like(leaf: Traced, value: Value, type_: Any) -> Traced:
    duplicate = type(leaf)(leaf._recorder, value, leaf._example, type_, leaf._depends)
    if isinstance(leaf, TracedFuture) and isinstance(duplicate, TracedFuture):
        duplicate._rebuild = leaf._rebuild
    return duplicate


def _either(recorder: Recorder, value: Value, likely: Traced, other: Traced) -> Traced:
    """A proxy for `value`, which is one of the two. Its example is `likely`'s, if it may."""
    kinds = {type(likely), type(other)}
    if kinds == {TracedNumber}:
        type_ = likely._type if likely._type == other._type else ANY
        return TracedNumber(recorder, value, likely._example, type_, DependsOn.VALUES)
    if kinds - {TracedArray, TracedNumber}:
        if kinds == {TracedFuture} and likely._type == other._type:
            return _like(likely, value, likely._type)
        return TracedObject(recorder, value, likely._example, ANY, DependsOn.VALUES)
    # A later write must meet whichever of the two would refuse it.
    is_alike = np.shape(likely._example) == np.shape(other._example)
    if type(likely) is TracedNumber or (is_alike and _is_guarded_from_writes(recorder, other)):
        likely, other = other, likely
    example = type_for(likely._example, NOTHING_KNOWN)
    is_same = type(other) is TracedArray and likely._type == other._type
    type_ = likely._type if is_same else example
    if isinstance(value.type, TensorType) and not is_same:
        value.type = example
    depends_on = min(likely._depends, DependsOn.COUNTS)
    recorder.captures.note_choice(likely._example)
    return TracedArray(recorder, value, likely._example, type_, depends_on)


def _is_guarded_from_writes(recorder: Recorder, leaf: Traced) -> bool:
    example = leaf._example
    if type(example) is not np.ndarray:
        return False
    return not example.flags.writeable or recorder.captures.is_replacement(example)


class _Flattened:
    """What crosses the edge of a block: proxies, and the structure that holds them."""

    def __init__(self, recorder: Recorder, tree: Any) -> None:
        self._recorder = recorder
        self.leaves: list[Traced] = []
        self._structure = self._flatten(tree)

    def _flatten(self, item: Any) -> Any:
        recorder = self._recorder
        if isinstance(item, dict):
            return dict, {key: self._flatten(item[key]) for key in sorted(item, key=repr)}, [*item]
        if isinstance(item, list | tuple):
            return type(item), [self._flatten(part) for part in item]
        if isinstance(item, Future):
            future = traced_future(recorder, item)
            item = item if future is None else future
        if type(item) in NUMBERS or issubclass(type(item), np.generic):
            is_number = type(item) in NUMBERS
            value = recorder.graph.value_of(item if is_number else np.asarray(item))
            item = recorder.proxy(value, item)
        elif not isinstance(item, Traced):
            lowered = recorder.lower(item)
            if isinstance(lowered, Value):
                raise refusal(f"a {type(item).__name__} cannot cross a block: use a tuple or dict")
            if not isinstance(lowered, np.ndarray):
                return None, item
            item = recorder.adopt(item)
        self.leaves.append(item)
        return (Traced,)

    def rebuild(self, leaves: Iterator[Any], structure: Any = None) -> Any:
        kind, *parts = structure or self._structure
        if kind is Traced:
            return next(leaves)
        if kind is None:
            return parts[0]
        if kind is dict:
            items = {key: self.rebuild(leaves, part) for key, part in parts[0].items()}
            return {key: items[key] for key in parts[1]}
        return sequence_of(kind, [self.rebuild(leaves, part) for part in parts[0]])

    def require_like(self, other: _Flattened, problem: str) -> None:
        one, another = (flat.rebuild(itertools.repeat(_HOLE)) for flat in (self, other))
        if one != another:
            raise refusal(f"{problem}: {one} and {another}")

    def end_block(self) -> None:
        for leaf in self.leaves:
            self._recorder.blocks[-1].add_output(self._recorder.lower(leaf))

    def pack(self) -> Value:
        lowered = self._recorder.lower(self.rebuild(iter(self.leaves)))
        self._packed = self._recorder.graph.value_of(lowered)
        return self._packed

    def as_future(self, node: Node, kind: Any) -> TracedFuture:
        output = node.add_output(kind(self._packed.type))
        example = ready(self.rebuild(leaf._example for leaf in self.leaves))
        future = TracedFuture(self._recorder, output, example, output.type, DependsOn.VALUES)
        future._rebuild = self._unpack
        return future

    def _unpack(self, whole: Value) -> Any:
        leaves = iter(self.leaves)

        def take(value: Value, structure: Any) -> Iterator[Traced]:
            kind, *parts = structure
            if kind is Traced:
                leaf = next(leaves)
                value.type = leaf._value.type
                yield _like(leaf, value, leaf._type)
            elif kind is not None:
                for key, part in parts[0].items() if kind is dict else enumerate(parts[0]):
                    yield from take(self._recorder.part(value, key, ANY), part)

        return self.rebuild(take(whole, self._structure))


class _Hole:
    def __repr__(self) -> str:
        return "<value>"


_HOLE = _Hole()
