"""A copy of a function's code that shows its operands to hooks, before it indexes, loops or calls.

A hook only exchanges what is on the stack. The function's own instruction then runs in its own
frame, so tracebacks, warnings and `super()` are as they were.
"""

from __future__ import annotations

import dis
import functools
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from bytecode import Bytecode
from bytecode.instr import CellVar, Instr, Label

from anabranch.devices.structure import ATOMS
from anabranch.engine.frontends.tracing.bytecode import Origin

Step = tuple[Any, ...]  # An instruction's name, and its argument if it takes one. Or a label.

NULL_IS_BELOW_THE_CALLEE = sys.version_info < (3, 13)
# From then on a frame keeps what a variable held before it was set from outside, unless in a cell.
ONLY_CELLS_LET_GO = sys.version_info >= (3, 14)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_BEFORE_A_CALL = ("KW_NAMES", "PRECALL")
_JUMP_IF = "POP_JUMP_FORWARD_IF" if sys.version_info < (3, 12) else "POP_JUMP_IF"

UNTRACED = ATOMS | {np.ndarray, *np.sctypeDict.values()}  # These types hold no proxy.
# A call of a `partial` does not stop the frame watcher.
_PARTS = functools.partial(gc.get_referents)
_TYPES = functools.partial(map, type)
_ARE_UNTRACED = functools.partial(UNTRACED.issuperset)


class Hooks(NamedTuple):
    """Each gets a tuple of operands. All but the calls return those to use instead, in reverse."""

    call: Callable[..., Any]  # The callee and its arguments. It returns what to call.
    call_unpacking: Callable[..., Any]  # The callee, a new list, and a new dict if it has keywords.
    load: Callable[..., Any]  # The container and the index.
    store: Callable[..., Any]  # The value, the container and the index.
    load_to_update: Callable[..., Any]  # For `a[i] += b`: the container and the index,
    update: Callable[..., Any]  # and then those, the item and `b`.
    loop: Callable[..., Any]  # The iterable.


def can_rewrite(code: CodeType) -> bool:
    """A later Python may give a known instruction another meaning."""
    # `bytecode` tells variables apart by name, and a comprehension's may have a nonlocal's.
    is_clear = set(code.co_freevars).isdisjoint((*code.co_varnames, *code.co_cellvars))
    return is_clear and sys.version_info < (3, 15)


def rewritten(code: CodeType, hooks: Hooks) -> CodeType:
    return _rewritten(code, hooks, code.co_filename, code.co_qualname)


@functools.lru_cache(maxsize=1024)
def _rewritten(code: CodeType, hooks: Hooks, *names: str) -> CodeType:
    """Code objects that differ only in their `names` are equal."""
    try:
        return _rewrite(code, hooks) if can_rewrite(code) else code
    except (ValueError, RuntimeError, IndexError):  # It cannot read all that other tools generate.
        return code  # Whatever needs a hook is then refused.


def _rewrite(code: CodeType, hooks: Hooks) -> CodeType:
    listing = Bytecode.from_code(code)
    instructions = [item for item in listing if isinstance(item, Instr)]
    old_offsets = [offset for offset, _ in _spans(code)]
    cells = _plain_variables(code, instructions) if ONLY_CELLS_LET_GO else []
    listing.cellvars = [*listing.cellvars, *cells]
    items: list[Any] = [Instr("MAKE_CELL", CellVar(name)) for name in cells]
    sources = [~0] * len(cells)
    has_loop = any("BACKWARD" in item.name for item in instructions)
    index = 0
    for item in listing:
        if not isinstance(item, Instr):
            items.append(item)
            continue
        before = list(_steps_before(instructions, index, hooks, has_loop))
        instead = _steps_instead(item, hooks, cells)
        items += (
            step[0] if type(step[0]) is Label else Instr(*step, location=item.location)
            for step in (*before, *instead)
        )
        items += [] if instead else [item]
        offset = old_offsets[index]
        sources += [~offset for step in before if type(step[0]) is not Label]
        sources += [offset] + [~offset] * len(instead[1:])
        index += 1
    listing[:] = items
    new = listing.to_code()
    offsets = [0] * (len(new.co_code) // 2)
    for (start, end), source in zip(_spans(new), sources, strict=True):
        offsets[start // 2 : end // 2] = [source] * ((end - start) // 2)
    return new.replace(co_consts=(*new.co_consts, Origin(code, offsets)))


def _spans(code: CodeType) -> list[tuple[int, int]]:
    """Where each instruction starts and ends. The prefix of a long argument goes with the last."""
    starts = [item.offset for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    return list(zip(starts, [*starts[1:], len(code.co_code)], strict=True))


def _steps_before(
    listing: Sequence[Any], index: int, hooks: Hooks, has_loop: bool
) -> Iterator[Step]:
    item, following = listing[index], listing[index + 1 : index + 3]

    def indexing(hook: Callable[..., Any], count: int, depth: int, by_parts: bool = True) -> Any:
        steps = _exchanging(hook, count)
        return _only_if_needed(steps, depth, count * by_parts) if has_loop else steps

    if (count := _arguments_of_call(listing, index)) is not None:
        depth = count + (1 if NULL_IS_BELOW_THE_CALLEE else 2)
        hook, shown = hooks.call, count
        if item.name == "CALL_FUNCTION_EX":
            # From Python 3.14, a NULL stands for no keywords.
            hook, shown = hooks.call_unpacking, count - (listing[index - 1].name == "PUSH_NULL")
            swap = [("SWAP", 2)] * (count - 1)
            yield from [*swap, ("BUILD_LIST", 0), ("SWAP", 2), ("LIST_EXTEND", 1), *swap]
        yield from [("COPY", depth), *[("COPY", count + 1)] * shown]
        yield from [*_calling(hook, shown + 1), ("SWAP", depth + 1), ("POP_TOP",)]
    elif count := _operands_of_load(item):
        yield from indexing(hooks.load, count, count)
    elif item.name in ("STORE_SUBSCR", "STORE_SLICE"):
        count = 3 if item.name == "STORE_SUBSCR" else 4
        yield from indexing(hooks.store, count, count - 1)
    elif item.name == "COPY" and [each.name for each in following[:1]] == ["COPY"]:
        if item.arg == following[0].arg == _operands_of_load(following[1]) == 2:
            yield from indexing(hooks.load_to_update, 2, 2)
    elif item.name == "BINARY_OP" and item.arg.name.startswith("INPLACE"):
        if following[0].name == "SWAP" and following[0].arg > 2:
            yield from indexing(hooks.update, following[0].arg + 1, 2, by_parts=False)
    elif item.name == "GET_ITER":
        yield from _exchanging(hooks.loop, 1)


def _operands_of_load(item: Any) -> int:
    if item.name == "BINARY_SUBSCR" or (item.name == "BINARY_OP" and item.arg.name == "SUBSCR"):
        return 2
    return 3 if item.name == "BINARY_SLICE" else 0


def _arguments_of_call(listing: Sequence[Any], index: int) -> int | None:
    """How many lie on the stack, if this is the first instruction of a call."""
    item, last = listing[index], listing[index - 1]
    if item.name == "CALL_FUNCTION_EX":
        return 2 if sys.version_info >= (3, 14) else 1 + (item.arg & 1)
    if item.name == "CALL_KW":
        return int(item.arg) + 1
    if item.name not in ("CALL", *_BEFORE_A_CALL) or last.name in _BEFORE_A_CALL:
        return None
    count: int = listing[index + (item.name == "KW_NAMES")].arg
    # These older versions put what a decorator is applied to in the place of a callee.
    may_decorate = count == 0 and last.name in ("MAKE_FUNCTION", "CALL")
    return None if may_decorate and NULL_IS_BELOW_THE_CALLEE else count


def _call_with(count: int) -> list[Step]:
    """The first argument is passed as a method's `self` is, so no NULL is needed."""
    return [(name, count - 1) for name in ("PRECALL", "CALL") if name in dis.opmap]


def _applying(function: Callable[..., Any]) -> list[Step]:
    return [("LOAD_CONST", function), ("SWAP", 2), *_call_with(1)]


def _calling(hook: Callable[..., Any], count: int) -> list[Step]:
    return [("BUILD_TUPLE", count), *_applying(hook)]


def _only_if_needed(steps: list[Step], depth: int, count: int) -> list[Step]:
    """A hook's call stops the frame watcher, which would slow a loop over constants.

    So it needs an array at `depth`, and a part of the top `count` items that may be a proxy's.
    """
    end = Label()
    tests: list[Step] = [("COPY", depth), *_applying(type), ("LOAD_CONST", np.ndarray)]
    tests += [("IS_OP", 0), (f"{_JUMP_IF}_FALSE", end)]
    if count:
        tests += [("LOAD_CONST", _PARTS), *[("COPY", count + 1)] * count, *_call_with(count)]
        tests += [*_applying(_TYPES), *_applying(_ARE_UNTRACED), (f"{_JUMP_IF}_TRUE", end)]
    return [*tests, *steps, (end,)]


def _exchanging(hook: Callable[..., Any], count: int) -> list[Step]:
    return [*_calling(hook, count), ("UNPACK_SEQUENCE", count)]


def _steps_instead(item: Any, hooks: Hooks, cells: list[str]) -> list[Step]:
    name, argument = item.name, item.arg
    null: list[Step] = [("PUSH_NULL",), *[("SWAP", 2)] * NULL_IS_BELOW_THE_CALLEE]
    # A method is bound at once, so that each callee is one object in one place.
    if name == "LOAD_METHOD":
        return [("LOAD_ATTR", argument), *null]
    if name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and argument[0] is True:
        return [(name, (False, *argument[1:])), *null]
    # Other functions may become tasks or go to a compiler, so they are rewritten only when called.
    if type(argument) is CodeType and argument.co_name in _COMPREHENSIONS:
        return [(name, rewritten(argument, hooks))]
    if cells and "_FAST" in name and name != "LOAD_FAST_AND_CLEAR":
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
        variables = argument if type(argument) is tuple else [argument]
        return [
            (f"{verb}_DEREF", CellVar(variable))
            if variable in cells
            else (f"{verb}_FAST", variable)
            for verb, variable in zip(verbs, variables, strict=True)
        ]
    return []


def _plain_variables(code: CodeType, listing: Sequence[Any]) -> list[str]:
    """Those of a comprehension are left out: it sets their slots aside."""
    set_aside = [item.arg for item in listing if item.name == "LOAD_FAST_AND_CLEAR"]
    others = {*code.co_cellvars, *(getattr(item, "name", item) for item in set_aside)}
    return [name for name in code.co_varnames if name not in others and name.isidentifier()]
