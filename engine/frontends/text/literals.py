"""Reading literals. Each public method is the action of a rule in `graph.lark`."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from lark import Token

from anabranch.devices import Device, DeviceError
from anabranch.engine.frontends.text import nativert
from anabranch.engine.frontends.text.supplied import Supplied
from anabranch.engine.frontends.text.syntax import Fault, brief
from anabranch.engine.ir import Graph, Value
from anabranch.engine.ir.scalar import Scalar
from anabranch.engine.ir.spelling import ESCAPES, PYTHON_TYPES, dtype_named, numpy_type_named
from anabranch.engine.ir.types import NUMBERS, is_named_tuple

_WORDS = {
    "None": None,
    "true": True,
    "false": False,
    "True": True,
    "False": False,
    "inf": float("inf"),
    "nan": float("nan"),
    **PYTHON_TYPES,
}
_INTEGER = re.compile(r"[-+]?(?:(0[xX].*)|(0[0-9]+)|[0-9]+)")
_ESCAPE = re.compile(r'\\(?:([\\"nrt])|(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}))')


def text_of(token: Token) -> str:
    """The name or string that a token spells, without its sigil and quotes."""
    text: str = token.value.lstrip("%&")
    if text[0] != '"':
        return text
    try:
        return _ESCAPE.sub(lambda m: ESCAPES[m[1]] if m[1] else chr(int(m[2][1:], 16)), text[1:-1])
    except (ValueError, OverflowError):
        raise Fault(token, "an escape in this string is beyond Unicode") from None


def _require(item: Any, *kinds: type) -> Any:
    if not isinstance(item, kinds):
        raise TypeError(f"expected {kinds[-1].__name__}, got {brief(repr(item))}")
    return item


def _raw_scalar(dtype: str, digits: str) -> Any:
    (scalar,) = np.frombuffer(bytes.fromhex(digits), dtype_named(dtype))
    return scalar


def _record(kind: Any, *items: Any) -> Any:
    if not is_named_tuple(kind):
        raise TypeError(f"expected a named tuple's class, got {brief(repr(kind))}")
    return kind._make(items)


def _numpy_scalar(kind: type, item: Any) -> Any:
    # NumPy would take a number as the length of a buffer to allocate.
    _require(item, *((str, bytes) if issubclass(kind, np.flexible) else NUMBERS))
    with np.errstate(over="raise", invalid="raise"):
        return kind(item)


_CONSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "slice": slice,
    "range": range,
    "complex": lambda real, imag: complex(_require(real, int, float), _require(imag, int, float)),
    "bytes": bytes.fromhex,
    "dtype": dtype_named,
    "scalar": _raw_scalar,
    "record": _record,
    "member": lambda kind, name: _require(kind, enum.EnumType)[name],
    "Scalar": lambda number: Scalar(number),
}


class LiteralReader:
    def __init__(self, graph: Graph, supplied: Supplied, has_header: bool) -> None:
        self._graph = graph
        self._supplied = supplied
        self._has_header = has_header

    def together(self, *parts: Any) -> tuple[Any, ...]:
        return parts

    def number(self, token: Token) -> int | float:
        if not (integer := _INTEGER.fullmatch(token)):
            return float(token)
        if integer[2] and self._has_header:
            raise Fault(token, f"{brief(token)} may be octal or decimal: drop its leading zeros")
        try:
            return int(token, 16 if integer[1] else 8 if integer[2] else 10)
        except ValueError:
            problem = "is no octal number" if integer[2] else "is too long: write it in hexadecimal"
            raise Fault(token, f"{brief(token)} {problem}") from None

    def string(self, token: Token) -> str:
        return text_of(token)

    def reference(self, token: Token) -> Any:
        return self._supplied.object(token, text_of(token))

    def ellipsis(self, token: Token) -> Any:
        return ...

    def word(self, token: Token) -> Any:
        if token in _WORDS:
            return _WORDS[token]
        if kind := self._numpy_type(token):
            return kind
        raise Fault(
            token,
            f"{brief(token)} is no literal: values start with %, and strings have double quotes",
        )

    def _numpy_type(self, token: Token) -> Any:
        try:
            return token.startswith("numpy.") and numpy_type_named(token.removeprefix("numpy."))
        except TypeError:
            return None

    def construction(self, token: Token, *items: Any) -> Any:
        try:
            if token == "namedtuple":
                return self._supplied.named_tuple(*(_require(item, str) for item in items))
            if token in _CONSTRUCTIONS:
                return self._packed(_CONSTRUCTIONS[token](*items), items)
            if kind := self._numpy_type(token):
                return _numpy_scalar(kind, *items)
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise Fault(token, f"cannot make this {token}: {brief(error)}") from None
        raise Fault(token, f"{brief(token)}(...) is no literal")

    def torch_name(self, family: Token, name: Token) -> Any:
        return nativert.enumerator(family, name)

    def device(self, kind: Token, index: Token | None = None) -> Device:
        try:
            return Device(kind.value if index is None else f"{kind}:{index}")
        except DeviceError as error:
            raise Fault(kind, brief(error)) from None

    def list_of(self, *items: Any) -> Any:
        return self._packed(list(items), items)

    def tuple_of(self, *items: Any) -> Any:
        return self._packed(items, items)

    def dict_of(self, brace: Token, *entries: tuple[Any, Any]) -> Any:
        mapping = self._keyed(brace, entries)
        return self._packed(mapping, mapping.values())

    def _keyed(self, brace: Token, entries: tuple[tuple[Any, Any], ...]) -> dict[Any, Any]:
        try:
            mapping = dict(entries)
        except TypeError as error:
            raise Fault(brace, f"a key of this dict is of an {error}") from None
        if any(type(key) is Value for key in mapping):
            raise Fault(brace, "a key of this dict is a value: keys must be literals")
        return mapping

    def _packed(self, container: Any, parts: Any) -> Any:
        """A container of values is shorthand for the node that packs them."""
        has_values = any(type(part) is Value for part in parts)
        return self._graph.pack(container) if has_values else container
