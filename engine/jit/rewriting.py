"""A function's code, with fast paths in front of its regions and other code for its callees.

if path.is_awake and (outputs := path.run(*inputs)) is not None:
    assign the outputs, and jump to the end
the region's own instructions
if path.is_timing: path.stop_clock()
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

from bytecode import Label

from anabranch.engine.frontends.tracing.rewriting import NULL_IS_BELOW_THE_CALLEE
from anabranch.engine.jit import host_access
from anabranch.engine.jit.callees import Call
from anabranch.engine.jit.fast_paths import FastPath
from anabranch.engine.jit.instructions import Emitter, Kind, Listing, Operation

_SPARE_STACK = 8


def rewrite(
    listing: Listing,
    paths: Iterable[FastPath],
    sites: Mapping[Call, tuple[object, Callable[[Any], Any]]],
    has_device: bool,
) -> CodeType:
    """Each site has an object with the flag `is_awake`, and what gives the function to call."""
    operations = listing.operations
    entries, exits = defaultdict[int, list[Any]](list), defaultdict[int, list[Any]](list)
    most = 0
    for outer in paths:
        for path in filter(None, (outer, outer.without_store)):
            region, end = path.region, Label()
            first, last = operations[region.start], operations[region.end - 1]
            entries[region.start] += _entry(path, Emitter(first.last), end)
            exits[region.end - 1] += _exit(path, Emitter(last.last), end)
            most = max(most, len(region.inputs), len(region.outputs))
    callees = {call.callee: site for call, site in sites.items()}
    calls = {call.index for call in sites}
    items: list[Any] = []
    for index, operation in enumerate(operations):
        items += entries[index]
        items += host_access.before(operation, index in calls) if has_device else ()
        items += _callee(operation, *callees[index]) if index in callees else operation.items
        items += exits[index]
    code = listing.assemble(items, most + _SPARE_STACK + listing.code.co_stacksize * has_device)
    return host_access.marked(code) if has_device else code


def _entry(path: FastPath, emit: Emitter, end: Label) -> list[Any]:
    region, own, declined = path.region, Label(), Label()
    depths = range(len(region.taken), 0, -1)
    items = [
        *emit.unless(path, "is_awake", own),
        *emit.call(path.run, depths, list(region.loaded.values())),
        emit("COPY", 1),
        emit.jump_if("NONE", declined),
        *emit.drop_below(len(region.taken)),
        emit("UNPACK_SEQUENCE", len(region.outputs)),
        *(emit("STORE_FAST", name) for name in region.assigned),
    ]
    for name in region.unread:  # Its old value is freed as it would be, and `del` finds it bound.
        items += emit("LOAD_CONST", None), emit("STORE_FAST", name)
    return [*items, emit("JUMP_FORWARD", end), declined, emit("POP_TOP"), own]


def _exit(path: FastPath, emit: Emitter, end: Label) -> list[Any]:
    return [*emit.unless(path, "is_timing", end), *emit.call(path.stop_clock), emit("POP_TOP"), end]


def _callee(operation: Operation, site: object, resolve: Callable[[Any], Any]) -> list[Any]:
    emit, end = Emitter(operation.last), Label()
    swap = [*emit.unless(site, "is_awake", end), *emit.call(resolve, [1]), *emit.drop_below(1), end]
    if operation.kind is not Kind.METHOD:
        return [*operation.items, *swap]
    null = [emit("PUSH_NULL"), *([emit("SWAP", 2)] if NULL_IS_BELOW_THE_CALLEE else ())]
    return [emit.attribute(operation.arg), *swap, *null]
