"""Finding the launch-bound segments of a placed graph, and making each one node that replays."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from anabranch.devices import CPU, Device
from anabranch.engine.compiler.dependencies import is_bound_ahead
from anabranch.engine.compiler.optimise.lone_nodes import in_one_launch
from anabranch.engine.compiler.replay.device_graphs import MAX_ARRAY_BYTES, GraphCache, is_weight
from anabranch.engine.compiler.replay.segment import ReplaySegment
from anabranch.engine.compiler.replay.steps import Step, with_views
from anabranch.engine.errors import GraphError
from anabranch.engine.ir import Block, Graph, Node, Value
from anabranch.engine.ir.nodes import TRANSFER, reads_of
from anabranch.engine.ir.operators import define
from anabranch.engine.ir.types import examples_in
from anabranch.engine.ops.calls import call_of, find_kernel
from anabranch.engine.ops.costs import ProductCost
from anabranch.engine.passes.aliases import Aliases, has_effects

REPLAY = "prim.Replay"

_MIN_NODES = 2
_MAX_NODES = 1000  # A run cannot be cancelled inside a segment.
_MAX_VIEW_DEPTH = 8  # Each reader repeats the views behind it, so a long chain must be broken.
# These look at where an array's elements lie, which differs in a replay's copy of it.
_ABOUT_LAYOUT = ("stride", "is_contiguous")


@define(REPLAY)
def _replay(xp: Any, *inputs: Any, segment: ReplaySegment) -> Any:
    return segment.run(*inputs)


def replay_segments(graph: Graph) -> None:
    """Replace each segment of small, pure kernels on one accelerator with a `prim.Replay`."""
    aliases, cache = Aliases(graph), GraphCache()
    for block in [graph.block, *(block for node in graph.block.walk() for block in node.blocks)]:
        finder = _Finder(block, aliases)
        # From the end, so that a segment's results are known to be read by later segments' nodes.
        for group in sorted(finder.groups, key=lambda group: -group.members[-1].position):
            if len(group.members) >= _MIN_NODES:
                _replace(group, finder.views, cache)


@dataclass(eq=False)
class _Group:
    """Nodes that can all wait until the last of them, since nothing else reads them until then."""

    device: Device
    members: list[Step] = field(default_factory=list)
    views: list[Node] = field(default_factory=list)  # Of the members' results.
    is_open: bool = True


class _Finder:
    def __init__(self, block: Block, aliases: Aliases) -> None:
        self.groups: list[_Group] = []
        self.views: dict[Value, Step] = {}
        self._aliases = aliases
        self._open: dict[tuple[Device, int], _Group] = {}
        self._behind: dict[Value, list[_Group]] = {}  # The groups that a value comes from.
        self._depths: dict[Value, int] = {}
        # The position of the last task, block or host work that each value waits for. Nodes that
        # differ in it stay apart, or one branch's task would hold up another branch.
        epochs: dict[Value, int] = {}
        for position, node in enumerate(block, 1):
            epoch = max((epochs.get(value, 0) for value in reads_of(node)), default=0)
            self._add(node, position, epoch)
            on_host = node.device is CPU and not node.op.structural
            is_slow = node.task or node.blocks or node.op.waits or on_host
            epochs |= dict.fromkeys(node.outputs, position if is_slow else epoch)

    def _add(self, node: Node, position: int, epoch: int) -> None:
        sources = (group for value in reads_of(node) for group in self._behind.get(value, ()))
        behind = [group for group in dict.fromkeys(sources) if group.is_open]
        step = self._step(node, position, bool(behind))
        if step is None:
            if self._aliases.writes(node):  # No read may be put off until after it.
                behind, self._open = list(self._open.values()), {}
            for group in behind:
                group.is_open = False
        elif step.is_view:
            self.views |= dict.fromkeys(node.outputs, step)
            self._behind |= dict.fromkeys(node.outputs, behind)
            for group in behind:
                group.views.append(node)
        else:
            own = self._group_for(node.device or CPU, epoch)
            own.members.append(step)
            self._behind |= {value: [own] for value in node.outputs}
            for group in behind:
                group.is_open = group is own

    def _group_for(self, device: Device, epoch: int) -> _Group:
        group = self._open.get((device, epoch))
        if group is None or not group.is_open or len(group.members) == _MAX_NODES:
            if group:
                group.is_open = False
            group = self._open[device, epoch] = _Group(device)
            self.groups.append(group)
        return group

    def _step(self, node: Node, position: int, reads_a_group: bool) -> Step | None:
        """None for a node that stays as it is."""
        if not _may_be_captured(node):
            return None
        aliases, outputs = self._aliases, node.outputs
        holds_arrays = any(value.type.may_hold_arrays() for value in outputs)
        is_view = holds_arrays and any(map(aliases.is_view, outputs))
        is_about_sizes = not is_view and (node.op.structural or not holds_arrays)
        if is_about_sizes and not reads_a_group:
            return None
        # A write must reach the one view or container that there is.
        if (is_view or is_about_sizes) and any(map(aliases.storages, outputs)):
            return None
        if is_view:
            depth = 1 + max(self._depths.get(value, 0) for value in node.operands)
            # Made anew after a write to its index, it would be another view.
            if depth > _MAX_VIEW_DEPTH or aliases.reads(node):
                return None
            self._depths |= dict.fromkeys(outputs, depth)
        try:
            call = call_of(node, in_one_launch(node, find_kernel(node)))
        except GraphError:  # The device cannot run it, which the planner will explain.
            return None
        return Step(call, outputs, node, position, is_view)


def _may_be_captured(node: Node) -> bool:
    """Whether it is worth a try. Its kernel may still refuse, and then runs plainly."""
    op = node.op
    if node.device is CPU or node.task or node.blocks or op.waits or has_effects(node):
        return False
    if is_bound_ahead(node) or node.target == TRANSFER or isinstance(op.cost, ProductCost):
        return False
    is_selection = node.target == "numpy.where" and len(node.arguments) == 3
    if op.data_dependent and not is_selection:
        return False
    if any(word in node.target for word in _ABOUT_LAYOUT):
        return False
    return not any(
        type_.is_static and example.size * example.itemsize > MAX_ARRAY_BYTES
        for value in (*node.operands, *node.outputs)
        if not is_weight(value)
        for type_, example in examples_in(value.type) or ()
    )


def _replace(group: _Group, views: dict[Value, Step], cache: GraphCache) -> None:
    steps = with_views(group.members, views)
    nodes = {step: step.node for step in steps if step.node}
    first, last = nodes[group.members[0]], nodes[group.members[-1]]
    replay = last.block.insert(last.following, REPLAY, {}, [])
    replay.device, replay.origin, replay.scope = group.device, first.origin, first.scope
    results: list[Value] = []
    for step, node in reversed(nodes.items()):
        used = [value for value in reversed(step.outputs) if value.use_set]
        if step.is_view and used:
            continue
        for value in used:
            value.replace_all_uses_with(replay.add_output(value.type, value.name))
        results += used
        node.erase()
    for view in reversed(group.views):
        if view.order > 0 and view.is_before(replay):
            view.move_after(replay)
    # In program order, as a segment that is all one piece gives them.
    results.reverse()
    replay.outputs.reverse()
    segment = replay.attributes["segment"] = ReplaySegment(steps, results, group.device, cache)
    for position, value in enumerate(segment.inputs):
        replay.add_input(str(position), value)
