"""Reducing the flags of many checks to one vector, in one launch."""

from __future__ import annotations

from collections.abc import Sequence

import cupy
import numpy as np

from anabranch.devices.backend import Array

_AT_ONCE, _WARP = 64, 32
_TABLE = np.dtype([("entries", np.uint64, (_AT_ONCE, 2))])
# The table goes by value, so nothing is uploaded. Each array gets a block of one warp.
_SOURCE = f"""
struct Table {{ struct {{ const bool* flags; unsigned long long size; }} entries[{_AT_ONCE}]; }};
extern "C" __global__ void any_of_each(const Table table, bool* out) {{
  const auto entry = table.entries[blockIdx.x];
  bool any = false;
  for (unsigned long long i = threadIdx.x; i < entry.size; i += {_WARP}) any |= entry.flags[i];
  any = __any_sync(0xffffffffu, any);
  if (!threadIdx.x) out[blockIdx.x] = any;
}}"""
_kernel = cupy.RawKernel(_SOURCE, "any_of_each")


def any_of_each(flags: Sequence[Array]) -> Array:
    dense = [array.astype(bool, order="C", copy=False) for array in flags]
    out = cupy.empty(len(dense), bool)
    for start in range(0, len(dense), _AT_ONCE):
        entries = [(array.data.ptr, array.size) for array in dense[start : start + _AT_ONCE]]
        table = np.zeros(1, _TABLE)
        table["entries"][0, : len(entries)] = entries
        _kernel((len(entries),), (_WARP,), (table, out[start:]))
    return out
