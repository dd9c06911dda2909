"""`all_reduce`: each device reduces one chunk of all the parts, and then all gather the chunks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from anabranch.devices import CPU, Device
from anabranch.devices.backend import Array
from anabranch.devices.errors import InputError
from anabranch.devices.fence import Fence
from anabranch.engine.collectives.collective import Collective, joined, listed
from anabranch.engine.collectives.steps import Body, Piece, Step
from anabranch.futures import Future

_UFUNCS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}
# Below this a copy costs its launch and little else, so one device reduces the whole array. With
# n devices that takes 2(n - 1) copies in place of 2n(n - 1).
LARGE_BYTES = 256 << 10


def all_reduce(
    parts: Iterable[Any], op: Literal["sum", "mean", "max", "min"] = "sum"
) -> list[Future[Any]]:
    """Return a future of the parts' elementwise reduction for each part, on that part's device.

    The dtype is that of `np.sum(np.stack(parts), axis=0)`, and so on for the other operations.
    Each element is reduced once, from the first part to the last, so all results have the same
    bits. Parts are taken as by `all_gather`.
    """
    if not isinstance(op, str) or op not in _UFUNCS:
        raise ValueError(f"op must be 'sum', 'mean', 'max' or 'min', got {op!r}")
    parts = listed(parts, "parts", "all_reduce")
    collective = Collective("all_reduce")
    reads: list[Fence] = []
    taken = collective.take_all(parts, reads)

    def start_chunks(step: Step) -> Body[list[Step]]:
        yield taken
        arrays = [part.value() for part in taken]
        collective.require_alike(dict(enumerate(arrays)))
        dtype = _result_dtype(op, arrays)
        flat = [Piece(part.value().reshape(-1), part.fence) for part in taken]
        # The CPU reduces only if it must, since all devices would have to wait for the host.
        owners = [*dict.fromkeys(piece.device for piece in flat if piece.device is not CPU)]
        if not owners or max(array.nbytes for array in arrays) < LARGE_BYTES:
            owners = owners[:1] or [CPU]
        size, chunks = -(-arrays[0].size // len(owners)), []
        for n, owner in enumerate(owners):
            pieces = [piece[n * size : (n + 1) * size] for piece in flat] if owners[1:] else flat
            reduce = partial(_reduced, op, dtype, owner)
            body = partial(Step.combine, pieces=pieces, device=owner, compute=reduce)
            chunks.append(collective.step(body, reads))
        return chunks

    def gather_chunks(index: int, step: Step) -> Body[Array]:
        yield [started]
        yield started.value()
        own, pieces = Piece.of(taken[index]), [Piece.of(chunk) for chunk in started.value()]
        if len(pieces) == 1:
            flat = yield from step.fetch(pieces[0], own.device)
        else:
            flat = yield from step.combine(pieces, own.device, partial(joined, own.device, 0))
        return flat.reshape(own.array.shape)

    started = collective.step(start_chunks, reads)
    return collective.results(gather_chunks, [reads] * len(parts))


def _result_dtype(op: str, arrays: Sequence[Array]) -> np.dtype[Any]:
    for position, array in enumerate(arrays):
        if not np.can_cast(array.dtype, np.clongdouble):
            raise InputError(f"all_reduce needs numbers, but part {position} is of {array.dtype}")
    common = np.result_type(*{array.dtype for array in arrays})
    return getattr(np.zeros((1, 1), common), op)(axis=0).dtype  # type: ignore[no-any-return]


def _reduced(op: str, dtype: np.dtype[Any], device: Device, arrays: Sequence[Array]) -> Array:
    xp = device.xp
    working = np.dtype(np.float32) if op == "mean" and dtype == np.float16 else dtype  # As NumPy.
    total, ufunc = arrays[0].astype(working), getattr(xp, _UFUNCS[op])
    for array in arrays[1:]:
        ufunc(total, array.astype(working, copy=False), out=total)
    if op == "mean":
        total = total / len(arrays)
    return total.astype(dtype, copy=False)
