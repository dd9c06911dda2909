"""A region's deferred work as a graph, compiled like any other, and run on the caller's thread."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.devices import CPU, Device
from anabranch.devices.structure import map_leaves
from anabranch.engine.compiler.compiling import compile_graph
from anabranch.engine.errors import GraphError
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.nodes import PACKS
from anabranch.engine.ir.notes import blame
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.jit.declining import BEFORE_A_STORE, raise_unless_ours
from anabranch.engine.jit.guards import is_array
from anabranch.engine.jit.instructions import OPERATORS, store_item
from anabranch.engine.jit.recording import RegionRecorder, axis_order, sample_of, small_sizes
from anabranch.engine.jit.regions import Region, Step
from anabranch.engine.jit.specializing import Obstacle, Specialization
from anabranch.engine.kernels.operators import FUSED_LOOP, name_of
from anabranch.engine.ops.calls import call_of, find_kernel
from anabranch.engine.ops.evaluation import Evaluator
from anabranch.engine.ops.numpy_ops import GET_ITEM
from anabranch.engine.passes.aliases import Aliases
from anabranch.engine.runtime.inline import run_inline, run_with_helpers
from anabranch.engine.runtime.plan import Strand
from anabranch.engine.runtime.scheduler import Scheduler
from anabranch.engine.threads import parallel

_COSTLY = 4e-9  # Seconds for each element, as an operator declares them.
_MOST_ORDERS = 64


class Refusal(Exception):
    def __init__(self, step: Step, obstacle: Obstacle) -> None:
        self.step, self.obstacle = step, obstacle


class RegionProgram:
    """It raises before it has written an operand, or not at all, unless NumPy is set to raise."""

    def __init__(
        self,
        region: Region,
        work: Specialization,
        examples: Sequence[Any],
        file: str,
        device: Device,
    ) -> None:
        self.device = device
        self._count = len(work.results)
        recorder, steps = _record(work, examples, file, device)
        graph, aliases = recorder.graph, Aliases(recorder.graph)
        store = _find_store(region, steps, aliases, set(graph.inputs))
        written = aliases.sources_of(store.written()) if store else {}
        self.written = [place for place, value in enumerate(graph.inputs) if value in written]
        if device is not CPU:
            _require_separate_results(graph.outputs, steps, aliases, set(graph.inputs))
        self._graph, self._orders = graph, dict[Any, Sequence[tuple[int, ...]]]()
        self.compiled = compile_graph(graph, device, None, device, True, None, True, False)
        nodes = list(self.compiled.graph.block.walk())
        self.fused = [_spelt(name_of(node)) for node in nodes if node.target == FUSED_LOOP]
        work_here = (node for node in nodes if _is_numpys_work(node) and node.device is device)
        self.unfused = [_spelt(node.target) for node in work_here]
        self.lacking = [node.target for node in steps if node.device is CPU]
        # A store on a worker could go on after Ctrl-C has reached the caller.
        self.has_branches = not store and sum(map(_takes_one_core, self.compiled.plan.strands)) > 1
        self.may_gain = bool(self.fused or self.has_branches)

    def result_orders(self, operands: Sequence[Any]) -> Sequence[tuple[int, ...]]:
        """How NumPy would lay out each array among the results. A device's are all in C order."""
        arrays = [operand for operand in operands if is_array(operand)]
        key = tuple((axis_order(x), *(n > 1 for n in x.shape)) for x in arrays)
        if (orders := self._orders.get(key)) is None:
            sizes, results = small_sizes(arrays), list[Any]()
            samples = [sample_of(x, sizes) if is_array(x) else x for x in operands]
            with contextlib.suppress(*BEFORE_A_STORE), np.errstate(all="ignore"):  # If too small.
                evaluator = Evaluator(self._graph.constants, blame)
                map_leaves(evaluator.run_block(self._graph.block, samples), results.append)
            orders = [axis_order(x) for x in results if is_array(x) and x.ndim]
            if len(self._orders) < _MOST_ORDERS:
                self._orders[key] = orders
        return orders

    def run(self, operands: list[Any], scheduler: Scheduler | None, is_long: bool) -> Sequence[Any]:
        """On a device, the caller has entered the stream. On the CPU, `scheduler` lends workers."""
        plan, observer = self.compiled.plan, scheduler.observer if scheduler else None
        if fence := self.compiled.weights.fence:
            fence.order_current_streams()
        if scheduler is None or scheduler.closing:
            result = run_inline(plan, operands, None)
        else:
            with parallel.helped_by(scheduler.workers):
                if self.has_branches and is_long:
                    result = run_with_helpers(plan, operands, scheduler)
                else:
                    result = run_inline(plan, operands, observer)
        return (result,) if self._count == 1 else result or ()


def _spelt(name: str) -> str:
    name = name.removeprefix("numpy.").replace("ndarray.", "")
    return name.replace("__getitem__", "indexing").replace("__setitem__", "store")


def _is_numpys_work(node: Node) -> bool:
    is_view = not node.op.seconds_per_element or (node.target == GET_ITEM and node.viewed())
    return node.target.startswith(("numpy.", "scipy.")) and not is_view


def _takes_one_core(strand: Strand) -> bool:
    """Whether it has costly work that workers cannot share, as they do a fused loop."""
    nodes = filter(_is_numpys_work, strand.nodes)
    return any(node.op.cost or node.op.seconds_per_element >= _COSTLY for node in nodes)


def _record(
    work: Specialization, examples: Sequence[Any], file: str, device: Device
) -> tuple[RegionRecorder, dict[Node, Step]]:
    """The steps are run on the tracer's proxies. Each node comes with its step."""
    recorder, steps = RegionRecorder(), dict[Node, Step]()
    with recorder.inside(recorder.graph.block), np.errstate(all="ignore"):
        inputs = list(map(recorder.input, examples))
        values = work.settings | {step: inputs[place] for step, place in work.operands.items()}
        for step in work.steps:
            recorder.origin, recorder.nodes = SourceLine(file, step.line), []
            try:
                values[step] = _apply(step, [values.get(arg, arg.detail) for arg in step.args])
                for node in recorder.nodes if device is not CPU else ():
                    _place(node, device)
            except Exception as error:
                raise_unless_ours(error)
                reason = str(error) if type(error) is Obstacle else "it has no form in a graph"
                raise Refusal(step, Obstacle(reason)) from None
            steps |= dict.fromkeys(recorder.nodes, step)
        recorder.graph.output(*(recorder.lower(values[step]) for step in work.results))
    return recorder, steps


def _apply(step: Step, args: list[Any]) -> Any:
    assert step.function is not None
    if step.function is getattr:
        return getattr(args[0], step.detail)
    if step.function is operator.call:
        first = len(args) - len(step.detail)
        return args[0](*args[1:first], **dict(zip(step.detail, args[first:], strict=True)))
    if step.function is store_item and not isinstance(args[1], np.ndarray):
        raise Obstacle("it stores into what is no array")
    result = step.function(*args)
    if step.function in OPERATORS and isinstance(result, np.integer):
        raise Obstacle("NumPy checks single integers for overflow")
    return result


def _place(node: Node, device: Device) -> None:
    """On the CPU if the device lacks it, and otherwise on the graph's device."""
    flattens = node.target.endswith(("ravel", "flatten", "reshape"))
    if flattens and {"A", "K", "a", "k"} & {x for x in node.attributes.values() if type(x) is str}:
        raise Obstacle("its result depends on the order in memory")
    if node.written() and "keepdims" in node.arguments:
        raise Obstacle("NumPy may fill only a part of its `out`")
    node.device = device
    try:
        call_of(node, find_kernel(node))
        node.device = None
    except GraphError:
        if node.written() or node.viewed():
            raise Obstacle(f"{device} lacks {node.target}") from None
        node.device = CPU


def _find_store(
    region: Region, steps: dict[Node, Step], aliases: Aliases, inputs: set[Value]
) -> Node | None:
    """The node that writes an operand. It must wait for all that could fail."""
    stores = (n for n in steps if not inputs.isdisjoint(aliases.sources_of(n.written())))
    if (store := next(stores, None)) is None:
        return None
    if steps[store] is not region.steps[-1] and steps[store].function is not store_item:
        raise Refusal(steps[store], Obstacle("it writes an array"))
    needed = set(store.operands)
    for node in reversed(list(store.block)):
        if not needed.isdisjoint([*node.outputs, *node.written()]):
            needed.update(node.operands)
        elif node is not store and node in steps and not node.op.structural:
            obstacle = Obstacle("other work comes before its store", not region.without_store)
            raise Refusal(steps[store], obstacle)
    return store


def _require_separate_results(
    outputs: Sequence[Value], steps: dict[Node, Step], aliases: Aliases, inputs: set[Value]
) -> None:
    """Each gets a host array of its own, so none may be a view of another, or of an operand."""
    taken = set(inputs)
    results = list(dict.fromkeys(outputs))
    for value in results:
        if value.producer.target in PACKS:
            results += value.producer.operands
        elif value not in inputs:
            sources = aliases.sources_of([value]).keys()
            if not taken.isdisjoint(sources):
                views = (node for node in steps if node.viewed() and not node.written())
                view = next(
                    (n for n in views if n.outputs[0] in {*sources, *taken}), value.producer
                )
                raise Refusal(steps[view], Obstacle("it keeps a view"))
            taken.update(sources)
