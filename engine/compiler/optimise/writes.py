"""Turning `x += y` and `relu_(x)` into pure nodes where nobody else can see the write.

Writes order nodes and rule out every other rewrite. The planner reuses the buffer anyway.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import Editor, is_large, is_real
from anabranch.engine.ir import Block, Node, Value
from anabranch.engine.ir.matching import tensor_of
from anabranch.engine.ir.nodes import INPUT
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.types import ScalarType
from anabranch.engine.kernels.formulas import is_narrow
from anabranch.engine.kernels.lowering import has_rule
from anabranch.engine.kernels.operators import SAME_SHAPE
from anabranch.engine.kernels.sites import is_numpys
from anabranch.engine.ops.costs import ProductCost
from anabranch.engine.ops.numpy_ops import GET_ITEM


def drop_private_writes(editor: Editor) -> None:
    aliases = editor.aliases
    # Whether a reshape is a view depends on the layout, which the pure form need not keep.
    views = (v for v in aliases.written if aliases.is_view(v) and not _is_from_a_write(v))
    written_through_views = set(map(aliases.storages, views))
    # A node is pointed at a value's successor only when its turn comes. Telling every later user
    # at each write would take n squared steps for n writes to one array.
    successors: dict[Value, Value] = {}
    # Even one short row is worth it beside a layer, which a write would keep from fusing.
    nodes = editor.graph.block.walk() if aliases.written else ()
    has_layers = any(isinstance(node.op.cost, ProductCost) and is_large(node) for node in nodes)
    shared: set[Value] = set()  # Read in a nested block, or perhaps given another name by now.

    def visit(block: Block) -> None:
        for node in [*block, block.output_node]:
            for position, value in enumerate(node.inputs):
                if value in successors:
                    node.set_input(position, _latest(value, successors))
            for inner in node.blocks:
                visit(inner)
            if node is block.output_node or not drop(node):
                is_reader = node is not block.output_node and _only_computes(node)
                shared.update(() if is_reader else node.operands)

    def drop(node: Node) -> bool:
        written = set(node.written())
        if len(written) != 1 or node.task or not (is_large(node) or has_layers):
            return False
        (value,) = written
        pure = _pure_form(node, value)
        if not pure or aliases.storages(node.outputs[0]) in written_through_views:
            return False
        arguments = {name: item for name, item in node.arguments.items() if name != "out"}
        is_private = value not in shared and _is_fresh(value, node.block)
        if not (is_private and _keeps_dtype(pure, arguments, value)):
            return False
        keeps_shape = _keeps_shape(arguments, value)
        # Otherwise a run must check it. That costs a buffer, unless both nodes join a fused loop.
        if not keeps_shape and not (
            is_numpys(node) and has_rule(pure) and has_rule(value.producer.target)
        ):
            return False
        with editor.before(node):
            result = editor.add(pure, tensor_of(value), **arguments)
            result.producer.errstate = node.errstate
            if not keeps_shape:
                result = editor.add(SAME_SHAPE, tensor_of(value), result, value)
        successors[value] = result
        if node.outputs[0] in shared:
            shared.add(result)
        editor.replace(node, result)
        return True

    if aliases.written:
        for node in editor.graph.block.walk():
            for block in node.blocks:
                for reader in (*block, block.output_node):
                    shared.update(v for v in reader.operands if v.producer.block is not block)
        visit(editor.graph.block)


def _latest(value: Value, successors: dict[Value, Value]) -> Value:
    passed = []
    while value in successors:
        passed.append(value)
        value = successors[value]
    successors.update(dict.fromkeys(passed, value))
    return value


def _is_from_a_write(value: Value) -> bool:
    return value.producer.target != INPUT and bool(value.producer.written())


def _pure_form(node: Node, written: Value) -> str | None:
    if node.op.elementwise:
        keywords = [name for name in node.arguments if not name.isdecimal()]
        is_read_too = len(node.operands_named(["out"])) < node.operands.count(written)
        return node.target if keywords == ["out"] and is_read_too else None
    return pure_overload(node.target)


def pure_overload(target: str) -> str | None:
    """`add.Tensor` for `add_.Tensor`, and so for each elementwise ATen operator."""
    name, _, overload = target.rpartition(".")
    pure = REGISTRY.get(f"{name.removesuffix('_')}.{overload}") if name.endswith("_") else None
    return pure.name if pure and pure.elementwise else None


def _keeps_shape(arguments: dict[str, Any], written: Value) -> bool:
    """Whether the pure form has the shape of what was written, at any sizes."""
    wanted = tensor_of(written).shape
    others = filter(None, (tensor_of(item) for item in arguments.values() if item is not written))
    pairs = (
        pair for given in others for pair in zip(given.shape[::-1], wanted[::-1], strict=False)
    )
    return all(size == 1 or (size is not None and size == full) for size, full in pairs)


def _keeps_dtype(pure: str, arguments: dict[str, Any], written: Value) -> bool:
    """And the rank."""
    wanted, samples = tensor_of(written), dict(arguments)
    has_halves = written.producer.device is not CPU or not pure.startswith("numpy.")
    may_fuse = wanted and is_narrow(wanted.dtype) and has_halves
    may_fuse = may_fuse or (wanted and pure.startswith("numpy.") and wanted.dtype.kind in "biuc")
    if not (is_real(written) or may_fuse) or not wanted.shape:
        return False
    for name, item in arguments.items():
        if type(item) in (int, float, complex, str, type(None)) or isinstance(item, np.number):
            continue
        if isinstance(item, Value) and isinstance(item.type, ScalarType):
            samples[name] = item.type.kind(1)
            continue
        given = tensor_of(item)
        if not given or len(given.shape) > len(wanted.shape):
            return False
        samples[name] = np.ones((1,) * len(given.shape), given.dtype)
    op = REGISTRY[pure]
    try:
        with np.errstate(all="ignore"):
            return bool(op.kernel_for(np)(*op.arrange(samples)[0]).dtype == wanted.dtype)
    except Exception:
        return False  # The run raises it, if it gets there.


def _is_fresh(value: Value, block: Block) -> bool:
    """Whether a node of `block` has made it in new memory."""
    source = value.producer
    if source.block is not block or source is block.input_node:
        return False
    is_copy = source.target == GET_ITEM and source.op.is_copy and source.op.is_copy(source)
    return (
        bool(is_copy or _only_computes(source))
        and bool(source.operands)
        and len(source.outputs) == 1
    )


def _only_computes(node: Node) -> bool:
    op = node.op
    is_special = node.task or node.blocks or op.structural or op.waits
    return not (is_special or node.target.startswith("prim.") or node.viewed() or node.written())
