"""Which requests may share a batch, and how their inputs are joined and padded."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import sys
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anabranch.devices import CPU, current_stream, device_of
from anabranch.engine.compiler.input_checks import label
from anabranch.engine.errors import GraphError, InputError
from anabranch.engine.ir import Graph
from anabranch.engine.ir.sizes import Size, Symbol, symbols_in
from anabranch.engine.ir.types import DictType, TensorType, Type
from anabranch.engine.passes.ownership import Path
from anabranch.engine.programs.interface import Interface
from anabranch.engine.serving.batch_lengths import Lengths
from anabranch.engine.serving.batch_symbols import goes_with_the_rows
from anabranch.engine.serving.batch_trees import (
    flatten,
    is_joinable,
    is_tensor,
    leaf_types,
    rebuild,
)

Axis: TypeAlias = tuple[Path, int]
ROWS: Axis = ((), 0)  # Stands for axis 0 of every input that is joined.

_COMPARED_BYTES = 4096  # A larger array that requests share must be the same object.


class Rows(NamedTuple):
    """The checked inputs of a request, or of a batch."""

    values: dict[str, Any]
    joined: dict[Path, Any]
    sizes: dict[Axis, int]
    group: Hashable  # Requests of one group may share a batch.
    lengths: Lengths = ()
    runs_alone: bool = False


def tensors_in(type_: Type) -> dict[Path, TensorType]:
    return {path: leaf for path, leaf in leaf_types(type_) if isinstance(leaf, TensorType)}


def on_its_device(array: Any) -> contextlib.AbstractContextManager[Any]:
    device = device_of(array)
    return current_stream(device) if device else contextlib.nullcontext()


class Joiner:
    """Arrays that have the batch axis are joined. All else must be equal within a batch."""

    def __init__(self, interface: Interface, pad: Mapping[str, Any], pads_left: bool) -> None:
        self.pads_left = pads_left
        self._signature, self._names = interface.signature, list(interface.inputs)
        inputs = DictType(tuple(interface.inputs.items()))
        self._types = tensors_in(inputs)
        self._shared = _without_the_batch_axis(self._types, tensors_in(interface.output))
        self._inferred = _with_a_symbol_of_their_own(self._types, self._shared, interface.outline)
        self._shared -= self._inferred
        batched = [
            path
            for path, type_ in leaf_types(inputs)
            if type_.may_hold_arrays() and path not in self._shared
        ]
        if not batched:
            raise GraphError(
                f"cannot batch a program none of whose inputs may vary along axis 0: {inputs}. "
                "Trace or export it with that axis dynamic"
            )
        self.pad = dict(pad)
        for name, fill in self.pad.items():
            self._check_fill(name, fill, batched)

        self.declared: dict[Axis, Size] = {
            (path, axis): size
            for path, type_ in self._types.items()
            for axis, size in enumerate(type_.shape or ())
        }
        leading = (self.declared.get((path, 0)) for path in batched)
        self.batch_symbols = {size for size in leading if isinstance(size, Symbol)}
        for (path, axis), size in self.declared.items():
            if not self.is_rows((path, axis)) and self.batch_symbols.intersection(symbols_in(size)):
                raise GraphError(
                    f"cannot batch: axis {axis} of {label(path)} depends on the number "
                    f"of rows, in {self._types[path]}"
                )

    def _check_fill(self, name: str, fill: Any, batched: list[Path]) -> None:
        if name not in self._names:
            raise InputError(f"pad names {name!r}, but the inputs are {self._names}")
        paths = [path for path in batched if path[0] == name]
        if not paths:
            raise InputError(f"pad names {name!r}, which is no array with the batch axis")
        if not isinstance(fill, numbers.Number | np.generic):
            raise InputError(f"pad must give {name!r} a number to fill with, got {fill!r}")
        for path in paths:
            dtype = self._types[path].dtype if path in self._types else None
            if dtype is not None and not _fits(fill, dtype):
                raise InputError(f"pad gives {name!r} the value {fill!r}, which is no {dtype}")

    def is_rows(self, axis: Axis) -> bool:
        return axis[1] == 0 and axis[0] not in self._shared

    def may_pad(self, axis: Axis) -> bool:
        path, index = axis
        return index > 0 and path[0] in self.pad and path not in self._shared

    def unpadded(self, length: int | None) -> slice:
        """Where a request's own elements lie along an axis of its batch."""
        return slice(-length, None) if self.pads_left and length else slice(length)

    def example_sizes(self) -> dict[Axis, int]:
        """The sizes that the graph was traced or exported with, if it says."""
        shapes = {path: t.example.shape for path, t in self._types.items() if t.example}
        return _sizes(shapes, self._shared) if len(shapes) == len(self._types) else {}

    def inputs_of(self, rows: Rows) -> list[Any]:
        """As the program's `submit_bound` takes them."""
        return list(rows.values.values())

    def _named(self, inputs: Sequence[Any], any_rows: bool) -> dict[str, Any]:
        accepted = self._signature.accept(inputs, self.batch_symbols if any_rows else ())
        return dict(zip(self._names, accepted.values, strict=True))

    def _with_rows(self, arrays: Mapping[Path, Any]) -> dict[Path, Any]:
        joined = {path: array for path, array in arrays.items() if path not in self._shared}
        if not self._inferred:
            return joined
        rows = {array.shape[0] for path, array in joined.items() if path not in self._inferred}
        return {path: array for path, array in joined.items() if array.shape[0] in rows}

    def accept(self, inputs: Sequence[Any], pads: bool, any_rows: bool) -> Rows:
        """Check one request's inputs. Without `pads`, its group is that of its exact shapes.

        With `any_rows` it may have more rows than the program takes, since it will be split.
        """
        values = self._named(inputs, any_rows)
        leaves, containers = flatten(values)
        arrays = {path: leaf for path, leaf in leaves.items() if is_joinable(leaf) and leaf.ndim}
        joined = self._with_rows(arrays)
        if len({array.shape[0] for array in joined.values()}) != 1:
            found = ", ".join(f"{label(p)} has {a.shape[0]}" for p, a in joined.items())
            raise InputError(
                "a request's arrays must have the same number of rows, along axis 0: "
                + (found or "it has no array with that axis")
            )
        shared = arrays.keys() - joined
        sizes = _sizes({path: array.shape for path, array in arrays.items()}, shared)
        free = {
            axis: size
            for axis, size in sizes.items()
            if pads and self.may_pad(axis) and axis[0] in joined
        }
        group = (
            pads,
            *containers,
            *(
                (path, leaf.dtype, leaf.ndim, home_of(leaf))
                if path in joined
                else (path, _identity(leaf))
                for path, leaf in leaves.items()
            ),
            *(size for axis, size in sizes.items() if axis != ROWS and axis not in free),
            # Padding must not make two lengths agree that did not, or a broadcast would be lost.
            *(
                (free[one] > free[other]) - (free[one] < free[other])
                for one, other in itertools.combinations(free, 2)
                if self._may_have_to_agree(one, other)
            ),
        )
        lengths = tuple([a.shape[1:] for path, a in joined.items() if (path, 1) in free])
        return Rows(values, joined, sizes, group, lengths, not self._inferred.isdisjoint(shared))

    def _may_have_to_agree(self, *axes: Axis) -> bool:
        if axes[0][0] == axes[1][0] or any(type(self.declared.get(a)) is int for a in axes):
            return False
        examples = (
            example.shape[index]
            for path, index in axes
            if path in self._types and (example := self._types[path].example)
        )
        return len(set(examples)) < 2

    def join(self, requests: Sequence[Rows]) -> Rows:
        """The batch of requests of one group, as new arrays, made on the current streams."""
        first = requests[0]
        sizes = {axis: max(rows.sizes[axis] for rows in requests) for axis in first.sizes}
        sizes[ROWS] = sum(rows.sizes[ROWS] for rows in requests)
        joined = {}
        for path, array in first.joined.items():
            shape = (sizes[ROWS], *(sizes[path, axis] for axis in range(1, array.ndim)))
            with on_its_device(array):
                parts = [rows.joined[path] for rows in requests]
                joined[path] = self._stack(parts, shape, self.pad.get(path[0]))
        return Rows(rebuild(first.values, joined), joined, sizes, first.group)

    def _stack(self, parts: list[Any], shape: tuple[int, ...], fill: Any) -> Any:
        first = parts[0]
        if all(part.shape[1:] == shape[1:] for part in parts):
            return concatenate(parts)
        if is_tensor(first):
            batch = first.new_full(shape, fill)
        else:
            batch = (device_of(first) or CPU).xp.full(shape, fill, first.dtype)
        start = 0
        for part in parts:
            batch[slice(start, start + part.shape[0]), *map(self.unpadded, part.shape[1:])] = part
            start += part.shape[0]
        return batch


def home_of(array: Any) -> object:
    return array.device if is_tensor(array) else device_of(array)


def concatenate(parts: list[Any]) -> Any:
    xp = sys.modules["torch"] if is_tensor(parts[0]) else (device_of(parts[0]) or CPU).xp
    return xp.concatenate(parts)


def _sizes(shapes: Mapping[Path, tuple[int, ...]], shared: Container[Path]) -> dict[Axis, int]:
    return {
        (path, axis) if axis or path in shared else ROWS: size
        for path, shape in shapes.items()
        for axis, size in enumerate(shape)
    }


def _with_a_symbol_of_their_own(
    inputs: Mapping[Path, TensorType], shared: set[Path], graph: Graph | None
) -> set[Path]:
    """Those of `shared` that have the rows after all."""
    leading = {
        p: (t.shape[0], t.example.shape[0]) for p, t in inputs.items() if t.shape and t.example
    }
    rows = dict(sizes for path, sizes in leading.items() if path not in shared)
    return {
        path
        for path, (size, example) in leading.items()
        if path in shared and isinstance(size, Symbol) and example in rows.values()
        if graph and goes_with_the_rows(graph, size, rows)
    }


def _without_the_batch_axis(
    inputs: Mapping[Path, TensorType], outputs: Mapping[Path, TensorType]
) -> set[Path]:
    """Inputs such as a table or a weight, whose axis 0 is not the one that the outputs have."""
    leading = {p: t.shape[0] if t.shape else 0 for p, t in inputs.items() if t.shape is not None}
    fixed = {path for path, size in leading.items() if type(size) is int}
    varying = leading.keys() - fixed
    # An export gives axes that go together one symbol. A trace gives each its own.
    answered = {type_.shape[0] if type_.shape else None for type_ in outputs.values()}
    others = {path for path in varying if leading[path] not in answered}
    if len(answered) > 1 or None in answered:
        rows = next((t.example.shape[:1] for t in outputs.values() if t.example), None)
        others = {p for p in varying if rows and (e := inputs[p].example) and e.shape[:1] != rows}
    # If no input is left, it is the outputs that lack the axis, and they are named later.
    return fixed if others == varying else fixed | others


def _fits(fill: Any, dtype: np.dtype[Any]) -> bool:
    try:
        with np.errstate(all="raise", under="ignore"):
            stored = np.array(fill, dtype)
    except (OverflowError, TypeError, ValueError, FloatingPointError):
        return False
    return dtype.kind not in "biu" or bool(stored == fill)


def _identity(item: Any) -> object:
    """Equal for two items only if the program cannot tell them apart."""
    if isinstance(item, float | complex):
        return type(item), repr(item)  # Which tells 0.0 from -0.0, and makes NaN equal itself.
    if isinstance(item, int | str | bytes):
        return type(item), item
    is_host_array = type(item) is np.ndarray or isinstance(item, np.generic)
    if is_host_array and item.nbytes <= _COMPARED_BYTES:
        return type(item), item.dtype, item.shape, item.tobytes()
    return id(item)
