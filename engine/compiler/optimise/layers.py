"""Reading a linear layer's constants as they are stored, behind casts and dequantisation."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import (
    Editor,
    arguments_of,
    is_float,
    is_real,
    retyped,
    with_dtype,
    with_width,
)
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import aten, tensor_of
from anabranch.engine.kernels.formulas import computed_as, is_narrow
from anabranch.engine.ops.aten.quantized import DECOMPOSED, TORCHAO
from anabranch.engine.ops.aten.rules import FLOAT32

TO_COPY = aten("_to_copy")
_BY_CHANNEL = f"{DECOMPOSED}dequantize_per_channel.default"
_BY_BLOCK = f"{TORCHAO}dequantize_affine.default"
_QUANTIZE = f"{TORCHAO}quantize_affine.default"
_MAX_STEPS = 4  # From a constant to a layer's weight.


class Layer(NamedTuple):
    """`x @ weight.T * scale + bias`. Only int8 has a scale. Both vectors are widened."""

    node: Node
    last: Node  # The one that gives its result.
    x: Value
    weight: Any
    scale: Any
    bias: Any


def read_layer(
    editor: Editor, node: Node, x: Any, weight: Any, bias: Any, is_transposed: bool = False
) -> Layer | None:
    """None unless the product has floats and constant weights. Only the host takes narrow ones."""
    is_on_host = node.device is CPU
    stored, scale = _stored(editor, weight, _MAX_STEPS * is_on_host)
    if stored is None or not stored.size or not (is_float(x) if is_on_host else is_real(x)):
        return None
    if is_transposed:
        stored, scale = stored.T, None if scale is None else scale.T
    type_, dtype = tensor_of(x), tensor_of(x).dtype
    given = stored if weight.producer.op.structural else tensor_of(weight)
    if not (tensor_of(node.output) and dtype == given.dtype == tensor_of(node.output).dtype):
        return None
    if type_.example.shape[-1:] != stored.shape[1:]:
        return None
    if len(type_.shape) < 2 and stored.itemsize >= 4:  # BLAS does as well with a lone vector.
        return None
    if computed_as(stored.dtype) != computed_as(dtype):
        return None
    if scale is not None:
        if scale.shape not in ((1, 1), (len(stored), 1)):
            return None
        scale = np.resize(scale.astype(FLOAT32), len(stored))
    if bias is not None and (bias := _vector(editor, bias, dtype, len(stored))) is None:
        return None
    last = node
    # As torchao spells it, the scale and the bias follow the product.
    if stored.dtype == np.int8 and scale is None and bias is None:
        last, scale = _followed_by(editor, last, "mul.Tensor", len(stored))
        last, bias = _followed_by(editor, last, "add.Tensor", len(stored))
    return Layer(node, last, x, stored, scale, bias)


def _vector(editor: Editor, item: Any, dtype: np.dtype[Any], width: int) -> Any:
    array = editor.constant(item)
    fits = array is not None and (array.dtype, array.shape) == (dtype, (width,))
    return array.astype(computed_as(dtype), copy=False) if fits else None


def _followed_by(editor: Editor, node: Node, overload: str, width: int) -> tuple[Node, Any]:
    """The sole reader and its vector, if it is this operator. Otherwise `node` and None."""
    user, *others = node.output.users or [node]
    if others or user.target != aten(overload) or user.block is not node.block:
        return node, None
    given = arguments_of(user)
    vector = _vector(editor, given["other"], tensor_of(node.output).dtype, width)
    is_plain = given.get("alpha", 1) == 1 and editor.is_pure(user) and user.device is CPU
    return (user, vector) if is_plain and vector is not None else (node, None)


def _stored(editor: Editor, item: Any, steps: int) -> tuple[Any, Any]:
    """The constant matrix behind a value or None, and any scale, as a matrix that broadcasts."""
    if (array := editor.constant(item)) is not None:
        return array if array.ndim == 2 else None, None
    if not (
        steps and tensor_of(item) and (node := item.producer).operands and editor.is_pure(node)
    ):
        return None, None
    given = arguments_of(node)
    array, scale = _stored(editor, next(iter(given.values())), steps - 1)
    if array is None:
        return None, None
    if node.target == aten("t") or (node.target == aten("permute") and given["dims"] == [1, 0]):
        return array.T, None if scale is None else scale.T
    dtype = tensor_of(item).dtype
    if node.target == TO_COPY:
        is_exact = dtype == FLOAT32 or (is_narrow(dtype) and array.dtype == np.int8)
        if is_exact and (is_narrow(array.dtype) or array.dtype == np.int8):
            return array, scale
    elif array.dtype == np.int8 and scale is None:
        scale = _symmetric_scale(editor, node, array.shape)
        return None if scale is None else array, scale
    return None, None


def _symmetric_scale(editor: Editor, node: Node, shape: tuple[int, ...]) -> Any:
    """If the node dequantises a matrix, with constant scales and no zero point."""
    given = arguments_of(node)
    if node.target == _BY_CHANNEL:
        counts = [n if dim == given["axis"] % 2 else 1 for dim, n in enumerate(shape)]
    elif node.target == _BY_BLOCK:
        blocks = zip(shape, given["block_size"], strict=False)
        counts = [1 if size == n else n if size == 1 else 0 for n, size in blocks]
    elif node.target.startswith(f"{DECOMPOSED}dequantize_per_tensor."):
        counts = [1, 1]
    else:
        return None
    scale, zero = (
        editor.constant(item) if isinstance(item, Value) else np.asarray(item or 0)
        for name, item in given.items()
        if name.startswith(("scale", "zero_point"))
    )
    if scale is None or zero is None or zero.any() or len(counts) != 2:
        return None
    return scale.reshape(counts) if scale.size == counts[0] * counts[1] > 0 else None


def transposed(editor: Editor, matrix: Value) -> Any:
    if (array := editor.constant(matrix)) is not None:
        return array.T
    type_ = tensor_of(matrix)
    type_ = retyped(type_, type_.shape[::-1], type_.example.shape[::-1])
    return editor.add(aten("t"), type_, self=matrix)


def add_cast(editor: Editor, x: Value, dtype: Any, reader: Node) -> Value:
    """Layers that read one input share its cast."""
    if tensor_of(x).dtype == dtype:
        return x
    key = x, dtype, reader.block
    if key not in editor.casts or not editor.casts[key].producer.is_before(reader):
        type_ = with_dtype(tensor_of(x), dtype)
        editor.casts[key] = editor.add(TO_COPY, type_, self=x, dtype=dtype)
    return editor.casts[key]


def quantized_as_floats(editor: Editor, x: Value, reader: Node) -> Value:
    """The int8 `x` in float32. Where it is quantised row by row, in operators that can fuse."""
    node, key = x.producer, (x, FLOAT32, reader.block)
    if key in editor.casts or node.target != _QUANTIZE or not editor.is_steady(node, reader):
        return add_cast(editor, x, FLOAT32, reader)
    source, _, scale, zero, _, low, high = arguments_of(node).values()
    full = with_dtype(tensor_of(x), FLOAT32)
    column = with_width(full, 1)
    is_by_row = tensor_of(scale) == column and getattr(tensor_of(zero), "shape", 0) == column.shape
    if not (is_by_row and tensor_of(source) == full and type(low) is type(high) is int):
        return add_cast(editor, x, FLOAT32, reader)
    inverse = editor.add(aten("reciprocal"), column, self=scale)
    x = editor.add(aten("mul.Tensor"), full, self=source, other=inverse)
    x = editor.add(aten("round"), full, self=x)
    x = editor.add(aten("add.Tensor"), full, self=x, other=add_cast(editor, zero, FLOAT32, reader))
    editor.casts[key] = editor.add(aten("clamp"), full, self=x, min=low, max=high)
    return editor.casts[key]
