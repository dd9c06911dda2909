"""Attention that reads its operands where the projections left them: on the host, in blocks."""

from __future__ import annotations

from typing import Any

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import Editor, arguments_of, is_real
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import atens, tensor_of
from anabranch.engine.kernels.attention import Attention, DeviceAttention
from anabranch.engine.kernels.operators import ATTENTION

_COPIES = atens("contiguous clone")


def block_attention(editor: Editor) -> None:
    for node in editor.candidates(atens("scaled_dot_product_attention")):
        query, key, value, mask, dropout, *settings = arguments_of(node).values()
        if dropout != 0 or not editor.may_change_layouts:
            continue
        if kernel := _kernel(editor, node, (query, key, value)):
            operands = [_uncopied(editor, x) for x in (query, key, value)]
            editor.replace_by(node, ATTENTION, kernel, *operands, mask, *settings)


def _kernel(editor: Editor, node: Node, operands: tuple[Any, ...]) -> Any:
    if not all(tensor_of(x) and len(tensor_of(x).shape) == 4 for x in operands):
        return None
    heads_last = not editor.is_exposed(node.output)
    if node.device and node.device.kind == "cuda":
        return DeviceAttention(node.device, heads_last)
    if node.device is CPU and all(map(is_real, operands)):
        return Attention(editor.use_numba, heads_last)
    return None


def _uncopied(editor: Editor, value: Value) -> Any:
    source = value.producer
    return (
        source.arguments["self"] if source.target in _COPIES and editor.is_pure(source) else value
    )
