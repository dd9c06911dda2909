"""Convolutions: batch norm folded in, and on the host a channels-last layout for the whole graph.

With channels last a convolution is a product whose rows are positions, so that it joins the
same fused rows as a linear layer does. Halves are widened before each step, and rounded after it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import (
    Editor,
    arguments_of,
    is_float,
    is_large,
    is_real,
    retyped,
    sole_result,
    with_dtype,
)
from anabranch.engine.compiler.optimise.layers import TO_COPY, add_cast
from anabranch.engine.compiler.optimise.products import add_bias, add_product
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import aten, atens, tensor_of
from anabranch.engine.ir.nodes import LIST_PACK
from anabranch.engine.kernels.formulas import computed_as
from anabranch.engine.kernels.operators import ROW_MAP, WINDOWS
from anabranch.engine.kernels.row_maps import WindowMaximum, Windows, WindowSum
from anabranch.engine.ops.aten.normalization import FAR_MEAN
from anabranch.engine.ops.aten.rules import on_axis, widened

_CONVOLUTIONS = atens("conv1d conv2d conv3d convolution")
_BATCH_NORMS = atens("batch_norm _native_batch_norm_legit_no_training")
# By the rank of a batch. Given one axis fewer, they take the first for the channels.
_MAX_POOLS = {
    aten(f"max_pool{n}d{form}"): n + 2 for n in (1, 2, 3) for form in ("", "_with_indices")
}
_TRANSPOSES = atens("permute transpose.int")
_PERMUTE = aten("permute")


def _filters(editor: Editor, node: Node) -> tuple[Any, Any] | None:
    """The constant weight and bias of an ordinary floating-point convolution of a batch."""
    if node.target not in _CONVOLUTIONS or not editor.is_pure(node):
        return None
    given = arguments_of(node)
    weight, bias = editor.constant(given["weight"]), editor.constant(given["bias"])
    if weight is None or given.get("transposed") or not is_float(given["input"]):
        return None
    x, has_bias = tensor_of(given["input"]), bias is not None and bias.shape == weight.shape[:1]
    fits = x.dtype == weight.dtype and len(x.shape) == weight.ndim and weight.size
    return (weight, bias) if fits and (has_bias or given["bias"] is None) else None


def fold_batch_norms(editor: Editor) -> None:
    """In eval mode it is a scale and a shift, which go into the convolution before it, if any."""
    for node in editor.candidates(_BATCH_NORMS):
        x, affine = node.arguments["input"], _as_affine(editor, node)
        if affine is None:
            continue
        (centre, scale, shift), type_ = affine, _widened(tensor_of(x))
        rank, source = len(type_.shape), x.producer
        # Filters of halves would have to be rounded again.
        filters = _filters(editor, source) if len(x.use_set) == 1 and is_real(x) else None
        with editor.before(node):
            if filters and source.device is node.device:
                weight, bias = filters
                folded = {
                    "weight": weight * on_axis(scale, 0, rank),
                    "bias": shift + (-centre if bias is None else bias - centre) * scale,
                }
                result = editor.add(source.target, type_, **source.arguments | folded)
            else:
                x, dtype = add_cast(editor, x, type_.dtype, node), tensor_of(x).dtype
                if centre.any():
                    x = add_bias(editor, x, on_axis(-centre, 1, rank), type_)
                scaled = editor.add(
                    aten("mul.Tensor"), type_, self=x, other=on_axis(scale, 1, rank)
                )
                result = add_bias(editor, scaled, on_axis(shift, 1, rank), type_)
                result = add_cast(editor, result, dtype, node)
        editor.replace(node, result)


def _as_affine(editor: Editor, node: Node) -> tuple[Any, Any, Any] | None:
    """The vectors of `(x - centre) * scale + shift`. The centre is zero unless the mean is far."""
    given = arguments_of(node)
    x, eps = given["input"], given["eps"]
    if given.get("training", False) is not False or type(eps) is not float:
        return None
    if not ((is_float(x) if node.device is CPU else is_real(x)) and sole_result(node)):
        return None
    type_, vectors = _widened(tensor_of(x)), []
    for name, absent in {"weight": 1, "bias": 0, "running_mean": None, "running_var": None}.items():
        vector = editor.constant(given[name])
        vector = vector if vector is None or is_real(x) else widened(vector)
        if given[name] is None and absent is not None:
            vector = absent
        elif vector is None or (vector.dtype, vector.shape) != (type_.dtype, type_.shape[1:2]):
            return None
        vectors.append(vector)
    weight, bias, mean, variance = vectors
    with np.errstate(all="ignore"):
        scale = weight / np.sqrt(variance + eps)
        centre = np.where(abs(mean) > FAR_MEAN * np.sqrt(variance + eps), mean, 0)
        shift = bias - np.where(centre, 0, mean) * scale
    # A zero in a filter would turn an infinite scale into NaN.
    return (centre, scale, shift) if np.isfinite(scale).all() else None


def put_channels_last(editor: Editor) -> None:
    if not editor.may_change_layouts:
        return
    layout = _ChannelsLast(editor)
    for node in editor.graph.block.walk():
        if node.target in _CONVOLUTIONS or (layout.converted and node.operands):
            layout.visit(node)


def _permuted(type_: Any, order: list[int]) -> Any:
    shapes = ([shape[axis] for axis in order] for shape in (type_.shape, type_.example.shape))
    return retyped(type_, *shapes)


def _widened(type_: Any) -> Any:
    return with_dtype(type_, computed_as(type_.dtype))


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _settings(given: dict[str, Any], rank: int, *names: str) -> list[list[int]] | None:
    """Each of these arguments as one literal per spatial axis."""
    found = [[item] if type(item) is int else item for item in (given[name] for name in names)]
    if all(isinstance(item, list | tuple) and len(item) in (1, rank) for item in found):
        return [list(item) * (rank // len(item)) for item in found]
    return None


class _ChannelsLast:
    """Each converted value has a channels-last form, and is made from that if anything reads it."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.converted: dict[Value, Value] = {}

    def visit(self, node: Node) -> None:
        editor = self._editor
        if node.device is not CPU or not is_large(node) or not editor.is_pure(node):
            return
        type_ = tensor_of(node.outputs[0])
        rank = len(type_.shape)
        if rank < 3 or not sole_result(node):
            return
        if node.target in _TRANSPOSES:
            self._cancel(node, rank)
            return
        with editor.before(node):
            form = self._convert(node, _permuted(type_, _to_last(rank)))
            if form is None:
                return
            back = editor.add(_PERMUTE, type_, self=form, dims=[0, rank - 1, *range(1, rank - 1)])
            result = editor.add(aten("contiguous"), type_, self=back)
        editor.replace(node, result)
        self.converted[result] = form

    def _cancel(self, node: Node, rank: int) -> None:
        """A graph that itself moves the channels last just reads that form."""
        x, *order = arguments_of(node).values()
        is_swap = rank == 3 and order in ([1, 2], [2, 1], [-1, -2], [-2, -1])
        if x in self.converted and (is_swap or order == [_to_last(rank)]):
            self._editor.bypass(node, self.converted[x])

    def _convert(self, node: Node, type_: Any) -> Value | None:
        given = arguments_of(node)
        is_pool = (
            _MAX_POOLS.get(node.target) == len(type_.shape) and given["self"] in self.converted
        )
        if is_pool or node.target in _CONVOLUTIONS:
            form = (self._max_pool if is_pool else self._convolution)(node, given, _widened(type_))
            return form and add_cast(self._editor, form, type_.dtype, node)
        if node.target == aten("cat"):
            return self._concatenation(given, type_)
        is_by_element = node.target.startswith("torch.ops.aten.") and node.op.elementwise
        is_by_element |= node.target == TO_COPY and given["memory_format"] is None
        if is_by_element and not self.converted.keys().isdisjoint(node.operands):
            return self._elementwise(node, type_)
        return None

    def _converted(self, value: Value) -> Value:
        if value in self.converted:
            return self.converted[value]
        order = _to_last(len(tensor_of(value).shape))
        type_ = _permuted(tensor_of(value), order)
        view = self._editor.add(_PERMUTE, type_, self=value, dims=order)
        return self._editor.add(aten("contiguous"), type_, self=view)

    def _read(self, node: Node, x: Value) -> Value:
        return add_cast(self._editor, self._converted(x), _widened(tensor_of(x)).dtype, node)

    def _windows(self, form: Value, type_: Any, settings: list[list[int]], fill: float) -> Value:
        tail = (*settings[0], tensor_of(form).example.shape[-1])
        windows = retyped(type_, (*type_.shape[:-1], *tail), (*type_.example.shape[:-1], *tail))
        kernel = Windows(fill, *settings)
        return self._editor.add(WINDOWS, windows, kernel, form)

    def _convolution(self, node: Node, given: dict[str, Any], type_: Any) -> Value | None:
        editor, x, rank = self._editor, given["input"], len(type_.shape) - 2
        filters = _filters(editor, node)
        settings = _settings(given, rank, "stride", "padding", "dilation")
        if not (filters and settings):
            return None
        weight, bias = filters
        bias = bias if bias is None else widened(bias)
        outputs, inputs, *kernel = weight.shape
        channels = tensor_of(x).shape[1]
        if given["groups"] == 1 and channels == inputs:
            weights = [np.moveaxis(weight, 1, -1).reshape(outputs, -1)]
            if {*kernel, *settings[0]} == {1} and not any(settings[1]):
                return add_product(editor, self._read(node, x), weights, bias, type_)
            windows = self._windows(self._read(node, x), type_, [kernel, *settings], 0)
            return add_product(editor, windows, weights, bias, type_, depth=rank + 1)
        if given["groups"] == outputs == channels and inputs == 1:
            windows = self._windows(self._read(node, x), type_, [kernel, *settings], 0)
            taps = np.ascontiguousarray(np.moveaxis(weight[:, 0], 0, -1), type_.dtype)
            summed = WindowSum(taps, math.prod(type_.example.shape[:-1]))
            return add_bias(editor, editor.add(ROW_MAP, type_, summed, windows), bias, type_)
        return None

    def _max_pool(self, node: Node, given: dict[str, Any], type_: Any) -> Value | None:
        given["stride"] = given["stride"] or given["kernel_size"]
        rank, channels = len(type_.shape) - 2, type_.shape[-1]
        settings = _settings(given, rank, "kernel_size", "stride", "padding", "dilation")
        if not settings or given["ceil_mode"] is not False or type(channels) is not int:
            return None
        kernel, _, padding, dilation = settings
        if (
            not is_float(given["self"])
            or set(dilation) != {1}
            or any(map(int.__ge__, padding, kernel))
        ):
            return None
        windows = self._windows(self._read(node, given["self"]), type_, settings, -math.inf)
        largest = WindowMaximum((*kernel, channels), math.prod(type_.example.shape[:-1]))
        return self._editor.add(ROW_MAP, type_, largest, windows)

    def _concatenation(self, given: dict[str, Any], type_: Any) -> Value | None:
        pack = getattr(given["tensors"], "producer", None)
        if not pack or pack.target != LIST_PACK or pack.attributes or given["dim"] != 1:
            return None
        if not all(part in self.converted for part in pack.operands):
            return None
        parts = [self.converted[part] for part in pack.operands]
        return self._editor.add(aten("cat"), type_, tensors=parts, dim=-1)

    def _elementwise(self, node: Node, type_: Any) -> Value | None:
        editor, rank = self._editor, len(type_.shape)
        tensors = [value for value in node.operands if value.type.may_hold_arrays()]
        for value in tensors:
            known = tensor_of(value)
            if not known or (len(known.shape) not in (0, rank) and editor.constant(value) is None):
                return None

        def moved(item: Any) -> Any:
            if not isinstance(item, Value) or item not in tensors or not tensor_of(item).shape:
                return item
            if (array := editor.constant(item)) is None:
                return self._converted(item)
            padded = array.reshape((1,) * (rank - array.ndim) + array.shape)
            return padded.transpose(_to_last(rank)).copy()

        arguments = {name: moved(item) for name, item in node.arguments.items()}
        return editor.add(node.target, type_, **arguments)
