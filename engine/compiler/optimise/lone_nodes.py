"""One launch on CUDA for an ATen node that no rewrite has reached.

Its types may be unknown, or it may write in place, or rewrites may be off. So its formula is made
in a run, for the operands that come.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from anabranch.engine.compiler.optimise.editing import arguments_of, operands_of, sole_result
from anabranch.engine.compiler.optimise.fusion import takes_launches
from anabranch.engine.compiler.optimise.norms import NORMS, axes_of
from anabranch.engine.compiler.optimise.writes import pure_overload
from anabranch.engine.ir import Graph, Node, Value
from anabranch.engine.ir.matching import tensor_of
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.types import ScalarType, TensorType
from anabranch.engine.kernels.cuda.launching import DeviceKernel
from anabranch.engine.kernels.geometry import PLANS_KEPT, layouts_of
from anabranch.engine.kernels.lowering import formula_of, has_rule
from anabranch.engine.ops.aten.rules import BOOL, FLOAT32


def in_one_launch(node: Node, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, which is the node's own, or a function that calls it where no formula serves."""
    if not (node.device and node.device.kind == "cuda" and node.target.startswith("torch.")):
        return kernel
    target = pure_overload(node.target) or node.target
    if not (has_rule(target) and (target in NORMS or REGISTRY[target].elementwise)):
        return kernel
    has_statistics = "native_" in target
    if has_statistics != (len(node.outputs) > 1) or not (node.outputs and sole_result(node)):
        return kernel
    args, _ = node.op.arrange(node.arguments)
    places = [place for place, item in enumerate(args) if isinstance(item, Value)]
    if places[:1] != [0]:
        return kernel
    xp, is_in_place, unread = node.device.xp, target != node.target, (None,) * len(node.outputs[1:])
    make = partial(_generated, node.device, target, is_in_place, args)
    types = [tensor_of(args[place]) for place in places]
    if all(types) and not make([(type_.dtype, type_.example.shape) for type_ in types]):
        return kernel
    generated_for = lru_cache(PLANS_KEPT)(make)

    def run(*given: Any, **options: Any) -> Any:
        operands, written = [given[place] for place in places], given[0] if is_in_place else None
        result = None
        if generated := generated_for(layouts_of(operands, xp.ndarray)):
            # A thread must not read what another has written.
            is_shared = is_in_place and any(_overlaps(xp, written, x) for x in operands)
            out = None if is_shared else options.get("out", written)
            (result,) = generated.run(operands, out) or [None]
        if result is None:
            return kernel(*given, **options)
        if written is None or result is written:
            return (result, *unread) if unread else result
        written[...] = result
        return written

    return run


def _overlaps(xp: Any, array: Any, other: Any) -> bool:
    return other is not array and type(other) is xp.ndarray and xp.may_share_memory(array, other)


def _generated(
    device: Any, target: str, is_in_place: bool, args: Sequence[Any], layouts: Sequence[Any]
) -> DeviceKernel | None:
    """For a node like this one, whose inputs have these dtypes and shapes."""
    is_known = all(type(layout) is tuple or layout in (int, float) for layout in layouts)
    if not is_known or type(layouts[0]) is not tuple:
        return None
    graph = Graph()
    inputs = [
        graph.input(f"x{n}", TensorType(*kind[:2]) if type(kind) is tuple else ScalarType(kind))
        for n, kind in enumerate(layouts)
    ]
    given = iter(inputs)
    args = [next(given) if isinstance(item, Value) else item for item in args]
    node = graph.insert(target, REGISTRY[target].name_arguments(args, {}))
    node.device, axes = device, None
    if not (type_ := _result_type(node, args)):
        return None
    node.output.type, operands = type_, operands_of([node])
    if is_in_place and not _keeps_to(inputs[0].type, type_, inputs):
        return None
    if operands != inputs or (target in NORMS and not (axes := axes_of(node))):
        return None
    formula = formula_of([node], inputs, has_axes=axes is not None)
    if not (formula and takes_launches(node, formula)):
        return None
    return DeviceKernel(formula, [value.type for value in inputs], device.xp, axes)


def _keeps_to(written: Any, result: TensorType, inputs: Sequence[Value]) -> bool:
    dtypes = {type_.dtype for type_ in map(tensor_of, inputs) if type_}
    return bool(result == written and dtypes <= {written.dtype, BOOL})


def _result_type(node: Node, args: Sequence[Any]) -> TensorType | None:
    """None if the node's own kernel has an error to raise."""
    first, given = tensor_of(args[0]), arguments_of(node)
    if node.target in NORMS:
        asked = FLOAT32 if given.get("half_to_float") else given.get("dtype")
        if isinstance(asked, Value):
            return None
        return TensorType(first.dtype if asked is None else asked, first.shape)

    def sample(item: Any) -> Any:
        if type_ := tensor_of(item):
            return np.ones((1,) * len(type_.shape), type_.dtype)
        return item.type.kind(1) if isinstance(item, Value) else item  # type: ignore[attr-defined]

    try:
        shape = np.broadcast_shapes(*(type_.shape for type_ in map(tensor_of, args) if type_))
        return TensorType(node.op.kernel_for(np)(*map(sample, args)).dtype, shape)
    except Exception:
        return None
