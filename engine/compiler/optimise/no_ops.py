"""On the host, dropping an export's checks, casts and reshapes that its types show to do nothing.

Each would end a fused loop or a run of fused rows.
"""

from __future__ import annotations

from typing import Any

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import (
    Editor,
    arguments_of,
    is_elementwise,
    is_foreign,
    retyped,
)
from anabranch.engine.compiler.optimise.layers import TO_COPY
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import aten, atens, tensor_of
from anabranch.engine.passes import drop_dead_nodes, merge_duplicates

RESHAPES = atens("view reshape _unsafe_view")
_CASTS = atens("to.dtype to.dtype_layout to.device type_as")
_ASSERTION = aten("_assert_tensor_metadata")
_MAY_DO_NOTHING = {*RESHAPES, *_CASTS, _ASSERTION, aten("alias")}
_PRODUCTS = atens("mm _int_mm")
_MAX_STEPS = 12  # Between a reshape to a matrix and the one back.


def drop_no_ops(editor: Editor) -> None:
    """A cast that does change the dtype becomes `_to_copy`, which is known to be no view."""
    nodes = list(editor.graph.block.walk())
    if any(map(is_foreign, nodes)):  # Its results need not have the types that were recorded.
        return
    for node in nodes:
        if node.target not in _MAY_DO_NOTHING or node.device not in (CPU, None):
            continue
        x, *settings = arguments_of(node).values()
        if not (source := tensor_of(x)):
            continue
        if node.target == _ASSERTION:
            size, _, dtype, *_ = settings
            if size is None and (dtype is None or dtype == source.dtype):
                node.erase()
        elif result := tensor_of(node.output):
            if _returns_operand(editor, node, source, result):
                editor.bypass(node, x)
            elif node.target in _CASTS and source.dtype != result.dtype:
                layout = node.arguments.get("memory_format")
                editor.replace_by(node, TO_COPY, self=x, dtype=result.dtype, memory_format=layout)


def _returns_operand(editor: Editor, node: Node, source: Any, result: Any) -> bool:
    if node.target in RESHAPES:
        is_same = source.shape == result.shape and None not in source.shape
        return is_same and not editor.is_exposed(node.output)
    if node.target in _CASTS:
        has_options = node.arguments.get("copy") or node.arguments.get("memory_format")
        return source.dtype == result.dtype and not has_options
    return True


def forward_copies(editor: Editor) -> None:
    """Arithmetic on a buffer that was just filled reads the source instead.

    A decoder copies its position into a counter for each layer, which then all compute the same.
    """
    for node in editor.graph.find_nodes(aten("copy_")):
        source, type_ = node.arguments["src"], tensor_of(node.output)
        is_number = type_ and not type_.shape and tensor_of(source) == type_
        if node.device is not CPU or not is_number or editor.aliases.storages(source):
            continue
        for user, position in node.output.uses:
            if is_elementwise(user) and not editor.is_written_between(node.output, node, user):
                user.set_input(position, source)
                editor.has_changed = True
    if editor.has_changed:
        merge_duplicates(editor.graph)


def unflatten_layers(editor: Editor) -> None:
    """What lies between a reshape to a matrix and the one back keeps the input's axes instead."""
    if not editor.may_change_layouts:
        return
    for node in list(editor.graph.block.walk()):
        if node.target not in RESHAPES or node.device is not CPU:
            continue
        flat, result = node.arguments["self"], tensor_of(node.output)
        if not (result and len(result.shape) > 2 and None not in result.shape):
            continue
        steps: list[Node] = []
        if _width(flat) != result.shape[-1] or not _gather(editor, node, flat, steps):
            continue
        # Without a product, the result might no longer be an array of its own in C order.
        is_seen = editor.is_exposed(node.output) or not editor.is_pure(node)
        if not is_seen or any(step.target in _PRODUCTS for step in steps):
            editor.bypass(node, _unflattened(editor, flat, result))
    if editor.has_changed:
        drop_dead_nodes(editor.graph)


def _width(value: Value) -> Any:
    type_ = tensor_of(value)
    return type_.shape[1] if type_ and len(type_.shape) == 2 else None


def _with_rows(node: Node) -> dict[str, Value]:
    """The arguments that have a row for each of the result's."""
    if node.target in _PRODUCTS:
        return {"self": node.arguments["self"]}
    pairs = zip(node.operand_names, node.operands, strict=True)
    return {name: x for name, x in pairs if not (tensor_of(x) and len(tensor_of(x).shape) < 2)}


def _gather(editor: Editor, last: Node, value: Value, steps: list[Node]) -> bool:
    """Whether `value` comes row by row from reshapes of arrays with the leading axes of `last`."""
    node, width = value.producer, _width(value)
    if width is None or node.block is not last.block or node.device is not CPU:
        return False
    if node.target in RESHAPES:
        source, head = tensor_of(node.arguments["self"]), tensor_of(last.output).shape[:-1]
        return bool(source and source.shape == (*head, width) and editor.is_steady(node, last))
    is_by_row = node.target in _PRODUCTS or node.target == TO_COPY or is_elementwise(node)
    if not is_by_row or len(value.use_set) != 1 or len(steps) >= _MAX_STEPS:
        return False
    steps.append(node)
    operands = _with_rows(node).values() if editor.is_steady(node, last) else ()
    return bool(operands) and all(_gather(editor, last, x, steps) for x in operands)


def _unflattened(editor: Editor, value: Value, like: Any) -> Value:
    node, flat = value.producer, tensor_of(value)
    if node.target in RESHAPES:
        return node.arguments["self"]  # type: ignore[no-any-return]
    rows = {name: _unflattened(editor, x, like) for name, x in _with_rows(node).items()}
    target, arguments = node.target, node.arguments | rows
    if target == aten("mm"):
        target, arguments["other"] = aten("matmul"), arguments.pop("mat2")
    shape = (*like.shape[:-1], flat.shape[-1])
    type_ = retyped(flat, shape, (*like.example.shape[:-1], flat.example.shape[-1]))
    with editor.before(node):
        result = editor.add(target, type_, **arguments)
    editor.stand_in(result, value)
    return result
