"""Estimates of a node's time on one core. They decide what overlaps, never what is computed."""

from __future__ import annotations

import math
from dataclasses import dataclass

from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.types import TensorType, examples_in

CALL_SECONDS = 5e-7
SECONDS_PER_MULTIPLY_ADD = 2e-11
GAIN_BESIDE_BLAS = 0.25  # BLAS spreads a product over the cores anyway, so overlap saves less.


def example_shape(value: object) -> tuple[int, ...] | None:
    if isinstance(value, Value) and isinstance(value.type, TensorType) and value.type.example:
        return value.type.example.shape
    return None


@dataclass(frozen=True, slots=True)
class ProductCost:
    """The cost of a matrix product: its result's size, times the depth of the argument `left`."""

    left: str
    depth_axis: int = -1

    def __call__(self, node: Node) -> float | None:
        operand = example_shape(node.arguments.get(self.left))
        result = example_shape(node.outputs[0])
        if not operand or result is None:
            return None
        return math.prod(result) * operand[self.depth_axis] * SECONDS_PER_MULTIPLY_ADD


def estimate(node: Node) -> tuple[float, bool]:
    """Seconds at the example sizes (infinite if unknown), and whether those sizes may vary."""
    op = node.op
    if node.task or node.blocks:
        return math.inf, False
    if op.structural or op.seconds_per_element == 0:
        return CALL_SECONDS, False
    largest, varies = 0, False
    for value in (*node.operands, *node.outputs):
        tensors = examples_in(value.type)
        if tensors is None:
            return math.inf, False
        for type_, example in tensors:
            largest = max(largest, example.size)
            varies = varies or not type_.is_static
    seconds = op.cost(node) if op.cost else None
    return CALL_SECONDS + (largest * op.seconds_per_element if seconds is None else seconds), varies


def host_seconds(node: Node) -> float:
    """What the host would save by running `node` beside other work."""
    seconds, _ = estimate(node)
    return seconds * GAIN_BESIDE_BLAS if isinstance(node.op.cost, ProductCost) else seconds


def result_cost(node: Node) -> float | None:
    """For look-ups, which take the time of their result and not of their table."""
    shape = example_shape(node.outputs[0])
    return None if shape is None else math.prod(shape) * 1e-9
