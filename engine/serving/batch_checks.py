"""Whether requests may be joined and padded, going by the graph and by single runs.

A batch is compared with a run of each of its requests alone, until enough different requests have
agreed. One that disagrees ends the padding, or else the joining, for good. A program may mix rows
only for some data, so a batch with unusual values is compared too, as is one that sends a task a
new way, and now and then any batch.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices.threads import guarded, log
from anabranch.engine.compiler.task_paths import Instructions
from anabranch.engine.ir import Graph
from anabranch.engine.passes.ownership import Path
from anabranch.engine.serving.batch_extremes import Extremes, Records
from anabranch.engine.serving.batch_inputs import ROWS, Axis, Rows
from anabranch.engine.serving.batch_trees import flatten, foreign_to_host, is_array, is_joinable

ENOUGH = 16  # Different requests that must agree, of each kind.
_MOST_FROM_ONE_BATCH = ENOUGH // 2
_MOST_KINDS = 1024
_ENOUGH_BATCHES = 2  # That must agree, for each instruction of a task.
# By the bytes of a float. Sums come out differently when a product is blocked for other sizes.
_TOLERANCES = {2: 1e-2, 4: 1e-4}
_FINEST_TOLERANCE = 1e-9
_BFLOAT16_TOLERANCE = 5e-2
_PARTS = "parts"  # In place of an axis: the evidence from requests that were split.


class _Extent(NamedTuple):
    requests: int  # That were joined or padded along an axis.
    low: int
    high: int


class Checks:
    def __init__(self, graph: Graph | None, trusts_rows: bool) -> None:
        self._trusts_rows = trusts_rows
        self.joins = self.pads = True
        self._lock = guarded(threading.Lock())
        self._agreed: dict[Hashable, _Extent] = {}
        self._records = Records()
        self._executed: Counter[object] = Counter()
        self._unchecked, self._gap = 0, ENOUGH  # In batches.
        values = [value for node in graph.block.walk() for value in node.outputs] if graph else []
        dtypes = {getattr(value.type, "dtype", None) for value in values}
        self._tolerance = max([_tolerance(dtype) for dtype in dtypes], default=0.0)

    def stop_joining(self, reason: str) -> None:
        if self.joins:
            self.joins = self.pads = False
            log.warning("a Batcher runs each request alone, because %s", reason)

    def stop_padding(self, reason: str) -> None:
        if self.pads:
            self.pads = False
            log.warning("a Batcher groups by shape instead of padding, because %s", reason)

    def allow(self, requests: Sequence[Rows]) -> bool:
        """They may have been grouped before the joining or the padding ended."""
        return self.joins and (self.pads or not _is_padded(requests))

    def are_due(self, requests: Sequence[Rows]) -> bool:
        """New lengths count too: x[:, :10] meets padding only in a request shorter than 10."""
        mode = _mode(requests[0])
        for axis, (_, low, high) in _extents(requests).items():
            agreed, lowest, highest = self._agreed.get((mode, axis), (0, low, high))
            is_new = high >= 2 * highest if axis == ROWS else low < lowest or high > highest
            if (agreed < ENOUGH or is_new) and not (axis == ROWS and self._trusts_rows):
                return True
        return False

    def is_split_due(self, whole: Rows, by_size: bool) -> bool:
        """`by_size` is for a program that may treat more rows in another way."""
        agreed, _, highest = self._agreed.get((_mode(whole), _PARTS), (0, 0, 0))
        return agreed < ENOUGH or (by_size and whole.sizes[ROWS] > highest)

    def note_split(self, whole: Rows, answer: Any) -> bool:
        """Its parts have agreed on `answer`. Returns whether that counts: equal rows do not."""
        arrays = [a for a in map(foreign_to_host, flatten(answer)[0].values()) if is_array(a)]
        rows, key = whole.sizes[ROWS], (_mode(whole), _PARTS)
        spread = range(0, rows, max(1, rows // ENOUGH))
        different = len(
            {tuple(array[row : row + 1].tobytes() for array in arrays) for row in spread}
        )
        if different > 1:
            with self._lock:
                agreed, _, highest = self._agreed.get(key, (0, 0, 0))
                agreed += min(different, _MOST_FROM_ONE_BATCH)
                self._agreed[key] = _Extent(agreed, 0, max(rows, highest))
        return different > 1

    def trusts(self, requests: Sequence[Rows]) -> bool:
        """Whether the graph shows that no data could make this batch differ."""
        return self._trusts_rows and not _is_padded(requests)

    def is_unusual(self, extremes: Extremes, executed: Instructions) -> bool:
        """Beside the batches that were checked, once there are any."""
        is_new = any(self._executed[instruction] < _ENOUGH_BATCHES for instruction in executed)
        return bool(self._records) and (is_new or self._records.are_broken_by(extremes))

    def sample(self, count: int) -> list[int]:
        """The positions to compare in a batch that is not due: two, ever more rarely."""
        with self._lock:
            self._unchecked += bool(self._records)
            if self._unchecked <= self._gap:
                return []
            self._unchecked, self._gap = 0, self._gap + 1
            return [self._gap % count, (self._gap + 1) % count]

    def note_usual(self, extremes: Extremes, executed: Instructions) -> None:
        """Those of a batch, all of whose requests have agreed."""
        with self._lock:
            self._records.add(extremes)
            self._executed.update(executed)

    def note_agreement(self, different: Sequence[Rows], batch: Sequence[Rows]) -> None:
        """Copies of one request prove nothing: their maximum, say, is each one's own."""
        if len(different) < 2:
            return
        mode, whole = _mode(different[0]), _extents(batch)
        with self._lock:
            if len(self._agreed) > _MOST_KINDS:
                self._agreed.clear()
            for axis, (count, low, high) in _extents(different).items():
                high = whole[axis].high
                agreed, lowest, highest = self._agreed.get((mode, axis), (0, low, high))
                agreed += min(count, _MOST_FROM_ONE_BATCH)
                self._agreed[mode, axis] = _Extent(agreed, min(low, lowest), max(high, highest))

    def note_difference(self, requests: Sequence[Rows], output: str) -> None:
        if _is_padded(requests):
            self.stop_padding(f"{output} of a padded batch differed from a single run's")
        else:
            self.stop_joining(f"{output} of a batch differed from a single run's")

    def difference(
        self, batched: Sequence[Any], alone: Sequence[Any], *, is_strict: bool = False
    ) -> Path | None:
        """The first output in which the two lists of answers, both on the host, disagree.

        `is_strict` allows half precision no more than float32.
        """
        ours, theirs = ([flatten(answer)[0] for answer in side] for side in (batched, alone))
        for one, other in zip(ours, theirs, strict=True):
            if list(one) != list(other):
                return ()
        for path in dict.fromkeys(path for leaves in theirs for path in leaves):
            pairs = [(a[path], b[path]) for a, b in zip(ours, theirs, strict=True) if path in b]
            if not self._agree(pairs, is_strict):
                return path
        return None

    def _agree(self, pairs: list[tuple[Any, Any]], is_strict: bool) -> bool:
        pairs = [(foreign_to_host(a), foreign_to_host(b)) for a, b in pairs]
        if any(is_array(a) != is_array(b) for a, b in pairs):
            return False
        pairs = [(a, b) for a, b in pairs if is_array(b)]
        if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
            return False
        if not pairs or not (tolerance := _tolerance(pairs[0][1].dtype)):
            return all(np.array_equal(a, b, equal_nan=b.dtype.kind in "mM") for a, b in pairs)
        tolerance = max(tolerance, self._tolerance)
        if is_strict:
            tolerance = min(tolerance, _TOLERANCES[4])
        if pairs[0][1].dtype.itemsize == 2:  # NumPy takes no median of bfloat16.
            pairs = [(a.astype(np.float32), b.astype(np.float32)) for a, b in pairs]
        with np.errstate(all="ignore"):
            # A sum near zero is as inexact as its terms, whose size the other elements suggest.
            sizes = np.abs(np.concatenate([b.ravel() for _, b in pairs]))
            sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
            slack = tolerance * float(np.median(sizes)) if sizes.size else 0.0
            return all(np.allclose(a, b, tolerance, slack, equal_nan=True) for a, b in pairs)


def _tolerance(dtype: np.dtype[Any] | None) -> float:
    if dtype is not None and dtype.name == "bfloat16":
        return _BFLOAT16_TOLERANCE
    if dtype is None or dtype.kind not in "fc":
        return 0.0
    return _TOLERANCES.get(np.finfo(dtype).dtype.itemsize, _FINEST_TOLERANCE)


def _extents(requests: Sequence[Rows]) -> dict[Axis, _Extent]:
    """For the rows, and for each axis along which some of them are padded."""
    total = sum(rows.sizes[ROWS] for rows in requests)
    extents = {ROWS: _Extent(len(requests), total, total)}
    for axis in requests[0].sizes.keys() - {ROWS}:
        sizes = [rows.sizes[axis] for rows in requests]
        if shorter := len(sizes) - sizes.count(max(sizes)):
            extents[axis] = _Extent(shorter, min(sizes), max(sizes))
    return extents


def _is_padded(requests: Sequence[Rows]) -> bool:
    return len(_extents(requests)) > 1


def _mode(rows: Rows) -> Hashable:
    """What may send a run down another path: dtypes, ranks, flags, and whether a number is 0."""

    def trait(leaf: Any) -> object:
        if is_joinable(leaf):
            return leaf.dtype, leaf.ndim
        if isinstance(leaf, float | np.floating):
            return bool(leaf)
        return leaf if isinstance(leaf, int | str | np.integer | np.bool_) else type(leaf)

    return *rows.joined, *map(trait, flatten(rows.values)[0].values())
