"""The kernel through which threads take and run a job's parts. Only the compiler imports this.

`Board` says what its table holds. A thread that has nothing to do polls, since waking one takes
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

from anabranch.engine.kernels.numba import handwritten as recipes
from anabranch.engine.kernels.numba.builder.elementary import inlined, pointer
from anabranch.engine.kernels.numba.builder.vectors import call, primitive
from anabranch.engine.kernels.numba.handwritten import MAX_TABLE, PART_SIZE, PART_VARIABLES

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_INTEGER = numba.int64
_TAKEN, _ENDED, _POSTED, _SKIPPING, _JOB = (
    8 * place
    for place in (recipes.TAKEN, recipes.ENDED, recipes.POSTED, recipes.SKIPPING, recipes.JOB)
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
    """Nanoseconds. Elsewhere than on POSIX time stands still, and `Board` lets nobody linger."""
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
def _run(job: Any, part: Any, seat: int) -> None:
    code, given, room = pointer(job[2], np.int64), pointer(job[4], np.int64), _room()
    own, table = pointer(_room(), np.int64), pointer(room, np.int64)
    own[0], own[1] = 1, job[5] + seat * job[6]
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
def _take_part(board: int, seat: int) -> bool:
    """Run the next part, if there is one."""
    while True:
        number = _read(board + _TAKEN)
        if number >= _read(board + _POSTED) or seat >= _read(board + _JOB):
            return False
        # The counts never go back. So if this succeeds, what was just read was of this part's
        # job, which stays on the board until the part has ended.
        if _advance(board + _TAKEN, number):
            break
    job = pointer(board + _JOB, np.int64)
    part = pointer(job[3] + (number - job[1]) * PART_SIZE * 8, np.int64)
    # Parts are taken in order, so those that this one needs are being run already.
    while _read(board + _ENDED) < job[1] + part[2]:
        _yield()
    if not _read(board + _SKIPPING):
        _run(job, part, seat)
    _count(board + _ENDED)
    return True


def executor(table: Any) -> int:
    board, seat, posted, awaited, most, linger, summons = (
        table[0], table[1], table[2], table[3], table[4], table[5], table[6]
    )  # fmt: skip
    if posted:
        _write(board + _POSTED, posted)
    done, deadline = 0, 0
    while done < most:
        if _take_part(board, seat):
            done, deadline = done + 1, 0
            continue
        if linger:
            deadline = deadline or _clock() + linger
            if _read(summons) or _clock() > deadline:
                break
        elif _read(board + _ENDED) >= awaited:
            break
        _yield()
    return done
