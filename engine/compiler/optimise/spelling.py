"""Spelling NumPy's calls in the ways that a fused loop takes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import Editor, is_large, is_real, retyped
from anabranch.engine.ir import Block, Node, Value
from anabranch.engine.ir.matching import tensor_of
from anabranch.engine.ir.nodes import SLICE_PACK, TUPLE_PACK
from anabranch.engine.ir.types import Example, TensorType
from anabranch.engine.kernels.lowering import has_rule
from anabranch.engine.kernels.operators import SAME_SHAPE
from anabranch.engine.kernels.sites import rank_of, target_of
from anabranch.engine.ops.numpy_ops import GET_ITEM, SET_ITEM
from anabranch.engine.passes.aliases import has_effects
from anabranch.engine.passes.simplify import identity_of
from anabranch.engine.passes.slices import is_basic, is_view


def spell_for_loops(editor: Editor) -> None:
    """It adds views, so the aliases must be found again."""
    for node in list(editor.graph.block.walk()):
        if not node.target.startswith("numpy.") or not is_large(node) or node.errstate:
            continue
        if node.target == SET_ITEM:
            _store_into_view(editor, node)
        elif (target := target_of(node)) is not None:
            if tensor_of(target) and node.outputs and node.outputs[0].use_set:
                node.outputs[0].replace_all_uses_with(target)
                editor.has_changed = True
        elif node.target.endswith(".outer"):
            _broadcast(editor, node)
        elif node.target in ("numpy.var", "numpy.std", "numpy.linalg.norm"):
            _sum_squares(editor, node)


def _store_into_view(editor: Editor, node: Node) -> None:
    """`x[index] = y` becomes `x[index][...] = y`."""
    array, index, value = (node.arguments.get(name) for name in "012")
    if index is ... or not (tensor_of(array) and is_basic(index) and rank_of(value)):
        return
    if not has_rule(value.producer.target) or value.producer.target == GET_ITEM:  # type: ignore[union-attr]
        return
    is_pack = isinstance(index, Value) and index.producer.target == TUPLE_PACK
    parts = tuple(index.producer.arguments.values()) if is_pack else index  # type: ignore[union-attr]
    parts = parts if type(parts) is tuple else (parts,)
    example = tensor_of(array).example.shape
    try:
        shape = np.broadcast_to(0, example)[tuple(map(_sample, parts))].shape
    except (IndexError, TypeError, ValueError):
        return  # The run raises it, if it gets there.
    if len(shape) < rank_of(value):
        return
    is_known = not any(isinstance(part, Value) for part in parts)
    if not is_known and len(shape) == rank_of(value):
        shape = tensor_of(value).example.shape
    sizes = shape if is_known and tensor_of(array).is_static else (None,) * len(shape)
    with editor.before(node):
        view = editor.add(GET_ITEM, retyped(tensor_of(array), sizes, shape), array, index)
    node.set_argument("0", view)
    node.set_argument("1", ...)
    editor.has_changed = True


def _sample(part: Any) -> Any:
    if not isinstance(part, Value):
        return part
    if part.producer.target == SLICE_PACK:
        return slice(None)
    if getattr(part.type, "kind", None) is not int:
        raise TypeError
    return 0


def _broadcast(editor: Editor, node: Node) -> None:
    """`np.add.outer(x, y)` becomes `x[..., None] + y`, as it does inside NumPy."""
    is_product = node.target in ("numpy.outer", "numpy.linalg.outer")
    target = "numpy.multiply" if is_product else node.target.removesuffix(".outer")
    x, y = (node.arguments.get(name) for name in "01")
    ranks = rank_of(x), rank_of(y)
    if len(node.arguments) != 2 or not has_rule(target) or not all(ranks):
        return
    if is_product and ranks != (1, 1):
        return
    given, ones = tensor_of(x), (1,) * ranks[1]
    type_ = retyped(given, (*given.shape, *ones), (*given.example.shape, *ones))
    with editor.before(node):
        column = editor.add(GET_ITEM, type_, x, (..., *[None] * ranks[1]))
    editor.replace_by(node, target, column, y)


def _sum_squares(editor: Editor, node: Node) -> None:
    """A variance or a norm becomes the steps that NumPy takes for it."""
    given, is_norm = dict(node.arguments), node.target.endswith("norm")
    x, keepdims = given.pop("0", None), given.pop("keepdims", False)
    axis = given.pop("axis") if "axis" in given else None if is_norm else given.pop("1", None)
    if given or not is_real(x) or not rank_of(x) or type(keepdims) is not bool:
        return
    full, result, rank = tensor_of(x), tensor_of(node.outputs[0]), rank_of(x)
    axes = range(rank) if axis is None else axis if type(axis) is tuple else (axis,)
    if not all(type(each) is int for each in axes) or (is_norm and type(axis) is not int):
        return
    row = {each % rank for each in axes}
    with editor.before(node):
        if not is_norm:
            shape, example = (
                [1 if place in row else size for place, size in enumerate(sizes)]
                for sizes in (full.shape, full.example.shape)
            )
            kept = TensorType(
                full.dtype, tuple(shape), Example(tuple(example), full.dtype.itemsize)
            )
            mean = editor.add("numpy.mean", kept, x, axis=axis, keepdims=True)
            x = editor.add("numpy.subtract", full, x, mean)
        squares = editor.add("numpy.square", full, x)
        reduction = "numpy.sum" if is_norm else "numpy.mean"
        total = editor.add(reduction, result, squares, axis=axis, keepdims=keepdims)
        if node.target != "numpy.var":
            total = editor.add("numpy.sqrt", result, total)
    editor.replace(node, total)


def merge_reads(editor: Editor) -> None:
    """Between two writes, let one node serve for equal views and masks of written arrays.

    A stencil then has fewer operands, and `x[x > 0] = f(x[x > 0])` has one mask.
    """
    aliases = editor.aliases

    def merge(block: Block) -> None:
        seen: dict[Hashable, Node] = {}
        for node in block:
            for inner in node.blocks:
                merge(inner)
            if node.blocks or has_effects(node) or aliases.writes(node):
                seen.clear()
            elif (
                may_merge(node) and (first := seen.setdefault(identity_of(node), node)) is not node
            ):
                editor.bypass(node, first.output)

    def may_merge(node: Node) -> bool:
        if not node.target.startswith("numpy.") or len(node.outputs) != 1:
            return False
        type_ = tensor_of(node.output)
        if not type_ or editor.is_exposed(node.output):
            return False
        if node.op.elementwise:
            is_handed_on = any(user.target == SAME_SHAPE for user in node.output.users)
            return type_.dtype == bool and not (is_handed_on or aliases.storages(node.output))
        # An element is a copy, not a view.
        return bool(type_.shape) and node.target == GET_ITEM and is_view(node, node.device or CPU)

    if aliases.written:
        merge(editor.graph.block)
