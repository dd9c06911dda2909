"""A copy of a function's code that shows its operands to hooks, before it indexes, loops or calls.

A hook only exchanges what is on the stack. The function's own instruction then runs in its own
frame, so tracebacks, warnings and `super()` are as they were.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from bytecode import Bytecode
from bytecode.instr import CellVar, Instr

from anabranch.engine.frontends.tracing.bytecode import Origin

Step = tuple[Any, ...]  # An instruction's name, and its argument if it takes one.

NULL_IS_BELOW_THE_CALLEE = sys.version_info < (3, 13)
# From then on a frame keeps what a variable held before it was set from outside, unless in a cell.
ONLY_CELLS_LET_GO = sys.version_info >= (3, 14)
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_BEFORE_A_CALL = ("KW_NAMES", "PRECALL")


class Hooks(NamedTuple):
    """Each gets a tuple of operands. All but `call` return those to use instead, in reverse."""

    call: Callable[..., Any]  # The callee and its arguments. It returns what to call.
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
    index = 0
    for item in listing:
        if not isinstance(item, Instr):
            items.append(item)
            continue
        before = list(_steps_before(instructions, index, hooks))
        instead = _steps_instead(item, hooks, cells)
        items += (Instr(*step, location=item.location) for step in (*before, *instead))
        items += [] if instead else [item]
        offset = old_offsets[index]
        sources += [~offset] * len(before) + [offset] + [~offset] * len(instead[1:])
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


def _steps_before(listing: Sequence[Any], index: int, hooks: Hooks) -> Iterator[Step]:
    item, following = listing[index], listing[index + 1 : index + 3]
    if (count := _arguments_of_call(listing, index)) is not None:
        depth = count + (1 if NULL_IS_BELOW_THE_CALLEE else 2)
        shown = count - (item.name == "CALL_FUNCTION_EX" and sys.version_info >= (3, 14))
        yield from [("COPY", depth), *[("COPY", count + 1)] * shown]  # There the last may be NULL.
        yield from [*_calling(hooks.call, shown + 1), ("SWAP", depth + 1), ("POP_TOP",)]
    elif count := _operands_of_load(item):
        yield from _exchanging(hooks.load, count)
    elif item.name in ("STORE_SUBSCR", "STORE_SLICE"):
        yield from _exchanging(hooks.store, 3 if item.name == "STORE_SUBSCR" else 4)
    elif item.name == "COPY" and [each.name for each in following[:1]] == ["COPY"]:
        if item.arg == following[0].arg == _operands_of_load(following[1]) == 2:
            yield from _exchanging(hooks.load_to_update, 2)
    elif item.name == "BINARY_OP" and item.arg.name.startswith("INPLACE"):
        if following[0].name == "SWAP" and following[0].arg > 2:
            yield from _exchanging(hooks.update, following[0].arg + 1)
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


def _calling(hook: Callable[..., Any], count: int) -> list[Step]:
    prepare = [("PRECALL", 0)] if "PRECALL" in dis.opmap else []
    return [("BUILD_TUPLE", count), ("LOAD_CONST", hook), ("SWAP", 2), *prepare, ("CALL", 0)]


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
