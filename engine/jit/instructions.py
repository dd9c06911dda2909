"""A function's bytecode in terms that are the same for each version of Python.

An instruction that is not listed here is of the kind `OTHER`, and is never part of a region.
"""

from __future__ import annotations

import enum
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from bytecode import BinaryOp, Bytecode, Instr, Label
from bytecode.instr import TryBegin, TryEnd

from anabranch.engine.frontends.tracing.rewriting import NULL_IS_BELOW_THE_CALLEE, can_rewrite

_IS_OLDEST = sys.version_info < (3, 12)

Kind = enum.Enum(
    "Kind", "LOAD CONSTANT STORE NULL ATTRIBUTE METHOD APPLY CALL COPY SWAP NOP MARK OTHER"
)


class Operation(NamedTuple):
    """One instruction, or the few that make one call. A `MARK` is a label or a handler's bound."""

    kind: Kind
    arg: Any
    items: Sequence[Any]

    @property
    def last(self) -> Any:
        return self.items[-1]

    @property
    def name(self) -> str:
        return "" if self.kind is Kind.MARK else self.last.name

    @property
    def growth(self) -> int:
        """Of the stack, if it does not jump."""
        return 0 if self.kind is Kind.MARK else sum(i.stack_effect(False) for i in self.items)

    @property
    def ends_block(self) -> bool:
        return self.kind is Kind.MARK or self.last.has_jump() or self.last.is_final()


def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def make_list(*items: Any) -> list[Any]:
    return list(items)


def store_item(value: Any, container: Any, index: Any) -> None:
    container[index] = value


_NAMES = {
    "ADD": "add",
    "AND": "and",
    "FLOOR_DIVIDE": "floordiv",
    "LSHIFT": "lshift",
    "MATRIX_MULTIPLY": "matmul",
    "MULTIPLY": "mul",
    "OR": "or",
    "POWER": "pow",
    "REMAINDER": "mod",
    "RSHIFT": "rshift",
    "SUBTRACT": "sub",
    "TRUE_DIVIDE": "truediv",
    "XOR": "xor",
}
_BINARY = {key: getattr(operator, f"__{name}__") for key, name in _NAMES.items()}
_UPDATES = {f"INPLACE_{key}": getattr(operator, f"i{name}") for key, name in _NAMES.items()}
_COMPARISONS = {key: getattr(operator, key.lower()) for key in ("LT", "LE", "EQ", "NE", "GT", "GE")}
_BY_ARGUMENT = _BINARY | _UPDATES | _COMPARISONS | {"SUBSCR": operator.getitem}
_BY_NAME: dict[str, tuple[Callable[..., Any], int]] = {
    "BINARY_SUBSCR": (operator.getitem, 2),
    "STORE_SUBSCR": (store_item, 3),
    "UNARY_INVERT": (operator.invert, 1),
    "UNARY_NEGATIVE": (operator.neg, 1),
}
_BUILDERS = {"BUILD_LIST": make_list, "BUILD_SLICE": slice, "BUILD_TUPLE": make_tuple}
_PLAIN_KINDS = {
    "COPY": Kind.COPY,
    "LOAD_CONST": Kind.CONSTANT,
    "LOAD_DEREF": Kind.LOAD,
    "LOAD_FAST": Kind.LOAD,
    "LOAD_FAST_CHECK": Kind.LOAD,
    "LOAD_METHOD": Kind.METHOD,
    "LOAD_SMALL_INT": Kind.CONSTANT,
    "NOP": Kind.NOP,
    "NOT_TAKEN": Kind.NOP,
    "PUSH_NULL": Kind.NULL,
    "STORE_FAST": Kind.STORE,
    "SWAP": Kind.SWAP,
}
_PAIRS = {
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}

BUILDERS = frozenset(_BUILDERS.values())
IN_PLACE = {_UPDATES[f"INPLACE_{key}"]: function for key, function in _BINARY.items()}
OPERATORS = frozenset(
    [*_BINARY.values(), *IN_PLACE, *_COMPARISONS.values(), operator.invert, operator.neg]
)


class Listing:
    def __init__(self, code: CodeType) -> None:
        if not can_rewrite(code):
            raise NotImplementedError("its bytecode cannot be rewritten in this version of Python")
        self.code = code
        self._decoded = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
        self.operations: list[Operation] = []
        waiting: list[Any] = []  # Nothing may come between these and their call.
        for item in self._decoded:
            if isinstance(item, Label | TryBegin | TryEnd):
                self.operations.append(Operation(Kind.MARK, item, [item]))
            elif isinstance(item, Instr) and item.name in ("KW_NAMES", "PRECALL"):
                waiting.append(item)
            elif isinstance(item, Instr) and item.name in ("CALL", "CALL_KW"):
                if item.name == "CALL_KW":
                    waiting += self.operations.pop().items
                names = waiting[0].arg if waiting and waiting[0].name != "PRECALL" else ()
                self.operations.append(Operation(Kind.CALL, (item.arg, names), [*waiting, item]))
                waiting = []
            else:
                self.operations += map(_classify, _taken_apart(item))

    def assemble(self, items: Sequence[Any], more_stack: int) -> CodeType:
        """Code like the function's own, but of these items."""
        decoded = self._decoded.copy()
        decoded[:] = items
        size = self.code.co_stacksize + more_stack
        return decoded.to_code(stacksize=size, compute_exception_stack_depths=False)


def _taken_apart(item: Any) -> Iterator[Instr]:
    name, arg, emit = item.name, item.arg, Emitter(item)
    if name in _PAIRS:
        yield from map(emit, _PAIRS[name], arg)
    elif name == "LOAD_FAST_BORROW":  # A fast path may rebind the variable under it.
        yield emit("LOAD_FAST", arg)
    elif name == "LOAD_GLOBAL" and arg[0]:
        yield from emit.callee(emit(name, (False, arg[1])))
    elif name == "STORE_SLICE":
        yield from (emit("BUILD_SLICE", 2), emit("STORE_SUBSCR"))
    elif name == "BINARY_SLICE":
        yield emit("BUILD_SLICE", 2)
        yield (
            emit("BINARY_SUBSCR")
            if sys.version_info < (3, 14)
            else emit("BINARY_OP", BinaryOp["SUBSCR"])
        )
    else:
        yield item


def _classify(item: Any) -> Operation:
    name, arg, kind = item.name, item.arg, _PLAIN_KINDS.get(item.name, Kind.OTHER)
    if name == "LOAD_GLOBAL":
        kind, arg = Kind.LOAD, ("global", arg[1])
    elif name == "LOAD_DEREF":
        arg = ("cell", str(arg))
    elif kind in (Kind.LOAD, Kind.STORE):  # Of a cell itself, if the argument is no string.
        kind, arg = kind if isinstance(arg, str) else Kind.OTHER, ("local", arg)
    elif name == "LOAD_ATTR":
        is_method, arg = (False, arg) if _IS_OLDEST else arg
        kind = Kind.METHOD if is_method else Kind.ATTRIBUTE
    elif name in ("BINARY_OP", "COMPARE_OP") and arg.name in _BY_ARGUMENT:
        kind, arg = Kind.APPLY, (_BY_ARGUMENT[arg.name], 2)
    elif name in _BY_NAME:
        kind, arg = Kind.APPLY, _BY_NAME[name]
    elif name in _BUILDERS and arg:
        kind, arg = Kind.APPLY, (_BUILDERS[name], arg)
    return Operation(kind, arg, [item])


class Emitter:
    """Makes instructions that count as being where `model` is in the source."""

    def __init__(self, model: Any) -> None:
        self._location = model.location

    def __call__(self, name: str, *arg: Any) -> Instr:
        return Instr(name, *arg, location=self._location)

    def callee(self, load: Instr) -> list[Instr]:
        null = self("PUSH_NULL")
        return [null, load] if NULL_IS_BELOW_THE_CALLEE else [load, null]

    def call(
        self, function: Any, depths: Sequence[int] = (), loads: Sequence[Any] = ()
    ) -> list[Instr]:
        """Push `function` of the values so deep in the stack, and of what `loads` push."""
        count = len(depths) + len(loads)
        return [
            *self.callee(self("LOAD_CONST", function)),
            *(self("COPY", depth + pushed) for pushed, depth in enumerate(depths, 2)),
            *(load.copy() for load in loads),
            *([self("PRECALL", count)] if _IS_OLDEST else ()),
            self("CALL", count),
        ]

    def attribute(self, name: str) -> Instr:
        return self("LOAD_ATTR", name if _IS_OLDEST else (False, name))

    def jump_if(self, condition: str, target: Label) -> Instr:
        return self(f"POP_JUMP_{'FORWARD_' * _IS_OLDEST}IF_{condition}", target)

    def unless(self, owner: Any, flag: str, target: Label) -> list[Instr]:
        """Jump if the attribute, which must be a bool, is false."""
        return [self("LOAD_CONST", owner), self.attribute(flag), self.jump_if("FALSE", target)]

    def drop_below(self, count: int) -> list[Instr]:
        return [item for _ in range(count) for item in (self("SWAP", 2), self("POP_TOP"))]
