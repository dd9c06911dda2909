"""Attention on the host, in blocks, reading its operands where the projections left them."""

from __future__ import annotations

from typing import Any

from anabranch.devices import CPU
from anabranch.engine.ir import Value
from anabranch.engine.tuning.editing import Editor, arguments_of, atens, is_real, tensor_of
from anabranch.engine.tuning.kernels.attention import Attention
from anabranch.engine.tuning.operators import ATTENTION

_COPIES = atens("contiguous clone")


def block_attention(editor: Editor) -> bool:
    changed = False
    for node in editor.candidates(atens("scaled_dot_product_attention")):
        query, key, value, mask, dropout, *settings = arguments_of(node).values()
        if node.device is not CPU or dropout != 0 or not editor.may_change_layouts:
            continue
        if all(is_real(x) and len(tensor_of(x).shape) == 4 for x in (query, key, value)):
            kernel = Attention(editor.resources, heads_last=not editor.is_exposed(node.output))
            operands = [_uncopied(editor, x) for x in (query, key, value)]
            with editor.before(node):
                type_ = tensor_of(node.output)
                result = editor.add(ATTENTION, type_, kernel, *operands, mask, *settings)
            editor.replace(node, result)
            changed = True
    return changed


def _uncopied(editor: Editor, value: Value) -> Any:
    source = value.producer
    return (
        source.arguments["self"] if source.target in _COPIES and editor.is_pure(source) else value
    )
