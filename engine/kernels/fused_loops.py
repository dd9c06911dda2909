"""Running elementwise operators, reductions and a store as one loop.

On the host that is a compiled kernel once there is one, and until then the members' own kernels
on blocks that fit the cache. Operands that neither suits get the members one after another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.ir.operators import as_result
from anabranch.engine.ir.types import TensorType
from anabranch.engine.kernels.blocks import Blocks, block_size
from anabranch.engine.kernels.buffers import pool
from anabranch.engine.kernels.cuda.launching import DeviceKernel
from anabranch.engine.kernels.formulas import Axes, Formula
from anabranch.engine.kernels.geometry import (
    PLANS_KEPT,
    Shape,
    are_rows,
    extents,
    is_as_planned,
    is_row_major,
    layouts_of,
    line_up,
)
from anabranch.engine.kernels.numba.host import HostKernel, NeedsCopies, host_kernel
from anabranch.engine.kernels.operators import FUSED_LOOP, kernel_of
from anabranch.engine.kernels.rolls import Rolled
from anabranch.engine.kernels.routines import Routine
from anabranch.engine.kernels.spaces import (
    Space,
    dense_strides,
    joint_shape,
    memory_order,
    miniature,
    overlaps_itself,
    space_of,
)
from anabranch.engine.threads import parallel

_QUIET = {"ignore", "warn"}
_ROLL_PASSES = 5  # `np.roll` is written in Python.
_STAGED_PASSES = 5  # With fewer, the copies of a staged store take what blocks have saved.


def repays(passes: int, size: int) -> bool:
    """Whether NumPy would take longer than a fused loop takes to prepare, counted in elements."""
    return passes * (size + 1500) >= 40_000


class _Plan:
    """What the calls with one layout of operands share."""

    def __init__(self, routine: Routine, layouts: Sequence[Any], shapes: list[Shape]) -> None:
        self._routine, self._layouts = routine, layouts
        self.is_row_major = all(is_row_major(*extents(layout)) for layout in set(layouts))
        self.results = list(zip(shapes, [v.type.dtype for v in routine.results], strict=False))  # type: ignore[attr-defined]
        self.has_scalars = () in shapes
        self.kernel: HostKernel | None = None
        self.blocks: Any = None  # Makes them, if they suit.
        self.size = 0
        self._samples: list[Any] = []

    def _make_samples(self) -> list[Any]:
        """Tiny results, whose axes lie in the order that NumPy gives them."""
        operands = list(map(miniature, self._layouts))
        with np.errstate(all="ignore"):
            made = self._routine.run(None, None, *operands) if self.results else ()
        return list(map(np.asarray, [made] if len(self.results) == 1 else made))

    def allocate(self, are_hidden: bool = False) -> list[Any]:
        if not self.is_row_major:
            self._samples = self._samples or self._make_samples()
            pairs = zip(self._samples, self.results, strict=True)
            return [np.empty_like(sample, shape=shape) for sample, (shape, _) in pairs]
        # Code that runs as the caller's own must give arrays that own their memory.
        empty = np.empty if parallel.is_helped() and not are_hidden else pool.empty
        return [empty(shape, dtype) for shape, dtype in self.results]


class FusedLoop:
    """Without a formula, its members are elementwise operators and simple fused loops."""

    def __init__(
        self,
        use_numba: bool,
        routine: Routine,
        formula: Formula | None,
        has_rows: bool,
        rolled: Sequence[Rolled] = (),
    ) -> None:
        """`rolled` has the formula's operands, if those are not the routine's inputs."""
        self._sources = [operand.source for operand in rolled]
        self.routine = routine
        self.formula = formula
        self.has_rows = has_rows
        self.seconds = routine.seconds
        self.hides_results = False  # Their memory never leaves the graph.
        self._seconds_per_element = routine.seconds / max(routine.largest, 1)
        self._may_decline = bool(formula and formula.may_decline)
        self.obeys_errstate = any(
            node.target.startswith("numpy.")
            or (node.target == FUSED_LOOP and kernel_of(node).obeys_errstate)
            for node in routine.members
        )
        plan = (
            partial(_plan, routine, formula, use_numba, rolled)
            if formula
            else partial(_plan_blocks, routine, has_rows)
        )
        self._plan_for = lru_cache(PLANS_KEPT)(plan)

    def needs_numpy(self) -> bool:
        """Only NumPy can raise for an overflow."""
        return self.obeys_errstate and not _QUIET.issuperset(np.geterr().values())

    def request(self) -> None:
        """Ask for the kernel that C-contiguous operands of the example shapes need."""
        plan = self._plan_for(tuple(map(_example_layout, self.routine.expected)))
        if plan and plan.kernel:
            plan.kernel.request()
        for node in self.routine.members:
            if node.target == FUSED_LOOP:
                kernel_of(node).request()

    def __call__(self, *operands: Any, out: Any = None, into: Any = None) -> Any:
        """`out` may take the result of a simple loop. `into` is the target of a store."""
        routine = self.routine
        if routine.stores:
            operands += (into,)
        plan = self._plan_for(layouts_of(operands))
        if plan is None or (routine.stores and not into.flags.writeable):
            return self._run_members(operands)
        checks = self.needs_numpy()
        if checks and (not plan.kernel or np.geterr()["under"] not in _QUIET):
            return self._run_members(operands)
        is_in_place = False
        if out is not None and self._can_fill(out, plan):
            is_in_place = any(map(partial(_overlaps, out), operands))
            is_at_risk = is_in_place and (checks or self._may_decline)
            results = plan.allocate() if is_at_risk else [out]
            is_in_place &= not is_at_risk
        else:
            results = plan.allocate(self.hides_results) if plan.results else []
        read = [operands[n] for n in self._sources] if self._sources else operands
        try:
            is_done = plan.kernel and plan.kernel.run(read, results, checks)
        except NeedsCopies as need:
            small = {id(read[n]) for n in need.args[0]}
            copies = [x.copy() if id(x) in small else x for x in operands]
        else:
            if is_done or self._run_blocks(plan, operands, results, is_in_place, checks):
                if plan.has_scalars:
                    results = [result if result.ndim else result[()] for result in results]
                return results[0] if len(results) == 1 else tuple(results) or None
            if routine.is_simple and plan.is_row_major and not checks:
                return routine.run(results[0], None if is_in_place else results[0], *operands)
            del results
            return self._run_members(operands)
        del results
        return self(*copies[:-1], into=into)

    def _can_fill(self, out: Any, plan: _Plan) -> bool:
        is_dense = self.routine.is_simple and plan.is_row_major and out.flags.c_contiguous
        return is_dense and (out.shape, out.dtype) == plan.results[0]

    def _run_blocks(
        self, plan: _Plan, operands: Any, results: Any, is_in_place: bool, checks: bool
    ) -> bool:
        """An error is to be reported once, and not for each block."""
        if checks or not plan.blocks or plan.size <= block_size(self.routine):
            return False
        if (blocks := plan.blocks()) is None:
            return False
        blocks.run(operands, results, plan.size * self._seconds_per_element, is_in_place)
        return True

    def _run_members(self, operands: Sequence[Any]) -> Any:
        if not (
            self.routine.may_raise_after_writing and parallel.is_helped() and self.needs_numpy()
        ):
            return self.routine.run(None, None, *operands)
        # A ufunc raises for a value only once it has written, and the caller counts on no effect.
        stage = operands[-1].copy("K")
        results = self.routine.run(None, None, *operands[:-1], stage)
        if self.formula and self.formula.mask is not None:  # The stage has other elements too.
            with np.errstate(all="ignore"):
                return self.routine.run(None, None, *operands)
        operands[-1][...] = stage
        return results


def _overlaps(out: Any, operand: Any) -> bool:
    # Within fused rows, the operand may be another view of the block that `out` is.
    return operand is out or (type(operand) is np.ndarray and np.may_share_memory(out, operand))


def _example_layout(type_: Any) -> Any:
    if not isinstance(type_, TensorType):
        return type_.kind
    assert type_.example is not None
    return type_.dtype, type_.example.shape, dense_strides(*type_.example)


def _plan_blocks(routine: Routine, has_rows: bool, layouts: Sequence[Any]) -> _Plan | None:
    if not all(map(is_as_planned, layouts, routine.expected)):
        return None
    arrays = list(map(extents, layouts))
    geometry = line_up(arrays, has_rows)
    if not geometry or not repays(2 * len(routine.members), math.prod(geometry.shape)):
        return None
    *outer, width = geometry.shape
    plan = _Plan(routine, layouts, [geometry.shape])
    if not plan.is_row_major or (
        has_rows and not (outer and are_rows(arrays, routine.expected, width))
    ):
        return None
    blocks = Blocks(routine, geometry, has_rows)
    plan.size, plan.blocks = math.prod(geometry.shape), lambda: blocks
    return plan


def _plan(
    routine: Routine,
    formula: Formula,
    use_numba: bool,
    rolled: Sequence[Rolled],
    given: Sequence[Any],
) -> _Plan | None:
    layouts = [given[operand.source] for operand in rolled] or given
    arrays = list(map(extents, layouts))
    shape = joint_shape([own for n, (own, _) in enumerate(arrays) if n not in formula.dropped])
    passes = formula.host_passes + _ROLL_PASSES * sum(bool(operand.shifts) for operand in rolled)
    if not shape or not repays(passes, math.prod(shape)):
        return None
    if not all(map(is_as_planned, given, routine.expected)):
        return None
    if formula.stores and (type(layouts[-1]) is not tuple or overlaps_itself(*layouts[-1])):
        return None
    if not (space := space_of(formula, arrays)):
        return None
    plan = _Plan(routine, given, space.shapes)
    plan.size = space.size
    if plan.is_row_major:
        strides = [dense_strides(shape, dtype.itemsize) for shape, dtype in plan.results]
        has_rows = formula.row == (-1,) and len(space.shape) > 1
        may_gain = not rolled and (not formula.stores or formula.passes >= _STAGED_PASSES)
        # Blocks write back the whole target, also what a mask leaves out.
        if may_gain and formula.mask is None and (has_rows or not formula.row):
            plan.blocks = lru_cache(1)(partial(_blocks, routine, formula, arrays))
    elif not use_numba:
        return None
    else:
        try:
            strides = [result.strides for result in plan.allocate()]
        except (ValueError, RuntimeError):  # A member, such as a norm, knows the sizes to expect.
            return None
    if use_numba:
        strides = [space.spread(n, own) for n, own in enumerate(strides)]
        strides += space.strides[-1:] * formula.stores
        order = list(range(len(shape))) if plan.is_row_major else _order(space, strides)
        shifts = [operand.shifts for operand in rolled]
        plan.kernel = host_kernel(formula, layouts, space, strides, order, shifts)
    return plan


def _order(space: Space, results: list[Shape]) -> list[int]:
    """Loops follow the memory of the last result, or else of the fullest operand.

    Where those differ, they go along the rows, since NumPy may, and sums are more accurate so.
    """
    arrays = [*reversed(results), *space.strides]
    most = max(sum(map(bool, strides)) for strides in arrays)
    orders = [memory_order(strides) for strides in arrays if sum(map(bool, strides)) == most]
    return max(orders, key=lambda order: order[-1] in space.row)


def _blocks(
    routine: Routine, formula: Formula, arrays: Sequence[tuple[Shape, Shape]]
) -> Blocks | None:
    geometry = line_up(formula.with_all_axes(arrays), formula.has_rows)
    return geometry and Blocks(routine, geometry, formula.has_rows, formula.dropped)


class DeviceLoop:
    """A device without a compiler, which the simulator is, launches the members in turn."""

    def __init__(self, routine: Routine, formula: Formula, axes: Axes | None = None) -> None:
        self.routine = routine
        self.seconds = routine.seconds
        self.formula = formula
        device = routine.members[-1].device or CPU
        self._kernel = None
        if device.kind == "cuda":
            self._kernel = DeviceKernel(formula, routine.expected, device.xp, axes)

    def __call__(self, *operands: Any, out: Any = None, into: Any = None) -> Any:
        operands += (into,) * self.routine.stores
        results = None
        if self._kernel:
            results = self._kernel.run(operands, out if self.routine.is_simple else None)
        if results is None:
            return self.routine.run(None, None, *operands)
        return as_result(results)
