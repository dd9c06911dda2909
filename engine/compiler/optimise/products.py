"""Matrix products with constant weights: one spelling, siblings merged, weights laid out once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import (
    Editor,
    arguments_of,
    is_real,
    operands_of,
    with_width,
)
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import aten, atens, tensor_of
from anabranch.engine.ir.types import TensorType
from anabranch.engine.kernels.lowering import formula_of
from anabranch.engine.kernels.matrices import Matrix
from anabranch.engine.kernels.operators import ROW_MAP
from anabranch.engine.kernels.row_maps import Product
from anabranch.engine.ops.aten.rules import is_half

LINEAR = aten("linear")
_RESHAPES = atens("view reshape _unsafe_view")
_OPERANDS = {
    aten("addmm"): ("mat1", "mat2"),
    aten("matmul"): ("self", "other"),
    aten("mm"): ("self", "mat2"),
    "numpy.matmul": ("0", "1"),
}
_UNSCALED: tuple[dict[str, int], ...] = ({}, {"alpha": 1, "beta": 1})


def spell_as_linear(editor: Editor) -> None:
    """`x @ w` and `addmm` become `linear`, without the reshapes to a matrix and back."""
    for node in editor.candidates(frozenset(_OPERANDS)):
        arguments = arguments_of(node)
        left, right = (arguments.pop(name, None) for name in _OPERANDS[node.target])
        matrix, bias = editor.constant(right), arguments.pop("self", None)
        # On a device only a bias gains: it can be merged with others, or be fused.
        if (
            (node.device is not CPU and bias is None)
            or matrix is None
            or arguments not in _UNSCALED
        ):
            continue
        if _fits(left, matrix.T, editor.constant(bias), bias):
            left, last = _without_reshapes(editor, left, node)
            editor.replace_by(last, LINEAR, input=left, weight=matrix.T, bias=bias)


def _fits(x: Any, weight: Any, bias: Any, given_bias: Any) -> bool:
    """Whether these are a floating-point layer's input, constant weight and constant bias."""
    if weight is None or weight.ndim != 2 or not weight.size or not is_real(x):
        return False
    type_ = tensor_of(x)
    has_bias = bias is not None and (bias.dtype, bias.shape) == (weight.dtype, weight.shape[:1])
    return bool(
        (has_bias or given_bias is None)
        and type_.dtype == weight.dtype
        and len(type_.shape) > 1
        and type_.example.shape[-1] == weight.shape[1]
    )


def _without_reshapes(editor: Editor, rows: Value, product: Node) -> tuple[Value, Node]:
    """The input before it was flattened, and the node that restores its shape, if they match."""
    first, users = rows.producer, product.output.users
    if first.target in _RESHAPES and len(users) == 1 and users[0].target in _RESHAPES:
        source, last = first.arguments["self"], users[0]
        before, after = tensor_of(source), tensor_of(last.output)
        if (
            before
            and after
            and len(before.shape) > 1
            and None not in before.shape
            and before.shape == (*after.shape[:-1], tensor_of(rows).shape[-1])
            and last.block is product.block
            and editor.is_pure(last)
        ):
            return source, last
    return rows, product


def _layer(editor: Editor, node: Node) -> tuple[Any, Any, Any] | None:
    x, weight, bias = arguments_of(node).values()
    layer = x, editor.constant(weight), editor.constant(bias)
    return layer if _fits(*layer, bias) else None


def merge_siblings(editor: Editor) -> None:
    """Layers that read one input, such as query, key and value, become one wider product."""
    families: dict[Any, list[tuple[Node, Any, Any]]] = defaultdict(list)
    for node in editor.candidates(frozenset([LINEAR])) if editor.may_change_layouts else ():
        if (layer := _layer(editor, node)) and not editor.is_exposed(node.output):
            families[layer[0], node.block, node.device].append((node, *layer[1:]))
    for family in families.values():
        if len(family) > 1:
            _merge(editor, *zip(*family, strict=True))


def _merge(editor: Editor, nodes: Sequence[Node], weights: Any, biases: Any) -> None:
    bias = None
    if any(part is not None for part in biases):
        pairs = zip(biases, weights, strict=True)
        bias = np.concatenate([np.zeros(len(w), w.dtype) if b is None else b for b, w in pairs])
    x = nodes[0].arguments["input"]
    type_ = with_width(tensor_of(nodes[0].output), sum(map(len, weights)))
    with editor.before(nodes[0]):
        if nodes[0].device is CPU:
            whole = add_product(editor, x, weights, bias, type_)
        else:
            stacked = _once(editor, "stacked", weights, lambda: np.vstack(weights))
            whole = editor.add(LINEAR, type_, input=x, weight=stacked, bias=bias)
    start = 0
    for node, weight in zip(nodes, weights, strict=True):
        bounds = {"dim": -1, "start": start, "end": start + len(weight)}
        editor.replace_by(node, aten("slice.Tensor"), self=whole, **bounds)
        start += len(weight)


def _once(editor: Editor, kind: str, weights: Sequence[Any], make: Callable[[], Any]) -> Any:
    """The same weights may be read many times, as in an unrolled loop."""
    key = kind, *((w.ctypes.data, w.shape, w.strides, w.dtype) for w in weights)
    if key not in editor.matrices:
        editor.matrices[key] = make(), weights  # While they live, no others get their addresses.
    return editor.matrices[key][0]


def own_weights(editor: Editor) -> None:
    """On the host a layer becomes a product that holds its weights, and a sum that can fuse."""
    for node in editor.candidates(frozenset([LINEAR])):
        if node.device is CPU and (layer := _layer(editor, node)):
            x, weight, bias = layer
            with editor.before(node):
                result = add_product(editor, x, [weight], bias, tensor_of(node.output))
            editor.replace(node, result)


def split_biases(editor: Editor) -> None:
    """On a device a layer's bias joins the fused loop that reads it, which saves a launch."""
    for node in editor.candidates(frozenset([LINEAR])):
        layer, users = _layer(editor, node), node.output.users
        if node.device is CPU or not layer or layer[2] is None or len(users) != 1:
            continue
        # A half would be rounded before the sum.
        if not is_half(layer[2].dtype) and formula_of(users, operands_of(users)):
            given, type_ = arguments_of(node), tensor_of(node.output)
            with editor.before(node):
                product = editor.add(LINEAR, type_, **given | {"bias": None})
                result = add_bias(editor, product, given["bias"], type_)
            editor.replace(node, result)


def add_product(
    editor: Editor, x: Value, weights: Sequence[Any], bias: Any, type_: Any, depth: int = 1
) -> Value:
    rows, parts = math.prod(type_.example.shape[:-1]), [weight.T for weight in weights]
    matrix = _once(
        editor, "host", weights, lambda: Matrix(parts, editor.use_numba, editor.copied_bytes)
    )
    product = editor.add(ROW_MAP, type_, Product(matrix, depth, rows), x)
    return add_bias(editor, product, bias, type_)


def add_bias(editor: Editor, x: Value, bias: Any, type_: TensorType) -> Value:
    return x if bias is None else editor.add(aten("add.Tensor"), type_, self=x, other=bias)
