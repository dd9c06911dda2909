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
    is_elementwise,
    operands_of,
    with_dtype,
    with_width,
)
from anabranch.engine.compiler.optimise.layers import (
    TO_COPY,
    Layer,
    add_cast,
    quantized_as_floats,
    read_layer,
    transposed,
)
from anabranch.engine.compiler.optimise.no_ops import RESHAPES
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import aten, atens, tensor_of
from anabranch.engine.ir.types import TensorType
from anabranch.engine.kernels.formulas import computed_as
from anabranch.engine.kernels.groups import Groups
from anabranch.engine.kernels.lowering import formula_of
from anabranch.engine.kernels.matrices import Matrix
from anabranch.engine.kernels.operators import ROW_MAP
from anabranch.engine.kernels.row_maps import Product
from anabranch.engine.ops.aten.rules import FLOAT32

LINEAR = aten("linear")
_GATE_STEPS = 3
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
        bias = arguments.pop("self", None)
        # On a device only a bias gains: it can be merged with others, or be fused.
        if (node.device is not CPU and bias is None) or arguments not in _UNSCALED:
            continue
        if read_layer(editor, node, left, right, bias, is_transposed=True):
            left, last = _without_reshapes(editor, left, node)
            with editor.before(node):
                weight = transposed(editor, right)
            editor.replace_by(last, LINEAR, input=left, weight=weight, bias=bias)


def spell_in_floats(editor: Editor) -> None:
    """On the host, a product of int8 that is converted to float32 becomes a layer in float32.

    Its sums are exact up to 2**24, and beyond that the conversion would round them too.
    """
    for node in list(editor.candidates(atens("_int_mm"))):
        (x, right), users = arguments_of(node).values(), node.output.users
        if node.device is not CPU or editor.constant(right) is None or len(users) != 1:
            continue
        is_cast = users[0].target == TO_COPY and editor.is_pure(users[0])
        if is_cast and tensor_of(x) and getattr(users[0].output.type, "dtype", None) == FLOAT32:
            with editor.before(node):
                x = quantized_as_floats(editor, x, node)
                weight = transposed(editor, add_cast(editor, right, FLOAT32, node))
            editor.replace_by(users[0], LINEAR, input=x, weight=weight, bias=None)


def _without_reshapes(editor: Editor, rows: Value, product: Node) -> tuple[Value, Node]:
    """The input before it was flattened, and the node that restores its shape, if they match."""
    first, users = rows.producer, product.output.users
    if first.target in RESHAPES and len(users) == 1 and users[0].target in RESHAPES:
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


def _layer(editor: Editor, node: Node) -> Layer | None:
    return read_layer(editor, node, *arguments_of(node).values())


def merge_siblings(editor: Editor) -> None:
    """Layers that read one input, such as query, key and value, become one wider product."""
    families: dict[Any, list[Layer]] = defaultdict(list)
    for node in editor.candidates(frozenset([LINEAR])) if editor.may_change_layouts else ():
        layer = _layer(editor, node)
        if layer and not layer.groups and not editor.is_exposed(layer.last.output):
            families[layer.x, node.block, node.device, layer.weight.dtype].append(layer)
    for family in families.values():
        if len(family) > 1 and not _is_gate(family):
            _merge(editor, family)


def _is_gate(family: Sequence[Layer]) -> bool:
    """Whether two layers meet again element by element, as in SwiGLU. On the host they then stay
    within one node of fused rows, which the slices of a merged product would cut in two."""
    if len(family) != 2 or family[0].last.device is not CPU:
        return False
    one, other = ({layer.last} for layer in family)
    for reached in (one, other) * _GATE_STEPS:
        reached |= {user for node in reached for user in node.output.users if is_elementwise(user)}
    return not one.isdisjoint(other)


def _joined(vectors: Sequence[Any], weights: Sequence[Any], neutral: int) -> Any:
    if not (given := [vector for vector in vectors if vector is not None]):
        return None
    pairs = zip(vectors, weights, strict=True)
    return np.concatenate(
        [np.full(len(w), neutral, given[0].dtype) if v is None else v for v, w in pairs]
    )


def _merge(editor: Editor, family: Sequence[Layer]) -> None:
    nodes, lasts, _, weights, scales, biases, _ = zip(*family, strict=True)
    scale, bias = _joined(scales, weights, 1), _joined(biases, weights, 0)
    x = nodes[0].arguments["input"]
    type_ = with_width(tensor_of(nodes[0].output), sum(map(len, weights)))
    with editor.before(nodes[0]):
        if nodes[0].device is CPU:
            whole = _add_layer(editor, nodes[0], weights, scale, bias, type_)
        else:
            stacked = _once(editor, "stacked", weights, lambda: np.vstack(weights))
            whole = editor.add(LINEAR, type_, input=x, weight=stacked, bias=bias)
    start = 0
    for last, weight in zip(lasts, weights, strict=True):
        bounds = {"dim": -1, "start": start, "end": start + len(weight)}
        editor.replace_by(last, aten("slice.Tensor"), self=whole, **bounds)
        start += len(weight)


def _once(editor: Editor, kind: Any, weights: Sequence[Any], make: Callable[[], Any]) -> Any:
    """The same weights may be read many times, as in an unrolled loop."""
    key = kind, *((w.ctypes.data, w.shape, w.strides, w.dtype) for w in weights)
    if key not in editor.matrices:
        editor.matrices[key] = make(), weights  # While they live, no others get their addresses.
    return editor.matrices[key][0]


def own_weights(editor: Editor) -> None:
    """On the host a layer becomes a product that holds its weights, and a sum that can fuse."""
    for node in list(editor.candidates(frozenset([LINEAR]))):
        if node.device is CPU and (layer := _layer(editor, node)):
            (_, last, _, weight, scale, bias, groups), type_ = layer, tensor_of(node.output)
            with editor.before(node):
                result = _add_layer(editor, node, [weight], scale, bias, type_, groups)
            editor.replace(last, result)


def _add_layer(
    editor: Editor,
    node: Node,
    weights: Sequence[Any],
    scale: Any,
    bias: Any,
    type_: Any,
    groups: Groups | None = None,
) -> Value:
    """One of halves computes in float32 and rounds once. The casts join the loops beside them."""
    wide = with_dtype(type_, computed_as(type_.dtype))
    x = add_cast(editor, node.arguments["input"], wide.dtype, node)
    result = add_product(editor, x, weights, None, wide, groups=groups)
    if scale is not None:
        result = editor.add(aten("mul.Tensor"), wide, self=result, other=scale)
    return add_cast(editor, add_bias(editor, result, bias, wide), type_.dtype, node)


def split_biases(editor: Editor) -> None:
    """On a device a layer's bias joins the fused loop that reads it, which saves a launch."""
    for node in editor.candidates(frozenset([LINEAR])):
        layer, users = _layer(editor, node), node.output.users
        if node.device is CPU or not layer or layer.bias is None or len(users) != 1:
            continue
        if formula_of(users, operands_of(users)):
            given, type_ = arguments_of(node), tensor_of(node.output)
            with editor.before(node):
                product = editor.add(LINEAR, type_, **given | {"bias": None})
                result = add_bias(editor, product, given["bias"], type_)
            editor.replace(node, result)


def add_product(
    editor: Editor,
    x: Value,
    weights: Sequence[Any],
    bias: Any,
    type_: Any,
    depth: int = 1,
    groups: Groups | None = None,
) -> Value:
    rows, parts = math.prod(type_.example.shape[:-1]), [weight.T for weight in weights]
    kind = "host", *((array.shape, array.tobytes()) for array in groups or ())
    matrix = _once(
        editor, kind, weights, lambda: Matrix(parts, editor.use_numba, editor.copied_bytes, groups)
    )
    product = editor.add(ROW_MAP, type_, Product(matrix, depth, rows), x)
    return add_bias(editor, product, bias, type_)


def add_bias(editor: Editor, x: Value, bias: Any, type_: TensorType) -> Value:
    return x if bias is None else editor.add(aten("add.Tensor"), type_, self=x, other=bias)
