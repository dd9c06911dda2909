"""The tracer's recorder, for a region: it learns the types of results without computing them.

An example here is one element that is repeated to the full shape, so it takes no memory. Views
are taken of such examples. Other calls are tried on small arrays, whose sizes stand for the real
ones. No answer depends on a size that is found so: in the graph, only dtypes and ranks are fixed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anabranch.devices.structure import find_arrays, map_leaves
from anabranch.engine.frontends.tracing.recorder import Recorder
from anabranch.engine.ir import Graph, Node, Task
from anabranch.engine.ir.operators import Op
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.ir.types import NUMBERS, Example, ScalarType, TensorType, Type, examples_in
from anabranch.engine.jit.guards import is_numeric
from anabranch.engine.jit.specializing import Obstacle
from anabranch.engine.ops.numpy_ops import GET_ITEM, SET_ITEM

_LARGEST_KEPT = 4  # Such sizes mean something to a call such as `cross`.
_SPACING = 5  # Sizes that are closer keep their difference, as those of shifted slices must.


def example_of(value: Any) -> Any:
    """For an array on any device, or a number."""
    if isinstance(value, int | float | complex | np.generic):
        return value
    return _repeated(value.shape, value.dtype)


def _repeated(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return np.ndarray(shape, dtype, np.ones(1, dtype), strides=(0,) * len(shape))


class _NoFrames:
    """In place of the watcher of frames. A region has no Python that could need watching."""

    errstate = None

    def __getattr__(self, name: str) -> Any:
        return lambda *args: None


class RegionRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__(Graph(), _NoFrames())  # type: ignore[arg-type]
        self.origin: SourceLine | None = None
        self.nodes: list[Node] = []

    def input(self, example: Any) -> Any:
        type_: Type
        if isinstance(example, np.ndarray | np.generic):
            shape = example.shape
            type_ = TensorType(
                example.dtype, (None,) * len(shape), Example(shape, example.itemsize)
            )
        else:
            type_ = ScalarType(type(example))
        return self.proxy(self.graph.input(f"x{len(self.graph.inputs)}", type_), example)

    def insert(self, target: str | Task, arguments: dict[str, Any], types: list[Type]) -> Node:
        node = self.graph.insert(target, arguments, types)
        if node.op.check or node.op.on_host:
            raise Obstacle("Python needs the value")
        for type_, _ in (pair for t in types for pair in examples_in(t) or ()):
            if type_.dtype is None or type_.shape is None:
                raise Obstacle("the type of its result depends on the data")
        node.origin = self.origin
        self.nodes.append(node)
        return node

    def compute(self, op: Op, examples: Mapping[str, Any]) -> Any:
        """What is refused here differs between NumPy and a device, or the graph's types."""
        if op.name == SET_ITEM:
            return None
        result = self._infer(op, examples)
        leaves = result if isinstance(result, tuple | list) else [result]
        if op.name.startswith("numpy.") and any(type(leaf) in NUMBERS for leaf in leaves):
            raise Obstacle("it gives one of Python's numbers")
        for array in (leaf for leaf in leaves if type(leaf) is np.ndarray):
            if not (array.ndim and array.flags.writeable and is_numeric(array.dtype)):
                raise Obstacle("its result has no axes, cannot be written or is not of numbers")
        return result

    def _infer(self, op: Op, examples: Mapping[str, Any]) -> Any:
        arrays = find_arrays(dict(examples), (np.ndarray,))
        is_view = op.seconds_per_element == 0 or (op.name == GET_ITEM and len(arrays) == 1)
        if is_view or op.structural or not arrays:
            return super().compute(op, examples)
        small = small_sizes(arrays)
        samples = {id(array): sample_of(array, small) for array in arrays}
        originals = {id(samples[id(array)]): array for array in arrays}
        sizes = {small[n] + more: n + more for more in (-1, 1, 0) for n in small}

        def enlarged(result: Any) -> Any:
            if type(result) is not np.ndarray or id(result) in originals:
                return originals.get(id(result), result)
            if not sizes.keys() >= {*result.shape}:  # As a mask or `concatenate` may make it.
                largest = max(arrays, key=lambda array: array.size)
                growth = largest.size / max(samples[id(largest)].size, 1)
                known = math.prod(sizes.get(n, n) for n in result.shape) / max(result.size, 1)
                more = max(growth / known, 1) ** (1 / sum(n not in sizes for n in result.shape))
                return _repeated(
                    tuple(sizes.get(n, round(n * more)) for n in result.shape), result.dtype
                )
            return _repeated(tuple(sizes[n] for n in result.shape), result.dtype)

        given = map_leaves(dict(examples), lambda item: samples.get(id(item), item))
        return map_leaves(super().compute(op, given), enlarged)


def small_sizes(arrays: Iterable[Any]) -> dict[int, int]:
    """A small size for each of theirs."""
    small = {n: n for n in range(_LARGEST_KEPT + 1)}
    sizes = sorted({*small, *(n for array in arrays for n in array.shape)})
    for last, size in itertools.pairwise(sizes):
        small[size] = small[last] + min(size - last, _SPACING)
    return small


def axis_order(array: Any) -> tuple[int, ...]:
    """Its axes as they lie in memory, the outermost first. One that takes none keeps its place."""
    steps = [abs(step) * (n > 1) for n, step in zip(array.shape, array.strides, strict=True)]
    moved = iter(sorted(range(array.ndim), key=steps.__getitem__, reverse=True))
    return tuple(next(moved) if step else axis for axis, step in enumerate(steps))


def empty_in_order(shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int]) -> Any:
    model = np.empty((2,) * len(shape), np.uint8).transpose(np.argsort(order))
    return np.empty_like(model, dtype, shape=shape)


def sample_of(array: Any, sizes: Mapping[int, int]) -> Any:
    """Integers suit as indices, masks select everything, and a matrix has an inverse."""
    shape = tuple(sizes[n] for n in array.shape)
    sample = empty_in_order(shape, array.dtype, axis_order(array))
    sample[...] = array.dtype.kind not in "iu"
    if array.dtype.kind in "fc" and len(shape) > 1:
        sample += np.eye(*shape[-2:], dtype=array.dtype)
    return sample
