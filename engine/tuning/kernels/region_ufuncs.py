"""A region on NumPy alone, with as little Python between its calls as can be."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from anabranch.engine.tuning.kernels.geometry import Fill
from anabranch.engine.tuning.kernels.outlines import Layout, Outline, Step
from anabranch.engine.tuning.kernels.resources import Resources
from anabranch.engine.tuning.kernels.row_maps import Product
from anabranch.engine.tuning.kernels.ufunc_source import extent, ufunc_function
from anabranch.engine.tuning.native.host import MAX_ROW, as_array

_BLOCK_BYTES = 1 << 19  # At most. With smaller ones, workers meet at the GIL more often.
_Function = Callable[..., None]


class RegionUfuncs:
    def __init__(self, resources: Resources, outline: Outline) -> None:
        self._resources = resources
        self._outline = outline
        self._functions_for = lru_cache(16)(self._functions)

    def start(
        self, layouts: tuple[Layout, ...], shape: tuple[int, ...], operands: Any
    ) -> tuple[Any, Fill] | None:
        """Room for the result and a function to fill it, if these layouts allow one."""
        if (functions := self._functions_for(layouts)) is None:
            return None
        arrays = [
            x.reshape(-1, width) if row_step else _as_row(x)
            for x, (width, _, row_step, _) in zip(operands, layouts, strict=True)
        ]
        out = self._resources.buffers.empty(shape, self._outline.steps[-1].dtype)
        return out, partial(self._run, functions, arrays, out.reshape(-1, shape[-1]))

    @np.errstate(all="ignore")
    def _run(
        self, functions: Sequence[_Function], arrays: list[Any], out: Any, rows: slice
    ) -> None:
        steps, row_bytes = self._outline
        values, out = [x if x.ndim == 1 else x[rows] for x in arrays], out[rows]
        count = len(out)
        memory = self._resources.buffers.aligned(count * row_bytes) if row_bytes else None
        for function, (_, reads, overwritten, width, dtype, offset) in zip(functions, steps):  # noqa: B905
            operands = [values[position] for position in reads]
            if overwritten is not None:
                result = operands[overwritten]
            elif offset is None:
                result = out
            else:
                result = np.ndarray((count, width), dtype, memory, count * offset)
            function(result, *operands)
            values.append(result)

    def _functions(self, given: Sequence[Layout]) -> list[_Function] | None:
        layouts, functions = list(given), []
        for step in self._outline.steps:
            functions.append(_function(step, [layouts[position] for position in step.reads]))
            layouts.append(step.layout)
        return None if None in functions else functions  # type: ignore[return-value]


def _as_row(operand: Any) -> Any:
    """An operand that is the same for all rows."""
    x = as_array(operand)
    return x if x.ndim == 1 else x[(0,) * (x.ndim - 1)] if x.ndim else x[None]


def _function(step: Step, operands: Sequence[Layout]) -> _Function | None:
    kernel = step.kernel
    if isinstance(kernel, Product):
        (x,) = operands
        return partial(_multiply, kernel) if kernel.matrix.can_read(x) else None
    assert kernel.formula is not None
    # NumPy's own operators are called directly as it is, and their warnings are part of them.
    if kernel.obeys_errstate or (kernel.has_rows and not 1 < step.width <= MAX_ROW):
        return None
    extents = tuple(extent(x.row_step != 0, x.width > 1 or step.width == 1) for x in operands)
    function = ufunc_function(kernel.formula, step.width, extents, step.overwritten)
    if kernel.formula.passes == 1:
        return function
    return partial(_in_blocks, function, _BLOCK_BYTES / (step.width * max(step.dtype.itemsize, 4)))


def _multiply(product: Product, out: Any, rows: Any) -> None:
    product.multiply(rows if rows.ndim == 2 else rows[None].repeat(len(out), 0), out)


def _in_blocks(function: _Function, block_rows: float, out: Any, *operands: Any) -> None:
    count = min(math.ceil(len(out) / block_rows), len(out))
    if count <= 1:
        function(out, *operands)
        return
    step = math.ceil(len(out) / count)
    for start in range(0, len(out), step):
        block = slice(start, start + step)
        function(out[block], *[x if x.ndim == 1 else x[block] for x in operands])
