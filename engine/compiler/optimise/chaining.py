"""Joining attention and regions that follow each other row by row.

That is for NumPy alone, where workers sleep between nodes. With compiled kernels they poll.
"""

from __future__ import annotations

from collections import deque

from anabranch.engine.compiler.optimise.editing import Editor, atens, operands_of, tensor_of
from anabranch.engine.ir import Node, Value
from anabranch.engine.kernels.chains import Chain, JoinedAttention, Link
from anabranch.engine.kernels.operators import ATTENTION, CHAIN, REGION, kernel_of, name_of
from anabranch.engine.kernels.routines import Routine
from anabranch.engine.ops.costs import host_seconds

_VIEWS = atens("view reshape _unsafe_view transpose.int permute contiguous flatten.using_ints")
_MAX_SEARCHED_USES = 128  # For each region, so that the pass takes linear time.


def chain_regions(editor: Editor) -> None:
    """A chain is a region with the attention before it, the region after it, or both."""
    taken: set[Node] = set()
    for node in list(editor.graph.block.walk()) if not editor.resources.jit else ():
        if node not in taken and _may_chain(editor, node):
            regions = [node, *_follower(editor, node, taken)]
            taken.update(regions)
            joined = next(
                filter(None, (_attention_behind(editor, v, node) for v in node.operands)), []
            )
            if joined or len(regions) > 1:
                _replace(editor, joined, regions)


def _may_chain(editor: Editor, node: Node) -> bool:
    return node.target == REGION and kernel_of(node).may_start and editor.is_pure(node)


def _follower(editor: Editor, region: Node, taken: set[Node]) -> list[Node]:
    """The first reader, if it is a region. The chain takes its place, before all other readers."""
    users = region.output.users
    if not users or any(user.block is not region.block for user in users):
        return []
    first = min(users, key=lambda user: user.order)
    if first in taken or not _may_chain(editor, first):
        return []
    heads = [tensor_of(node.output).shape[:-1] for node in (region, first)]
    # Any other reader would have to wait for `first`, whose operands may be waiting for it.
    others = set(users) - {first, region.block.output_node}
    return [first] if heads[0] == heads[1] and _all_wait_for(editor, first, others) else []


def _all_wait_for(editor: Editor, source: Node, nodes: set[Node]) -> bool:
    """False too if a short search cannot tell. A task may begin without its lazy arguments."""
    missing, seen, waiting = set(nodes), {source}, deque([source])
    budget = _MAX_SEARCHED_USES
    while missing and waiting:
        for value in waiting.popleft().outputs:
            if (budget := budget - len(value.use_set)) < 0:
                return False
            readers = (user for user in value.users if user is not user.block.output_node)
            found = [user for user in readers if user not in seen and editor.is_pure(user)]
            seen.update(found)
            waiting += found
            missing.difference_update(found)
    return not missing


def _attention_behind(editor: Editor, value: Value, reader: Node) -> list[Node]:
    """An attention and the views that lead from it to `value`, if nothing else reads any."""
    path: list[Node] = []
    while True:
        node = value.producer
        if node.target not in (ATTENTION, *_VIEWS) or node.block is not reader.block:
            return []
        if len(value.use_set) != 1 or not editor.is_pure(node):
            return []
        path.append(node)
        if node.target == ATTENTION:
            return path[::-1] if len(path) > 1 else []
        value = node.arguments["self"]


def _arguments(node: Node) -> list[object]:
    return node.op.arrange(node.arguments)[0][1:]


def _replace(editor: Editor, joined: list[Node], regions: list[Node]) -> None:
    steps = [(kernel_of(node), _arguments(node), node.output) for node in regions]
    if joined:
        attention, *views = joined
        read = operands_of(joined)
        routines = Routine(joined, read), Routine(views, [attention.output, *read])
        kernel = JoinedAttention(kernel_of(attention), *routines)
        steps.insert(0, (kernel, [*_arguments(attention), *read], views[-1].output))
    results = [result for _, _, result in steps]
    operands = [x for _, reads, _ in steps for x in reads if not _is_among(x, results)]
    places = {id(x): position for position, x in enumerate([*operands, *results])}
    links = [Link(kernel, [places[id(x)] for x in reads]) for kernel, reads, _ in steps]
    working = [*joined[:1], *regions]
    chain = Chain(links, "+".join(map(name_of, working)), sum(map(host_seconds, working)))
    editor.replace_together(regions, CHAIN, chain, *operands)
    for node in reversed(joined):
        node.erase()


def _is_among(item: object, values: list[Value]) -> bool:
    return any(item is value for value in values)
