"""Which arguments a function only reads. Submitted calls keep their order on all the others."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from anabranch.engine.frontends.tracing.rewriting import can_rewrite
from anabranch.engine.ir.operators import op_for_function
from anabranch.engine.jit.callees import READ_FRAMES, find_calls
from anabranch.engine.jit.inlining import expansions
from anabranch.engine.jit.instructions import IN_PLACE, OPERATORS, Listing, store_item
from anabranch.engine.jit.liveness import Liveness, reads_and_writes
from anabranch.engine.jit.regions import Region, RegionFinder, Step


def only_read(fn: Callable[..., Any]) -> set[str]:
    """Their names and positions, where `self` is the first. All their uses are inside regions."""
    function, receiver = (fn.__func__, fn.__self__) if type(fn) is MethodType else (fn, None)
    if type(function) is not FunctionType or not can_rewrite(code := function.__code__):
        return set()
    if not READ_FRAMES.isdisjoint(code.co_names):
        return set()
    listing = Listing(code)
    operations, calls = listing.operations, list(find_calls(listing.operations, function, receiver))
    finder = RegionFinder(
        operations, calls, expansions(listing, calls), Liveness(listing, calls), ()
    )
    outside, unsafe = set(range(len(operations))), set(code.co_cellvars)
    for region in finder:
        outside -= {*range(region.start, region.end)}
        unsafe |= _exposed_by(region)
    for operation in map(operations.__getitem__, outside):
        unsafe |= reads_and_writes(operation)[0]
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    positions = (str(n) for n in range(code.co_argcount) if names[n] not in unsafe)
    return {*names, *positions} - unsafe


def _exposed_by(region: Region) -> set[str]:
    """The variables whose memory it writes, or gives another name."""
    names: dict[Step, set[str]] = {step: {str(load.arg)} for step, load in region.loaded.items()}
    exposed: list[Step] = list(region.outputs)
    for step in region.steps:
        shares = step.function not in OPERATORS or step.function in IN_PLACE
        shared = step.args[:1] if step.function in IN_PLACE else step.args
        if step.function in IN_PLACE or step.function is store_item:
            exposed.append(step.args[step.function is store_item])
        elif step.function is getattr:
            shares = step.detail not in ("dtype", "ndim", "shape")
        elif step.function is operator.call:
            shares, written = _traits_of_call(step, region)
            exposed += written
        names[step] = set().union(*(names.get(arg, ()) for arg in shared if shares))
    return set().union(*(names.get(step, ()) for step in exposed))


def _traits_of_call(step: Step, region: Region) -> tuple[bool, list[Step]]:
    """Whether its result may be a view of an argument, and the arguments that it may write."""
    callee, *args = step.args
    name = callee.detail if callee.function is getattr else ""
    if callee in region.loaded:
        variable = region.loaded[callee].arg  # A global's comes with a flag.
        name = variable[-1] if type(variable) is tuple else str(variable)
    if name in ("abs", "float", "int", "len"):
        return False, []
    if (op := op_for_function(vars(np).get(name))) is None:
        return True, args
    count = len(args) - len(step.detail)
    # A method's arguments come one place later than its function's.
    keys = [{str(n), str(n + 1) * (type(vars(np)[name]) is not np.ufunc)} for n in range(count)]
    keys += [{keyword} for keyword in step.detail]
    written = [arg for arg, key in zip(args, keys, strict=True) if not key.isdisjoint(op.writes)]
    return op.views is not op.writes, written
