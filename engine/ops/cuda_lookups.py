"""Look-ups by arrays of indices on CUDA: one kernel that also checks the indices.

Each block writes a flag of its own for each array of indices, so none needs clearing beforehand.
A bad index reads element 0. A function here gives None for what the kernel does not suit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices.checks import fail_if
from anabranch.devices.device import is_cuda
from anabranch.engine.ops.cuda_indexing import (
    INTEGERS,
    broadcast_steps,
    index_type,
    integer_type,
    offset,
    unravel,
)

_THREADS = 256
_MAX_BLOCKS = 2048  # Enough to fill a GPU. Beyond that each thread takes several elements.
_MAX_STRIDES = 256  # A kernel's arguments must fit in 4 KB.
_TYPES = INTEGERS | {16: "Pair"}


class _Picker(NamedTuple):
    """An array of indices, and the axis that it picks from."""

    indices: Any
    steps: Sequence[int]  # Its own, along each axis of the result. Like all here, in elements.
    size: int
    step: int


def out_of_range(size: int) -> IndexError:
    return IndexError(f"an index is out of range for an axis of size {size}")


def check_range(xp: Any, indices: Any, size: int, allow_negative: bool) -> None:
    picker = _Picker(indices, broadcast_steps(indices), size, 0)
    _launch(xp, indices.shape, None, (), [picker], allow_negative)


def indexed(xp: Any, x: Any, parts: Sequence[Any], allow_negative: bool = True) -> Any:
    """`x[parts]`, where each part is a whole axis or an array of integers."""
    if not is_cuda(xp) or len(parts) > x.ndim:
        return None
    axes = [axis for axis, part in enumerate(parts) if not _is_whole(part)]
    if not axes or not _suits(xp, x, [parts[axis] for axis in axes]):
        return None
    try:
        joint = np.broadcast_shapes(*(parts[axis].shape for axis in axes))
    except ValueError:
        return None
    kept, steps = [axis for axis in range(x.ndim) if axis not in axes], broadcast_steps(x)
    # As in NumPy, the picked axes come first unless they are neighbours.
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    shape, kept_steps = [x.shape[axis] for axis in kept], [steps[axis] for axis in kept]
    shape[at:at], kept_steps[at:at] = joint, [0] * len(joint)
    if len(shape) * (len(axes) + 2) > _MAX_STRIDES:
        return None
    pickers = []
    for axis in axes:
        own = broadcast_steps(parts[axis]) + [0] * (len(kept) - at)
        pickers.append(
            _Picker(parts[axis], [0] * (len(shape) - len(own)) + own, x.shape[axis], steps[axis])
        )
    return _launch(xp, shape, x, kept_steps, pickers, allow_negative)


def taken(xp: Any, x: Any, indices: Any, axis: int, allow_negative: bool = True) -> Any:
    return indexed(xp, x, (*[slice(None)] * axis, indices), allow_negative)


def gathered(xp: Any, x: Any, indices: Any, axis: int) -> Any:
    """PyTorch's `gather`, for indices whose shape is known to fit."""
    if not (is_cuda(xp) and _suits(xp, x, [indices])):
        return None
    steps = broadcast_steps(x)
    picker = _Picker(indices, broadcast_steps(indices), x.shape[axis], steps[axis])
    steps[axis] = 0
    return _launch(xp, indices.shape, x, steps, [picker], allow_negative=False)


def _is_whole(part: Any) -> bool:
    return type(part) is slice and part.start is part.stop is part.step is None


def _suits(xp: Any, x: Any, parts: Sequence[Any]) -> bool:
    return (
        all(type(array) is xp.ndarray and array.size for array in (x, *parts))
        and all(part.dtype.kind in "iu" for part in parts)
        and x.itemsize in _TYPES
    )


def _launch(
    xp: Any,
    shape: Sequence[int],
    source: Any,
    steps: Sequence[int],
    pickers: Sequence[_Picker],
    allow_negative: bool,
) -> Any:
    """Without a `source` it only checks."""
    size, axes = math.prod(shape), [axis for axis, n in enumerate(shape) if n > 1]
    count = index_type(size)
    blocks = min(-(-size // _THREADS), _MAX_BLOCKS)
    flags = xp.empty((len(pickers), blocks), bool)
    args = [flags, count(size), *(count(shape[axis]) for axis in axes)]
    # CuPy passes Python's integers in 64 bits.
    for indices, own, extent, step in pickers:
        args += [indices, *(own[axis] for axis in axes), extent, step]
    out, itemsize = None, 0
    if source is not None:
        out, itemsize = xp.empty(shape, source.dtype), source.itemsize
        args += [source, *(steps[axis] for axis in axes), out]
    dtypes = tuple(picker.indices.dtype for picker in pickers)
    kernel = _kernel(xp, len(axes), np.dtype(count), dtypes, itemsize, allow_negative)
    kernel((blocks,), (_THREADS,), tuple(args))
    for position, picker in enumerate(pickers):
        fail_if(flags[position], out_of_range(picker.size))
    return out


@lru_cache(maxsize=256)
def _kernel(
    xp: Any,
    rank: int,
    counted_as: np.dtype[Any],
    dtypes: Sequence[np.dtype[Any]],
    itemsize: int,
    allow_negative: bool,
) -> Any:
    count, axes, pickers = integer_type(counted_as), range(rank), range(len(dtypes))
    parameters = ["bool* flags", f"{count} total", *(f"{count} n{axis}" for axis in axes)]
    body = unravel(count, "item", axes)
    for k, dtype in enumerate(dtypes):
        parameters += [f"const {integer_type(dtype)}* p{k}", *(f"long long s{k}_{a}" for a in axes)]
        parameters += [f"long long size{k}", f"long long step{k}"]
        body.append(f"long long j{k} = p{k}[{offset(k, rank)}];")
        if allow_negative and dtype.kind == "i":
            body.append(f"if (j{k} < 0) j{k} += size{k};")
        body.append(f"if (j{k} < 0 || j{k} >= size{k}) {{ bad{k} = true; j{k} = 0; }}")
    if itemsize:
        parameters += [f"const {_TYPES[itemsize]}* x", *(f"long long sx_{a}" for a in axes)]
        parameters.append(f"{_TYPES[itemsize]}* out")
        picked = "".join(f" + j{k} * step{k}" for k in pickers)
        body.append(f"out[item] = x[{offset('x', rank)}{picked}];")
    first = f"{count} item = blockIdx.x * blockDim.x + threadIdx.x"
    lines = [
        "struct Pair { long long first, second; };",
        f'extern "C" __global__ void look_up({", ".join(parameters)}) {{',
        *(f"bool bad{k} = false;" for k in pickers),
        f"for ({first}; item < total; item += gridDim.x * blockDim.x) {{",
        *body,
        "}",
        *(f"bad{k} = __syncthreads_or(bad{k});" for k in pickers),
        *(f"if (!threadIdx.x) flags[{k} * gridDim.x + blockIdx.x] = bad{k};" for k in pickers),
        "}",
    ]
    return xp.RawKernel("\n".join(lines), "look_up")
