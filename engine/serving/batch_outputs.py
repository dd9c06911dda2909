"""Cutting a batch's outputs into each request's answer.

An exported model's types say which input axis each output axis goes with, and for a trace the
operators often do. Any other length must have been seen, in a run whose inputs had the request's
own sizes. Until then a padded request cannot be cut out of a batch, and runs alone.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

from anabranch.devices.threads import guarded
from anabranch.engine.compiler.input_checks import label
from anabranch.engine.errors import GraphError
from anabranch.engine.ir.sizes import symbols_in
from anabranch.engine.ir.types import LiteralType, TensorType, Type
from anabranch.engine.passes.ownership import Path
from anabranch.engine.serving.batch_axes import Axes
from anabranch.engine.serving.batch_checks import Checks
from anabranch.engine.serving.batch_inputs import ROWS, Axis, Joiner, Rows, on_its_device
from anabranch.engine.serving.batch_trees import (
    flatten,
    is_output_array,
    is_tensor,
    leaf_types,
    rebuild,
)

_MOST_SEEN = 4096


def output_label(path: Path) -> str:
    return label(path, "output") if path else "the output"


def _refuse(path: Path, problem: str) -> NoReturn:
    raise GraphError(f"cannot batch: {output_label(path)} {problem}")


class Splitter:
    def __init__(self, output: Type, joiner: Joiner, checks: Checks, axes: Axes | None) -> None:
        self._joiner = joiner
        self._checks = checks
        self._lock = guarded(threading.Lock())
        self._literals: set[Path] = set()
        # The input axes that each is as long as, once broadcast. Empty if it is left whole.
        self._known: dict[Axis, frozenset[Axis]] = {
            axis: length if isinstance(length, frozenset) else frozenset()
            for axis, length in (axes.output_lengths() if axes else {}).items()
        }
        self._seen: dict[Hashable, dict[Axis, int]] = {}  # The other lengths, by the inputs' sizes.

        examples = {}
        types = dict(leaf_types(output))
        for path, type_ in types.items():
            if isinstance(type_, TensorType):
                self._declare(path, type_)
                if type_.example:
                    examples[path] = type_.example.shape
            elif isinstance(type_, LiteralType):
                self._literals.add(path)
            elif not type_.may_hold_arrays():
                _refuse(path, f"has no batch axis: its type is {type_}")
        if len(self._literals) == len(types):
            raise GraphError("cannot batch a program that returns no array")
        if ROWS in (sizes := joiner.example_sizes()):
            _require_rows(examples, sizes[ROWS])

    def _declare(self, path: Path, type_: TensorType) -> None:
        joiner, shape = self._joiner, type_.shape
        if shape is None:
            return
        if not shape or not (shape[0] is None or shape[0] in joiner.batch_symbols):
            _refuse(path, f"has no batch axis: its type is {type_}")
        padded = {size: axis for axis, size in joiner.declared.items() if joiner.may_pad(axis)}
        padded_symbols = {symbol for size in padded for symbol in symbols_in(size)}
        input_symbols = {s for size in joiner.declared.values() for s in symbols_in(size)}
        for index, size in enumerate(shape[1:], 1):
            symbols = set(symbols_in(size))
            if symbols & joiner.batch_symbols:
                _refuse(path, f"depends on the number of rows along axis {index}, in {type_}")
            if symbols and size in padded:
                self._known[path, index] = frozenset([padded[size]])
            elif symbols & padded_symbols:
                # Nothing says where in such an axis the padding ends up, so it cannot be taken out.
                self._checks.stop_padding(
                    f"axis {index} of {output_label(path)} is neither fixed nor as long as a "
                    "padded axis"
                )
            elif size is not None and symbols <= input_symbols:
                self._known[path, index] = frozenset()

    def check(self, outputs: Any, batch: Rows) -> None:
        """Raise unless every output has the batch axis, and take note of their shapes."""
        shapes = {}
        for path, leaf in flatten(outputs)[0].items():
            if is_output_array(leaf):
                shapes[path] = leaf.shape
            elif leaf is not None and path not in self._literals:
                _refuse(path, f"has no batch axis: its type is {type(leaf).__name__}")
        _require_rows(shapes, batch.sizes[ROWS])
        lengths = {
            (path, index): length
            for path, shape in shapes.items()
            for index, length in enumerate(shape)
            if index and (path, index) not in self._known
        }
        if not lengths:
            return
        with self._lock:
            earlier = self._seen.setdefault(_sizes_of(batch), lengths)
            if len(self._seen) > _MOST_SEEN:
                del self._seen[next(iter(self._seen))]
        for (path, index), length in lengths.items():
            if earlier.get((path, index), length) != length:
                self._checks.stop_joining(
                    f"the length of axis {index} of {output_label(path)} varies with the data "
                    "or with the number of rows"
                )

    def split(self, outputs: Any, batch: Rows, requests: Sequence[Rows]) -> dict[int, Any]:
        """The answers by position, less those in doubt. Device work goes on the current streams."""
        arrays = _arrays_in(outputs)
        answers, end = {}, 0
        for position, rows in enumerate(requests):
            start, end = end, end + rows.sizes[ROWS]
            if (shapes := self._shapes(arrays, batch, rows)) is None:
                continue
            own = {}
            for path, array in arrays.items():
                with on_its_device(array):
                    # A view would lead to the other requests' rows, and keep them all alive.
                    view = array[start:end, *map(self._joiner.unpadded, shapes[path])]
                    own[path] = view.clone() if is_tensor(view) else view.copy()
            answers[position] = rebuild(outputs, own)
        return answers

    def in_doubt(self, outputs: Any, batch: Rows, requests: Sequence[Rows]) -> list[int]:
        """The positions of the requests whose shapes only a run of their own can tell."""
        if not self._seen:
            return []
        arrays = _arrays_in(outputs)
        return [i for i, rows in enumerate(requests) if self._shapes(arrays, batch, rows) is None]

    def _shapes(
        self, arrays: Mapping[Path, Any], batch: Rows, own: Rows
    ) -> dict[Path, Sequence[int | None]] | None:
        """The shapes of the rows that a request would get alone, or None if one is in doubt."""
        if all(size == batch.sizes[axis] for axis, size in own.sizes.items() if axis != ROWS):
            return {path: array.shape[1:] for path, array in arrays.items()}
        seen = self._seen.get(_sizes_of(own), {})

        def length(axis: Axis, in_batch: int) -> int | None:
            if axis not in self._known:
                return seen.get(axis)
            sizes = {own.sizes[source] for source in self._known[axis]} or {in_batch}
            return max(sizes - {1}, default=1)

        shapes: dict[Path, Sequence[int | None]] = {
            path: [length((path, i), size) for i, size in enumerate(array.shape[1:], 1)]
            for path, array in arrays.items()
        }
        return None if any(None in shape for shape in shapes.values()) else shapes


def _arrays_in(outputs: Any) -> dict[Path, Any]:
    return {path: leaf for path, leaf in flatten(outputs)[0].items() if is_output_array(leaf)}


def _sizes_of(rows: Rows) -> Hashable:
    """All that may decide a length, apart from the joined data."""
    return rows.group, *(size for axis, size in rows.sizes.items() if axis != ROWS)


def _require_rows(shapes: Mapping[Path, tuple[int, ...]], rows: int) -> None:
    for path, shape in shapes.items():
        if shape[:1] != (rows,):
            _refuse(path, f"has no batch axis: {rows} rows gave the shape {shape}")
