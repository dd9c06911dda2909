"""A region on NumPy alone, with as little Python between its calls as can be.

Each product pushes the interpreter out of the caches, so a line of Python takes several times as
long here as in a loop. Whatever follows from the operands' layouts is therefore decided once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from anabranch.engine.kernels.buffers import Buffers
from anabranch.engine.kernels.geometry import Fill, Shape
from anabranch.engine.kernels.numba.host import MAX_ROW, as_array
from anabranch.engine.kernels.outlines import Layout, Outline, Step
from anabranch.engine.kernels.row_maps import Product
from anabranch.engine.kernels.ufunc_source import extent, ufunc_function

_BLOCK_BYTES = 1 << 19  # At most. With smaller ones, workers meet at the GIL more often.
_Function = Callable[..., None]
_Place = tuple[int, np.dtype[Any], Any]  # A step's width, dtype and offset.


class RegionUfuncs:
    """The calls for one layout of the operands, whose ranks are `ranks`. The result has `shape`."""

    def __init__(
        self,
        buffers: Buffers,
        outline: Outline,
        layouts: Sequence[Layout],
        ranks: Sequence[int],
        shape: Shape,
    ) -> None:
        self._buffers, self._row_bytes = buffers, outline.row_bytes
        self._shape, self._dtype = shape, outline.steps[-1].dtype
        self._varying = [(at, (-1, x.width)) for at, x in enumerate(layouts) if x.row_step]
        self._uniform = [at for at, x in enumerate(layouts) if not x.row_step and ranks[at] != 1]
        places = dict.fromkeys(map(_place, outline.steps))
        self._scratch = [place for place in places if place[2] is not None]
        self._calls = _calls(outline.steps, layouts, self._scratch, math.prod(shape[:-1]))
        self.is_complete = all(function for function, _ in self._calls)

    def run(self, operands: Any) -> Any:
        """The result, computed on this thread."""
        out, values = self._matrices(operands)
        self._run(values)
        return out

    def start(self, operands: Any) -> tuple[Any, Fill]:
        """Room for the result, and a function to fill it."""
        out, values = self._matrices(operands)
        return out, lambda rows: self._run([x if x.ndim == 1 else x[rows] for x in values])

    def _matrices(self, operands: Any) -> tuple[Any, list[Any]]:
        out = self._buffers.empty(self._shape, self._dtype)
        values = [*operands, out.reshape(-1, self._shape[-1])]
        for position, shape in self._varying:
            values[position] = values[position].reshape(shape)
        for position in self._uniform:
            values[position] = _as_row(values[position])
        return out, values

    @np.errstate(all="ignore")
    def _run(self, values: list[Any]) -> None:
        if self._scratch:
            count = len(values[-1])
            memory = self._buffers.aligned(count * self._row_bytes)
            for width, dtype, offset in self._scratch:
                values.append(np.ndarray((count, width), dtype, memory, count * offset))
        for function, pick in self._calls:
            function(*pick(values))


def _place(step: Step) -> _Place:
    return step.width, step.dtype, step.offset


def _calls(
    steps: Sequence[Step], operands: Sequence[Layout], scratch: Sequence[_Place], rows: int
) -> list[tuple[Any, Callable[[Any], Any]]]:
    """Each step's function, and a getter of its arguments.

    That picks from a list of the operands, the region's result and the places in scratch memory.
    """
    result = len(operands)
    in_scratch = {place: position for position, place in enumerate(scratch, result + 1)}
    # As `reads` counts them: the operands, and then each step's result.
    layouts = [*operands, *(step.layout for step in steps)]
    positions = [*range(result), *(in_scratch.get(_place(step), result) for step in steps)]
    return [
        (
            _function(step, [layouts[at] for at in step.reads], rows),
            itemgetter(target, *(positions[at] for at in step.reads)),
        )
        for step, target in zip(steps, positions[result:], strict=True)
    ]


def _as_row(operand: Any) -> Any:
    """An operand that is the same for all rows."""
    x = as_array(operand)
    return x if x.ndim == 1 else x[(0,) * (x.ndim - 1)] if x.ndim else x[None]


def _function(step: Step, operands: Sequence[Layout], rows: int) -> _Function | None:
    kernel = step.kernel
    if isinstance(kernel, Product):
        (x,) = operands
        if not kernel.matrix.can_read(x):
            return None
        return kernel.multiply if x.row_step else partial(_multiply_one_row, kernel)
    assert kernel.formula is not None
    # NumPy's own operators are called directly as it is, and their warnings are part of them.
    if kernel.obeys_errstate or (kernel.has_rows and not 1 < step.width <= MAX_ROW):
        return None
    extents = tuple(extent(x.row_step != 0, x.width > 1 or step.width == 1) for x in operands)
    function = ufunc_function(kernel.formula, step.width, extents, step.overwritten)
    block_rows = _BLOCK_BYTES / (step.width * max(step.dtype.itemsize, 4))
    if kernel.formula.passes == 1 or rows <= block_rows:
        return function
    return partial(_in_blocks, function, block_rows)


def _multiply_one_row(product: Product, out: Any, row: Any) -> None:
    product.multiply(out, row[None].repeat(len(out), 0))


def _in_blocks(function: _Function, block_rows: float, out: Any, *operands: Any) -> None:
    count = min(math.ceil(len(out) / block_rows), len(out))
    if count <= 1:
        function(out, *operands)
        return
    step = math.ceil(len(out) / count)
    for start in range(0, len(out), step):
        block = slice(start, start + step)
        function(out[block], *[x if x.ndim == 1 else x[block] for x in operands])
