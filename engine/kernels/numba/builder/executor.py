"""The kernel through which threads take and run a launch's parts.

`PartQueue` says what its table holds. A thread that has nothing to do polls, since waking one takes
as long as a small part does. It yields its core at each look, in case another thread needs it.
"""

from __future__ import annotations

import os
import time
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from . import abi
from .abi import MAX_TABLE, PART_SIZE, PART_VARIABLES
from .elementary import inlined, pointer
from .vectors import call, primitive

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_INTEGER = numba.int64
_TAKEN, _ENDED, _POSTED, _SKIPPING, _LAUNCH = (
    8 * place for place in (abi.TAKEN, abi.ENDED, abi.POSTED, abi.SKIPPING, abi.LAUNCH)
)


def _at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _INT64.as_pointer())


def _emit_advance(builder: Any, address: Any, seen: Any) -> Any:
    following = builder.add(seen, _INT64(1))
    pair = builder.cmpxchg(_at(builder, address), seen, following, "acq_rel", "acquire")
    return builder.extract_value(pair, 1)


def _emit_invoke(builder: Any, function: Any, table: Any) -> Any:
    kind = ir.FunctionType(_INT64, [_INT64]).as_pointer()
    return builder.call(builder.inttoptr(function, kind), [table])


def _emit_room(builder: Any) -> Any:
    return builder.ptrtoint(cgutils.alloca_once(builder, _INT64, MAX_TABLE), _INT64)


def _emit_clock(builder: Any) -> Any:
    """Nanoseconds. Elsewhere than on POSIX time stands still, and `PartQueue` lets nobody poll."""
    if os.name != "posix":
        return _INT64(0)
    reading = cgutils.alloca_once(builder, _INT64, 2)
    call(builder, "clock_gettime", _INT32, _INT32(time.CLOCK_MONOTONIC), reading)
    seconds, nanoseconds = (builder.load(builder.gep(reading, [_INT64(i)])) for i in (0, 1))
    return builder.add(builder.mul(seconds, _INT64(10**9)), nanoseconds)


_read = primitive(_INTEGER(_INTEGER), lambda b, at: b.load_atomic(_at(b, at), "acquire", 8))
_write = primitive(
    numba.void(_INTEGER, _INTEGER), lambda b, at, x: b.store_atomic(x, _at(b, at), "release", 8)
)
_count = primitive(
    numba.void(_INTEGER), lambda b, at: b.atomic_rmw("add", _at(b, at), _INT64(1), "acq_rel")
)
_advance = primitive(numba.boolean(_INTEGER, _INTEGER), _emit_advance)
_invoke = primitive(_INTEGER(_INTEGER, _INTEGER), _emit_invoke)
_room = primitive(_INTEGER(), _emit_room)
_clock = primitive(_INTEGER(), _emit_clock)
_yield = primitive(numba.void(), lambda b: os.name == "posix" and call(b, "sched_yield", _INT32))


@inlined  # type: ignore[untyped-decorator]
def _run(launch: Any, part: Any, slot: int) -> None:
    code, given, room = pointer(launch[2], np.int64), pointer(launch[4], np.int64), _room()
    own, table = pointer(_room(), np.int64), pointer(room, np.int64)
    own[0], own[1] = 1, launch[5] + slot * launch[6]
    for variable in range(2, PART_VARIABLES):
        own[variable] = part[variable + 1]
    at = part[0]
    while at < part[1]:
        end = at + 3 + 3 * code[at + 2]
        for place in range(code[at + 1]):
            table[place] = 0
        for term in range(at + 3, end, 3):
            variable = code[term + 1]
            value = own[variable] if variable < PART_VARIABLES else given[variable - PART_VARIABLES]
            table[code[term]] += value * code[term + 2]
        _invoke(code[at], room)
        at = end


@inlined  # type: ignore[untyped-decorator]
def _take_part(queue: int, slot: int) -> bool:
    """Run the next part, if there is one."""
    while True:
        number = _read(queue + _TAKEN)
        if number >= _read(queue + _POSTED) or slot >= _read(queue + _LAUNCH):
            return False
        # The counts never go back. So if this succeeds, what was just read was of this part's
        # launch, which stays on the queue until the part has ended.
        if _advance(queue + _TAKEN, number):
            break
    launch = pointer(queue + _LAUNCH, np.int64)
    part = pointer(launch[3] + (number - launch[1]) * PART_SIZE * 8, np.int64)
    # Parts are taken in order, so those that this one needs are being run already.
    while _read(queue + _ENDED) < launch[1] + part[2]:
        _yield()
    if not _read(queue + _SKIPPING):
        _run(launch, part, slot)
    _count(queue + _ENDED)
    return True


def executor(table: Any) -> int:
    queue, slot, posted, awaited, most, patience, flag = (
        table[0], table[1], table[2], table[3], table[4], table[5], table[6]
    )  # fmt: skip
    if posted:
        _write(queue + _POSTED, posted)
    done, deadline = 0, 0
    while done < most:
        if _take_part(queue, slot):
            done, deadline = done + 1, 0
            continue
        if patience:
            deadline = deadline or _clock() + patience
            if _read(flag) or _clock() > deadline:
                break
        elif _read(queue + _ENDED) >= awaited:
            break
        _yield()
    return done
