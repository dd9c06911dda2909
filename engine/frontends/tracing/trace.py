"""Tracing a whole function: its inputs, its call and its outputs."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from anabranch.devices import device_of, to_host
from anabranch.devices.fence import all_arrays
from anabranch.devices.foreign import as_array, is_foreign
from anabranch.devices.structure import find_arrays
from anabranch.devices.subclasses import lost_meaning
from anabranch.engine.errors import GraphError
from anabranch.engine.frontends.tracing.captures import WRITES_CAPTURED
from anabranch.engine.frontends.tracing.escaped import mark_escaped
from anabranch.engine.frontends.tracing.frozen import FrozenStateCheck
from anabranch.engine.frontends.tracing.inference import fields_of, with_fields
from anabranch.engine.frontends.tracing.interception import intercepted
from anabranch.engine.frontends.tracing.keyword_order import KeywordOrder, parameters_of
from anabranch.engine.frontends.tracing.locations import is_users
from anabranch.engine.frontends.tracing.proxies import Traced
from anabranch.engine.frontends.tracing.recorder import Recorder
from anabranch.engine.frontends.tracing.refusals import USE_A_TASK, USE_JIT, refusal
from anabranch.engine.frontends.tracing.scratch import ScratchArrays
from anabranch.engine.frontends.tracing.state import ReachableState
from anabranch.engine.frontends.tracing.watcher import FrameWatcher
from anabranch.engine.ir import Graph, Value
from anabranch.engine.ir.recording import SourceLine, users_line
from anabranch.engine.ir.sizes import Symbol
from anabranch.engine.ir.types import (
    ANY,
    DictType,
    Example,
    LiteralType,
    ObjectType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
    sequence_of,
)
from anabranch.engine.ops.prim import APPEND, SET_ATTR, SET_ITEM

_NEEDS_A_REAL_ARRAY: dict[type, str] = {
    TypeError: "TracedArray",  # Compiled code has asked for the exact type.
    AttributeError: "'TracedArray' object has no setter",  # As for `x.shape = 2, 2`.
    ValueError: "Error setting single item of array",  # As for `out.flat[0] = x[0]`.
}


def trace(
    fn: Callable[..., Any],
    /,
    *examples: Any,
    dynamic: Mapping[str, Iterable[int] | int] | None = None,
    **named_examples: Any,
) -> Graph:
    """Record what `fn` does to arrays like `examples`, as a graph.

    Inputs are named after `fn`'s parameters. They may be arrays, numbers, and lists, tuples,
    dicts and dataclasses of these. Flags, strings and None are fixed at the example's value.
    `dynamic` maps an input's name to the axes whose size may vary; the other sizes are fixed.

    The examples, and the arrays that `fn` captures, are copied and never written. Each task is
    called once, to learn what it returns.
    """
    given = dict(zip(_input_names(fn, len(examples)), examples, strict=True)) | named_examples
    varying = {
        name: [axes] if isinstance(axes, int) else list(axes)
        for name, axes in (dynamic or {}).items()
    }
    if unknown := varying.keys() - given.keys():
        raise GraphError(f"dynamic names {unknown.pop()!r}, but the inputs are {list(given)}")
    state = _state_of(fn, given)
    recorder = Recorder(Graph(), FrameWatcher(state))
    scratch = recorder.scratch = ScratchArrays()

    def trace_again(undoes_blocks: bool) -> Recorder:
        second = Recorder(Graph(), FrameWatcher(ReachableState(), undoes_blocks), recorder)
        second.scratch = ScratchArrays()
        try:
            _record(second, fn, given, len(examples), varying)
        finally:
            second.watcher.state.replace(_real)
        return second

    try:
        try:
            _record(recorder, fn, given, len(examples), varying)
        finally:
            recorder.watcher.task_state.undo()
        frozen = FrozenStateCheck(recorder, trace_again)
        frozen.check()
    except BaseException:  # What a proxy has replaced is put back, and not the example's value.
        for change in state.changes():
            if find_arrays(change.new, (Traced,)):
                change.undo()
        scratch.put_back()
        raise
    finally:
        state.replace(_real)
        mark_escaped(recorder.proxies)
    frozen.pin_objects()
    recorder.watcher.owners.clear()
    recorder.lazies.clear()
    if line := scratch.put_back():
        raise refusal(WRITES_CAPTURED, line)
    recorder.watcher.task_state.declare(recorder.graph)
    return recorder.graph


def _state_of(fn: Callable[..., Any], given: Mapping[str, Any]) -> ReachableState:
    state = ReachableState()
    state.add_generators()
    state.add(fn)
    for name, example in given.items():
        for item in _fixed_objects(example):
            state.add(item, f"={name}")
    return state


def _fixed_objects(example: Any) -> list[Any]:
    """The parts of an example that the function gets as they are, and not as copies."""
    parts = _array_fields(example) or example
    if isinstance(parts, list | tuple | dict):
        items = parts.values() if isinstance(parts, dict) else parts
        return [found for item in items for found in _fixed_objects(item)]
    return [] if is_foreign(example) or device_of(example) else [example]


def _real(item: Any) -> Any:
    return item._example if issubclass(type(item), Traced) else item


def _record(
    recorder: Recorder,
    fn: Callable[..., Any],
    given: Mapping[str, Any],
    positional: int,
    varying: Mapping[str, list[int]],
) -> None:
    graph = recorder.graph
    copies = {name: _copy(example) for name, example in given.items()}
    inputs = [
        graph.input(name, _input_type(example, name, varying.get(name, [])))
        for name, example in copies.items()
    ]
    proxies = {value.name: recorder.proxy(value, copies[value.name]) for value in inputs}
    outlines = {name: _outline(item) for name, item in proxies.items()}
    args = [proxies[value.name] for value in inputs[:positional]]
    kwargs = {name: proxies[name] for name in list(given)[positional:]}

    rewritten = intercepted(fn)

    def call() -> None:
        if len(kwargs) > 1:
            recorder.watcher.keywords = KeywordOrder(kwargs, sys._getframe())
        try:
            result = rewritten(*args, **kwargs)
        except (AttributeError, TypeError, ValueError) as error:
            # NumPy hides what `float(x)` has raised.
            if isinstance(error, ValueError) and isinstance(error.__cause__, GraphError):
                raise error.__cause__ from None
            sign = _NEEDS_A_REAL_ARRAY.get(type(error))
            if sign is None or sign not in str(error):
                raise
            raise refusal(f"this needs a real array. {USE_A_TASK}", _line_of(error)) from error
        with recorder.watcher.paused():
            for value in inputs:
                _record_updates(recorder, proxies[value.name], outlines[value.name], value, ())
            graph.output(recorder.lower(result))  # This traces a lazy that is returned.

    with recorder.inside(graph.block):
        recorder.watcher.run(call)
    recorder.captures.refuse_lost_writes()
    if recorder.scratch:
        recorder.scratch.refuse_lost_writes()
    if recorder.watcher.keywords:
        recorder.watcher.keywords.note_in(graph)


def _line_of(error: Exception) -> SourceLine | None:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users(frame.f_globals.get("__name__")):
            return SourceLine(frame.f_code.co_filename, line)
    return None


def _input_names(fn: Callable[..., Any], count: int) -> list[str]:
    parameters = parameters_of(fn).values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "arg")
    return names + [f"{rest}_{index}" for index in range(count - len(names))]


def _array_fields(example: Any) -> dict[str, Any] | None:
    """A dataclass without arrays is a setting, and is fixed like a flag."""
    fields = fields_of(example)
    return fields if all_arrays(fields) else None


def _copy(example: Any) -> Any:
    if isinstance(example, np.ndarray):
        if loss := lost_meaning(example):
            raise GraphError(f"cannot trace with this example, at {users_line()}: {loss}")
        return np.array(example)
    if device_of(example):
        return to_host(example)
    if isinstance(example, dict):
        return {key: _copy(item) for key, item in example.items()}
    if isinstance(example, list | tuple):
        return sequence_of(type(example), map(_copy, example))
    if fields := _array_fields(example):
        return with_fields(type(example), _copy(fields))
    return _copy(as_array(example)) if is_foreign(example) else example


def _input_type(example: Any, path: str, axes: list[int]) -> Type:
    if isinstance(example, np.ndarray | np.generic):
        shape: list[Any] = list(example.shape)
        for axis in axes:
            if not -example.ndim <= axis < example.ndim:
                raise GraphError(f"dynamic gives {path} the axis {axis}, but it has {example.ndim}")
            shape[axis] = Symbol(f"{path}.shape[{axis % example.ndim}]", 0)
        return TensorType(example.dtype, tuple(shape), Example(example.shape, example.itemsize))
    if isinstance(example, dict):
        return DictType(
            tuple((key, _input_type(x, f"{path}[{key!r}]", axes)) for key, x in example.items())
        )
    if isinstance(example, list | tuple):
        items = (_input_type(x, f"{path}[{index}]", axes) for index, x in enumerate(example))
        return SequenceType(type(example), tuple(items))
    if fields := _array_fields(example):
        types = {name: _input_type(x, f"{path}.{name}", axes) for name, x in fields.items()}
        return ObjectType(type(example), tuple(types.items()))
    if type(example) in (int, float, complex):
        return ScalarType(type(example))
    return LiteralType(example)


def _parts(item: Any) -> dict[Any, Any] | None:
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if isinstance(item, dict):
        return item
    return fields_of(item) if find_arrays(item, (Traced,)) else None


def _outline(item: Any) -> Any:
    """A copy of the containers in `item`, to tell later what has changed in them."""
    parts = _parts(item)
    return None if parts is None else {key: (part, _outline(part)) for key, part in parts.items()}


def _record_updates(
    recorder: Recorder, item: Any, outline: Any, whole: Value, path: tuple[Any, ...]
) -> None:
    """Repeat on an input's containers what the function did to their proxies."""
    if outline is None:
        return
    current = fields_of(item) or _parts(item) or {}
    if outline.keys() - current.keys():
        raise GraphError(
            f"cannot trace the removal of items from {whole.name}. {USE_A_TASK}. {USE_JIT}"
        )
    is_object = not isinstance(item, list | tuple | dict)
    take = recorder.field if is_object else recorder.part
    for key, (part, inner) in outline.items():
        _record_updates(recorder, part, inner, whole, (*path, (take, key)))
    changed = [key for key in current if key not in outline or outline[key][0] is not current[key]]
    container = whole
    for step, key in path if changed else ():
        container = step(container, key, ANY)
    for key in changed:
        new = recorder.lower(current[key])
        if is_object:
            recorder.insert(SET_ATTR, {"object": container, "name": key, "item": new}, [])
        elif key in outline or isinstance(item, dict):
            recorder.insert(SET_ITEM, {"container": container, "key": key, "item": new}, [])
        else:
            recorder.insert(APPEND, {"container": container, "item": new}, [])
