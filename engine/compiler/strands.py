"""Cutting a block into strands: nodes on one device that gain nothing from running apart."""

from __future__ import annotations

from collections import Counter

from anabranch.devices import CPU, Device
from anabranch.devices.pool import POOL_STREAMS
from anabranch.engine.ir import Node
from anabranch.engine.ir.nodes import TRANSFER
from anabranch.engine.ops.costs import GAIN_BESIDE_BLAS, ProductCost, estimate
from anabranch.engine.runtime.plan import HAND_OFF_SECONDS, Strand

_OPAQUE_SECONDS = 1e-3  # For ranking only: what a node of unknown cost is taken to need.
_MAX_NODES = 1000  # Python compiles a very long function slowly.
_WINDOW = 512  # How many strands back an implied dependency is looked for.


def cut(before: dict[Node, list[Node]], sizes_vary: bool) -> list[Strand]:
    """The strands, in a serial order that finishes one branch before it opens another."""
    strands = _fuse_lines(_merge_cheap(_chains(before), sizes_vary))
    strands = [piece for strand in strands for piece in _split(strand)]
    for strand in strands:
        for earlier in strand.after:
            earlier.successors.append(strand)
    _rank(strands)
    strands = _depth_first(strands)
    _assign_streams(strands)
    return strands


def _add(strand: Strand, node: Node) -> None:
    strand.nodes.append(node)
    seconds, varies = estimate(node)
    if strand.device is CPU and isinstance(node.op.cost, ProductCost):
        seconds *= GAIN_BESIDE_BLAS
    is_download = node.target == TRANSFER and strand.device is CPU
    if node.task or node.blocks or node.op.waits or is_download:
        strand.is_opaque = True
    elif strand.device is not CPU and node.op.data_dependent:
        strand.is_opaque = True  # CuPy waits for the device to learn the size.
    elif varies:
        strand.varying_seconds += seconds
    else:
        strand.fixed_seconds += seconds


def _absorb(strand: Strand, other: Strand) -> None:
    strand.nodes += other.nodes
    strand.fixed_seconds += other.fixed_seconds
    strand.varying_seconds += other.varying_seconds
    strand.is_opaque |= other.is_opaque


def _chains(before: dict[Node, list[Node]]) -> list[Strand]:
    """Join each node to its only predecessor, if it is that one's only successor."""
    readers = Counter(earlier for needs in before.values() for earlier in needs)
    chain_of: dict[Node, Strand] = {}
    chains = []
    for node, needs in before.items():
        if len(needs) == 1 and readers[needs[0]] == 1 and needs[0].device is node.device:
            chain = chain_of[needs[0]]
        else:
            chain = Strand(node.device or CPU, [chain_of[earlier] for earlier in needs])
            chains.append(chain)
        _add(chain, node)
        chain_of[node] = chain
    return chains


def _merge_cheap(chains: list[Strand], sizes_vary: bool) -> list[Strand]:
    """Append each chain that is not worth a hand-off to the one strand that it waits for."""
    strand_of: dict[Strand, Strand] = {}
    strands: list[Strand] = []
    ancestors: list[int] = []  # Per strand, bit k is set if it follows the strand k places back.
    prologues: dict[Device, Strand] = {}
    for chain in chains:
        after, mask = _without_implied({strand_of[c] for c in chain.after}, ancestors)
        is_cheap = not (chain.is_opaque or (sizes_vary and chain.varying_seconds)) and (
            chain.fixed_seconds + chain.varying_seconds < HAND_OFF_SECONDS
        )
        host = after[0] if len(after) == 1 else None if after else prologues.get(chain.device)
        if is_cheap and host is not None and host.device is chain.device:
            _absorb(host, chain)
            strand_of[chain] = host
            continue
        if is_cheap and not after:
            prologues[chain.device] = chain
        chain.after, chain.index = after, len(strands)
        strand_of[chain] = chain
        strands.append(chain)
        ancestors.append(mask)
    return strands


def _without_implied(after: set[Strand], ancestors: list[int]) -> tuple[list[Strand], int]:
    """Drop the strands that others in `after` follow anyway, and give a newcomer's ancestors."""
    kept, mask = [], 0
    for strand in sorted(after, key=lambda strand: -strand.index):
        distance = len(ancestors) - strand.index
        if distance >= _WINDOW:
            kept.append(strand)
        elif not mask >> distance & 1:
            kept.append(strand)
            mask |= (ancestors[strand.index] | 1) << distance
    return kept[::-1], mask & ((1 << _WINDOW) - 1)


def _fuse_lines(strands: list[Strand]) -> list[Strand]:
    """Join strands that dropping implied edges has left in a straight line."""
    readers = Counter(earlier for strand in strands for earlier in strand.after)
    head_of: dict[Strand, Strand] = {}
    heads = []
    for strand in strands:
        after = strand.after
        if len(after) == 1 and readers[after[0]] == 1 and after[0].device is strand.device:
            head_of[strand] = head_of[after[0]]
            _absorb(head_of[strand], strand)
        else:
            strand.after = [head_of[earlier] for earlier in after]
            head_of[strand] = strand
            heads.append(strand)
    return heads


def _split(strand: Strand) -> list[Strand]:
    """Pieces of bounded length. The last is `strand` itself, which others refer to."""
    pieces = []
    nodes, start = strand.nodes, 0
    while len(nodes) - start > _MAX_NODES:
        piece = Strand(strand.device, strand.after)
        for node in nodes[start : start + _MAX_NODES]:
            _add(piece, node)
        pieces.append(piece)
        strand.after, start = [piece], start + _MAX_NODES
    if pieces:
        strand.nodes, strand.fixed_seconds, strand.varying_seconds = [], 0.0, 0.0
        for node in nodes[start:]:
            _add(strand, node)
    return [*pieces, strand]


def _rank(strands: list[Strand]) -> None:
    """Order successors by the longest path that starts at each, and ties by program order."""
    path: dict[Strand, float] = {}
    for strand in reversed(strands):
        strand.successors.reverse()
        strand.successors.sort(key=path.__getitem__)
        own = min(strand.fixed_seconds + strand.varying_seconds, 1.0) or _OPAQUE_SECONDS
        path[strand] = own + (path[strand.successors[-1]] if strand.successors else 0.0)


def _depth_first(strands: list[Strand]) -> list[Strand]:
    waiting = {strand: len(strand.after) for strand in strands}
    ready = [strand for strand in reversed(strands) if not strand.after]
    order: list[Strand] = []
    while ready:
        strand = ready.pop()
        strand.index = len(order)
        order.append(strand)
        for successor in strand.successors:
            waiting[successor] -= 1
            if not waiting[successor]:
                ready.append(successor)
    return order


def _assign_streams(strands: list[Strand]) -> None:
    """A strand's first successor inherits its stream. The others take the pool's in turn."""
    taken: Counter[Device] = Counter()
    for strand in strands:
        if strand.device is CPU:
            continue
        for earlier in strand.after:
            if earlier.device is strand.device and not earlier.has_heir:
                earlier.has_heir, strand.stream = True, earlier.stream
                break
        else:
            strand.stream = taken[strand.device] % POOL_STREAMS
            taken[strand.device] += 1
