"""TorchScript's text as a tree. A fork's body comes after its use, so no graph is built yet."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from lark import Token

from anabranch.engine.frontends.text import nativert
from anabranch.engine.frontends.text.supplied import Supplied
from anabranch.engine.frontends.text.syntax import MAX_DEPTH, Fault, brief
from anabranch.engine.ir.type_rules import NONE
from anabranch.engine.ir.types import (
    ANY,
    SCALAR_KINDS,
    DeviceType,
    FutureType,
    LazyType,
    ListType,
    MappingType,
    ObjectType,
    OptionalType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
)

# What the optimiser gathers into a graph of its own, without changing its meaning.
GROUPS = ("DifferentiableGraph", "FallbackGraph", "FusionGroup", "TensorExprGroup")
_DEFERRED = re.compile(rf"(prim::(?:fork|awaitable|{'|'.join(GROUPS)}))_[0-9]+")
_SLICE_LABEL = re.compile(r"\([0-9,]++\.,\.\) =")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,15}")
_SIZE = object()
_PLAIN: dict[str, Type] = {
    "Tensor": TensorType(),
    "NoneType": NONE,
    "list": ListType(),
    "Device": DeviceType(),
    **{kind.__name__: ScalarType(kind) for kind in SCALAR_KINDS},
}
# Nothing here keeps gradients, so this context manager has nothing to do.
NO_GRAD = ObjectType()
_PLAIN["__torch__.torch.autograd.grad_mode.no_grad"] = NO_GRAD
UNTYPED = Type()  # Told from `ANY` by its identity.
_GENERIC: dict[tuple[str, int], Any] = {
    ("Future", 1): FutureType,
    ("Await", 1): LazyType,
    ("Dict", 2): MappingType,
}
_WORDS = {"None": None, "True": True, "False": False, "inf": float("inf"), "nan": float("nan")}
# PyTorch takes each octal digit from a signed char, so above 127 they come out below "0".
_ESCAPE = re.compile(rb"\\([)-7]{3}|.)")
_ESCAPES = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))


@dataclass(frozen=True)
class TensorLiteral:
    """A tensor constant."""

    numbers: list[Any]
    shape: tuple[int, ...]


class Hidden:
    """A constant whose value the text does not hold, or not exactly."""


def is_hidden(item: Any) -> bool:
    if isinstance(item, list | tuple | dict):
        parts = [*item, *item.values()] if isinstance(item, dict) else item
        return any(isinstance(part, TensorLiteral) or is_hidden(part) for part in parts)
    return isinstance(item, Hidden)


@dataclass(slots=True)
class Body:
    """A graph or a block."""

    parameters: tuple[tuple[Token, Type], ...]
    statements: tuple[Statement, ...]
    end: Token
    results: tuple[Token, ...]


@dataclass(slots=True)
class Statement:
    outputs: tuple[tuple[Token, Type], ...]
    token: Token
    operator: str
    attributes: dict[str, Any]
    uses: tuple[Token, ...]
    blocks: list[Body] = field(default_factory=list)  # For a fork, the graph that it starts.


def _unescaped(match: re.Match[bytes]) -> bytes:
    if len(match[1]) == 1:
        return bytes([_ESCAPES.get(match[1][0], match[1][0])])
    high, middle, low = (digit - ord("0") for digit in match[1])
    return bytes([(64 * high + 8 * middle + low) % 256])


def _depth(type_: Type) -> int:
    depth, level = -1, [type_]
    while level:
        depth += 1
        level = [
            part
            for outer in level
            for part in getattr(outer, "items", None)
            or [getattr(outer, name) for name in ("item", "key", "value") if hasattr(outer, name)]
            if isinstance(part, Type)
        ]
    return depth


class ScriptReader:
    """Each public method is the action of a rule in `torchscript.lark`."""

    def __init__(self, supplied: Supplied) -> None:
        self._supplied = supplied
        self._deferred: list[Statement] = []  # The forks and awaitables of the current graph.
        self._rank = 0  # Of the last type. A tensor with one element shows it nowhere else.

    def together(self, *parts: Any) -> tuple[Any, ...]:
        return parts

    def start(self, main: tuple[Body, list[Statement]], *others: Any) -> Body:
        """Give each fork its graph. They come in order, each followed by those of its own."""
        waiting = main[1][::-1]
        for label, (body, deferred) in zip(others[::2], others[1::2], strict=True):
            if not waiting or waiting[-1].token.split() != label.split():
                raise Fault(label, f"no node is waiting for the graph {brief(label)} here")
            waiting.pop().blocks = [body]
            waiting += reversed(deferred)
        if waiting:
            label = waiting[-1].token
            raise Fault(label, f"the text lacks `with {brief(label)} = graph(...)`")
        return main[0]

    def graph(self, *parts: Any) -> tuple[Body, list[Statement]]:
        deferred, self._deferred = self._deferred, []
        return self.block(*parts), deferred

    def block(self, start: Token, *parts: Any) -> Body:
        return Body(*parts)

    def definition(self, token: Token, type_: Type = UNTYPED) -> tuple[Token, Type]:
        return token, type_

    def node(self, outputs: Any, token: Token, attributes: Any, uses: Any, *blocks: Body) -> Any:
        operator = "".join(token.split())
        named = {str(name): item for name, item in attributes}
        statement = Statement(outputs, token, operator, named, uses, list(blocks))
        if deferred := _DEFERRED.fullmatch(operator):
            statement.operator = deferred[1]
            self._deferred.append(statement)
        return statement

    def python_call(self, outputs: Any, token: Token, uses: Any, *blocks: Body) -> Statement:
        """A function under `torch.jit.ignore`, or an `autograd.Function`."""
        name = re.split(r"[(\[]", token[1:], maxsplit=1)[0]
        attributes = {"name": name, "has_scalars": not token.endswith("()")}
        return Statement(outputs, token, "prim::PythonOp", attributes, uses)

    def tested_types(self, *types: Type) -> tuple[str, tuple[Type, ...]]:
        return "types", types

    def number(self, token: Token) -> int | float:
        try:
            return int(token) if token.lstrip("-").isdecimal() else float(token)
        except ValueError:
            raise Fault(token, f"{brief(token)} is too long for a number") from None

    def complex(self, token: Token) -> Any:
        return complex(token)

    def string(self, token: Token) -> str:
        try:
            return _ESCAPE.sub(_unescaped, token[1:-1].encode()).decode()
        except UnicodeError:
            raise Fault(token, "this string is not UTF-8") from None

    def word(self, token: Token) -> Any:
        if "." in token:  # A member of an enum.
            return Hidden()
        if token not in _WORDS:
            raise Fault(token, f"{brief(token)} is no literal that can be read")
        return _WORDS[token]

    def list_of(self, *items: Any) -> list[Any]:
        return list(items)

    def dict_of(self, *entries: tuple[Any, Any]) -> dict[Any, Any] | Hidden:
        are_plain = all(type(key) in SCALAR_KINDS for key, _ in entries)
        return dict(entries) if are_plain else Hidden()

    def tensor(self, number: Any) -> TensorLiteral:
        return TensorLiteral([number], (1,) * self._rank)

    def elements(self, token: Token) -> TensorLiteral | Hidden:
        """PyTorch rounds them to four decimals, unless all are whole numbers."""
        printed, _, type_ = token.partition("[")
        words = _SLICE_LABEL.sub(" ", printed).split()
        sizes = re.split("[{}]", type_)[1].split(",")
        if not all(map(_WHOLE_NUMBER.fullmatch, (*words, *sizes))):
            return Hidden()
        return TensorLiteral(list(map(float, words)), tuple(map(int, sizes)))

    def hidden(self, token: Token) -> Hidden:
        return Hidden()

    def annotated(self, type_: Type, item: Any) -> Any:
        return item

    def type(self, type_: Type, *suffixes: Token) -> Type:
        if suffixes and len(suffixes) + _depth(type_) > MAX_DEPTH:  # No brackets enclose them.
            raise Fault(suffixes[0], f"this type nests more than {MAX_DEPTH} deep")
        for suffix in suffixes:
            type_ = OptionalType(type_) if suffix == "?" else ListType(type_)
        return type_

    def named_type(self, token: Token, *details: Any) -> Any:
        self._rank = sum(detail is _SIZE for detail in details)
        if token == "NamedTuple" and all(isinstance(detail, tuple) for detail in details):
            kind = self._supplied.named_tuple(token.value, *(name for name, _ in details))
            return SequenceType(kind, tuple(item for _, item in details))
        if generic := _GENERIC.get((token.value, len(details))):
            if not all(isinstance(detail, Type) for detail in details):
                raise Fault(token, f"expected types in {token}")
            return generic(*details)
        dtype = nativert.dtype_for(token) if token[0].isupper() else None
        return _PLAIN.get(token, ANY) if dtype is None else TensorType(dtype)

    def tuple_type(self, *items: Type) -> Type:
        return SequenceType(tuple, items)

    def field(self, name: Token, type_: Type) -> tuple[str, Type]:
        return name.value, type_

    def size(self, *_: Any) -> object:
        return _SIZE

    def tensor_detail(self, *_: Any) -> None:
        """Sizes, strides and the like describe the example of a trace, and bind no run."""
