"""Cutting a batch's outputs into each request's answer.

An exported model's types say which input axis each output axis goes with. Traces and tasks do not
say. There each axis starts with every explanation of its size that fits the first run seen: a
constant, or an axis of an input. Later runs strike out those that stop fitting. A request is cut
out of a batch only if what is left agrees on its shape. Otherwise it runs alone, which settles it.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from anabranch.devices.threads import guarded, log
from anabranch.engine.ir.errors import GraphError
from anabranch.engine.ir.sizes import symbols_in
from anabranch.engine.ir.types import LiteralType, TensorType, Type
from anabranch.engine.passes.ownership import Path
from anabranch.engine.serving.batch_inputs import ROWS, Axis, Joiner, Rows, on_its_device
from anabranch.engine.serving.batch_trees import flatten, is_array, label, leaf_types, rebuild

Sizes = Mapping[Axis, int]


def _refuse(path: Path, problem: str) -> NoReturn:
    raise GraphError(f"cannot batch: {label('output' if path else 'the output', path)} {problem}")


class Splitter:
    def __init__(self, output: Type, joiner: Joiner) -> None:
        self.pads = True  # Until an output turns out to depend on the padding in another way.
        self._joiner = joiner
        self._lock = guarded(threading.Lock())
        self._literals: set[Path] = set()
        self._declared: dict[Axis, Axis | None] = {}  # None where every request gets all of it.
        self._explanations: dict[Axis, set[Axis | int]] = {}
        self._shortest: dict[Axis, int] = {}  # Of each input axis, over the runs seen.
        self._longest: dict[Axis, int] = {}

        examples = {}
        types = dict(leaf_types(output))
        for path, type_ in types.items():
            if isinstance(type_, TensorType):
                self._declare(path, type_)
                if type_.example:
                    examples[path] = type_.example.shape
            elif isinstance(type_, LiteralType):
                self._literals.add(path)
            elif not type_._may_hold_arrays():
                _refuse(path, f"has no batch axis: its type is {type_}")
        if len(self._literals) == len(types):
            raise GraphError("cannot batch a program that returns no array")
        if ROWS in (sizes := joiner.example_sizes()):
            self._learn(examples, sizes)

    def _declare(self, path: Path, type_: TensorType) -> None:
        joiner, shape = self._joiner, type_.shape
        if shape is None:
            return
        if not shape or not (shape[0] is None or shape[0] in joiner.batch_symbols):
            _refuse(path, f"has no batch axis: its type is {type_}")
        if shape[0] is not None:
            self._declared[path, 0] = ROWS
        padded = {size: axis for axis, size in joiner.declared.items() if joiner.may_pad(axis)}
        padded_symbols = {symbol for size in padded for symbol in symbols_in(size)}
        input_symbols = {s for size in joiner.declared.values() for s in symbols_in(size)}
        for index, size in enumerate(shape[1:], 1):
            symbols = set(symbols_in(size))
            if symbols & joiner.batch_symbols:
                _refuse(path, f"depends on the number of rows along axis {index}, in {type_}")
            if symbols and size in padded:
                self._declared[path, index] = padded[size]
            elif symbols & padded_symbols:
                self._stop_padding((path, index))
            elif size is not None and symbols <= input_symbols:
                self._declared[path, index] = None

    def _stop_padding(self, axis: Axis) -> None:
        """Nothing says where in such an axis the padding ends up, so it cannot be taken out."""
        if self.pads:
            self.pads = False
            log.warning(
                "a Batcher groups by shape instead of padding, because axis %d of %s is neither "
                "fixed nor as long as a padded axis",
                axis[1],
                label("output", axis[0]),
            )

    def check(self, outputs: Any, batch: Rows) -> None:
        """Raise unless every output has the batch axis, and take note of their shapes."""
        shapes = {}
        for path, leaf in flatten(outputs)[0].items():
            if is_array(leaf):
                shapes[path] = leaf.shape
            elif leaf is not None and path not in self._literals:
                _refuse(path, f"has no batch axis: its type is {type(leaf).__name__}")
        self._learn(shapes, batch.sizes)

    def _learn(self, shapes: Mapping[Path, tuple[int, ...]], sizes: Sizes) -> None:
        for path, shape in shapes.items():
            if shape[:1] != (sizes[ROWS],):
                _refuse(path, f"has no batch axis: {sizes[ROWS]} rows gave the shape {shape}")
        with self._lock:
            for axis, size in sizes.items():
                self._shortest[axis] = min(size, self._shortest.get(axis, size))
                self._longest[axis] = max(size, self._longest.get(axis, size))
            for path, shape in shapes.items():
                for index, actual in enumerate(shape):
                    if (path, index) in self._declared:
                        continue
                    fitting: set[Axis | int] = {actual}
                    fitting.update(axis for axis, size in sizes.items() if size == actual)
                    left = self._explanations.get((path, index), fitting)
                    self._explanations[path, index] = left & fitting

    def split(self, outputs: Any, batch: Rows, requests: Sequence[Rows]) -> dict[int, Any]:
        """The answers by position, less those in doubt. Device work goes on the current streams."""
        arrays = {path: leaf for path, leaf in flatten(outputs)[0].items() if is_array(leaf)}
        with self._lock:
            all_shapes = [self._shapes(arrays, batch.sizes, rows.sizes) for rows in requests]
        answers, end = {}, 0
        for position, (rows, shapes) in enumerate(zip(requests, all_shapes, strict=True)):
            start, end = end, end + rows.sizes[ROWS]
            if shapes is None:
                continue
            own = {}
            for path, array in arrays.items():
                with on_its_device(array):
                    # A view would lead to the other requests' rows, and keep them all alive.
                    own[path] = array[start:end, *map(slice, shapes[path][1:])].copy()
            answers[position] = rebuild(outputs, own)
        return answers

    def _shapes(
        self, arrays: Mapping[Path, Any], batch: Sizes, own: Sizes
    ) -> dict[Path, list[int | None]] | None:
        """The shapes that a request would get alone, or None if one is in doubt."""
        padded = {axis for axis, size in own.items() if axis != ROWS and size != batch[axis]}
        shapes = {
            path: [self._size((path, i), size, own, padded) for i, size in enumerate(array.shape)]
            for path, array in arrays.items()
        }
        return None if any(None in shape for shape in shapes.values()) else shapes

    def _size(self, axis: Axis, in_batch: int, own: Sizes, padded: set[Axis]) -> int | None:
        if axis in self._declared:
            source = self._declared[axis]
            return in_batch if source is None else own[source]
        left = self._explanations[axis]
        if axis[1] == 0:
            return own[ROWS] if left == {ROWS} else None
        shortest = self._shortest
        if ROWS in left or any(shortest[source] == self._longest[source] for source in padded):
            return None
        # An axis cut from a padded one, as in x[:, :10], looks fixed until a request is too short.
        may_be_cut = [source for source in padded if in_batch <= shortest[source]]
        if left == {in_batch} and any(own[source] < shortest[source] for source in may_be_cut):
            return None
        if padded and not left:
            self._stop_padding(axis)
            return None
        sizes = {own[source] if isinstance(source, tuple) else source for source in left}
        return None if len(sizes) > 1 else next(iter(sizes), in_batch)
