"""Attention that reads its operands where the projections left them, and what feeds it."""

from __future__ import annotations

from typing import Any

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.decomposed import rotary_operands
from anabranch.engine.compiler.optimise.editing import Editor, arguments_of, is_float, is_large
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import aten, atens, tensor_of
from anabranch.engine.kernels.attention import Attention, DeviceAttention
from anabranch.engine.kernels.operators import ATTENTION, CACHE_WRITE, ROTARY
from anabranch.engine.kernels.rotary import Rotary

_COPIES = atens("contiguous clone")
_CACHE_UPDATES = atens("index_copy index_put")  # As `run_decompositions()` spells a write.


def block_attention(editor: Editor) -> None:
    """It takes the node's place, so its operands may be written before and after, as a cache is."""
    for node in list(editor.graph.find_nodes(aten("scaled_dot_product_attention"))):
        query, key, value, mask, dropout, *settings = arguments_of(node).values()
        if dropout != 0 or not editor.may_change_layouts or editor.aliases.storages(node.output):
            continue
        if kernel := _kernel(editor, node, (query, key, value)):
            operands = [_uncopied(editor, x) for x in (query, key, value)]
            editor.replace_by(node, ATTENTION, kernel, *operands, mask, *settings)


def _kernel(editor: Editor, node: Node, operands: tuple[Any, ...]) -> Any:
    if not all(tensor_of(x) and len(tensor_of(x).shape) == 4 for x in operands):
        return None
    reads_cache = all(
        editor.aliases.storages(x) or x.producer.target in _CACHE_UPDATES for x in operands[1:]
    )
    if not (reads_cache or is_large(node)):
        return None
    heads_last = not editor.is_exposed(node.output)
    if node.device and node.device.kind == "cuda":
        return DeviceAttention(node.device, heads_last)
    if node.device is CPU and all(map(is_float, operands)):
        return Attention(editor.use_numba, heads_last, reads_cache)
    return None


def fuse_rotary(editor: Editor) -> None:
    for node in editor.graph.find_nodes(aten("add.Tensor")) if editor.may_change_layouts else ():
        is_hidden = (
            node.device is CPU and editor.is_pure(node) and not editor.is_exposed(node.output)
        )
        if is_hidden and (operands := rotary_operands(editor, node)):
            editor.replace_by(node, ROTARY, Rotary(editor.use_numba), *operands)


def spell_cache_writes(editor: Editor) -> None:
    """It comes last, since the aliases do not know the new nodes."""
    for node in editor.graph.find_nodes(aten("index_copy_")):
        cache, dim, index, source = arguments_of(node).values()
        types = [tensor_of(x) for x in (cache, index, source)]
        if node.device is not CPU or not (is_large(node) and all(types)):
            continue
        is_plain = type(dim) is int and 0 <= dim < len(types[0].shape)
        if is_plain and types[1].dtype.kind == "i" and types[0].dtype == types[2].dtype:
            editor.replace_by(node, CACHE_WRITE, cache, dim, index, source)


def _uncopied(editor: Editor, value: Value) -> Any:
    source = value.producer
    return (
        source.arguments["self"] if source.target in _COPIES and editor.is_pure(source) else value
    )
