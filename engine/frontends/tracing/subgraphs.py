"""Calling a graph inside a trace: its nodes are copied in, and its input types become guards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.engine.frontends.tracing.inference import NOTHING_KNOWN, DependsOn, type_for
from anabranch.engine.frontends.tracing.proxies import TracedArray, TracedNumber
from anabranch.engine.frontends.tracing.refusals import refusal
from anabranch.engine.ir import Graph, Value, nodes
from anabranch.engine.ir.graph import bind_arguments
from anabranch.engine.ir.keywords import lookalikes, possible_swap, used_orders, wrong_order
from anabranch.engine.ir.operators import as_result
from anabranch.engine.ir.sizes import Symbol
from anabranch.engine.ir.types import (
    ANY,
    NUMBERS,
    DictType,
    LiteralType,
    OptionalType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
    item_types,
    sequence_of,
)
from anabranch.engine.ir.verify import where
from anabranch.engine.ops.evaluation import Evaluator

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder


def call_graph(
    recorder: Recorder, graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    recorder.watcher.before_call(None)
    names = [value.name for value in graph.inputs]
    if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
        raise refusal(f"the graph takes the inputs {names}, each once", jit_helps=False)
    problem = possible_swap(lookalikes(graph), len(args), kwargs)
    if problem := problem or wrong_order(used_orders(graph), [*names[: len(args)], *kwargs]):
        raise refusal(problem, jit_helps=False)
    given = bind_arguments(graph, dict(zip(names, args, strict=False)) | dict(kwargs))
    sizes: dict[Symbol, Any] = {}
    for value, item in zip(graph.inputs, given, strict=True):
        _require(item, value.type, f"the graph's input {value.name!r}", sizes)
    lowered, examples = recorder.split(given, [])
    copies: dict[Value, Value] = {}
    outputs = recorder.graph.inline(graph, dict(zip(names, lowered, strict=True)), copies)
    for original, duplicate in copies.items():
        if original.producer is not graph.block.input_node:
            duplicate.type = _without_symbols(duplicate.type)
            if outer := recorder.watcher.errstate:
                duplicate.producer.errstate = outer | dict(original.producer.errstate or {})
    # The caller must not write them, and the examples must not change the graph's state.
    has_writes = any(node.written() for node in graph.block.walk())
    constants = {
        name: np.array(array) if has_writes else np.broadcast_to(array, array.shape)
        for name, array in graph.constants.items()
    }
    evaluator = Evaluator(constants, lambda error, node: error.add_note(f"in {where(node)}"))
    with recorder.untraced(node.task for node in graph.block.walk()):
        results = evaluator.run_block(graph.block, examples)
    pairs = zip(outputs, results, strict=True)
    return as_result([_proxy(recorder, value, result) for value, result in pairs])


def _require(item: Any, type_: Type, what: str, sizes: dict[Symbol, Any]) -> None:
    """Where a size is not fixed, comparing it adds a guard."""

    def expect(holds: Any) -> None:
        if isinstance(holds, TracedNumber):
            holds = holds._recorder.guard(holds, f"that {what} is {type_}")
        if not holds:
            raise refusal(f"{what}: expected {type_}, got {item!r}", jit_helps=False)

    if isinstance(type_, OptionalType) and item is not None:
        _require(item, type_.item, what, sizes)
    elif isinstance(type_, LiteralType):
        expect(item is type_.value or item == type_.value)
        expect(not (type_.held and type_.held.has_changed(item)))
    elif isinstance(type_, SequenceType | DictType):
        parts = item_types(type_)
        expect(len(item) == len(parts))
        for key, part in parts.items():
            _require(item[key], part, f"{what}[{key!r}]", sizes)
    elif isinstance(type_, TensorType):
        expect(isinstance(item, np.ndarray | np.generic))
        expect(type_.dtype is None or item.dtype == type_.dtype)
        if type_.shape is None:
            return
        expect(item.ndim == len(type_.shape))
        for size, actual in zip(type_.shape, item.shape, strict=True):
            if isinstance(size, Symbol):
                expect(actual is sizes.setdefault(size, actual) or actual == sizes[size])
                expect(not size.low or actual >= size.low)
                expect(size.high is None or actual <= size.high)
            elif type(size) is int:
                expect(actual == size)


def _without_symbols(type_: Type) -> Type:
    """A symbol means nothing outside its graph, and another call may give it another value."""
    if isinstance(type_, TensorType) and type_.shape:
        return replace(type_, shape=tuple(n if type(n) is int else None for n in type_.shape))
    if isinstance(type_, ScalarType):
        return ScalarType(type_.kind)
    if isinstance(type_, SequenceType):
        return replace(type_, items=tuple(map(_without_symbols, type_.items)))
    if isinstance(type_, DictType):
        return DictType(tuple((key, _without_symbols(item)) for key, item in type_.items))
    return type_


def _proxy(recorder: Recorder, value: Value, example: Any) -> Any:
    producer = value.producer
    if producer.target in nodes.PACKS:
        args, _ = producer.op.arrange(producer.arguments)
        results = example.values() if isinstance(example, dict) else example
        parts = [
            _proxy(recorder, part, result) if isinstance(part, Value) else part
            for part, result in zip(args, results, strict=False)
        ]
        if len(parts) == len(example) and isinstance(example, dict):
            return dict(zip(example, parts, strict=True))
        if len(parts) == len(example):
            return sequence_of(type(example), parts)
    if isinstance(example, np.ndarray | np.generic) and not isinstance(value.type, TensorType):
        type_ = type_for(example, NOTHING_KNOWN)
        return TracedArray(recorder, value, example, type_, DependsOn.INPUTS)
    if value.type == ANY and type(example) in NUMBERS:
        return TracedNumber(recorder, value, example, ANY, DependsOn.VALUES)
    return recorder.proxy(value, example, NOTHING_KNOWN)
