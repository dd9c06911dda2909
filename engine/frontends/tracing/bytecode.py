"""What a running frame's instructions say: what it would catch, and what it is testing."""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from anabranch.engine.ir.contents import attributes_of

UNKNOWN: Any = object()

_FILLERS = ("EXTENDED_ARG", "PRECALL", "NOP", "NOT_TAKEN", "PUSH_NULL")
_BRANCHING = ("JUMP_FORWARD", "POP_JUMP")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_INSPECTORS = ("type", "isinstance", "hasattr", "getattr", "callable")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "STORE_FAST_LOAD_FAST")


class Origin:
    """The last constant of rewritten code. All that looks at frames goes by the original.

    `offsets` has the original's for each unit of the code, inverted where it has been added.
    """

    def __init__(self, code: CodeType, offsets: list[int]) -> None:
        self.code, self.offsets = code, offsets


def origin_of(code: CodeType) -> Origin | None:
    constants = code.co_consts
    return constants[-1] if constants and type(constants[-1]) is Origin else None


def code_of(frame: FrameType) -> CodeType:
    origin = origin_of(frame.f_code)
    return origin.code if origin else frame.f_code


def offset_of(frame: FrameType) -> int:
    origin = origin_of(frame.f_code)
    offset = origin.offsets[frame.f_lasti // 2] if origin else frame.f_lasti
    return max(offset, ~offset)


def is_in_added_code(frame: FrameType) -> bool:
    origin = origin_of(frame.f_code)
    return origin is not None and origin.offsets[frame.f_lasti // 2] < 0


@functools.lru_cache(maxsize=1024)
def _listing(code: CodeType) -> tuple[list[dis.Instruction], list[int], list[Any]]:
    listing: Any = dis.Bytecode(code)
    kept = [item for item in listing if item.opname not in _FILLERS]
    return kept, [item.offset for item in kept], listing.exception_entries


def instructions(code: CodeType) -> list[dis.Instruction]:
    return _listing(code)[0]


def index_at(code: CodeType, offset: int) -> int:
    """That of the instruction that is running. Python 3.11 may make a call from its PRECALL."""
    offsets = _listing(code)[1]
    if dis.opname[code.co_code[offset]] in _FILLERS:
        return bisect.bisect_left(offsets, offset)
    return bisect.bisect_right(offsets, offset) - 1


def instruction_at(code: CodeType, offset: int) -> dis.Instruction:
    return instructions(code)[index_at(code, offset)]


@functools.lru_cache(maxsize=1024)
def shared_names(code: CodeType, verb: str) -> frozenset[str]:
    """The attributes, nonlocals and globals that it uses. `verb` is "LOAD" or "STORE"."""
    kinds = [f"{verb}_{kind}" for kind in ("ATTR", "DEREF", "GLOBAL")]
    return frozenset(item.argval for item in instructions(code) if item.opname in kinds)


def operation_of(frame: FrameType) -> str:
    """The name of the instruction that it is running."""
    return dis.opname[code_of(frame).co_code[offset_of(frame)]]


def operand(frame: FrameType, index: int, results: Mapping[int, Any]) -> tuple[Any, int]:
    """The value of the expression that ends at an instruction, and the index before it, or -1.

    No code is run for this: `results` has what calls have returned, by their instruction's index,
    and the entries of `branch_ends_in` for the branches that were taken.

    From Python 3.13, one instruction may load two variables. `-2 - index` stands for its first.
    """
    if index < -1:
        return _variable(frame, instructions(code_of(frame))[-2 - index].argval[0]), -3 - index
    if index < 0:
        return UNKNOWN, -1
    value, before = _operand(frame, results.get(~index, index), results)
    # If that was a branch of a conditional expression, the rest of the expression is passed over.
    while before > 0 and (branch := _branch_to(code_of(frame), before + 1)) is not None:
        before = _operand(frame, branch - 1, results)[1]
    return value, before


def _branch_to(code: CodeType, index: int) -> int | None:
    """The jump before a branch. From Python 3.12, the branch before may end in its own return."""
    listed = instructions(code)
    if listed[index - 1].opname.startswith("RETURN_"):
        jumps = (i for i in range(index) if listed[i].opname.startswith("POP_JUMP"))
        return next((i for i in jumps if index_at(code, listed[i].argval) == index), None)
    return index - 1 if listed[index - 1].opname.startswith(_BRANCHING) else None


def _variable(frame: FrameType, name: str) -> Any:
    spaces = (frame.f_locals, frame.f_globals, frame.f_builtins)
    return next((space[name] for space in spaces if name in space), UNKNOWN)


def _operand(frame: FrameType, index: int, results: Mapping[int, Any]) -> tuple[Any, int]:
    item = instructions(code_of(frame))[index]
    if item.opname in _CONSTANTS:
        return item.argval, index - 1
    if item.opname.startswith(_VARIABLES):
        if type(item.argval) is tuple:
            return _variable(
                frame, item.argval[-1]
            ), -2 - index if "STORE" not in item.opname else -1
        return _variable(frame, item.argval), index - 1
    if item.opname.startswith("STORE_"):  # As in `(name := value)`, after a copy.
        return operand(frame, index - 2, results)
    if item.opname == "BUILD_TUPLE":
        parts, index = [], index - 1
        for _ in range(item.argval):
            part, index = operand(frame, index, results)
            parts.append(part)
        return tuple(parts), index
    if item.opname == "LOAD_ATTR":
        owner, before = operand(frame, index - 1, results)
        found = attributes_of(owner).get(
            item.argval, inspect.getattr_static(owner, item.argval, UNKNOWN)
        )
        return results.get(index, found), before
    if item.opname == "BINARY_SUBSCR" or item.argrepr == "[]":
        key, before = operand(frame, index - 1, results)
        owner, before = operand(frame, before, results)
        if type(owner) is dict and type(key) in (str, int):
            return owner.get(key, UNKNOWN), before
        if type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner):
            return owner[key], before
    if item.opname == "CALL" and item.arg == 1:  # As in `found.get("hit")`.
        key, before = operand(frame, index - 1, results)
        if before > 0 and instructions(code_of(frame))[before].argval == "get":
            owner, before = operand(frame, before - 1, results)
            if type(owner) is dict and type(key) in (str, int):
                return owner.get(key), before
    return results.get(index, UNKNOWN), _index_before(code_of(frame), item.offset)


@functools.lru_cache(maxsize=1024)
def _index_before(code: CodeType, end: int) -> int:
    """Going back from its end, an expression has begun once it has left one value on the stack."""
    depth = 0
    for item in reversed([item for item in dis.get_instructions(code) if item.offset <= end]):
        depth += dis.stack_effect(item.opcode, item.arg, jump=False)
        if depth >= 1:
            return bisect.bisect_left(_listing(code)[1], item.offset) - 1
        if item.is_jump_target:
            break
    return -1


def caught_by(frame: FrameType) -> Iterator[Any]:
    """The classes that clauses around the current instruction catch and do not raise again."""
    code, offset = code_of(frame), offset_of(frame)
    listed, _, entries = _listing(code)
    for _ in entries:
        entry = next((entry for entry in entries if entry.start <= offset < entry.end), None)
        if entry is None:
            return
        offset = entry.target
        start = index_at(code, offset)
        if listed[start].opname == "PUSH_EXC_INFO":
            yield from _clauses(frame, start + 1)


def _clauses(frame: FrameType, start: int) -> Iterator[Any]:
    """Follow each way through a handler. One that leaves it, or raises another error, counts."""
    code = code_of(frame)
    listed = instructions(code)
    pending: list[tuple[int, Any, Any]] = [(start, BaseException, None)]
    seen = set()
    while pending:
        index, kinds, name = pending.pop()
        item, last = listed[index], listed[index - 1]
        if (index, id(kinds)) in seen or item.opname in ("RERAISE", "WITH_EXCEPT_START"):
            continue
        seen.add((index, id(kinds)))
        if item.opname == "RAISE_VARARGS":
            if item.arg == 0 or (item.arg == 1 and last.argval == name):
                continue
        elif item.opname == "CHECK_EXC_MATCH":
            bound = listed[index + 2].argval
            pending.append((index + 2, operand(frame, index - 1, {})[0], bound))
            pending.append((index_at(code, listed[index + 1].argval), kinds, None))
            continue
        elif item.opname == "CHECK_EG_MATCH":
            kinds = operand(frame, index - 1, {})[0]
        elif item.opname != "POP_EXCEPT":
            if item.opcode in dis.hasjrel:
                pending.append((index_at(code, item.argval), kinds, name))
            if not item.opname.startswith("JUMP_"):
                pending.append((index + 1, kinds, name))
            continue
        for kind in kinds if type(kinds) is tuple else [kinds]:
            yield kind if isinstance(kind, type) else BaseException


def may_return_true(code: CodeType) -> bool:
    listed = instructions(code)
    return any(
        (item.opname == "RETURN_CONST" and item.argval)
        or (item.opname == "RETURN_VALUE" and (last.opname not in _CONSTANTS or last.argval))
        for last, item in itertools.pairwise(listed)
    )


def clock_reads_in(code: CodeType) -> list[int]:
    """The offsets of a "now" or "today" that is made a date. NumPy reads that clock unseen."""
    if not any(type(item) is str and item.lower() in ("now", "today") for item in code.co_consts):
        return []
    words = [(item, str(item.argval).lower()) for item in instructions(code) if item.positions]
    dates = ("datetime64", "m8", "<m8", "timestamp", "to_datetime")
    lines = {_line_of(item) for item, word in words if word.startswith(dates)}
    return [
        item.offset
        for item, word in words
        if item.opname in _CONSTANTS and word in ("now", "today") and _line_of(item) in lines
    ]


def _line_of(item: dis.Instruction) -> int | None:
    return item.positions and item.positions.lineno


@functools.lru_cache(maxsize=1024)
def lines_with_tests(code: CodeType) -> set[int | None]:
    offsets = (*tests_in(code), *branch_ends_in(code))
    return {_line_of(instruction_at(code, offset)) for offset in offsets}


@functools.lru_cache(maxsize=1024)
def branch_ends_in(code: CodeType) -> dict[int, dict[int, int]]:
    """For the offset where a branch of a conditional expression ends, what `operand` must know.

    That is the index of the branch's end, under the inverted index of the whole expression's end.
    """
    listed, ends = instructions(code), {}
    for index, (last, item) in enumerate(itertools.pairwise(listed)):
        if item.opname == "JUMP_FORWARD" and not last.opname.startswith(("STORE_", "POP_")):
            end = index_at(code, item.argval) - 1
            ends[item.offset], ends[listed[end].offset] = {~end: index}, {~end: end}
    return ends


def _start_of(item: dis.Instruction) -> Any:
    return item.positions and (item.positions.lineno, item.positions.col_offset)


@functools.lru_cache(maxsize=1024)
def tests_in(code: CodeType) -> dict[int, int]:
    """The instructions that may test an object without asking it, as offsets with their indices."""
    names = (item for item in instructions(code) if item.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inspections = {_start_of(item) for item in names if item.argval in _INSPECTORS}
    return {
        item.offset: index
        for index, item in enumerate(instructions(code))
        if item.opname == "IS_OP"
        or (item.opname.startswith("POP_JUMP") and item.opname.endswith("_NONE"))
        or (item.opname == "CALL" and _start_of(item) in inspections)
    }
