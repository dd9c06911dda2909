"""The nodes by which one request's rows, or padding, can change an answer.

Comparing with single runs finds most of these too. But a maximum, say, may agree on a thousand
requests and differ on the next, so the graph is asked first.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.types import ScalarType
from anabranch.engine.ops.numpy_ops import GET_ITEM
from anabranch.engine.ops.prim import SIZE
from anabranch.engine.serving.batch_axes import Axes, operands, operation, subject, works_by_element
from anabranch.engine.serving.batch_inputs import ROWS, Axis, Joiner

# Those that padding leaves alone if it is as low as can be (-1), or as high (1).
_EXTREMES = {
    **dict.fromkeys(["amax", "any", "argmax", "max"], -1),
    **dict.fromkeys(["all", "amin", "argmin", "min"], 1),
}
_BY_POSITION = {
    *("aminmax", "argpartition", "argsort", "median", "partition", "percentile", "ptp"),
    *("gradient", "histc", "histogram", "kthvalue", "mode", "quantile", "roll", "sort", "topk"),
}
_NEVER_NEGATIVE = {"abs", "absolute", "relu", "square"}
_STEPS = {"_operator.floordiv", "_operator.mod", "torch.sym_max", "torch.sym_min"}
_MASKED = 1e4  # Models mask with this number or a larger one, in place of infinity.
_PROBES = (-7, 0, 1, 9)  # Stand-ins for an operand, to see whether the result depends on it.


def mixes_rows(graph: Graph, axes: Axes) -> Node | None:
    return next((node for node in _feeding(graph) if ROWS in axes.worked_along(node)), None)


def proves_rows_apart(graph: Graph, axes: Axes) -> bool:
    """Whether every node is of a kind that cannot mix rows, so that no run need show it."""
    return all(
        node.target in (nodes.CONSTANT, nodes.LITERAL, *nodes.PACKS)
        or not axes.paths.keys().isdisjoint(node.outputs)
        or (axes.keeps_rows_apart(node) and not node.op.random and not node.written())
        for node in graph.block
    )


def may_go_by_size(graph: Graph) -> bool:
    """Whether many rows may be treated in a way that no few of them would show."""
    return any(
        node.task
        or node.blocks
        or node.target in _STEPS
        or any(value.type == ScalarType(bool) for value in node.outputs)
        for node in _feeding(graph)
    )


def reads_padding(graph: Graph, axes: Axes, joiner: Joiner) -> Node | None:
    for node in _feeding(graph):
        name = operation(node)
        if name in _EXTREMES or name in _BY_POSITION or node.target == GET_ITEM:
            for axis in filter(joiner.may_pad, axes.worked_along(node)):
                if name not in _EXTREMES or (joiner.pads_left and name.startswith("arg")):
                    return node
                fill = _fills(graph, axes, joiner, axis).get(subject(node))
                if fill is None or not _never_wins(fill, node):
                    return node
    return None


def _feeding(graph: Graph) -> list[Node]:
    """The nodes whose values may reach an output. A check or a log may look at a whole batch."""
    pending = [graph.block.output_node, *(node for node in graph.block.walk() if node.written())]
    found = set(pending)
    while pending:
        node = pending.pop()
        reads_only_a_shape = node.target == SIZE or operation(node) in ("sym_size", "zeros_like")
        if not reads_only_a_shape:
            sources = {value.producer for value in node.inputs}
            sources |= {block.output_node for block in node.blocks}
            pending += sources - found
            found |= sources
    return [node for node in graph.block.walk() if node in found and not node.op.structural]


def _never_wins(fill: Any, node: Node) -> bool:
    name = operation(node)
    side = _EXTREMES[name]
    if fill.dtype.kind == "b" or name in ("all", "any"):
        return bool(fill) == (side > 0)
    if fill == 0 and side < 0 and operation(subject(node).producer) in _NEVER_NEGATIVE:
        return True
    if fill.dtype.kind in "iu":
        limits = np.iinfo(fill.dtype)
        return bool(fill == (limits.max if side > 0 else limits.min))
    return bool(fill.real * side >= _MASKED * 0.99)


def _fills(graph: Graph, axes: Axes, joiner: Joiner, axis: Axis) -> dict[Value, Any]:
    """What each value holds where `axis` is padded, if that is one known number."""
    fills: dict[Value, Any] = {}
    for value, path in axes.paths.items():
        lengths = [length for length in axes.shapes.get(value, ()) if isinstance(length, frozenset)]
        if path[0] in joiner.pad and any(_goes_with(axis, length, joiner) for length in lengths):
            fills[value] = np.array(joiner.pad[path[0]], getattr(value.type, "dtype", None))
    for node in graph.block.walk():
        if len(node.outputs) != 1 or node.output in fills:
            continue
        fill = None
        if node.target == nodes.CONSTANT and node.attributes["name"] in graph.constants:
            fill = graph.constants[node.attributes["name"]].reshape(())
        elif operation(node) and works_by_element(node):
            fill = _evaluate(node, fills)
        elif node.viewed():  # A view, or a task that may well pass its argument on.
            fill = fills.get(next(operands(node), node.output))
        if fill is not None:
            fills[node.output] = fill
    return fills


def _goes_with(axis: Axis, length: frozenset[Axis], joiner: Joiner) -> bool:
    """An export says which axes are one. In a trace, an input and its mask only share the index."""
    return axis in length or any(other[1] == axis[1] for other in filter(joiner.may_pad, length))


def _evaluate(node: Node, fills: dict[Value, Any]) -> Any:
    def stand_in(item: Any, probe: int) -> Any:
        if not isinstance(item, Value):
            return item
        known = fills.get(item)
        dtype = getattr(item.type, "dtype", float)
        return np.array([probe]).astype(dtype) if known is None else known.reshape(1).copy()

    results = []
    try:
        with np.errstate(all="ignore"):
            for probe in _PROBES:
                given = {name: stand_in(item, probe) for name, item in node.arguments.items()}
                args, kwargs = node.op.arrange(given)
                results.append(np.asarray(node.op.kernel_for(np)(*args, **kwargs)).reshape(()))
            return results[0] if np.allclose(results, results[0], rtol=1e-2, atol=0) else None
    except Exception:  # It wants more than single numbers, so its fill stays unknown.
        return None
