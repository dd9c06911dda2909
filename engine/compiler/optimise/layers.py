"""Reading the constants of a linear layer or an embedding as they are stored, behind any casts."""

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
from anabranch.engine.ir.matching import TRANSPOSES, aten, tensor_of
from anabranch.engine.kernels.formulas import computed_as, is_narrow
from anabranch.engine.kernels.groups import Groups
from anabranch.engine.ops.aten.quantized import DECOMPOSED, TORCHAO
from anabranch.engine.ops.aten.rules import FLOAT32

TO_COPY = aten("_to_copy")
_EMBEDDING = aten("embedding")
_BY_CHANNEL = f"{DECOMPOSED}dequantize_per_channel.default"
_BY_GROUP = f"{DECOMPOSED}dequantize_per_channel_group.default"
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
    groups: Groups | None  # Unless one scale for each output is all that the weights need.


def read_layer(
    editor: Editor, node: Node, x: Any, weight: Any, bias: Any, is_transposed: bool = False
) -> Layer | None:
    """None unless the product has floats and constant weights. Only the host takes narrow ones."""
    is_on_host = node.device is CPU
    stored, groups = _stored(editor, weight, _MAX_STEPS * is_on_host)
    if stored is None or not stored.size or not (is_float(x) if is_on_host else is_real(x)):
        return None
    if is_transposed:
        stored, groups = stored.T, groups and groups.transposed()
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
    scale = None
    if groups and groups.scales.shape[1] == 1 and not groups.zeros.any():
        scale, groups = groups.scales.repeat(len(stored) // len(groups.scales)), None
    elif groups and groups.are_small(stored):
        return None
    if bias is not None and (bias := _vector(editor, bias, dtype, len(stored))) is None:
        return None
    last = node
    # As torchao spells it, the scale and the bias follow the product.
    if stored.dtype == np.int8 and scale is None and bias is None:
        last, scale = _followed_by(editor, last, "mul.Tensor", len(stored))
        last, bias = _followed_by(editor, last, "add.Tensor", len(stored))
    return Layer(node, last, x, stored, scale, bias, groups)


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


def _stored(editor: Editor, item: Any, steps: int) -> tuple[Any, Groups | None]:
    """The constant matrix behind a value or None, and how it is dequantised."""
    if (array := editor.constant(item)) is not None:
        return array if array.ndim == 2 else None, None
    if not (
        steps and tensor_of(item) and (node := item.producer).operands and editor.is_pure(node)
    ):
        return None, None
    given = arguments_of(node)
    array, groups = _stored(editor, next(iter(given.values())), steps - 1)
    if array is None:
        return None, None
    if node.target in TRANSPOSES and _swaps_axes(*given.values()):
        return array.T, groups and groups.transposed()
    dtype = tensor_of(item).dtype
    if node.target == TO_COPY:
        is_exact = dtype == FLOAT32 or (is_narrow(dtype) and array.dtype == np.int8)
        # Dequantised weights that were rounded to halves have to stay so for a product in float32.
        is_rounded = groups and is_narrow(tensor_of(given["self"]).dtype)
        if is_exact and not is_rounded and (is_narrow(array.dtype) or array.dtype == np.int8):
            return array, groups
    elif array.dtype == np.int8 and groups is None:
        groups = _groups(editor, node, array.shape)
        return None if groups is None else array, groups
    return None, None


def _swaps_axes(_matrix: Value, *order: Any) -> bool:
    """For the arguments of one of `TRANSPOSES`."""
    if len(order) == 2:
        return all(type(axis) is int for axis in order) and sum(order) in (1, -1, -3)
    return not order or order[0] in ([1, 0], [-1, -2])


def _groups(editor: Editor, node: Node, shape: tuple[int, ...]) -> Groups | None:
    """If the node dequantises a matrix, with constant scales and zero points."""
    given = arguments_of(node)
    if node.target == _BY_CHANNEL:
        block = [1 if dim == given["axis"] % 2 else n for dim, n in enumerate(shape)]
    elif node.target == _BY_GROUP:
        block = [1, given["group_size"]]
    elif node.target == _BY_BLOCK:
        block = given["block_size"]
    elif node.target.startswith(f"{DECOMPOSED}dequantize_per_tensor."):
        block = list(shape)
    else:
        return None
    if not isinstance(block, list) or len(block) != 2:
        return None
    pairs = zip(shape, block, strict=True)
    counts = [n // size if type(size) is int and size > 0 == n % size else 0 for n, size in pairs]
    scales, zeros = (
        editor.constant(item) if isinstance(item, Value) else np.asarray(item or 0)
        for name, item in given.items()
        if name.startswith(("scale", "zero_point"))
    )
    if scales is None or zeros is None or not scales.size == counts[0] * counts[1] > 0:
        return None
    if not zeros.any():
        zeros = np.zeros(counts, np.int8)
    elif zeros.dtype == np.int8 and node.target in (_BY_CHANNEL, _BY_GROUP):
        return None  # These subtract in int8, which wraps around.
    with np.errstate(all="ignore"):
        groups = Groups(scales.astype(FLOAT32), zeros.astype(np.int8))
    # A sum that is scaled by an infinity would not be the NaN that its terms give.
    is_plain = np.array_equal(groups.zeros, zeros) and np.isfinite(groups.scales).all()
    fits = is_plain and zeros.size == scales.size
    return Groups(*(x.reshape(counts) for x in groups)) if fits else None


def look_up_stored_rows(editor: Editor) -> None:
    """An embedding widens or dequantises the rows that it has taken, and not its whole table."""
    for node in list(editor.graph.find_nodes(_EMBEDDING)):
        table, indices, *_ = arguments_of(node).values()
        if node.device is not CPU or not is_float(node.output) or not editor.is_pure(node):
            continue
        stored, groups = _stored(editor, table, _MAX_STEPS)
        type_ = tensor_of(node.output)
        if stored is None or stored.dtype == type_.dtype or computed_as(type_.dtype) != FLOAT32:
            continue
        if groups and groups.are_small(stored):
            continue
        wide = with_dtype(type_, FLOAT32)
        with editor.before(node):
            x = add_cast(editor, _rows_of(editor, stored, indices, wide), FLOAT32, node)
            for name, matrix in zip(("sub", "mul"), reversed(groups or ()), strict=False):
                matrix = matrix.astype(FLOAT32).repeat(len(stored) // len(matrix), 0)
                other = _rows_of(editor, matrix, indices, wide)
                if (count := matrix.shape[1]) > 1:
                    spread = {"self": other, "repeats": stored.shape[1] // count, "dim": -1}
                    other = editor.add(aten("repeat_interleave.self_int"), wide, **spread)
                x = editor.add(aten(f"{name}.Tensor"), wide, self=x, other=other)
            x = add_cast(editor, x, type_.dtype, node)
        editor.replace(node, x)


def _rows_of(editor: Editor, matrix: Any, indices: Value, like: Any) -> Value:
    type_ = with_width(with_dtype(like, matrix.dtype), matrix.shape[1])
    return editor.add(_EMBEDDING, type_, weight=matrix, indices=indices)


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
