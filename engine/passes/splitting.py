"""Cutting a graph into stages."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from anabranch.devices import CPU, Device, DeviceLike
from anabranch.engine.errors import GraphError
from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.copying import copy_node
from anabranch.engine.ir.nodes import nodes_within, reads_of
from anabranch.engine.ir.sizes import Expression, Size, symbols_in
from anabranch.engine.ir.types import ANY, ScalarType, SequenceType, TensorType, Type, item_types
from anabranch.engine.ops.prim import COPY, COUNT_RUN
from anabranch.engine.passes.aliases import Aliases
from anabranch.engine.passes.cuts import Cuts
from anabranch.engine.passes.inlining import inline_calls
from anabranch.engine.passes.ownership import written_constants
from anabranch.engine.passes.simplify import drop_dead_nodes
from anabranch.engine.passes.widening import note_later_uses


@collector_paused()
def split(
    graph: Graph, devices: Iterable[DeviceLike], at: Iterable[str] | None = None
) -> list[Graph]:
    """Cut `graph` into one placed graph per device, ready for a `Pipeline`.

    The first takes the graph's inputs and the last gives its outputs. Each holds only its own
    weights, and returns what later ones need, in the order of the next one's inputs.

    Args:
        at: The module path that each stage after the first begins with, such as "layers.6".
            By default the stages are balanced by their estimated cost.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, as from trace() or load(), got {type(graph).__name__}")
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a list, such as ['cuda:0', 'cuda:1'], got {devices!r}")
    targets = list(map(Device, devices))
    if not targets:
        raise ValueError("split needs at least one device")
    graph.verify()
    graph = drop_dead_nodes(inline_calls(graph.copy()))
    cuts = Cuts(graph)
    if at is None:
        chosen = cuts.balanced(len(targets)) if len(targets) > 1 else []
    else:
        chosen = _before_modules(
            graph, cuts, [at] if isinstance(at, str) else list(at), len(targets)
        )
    edges = itertools.pairwise([0, *chosen, len(cuts.work)])
    stages = [_stage(graph, cuts, *ends, on) for ends, on in zip(edges, targets, strict=True)]
    _keep_in_step(stages)
    return stages


def _keep_in_step(stages: Sequence[Graph]) -> None:
    """An item may advance one stage's state and never reach the next, so both count their runs."""
    with_state = [n for n, stage in enumerate(stages) if written_constants(stage, Aliases(stage))]
    if len(with_state) < 2:
        return
    for number in range(with_state[0], with_state[-1] + 1):
        stage = stages[number]
        count = stage.input(stage.unique_name("runs"), int) if number > with_state[0] else None
        if number in with_state:
            with stage.inserting_before(next(iter(stage.block))), stage.on_device(CPU):
                counter = stage.constant(np.zeros(1, np.int64), "runs")
                arguments = {"counter": counter, "earlier": count}
                count = stage.insert(COUNT_RUN, arguments, [ScalarType(int)]).output
        if number < with_state[-1]:
            stage.output(count)


def _before_modules(graph: Graph, cuts: Cuts, paths: Sequence[str], stages: int) -> list[int]:
    if len(paths) != stages - 1:
        raise ValueError(f"{stages} device(s) need {stages - 1} path(s) in `at`, got {len(paths)}")
    starts: dict[str, int] = {}
    position = 0
    for node in graph.block:
        for inner in nodes_within(node):
            if inner.scope not in starts and inner.target != nodes.CONSTANT:
                for path in itertools.accumulate(inner.scope.split("."), "{}.{}".format):
                    starts.setdefault(path, position)
        position += node not in cuts.repeated
    starts.pop("", None)

    chosen = [0]
    for earlier, path in zip([None, *paths], paths, strict=False):
        if path not in starts:
            raise GraphError(f"the graph has no module {path!r}: {_hint(path, starts)}")
        cut = starts[path]
        if cut <= chosen[-1]:
            raise GraphError(
                f"no work comes before the module {path!r}"
                if earlier is None
                else f"the module {path!r} must begin after {earlier!r}, which is before it in `at`"
            )
        if why := cuts.objection(cut) or (cut == len(cuts.work) and "no work is left"):
            raise GraphError(f"cannot cut before the module {path!r}: {why}")
        chosen.append(cut)
    return chosen[1:]


def _hint(path: object, paths: Collection[str]) -> str:
    if not paths:
        return "its nodes belong to no modules, so leave `at` out"
    similar = difflib.get_close_matches(str(path), paths, cutoff=0)
    return f"the most similar are {', '.join(map(repr, similar))}"


def _stage(graph: Graph, cuts: Cuts, start: int, end: int, device: Device) -> Graph:
    stage, is_last = Graph(), end == len(cuts.work)
    inputs = cuts.crossing(start) if start else graph.inputs
    outputs = graph.outputs if is_last else cuts.crossing(end)
    known = {size for value in inputs for size in _sizes(value.type)}
    copies: dict[Value, Value] = {}
    for value in inputs:
        type_ = _checkable(cuts.type_when_forwarded(value), known) if start else value.type
        copies[value] = stage.input(value.name, type_)
    if not start:
        stage.by_keyword = {copies[value] for value in inputs if value in graph.by_keyword}
    for value in inputs if start else ():
        # A program writes to an input only on that input's own device.
        if cuts.is_written_after(value, start):
            copies[value] = stage.insert(COPY, {"value": copies[value]}, [value.type]).output

    work = cuts.work[start:end]
    needed = _with_repeated(work, outputs, cuts.repeated)
    for node in sorted(needed, key=lambda node: node.order):
        copy_node(node, stage.block.output_node, copies)
    stage.output(*(copies[value] for value in outputs))
    if not (start or is_last):
        note_later_uses(stage, cuts.work[end:], outputs)

    for node in stage.block.walk():
        # What was put on the host is there for a reason, and a task may have its own arrays.
        if node.device is not CPU and not (node.task and node.task.device):
            node.device = device
        if node.target == nodes.CONSTANT:
            name = node.attributes["name"]
            stage.constants[name] = graph.constants[name]
    return stage


def _with_repeated(
    work: Sequence[Node], outputs: Sequence[Value], repeated: Collection[Node]
) -> set[Node]:
    needed = set(work)
    pending = [*outputs, *(value for node in work for value in reads_of(node))]
    while pending:
        producer = pending.pop().producer
        if producer in repeated and producer not in needed:
            needed.add(producer)
            pending += producer.operands
    return needed


def _sizes(type_: Type) -> Sequence[Size]:
    if isinstance(type_, TensorType):
        return type_.shape or ()
    if isinstance(type_, ScalarType):
        return [type_.size]
    return [size for item in item_types(type_).values() for size in _sizes(item)]


def _checkable(type_: Type, known: Collection[Size]) -> Type:
    """`type_` for an input, less any size that the other inputs leave no way to work out."""

    def loosen(size: Size) -> Size:
        is_open = isinstance(size, Expression) and not all(s in known for s in symbols_in(size))
        return None if is_open else size

    if isinstance(type_, TensorType) and type_.shape:
        return dataclasses.replace(type_, shape=tuple(map(loosen, type_.shape)))
    if isinstance(type_, ScalarType):
        return dataclasses.replace(type_, size=loosen(type_.size))
    is_slice = isinstance(type_, SequenceType) and type_.kind is slice
    return ANY if is_slice or any(loosen(size) is not size for size in _sizes(type_)) else type_
