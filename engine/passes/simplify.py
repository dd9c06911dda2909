"""Passes that do work once, or not at all: folding, merging and dropping nodes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from anabranch.devices import Device
from anabranch.engine.ir import Block, Graph, Node, Value
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.matching import TRANSPOSES
from anabranch.engine.ir.nodes import CONSTANT, IF, LITERAL, TRANSFER, WAIT
from anabranch.engine.ir.types import NUMBERS, examples_in, type_of
from anabranch.engine.ops.costs import ProductCost
from anabranch.engine.ops.prim import GET_ATTR
from anabranch.engine.passes.aliases import Aliases, has_effects, may_change
from anabranch.engine.passes.inlining import splice

# A result is kept as a constant if it is this small, or no larger than what it was made from.
_SMALL_BYTES = 1 << 20
_SMALL_WEIGHTS = 1 << 15  # In elements.
_NUMBERS = (*NUMBERS, type(None))


@collector_paused()
def drop_identities(graph: Graph) -> Graph:
    """Remove nodes that just return an input, such as dropout outside training."""
    for node in graph.block.walk():
        if node.op.passes_on and (value := node.op.passes_on(node)):
            node.output.replace_all_uses_with(value)
            node.erase()
    return graph


@collector_paused()
def drop_dead_nodes(graph: Graph) -> Graph:
    """Remove nodes that have no effects and no readers, and the constants that only they used."""
    for node in reversed(list(graph.block.walk())):
        for value in node.outputs:
            if value.use_set:
                break
        else:
            if not has_effects(node):
                node.erase()
    used = {node.attributes["name"] for node in graph.block.walk() if node.target == CONSTANT}
    graph.constants = {name: array for name, array in graph.constants.items() if name in used}
    return graph


@collector_paused()
def fold_constants(graph: Graph) -> Graph:
    """Compute now what depends on constants alone, and which branch such a condition takes.

    Tasks and effects are left to run time.
    """
    aliases = Aliases(graph)
    handed_out = aliases.handed_out()  # Each run, and each trip of a loop, needs its own.
    known: dict[Value, Any] = {}

    def fold(block: Block) -> None:
        for node in block:
            for nested in node.blocks:
                fold(nested)
            if not all(map(known.__contains__, node.operands)):
                continue
            if node.target == IF:
                _choose_branch(node, known)
            elif aliases.written and any(map(aliases.storages, node.outputs)):
                continue
            elif node.target == CONSTANT:
                known[node.output] = graph.constants[node.attributes["name"]]
            elif _may_fold(node) and not _escapes(node, handed_out):
                _fold(graph, node, known)

    fold(graph.block)
    return graph


def _choose_branch(node: Node, known: dict[Value, Any]) -> None:
    condition = node.arguments["condition"]
    condition = known[condition] if isinstance(condition, Value) else condition
    if not isinstance(condition, np.ndarray) or condition.size == 1:
        splice(node, node.blocks[0 if condition else 1])


def _may_fold(node: Node) -> bool:
    # An object's attribute may be another by the time of the run.
    is_left = node.task or node.blocks or node.target in (TRANSFER, WAIT, GET_ATTR)
    return not is_left and (node.op.check or not has_effects(node))


def _widens_weights(node: Node, known: dict[Value, Any]) -> bool:
    """A product can read halves or int8 as they are stored, which is faster and saves memory."""
    matrix = known[node.operands[0]] if node.operands and len(node.outputs) == 1 else None
    if not isinstance(matrix, np.ndarray) or matrix.ndim != 2 or matrix.size < _SMALL_WEIGHTS:
        return False
    dtype = getattr(node.output.type, "dtype", None)
    if dtype is None or matrix.itemsize >= min(dtype.itemsize, 4) or matrix.dtype == bool:
        return False
    users = node.output.users
    users += [later for user in users if user.target in TRANSPOSES for later in user.output.users]
    return any(user.outputs and isinstance(user.op.cost, ProductCost) for user in users)


def _fold(graph: Graph, node: Node, known: dict[Value, Any]) -> None:
    budget = max(_SMALL_BYTES, sum(getattr(known[value], "nbytes", 0) for value in node.operands))
    for value in node.outputs:
        if any(e.size * e.itemsize > budget for _, e in examples_in(value.type) or ()):
            return
    if _widens_weights(node, known):
        return
    arguments = {n: known[a] if isinstance(a, Value) else a for n, a in node.arguments.items()}
    args, kwargs = node.op.arrange(arguments)
    try:
        with np.errstate(all="raise"):
            result = node.op.kernel_for(np)(*args, **kwargs)
        results = [result] if len(node.outputs) == 1 else list(result) if node.outputs else []
        pairs = list(zip(node.outputs, results, strict=True))
    except Exception:
        return  # The run raises it, or warns, if it gets there.
    if any(getattr(item, "nbytes", 0) > budget for item in results):
        return
    known.update(pairs)
    # A container is known to later nodes but stays a node, so that each run gets its own.
    if node.target != LITERAL and all(isinstance(r, (np.ndarray, *_NUMBERS)) for r in results):
        with graph.inserting_before(node), graph.on_device(node.device):
            for value, item in pairs:
                folded = graph.value_of(item)
                folded.type, known[folded] = type_of(item), item
                value.replace_all_uses_with(folded)
                del known[value]
        node.erase()


@collector_paused()
def merge_duplicates(graph: Graph) -> Graph:
    """Let one node serve where several pure ones have the same target and arguments."""
    aliases = Aliases(graph)
    # Two results that the caller gets must stay two arrays: the caller may write to one.
    escaping = aliases.sources_of(graph.outputs) | aliases.handed_out()

    def merge(block: Block, seen: dict[Hashable, Node]) -> None:
        added = []
        for node in block:
            for nested in node.blocks:
                merge(nested, seen)
            if node.blocks or (aliases.written and aliases.touches_written(node)):
                continue
            key = identity_of(node)
            earlier = seen.setdefault(key, node)
            if earlier is node:
                added.append(key)
            elif has_effects(node):
                continue
            # One array from outside a loop cannot stand for one of each trip either.
            elif not _escapes(node, escaping) or (
                earlier.block is block and not _escapes(earlier, escaping)
            ):
                for value, duplicate in zip(node.outputs, earlier.outputs, strict=True):
                    value.replace_all_uses_with(duplicate)
                    if value in escaping:
                        escaping[duplicate] = None
                node.erase()
        for key in added:
            del seen[key]

    merge(graph.block, {})
    return graph


def _escapes(node: Node, escaping: dict[Value, None]) -> bool:
    return any(value in escaping and may_change(value) for value in node.outputs)


def identity_of(node: Node) -> Hashable:
    attributes = [(name, _literal_key(item)) for name, item in node.attributes.items()]
    return (
        node.task or node.target,
        node.device,
        node.errstate and tuple(node.errstate.items()),
        len(node.outputs),
        *node.operand_names,
        *node.operands,
        *attributes,
    )


def _literal_key(item: Any) -> Hashable:
    """Equal only for literals that act alike: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if type(item) in (int, str):
        return item  # type: ignore[no-any-return]
    if isinstance(item, list | tuple):
        return type(item), *map(_literal_key, item)
    if isinstance(item, slice):
        return slice, *map(_literal_key, (item.start, item.stop, item.step))
    if isinstance(item, np.generic):
        return item.dtype, item.tobytes()
    if isinstance(item, (*_NUMBERS, str, np.dtype, Device)):
        return type(item).__name__, repr(item)
    return id(item)
