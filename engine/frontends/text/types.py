"""Reading types and sizes. Each public method is the action of a rule in `graph.lark`."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np
from lark import Token

from anabranch.engine.frontends.text.literals import LiteralReader, text_of
from anabranch.engine.frontends.text.supplied import Supplied
from anabranch.engine.frontends.text.syntax import Fault, brief
from anabranch.engine.ir import Graph, Value
from anabranch.engine.ir.printing import UNSTATED_BOUNDS, WRAPPERS
from anabranch.engine.ir.sizes import FUNCTIONS, Expression, Size, Symbol
from anabranch.engine.ir.spelling import dtype_named
from anabranch.engine.ir.types import (
    ANY,
    SCALAR_KINDS,
    DeviceType,
    DictType,
    DTypeType,
    EnumType,
    Example,
    ListType,
    LiteralType,
    MappingType,
    ObjectType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
)

_SCALARS = {kind.__name__: kind for kind in SCALAR_KINDS}
_PLAIN: dict[str, Type] = {
    "Any": ANY,
    "None": LiteralType(None),
    "Tensor": TensorType(),
    "Device": DeviceType(),
    "DType": DTypeType(),
    **{name: ScalarType(kind) for name, kind in _SCALARS.items()},
}


class _Term(NamedTuple):
    """A type or a size. A lone token has no `meaning` until its place is known."""

    token: Token
    meaning: Type | Size = None
    symbol: Symbol | None = None  # What a lone name meant as a size, where it stood.


class TypeReader(LiteralReader):
    def __init__(self, graph: Graph, supplied: Supplied, has_header: bool) -> None:
        super().__init__(graph, supplied, has_header)
        self._symbols: dict[str, Symbol] = {}  # Each keeps the bounds that were stated last.
        self._dtypes: dict[str, np.dtype[Any]] = {}

    def term(self, token: Token) -> _Term:
        return _Term(token, None, self._symbols.get(text_of(token)))

    def type_of(self, term: _Term) -> Type:
        token, meaning, _ = term
        if isinstance(meaning, Type):
            return meaning
        if meaning is None and token.type in ("NAME", "TENSOR"):
            return _PLAIN.get(token) or TensorType(self._dtype(token))
        raise Fault(token, f"expected a type, got {brief(token)}")

    def _dtype(self, token: Token) -> np.dtype[Any]:
        if token not in self._dtypes:
            try:
                # NumPy's one-letter codes would make a type of most names for sizes.
                dtype = dtype_named(token.value) if len(token) > 3 else None
            except TypeError:
                dtype = None
            if dtype is None or dtype.name != token:
                raise Fault(token, f"there is no type {brief(token)}")
            self._dtypes[token.value] = dtype
        return self._dtypes[token]

    def _size(self, term: _Term) -> Size:
        token, meaning, symbol = term
        if isinstance(meaning, Symbol | Expression):
            return meaning
        if meaning is None and token.type in ("NAME", "STRING"):
            return symbol or Symbol(text_of(token), *UNSTATED_BOUNDS)
        return None if token.type == "UNKNOWN" else self._integer(term, "a size")

    def _integer(self, term: _Term, wanted: str = "an integer") -> int:
        token = term.token
        if token.type == "NUMBER" and type(number := self.number(token)) is int:
            return number
        raise Fault(token, f"expected {wanted}, got {brief(token)}")

    def bounded(self, token: Token, *bounds: _Term) -> _Term:
        low, high = (None if term.token == "?" else self._integer(term) for term in bounds)
        name = text_of(token)
        self._symbols[name] = Symbol(name, low, high)
        return _Term(token, self._symbols[name])

    def applied(self, token: Token, *terms: _Term) -> _Term:
        sizes: Any = tuple(map(self._size, terms))
        if token in _SCALARS and len(sizes) == 1:
            return _Term(token, ScalarType(_SCALARS[token], sizes[0]))
        if token not in FUNCTIONS:
            raise Fault(token, f"expected a function of sizes ({', '.join(FUNCTIONS)})")
        try:
            FUNCTIONS[token](*(1 for _ in sizes))
        except TypeError:
            raise Fault(token, f"{token} does not take {len(sizes)} sizes") from None
        return _Term(token, Expression(token.value, sizes))

    def subscripted(self, token: Token, terms: tuple[_Term, ...], example: Any = None) -> _Term:
        if token not in ("list", "tuple", "dict", *WRAPPERS):
            return self._tensor(token, self._dtype(token), terms, example)
        if example:
            raise Fault(token, "only a tensor has an example")
        if token == "list" and len(terms) == 2 and terms[1].token == "...":
            return _Term(token, ListType(self.type_of(terms[0])))
        items = tuple(map(self.type_of, terms))
        if token in ("list", "tuple"):
            return _Term(token, SequenceType(list if token == "list" else tuple, items))
        kind, count = (MappingType, 2) if token == "dict" else (WRAPPERS[token], 1)
        if len(items) != count:
            raise Fault(token, f"the number of types in {token}[...] is {count}, not {len(items)}")
        return _Term(token, kind(*items))

    def tensor(self, token: Token, terms: tuple[_Term, ...], example: Any = None) -> _Term:
        return self._tensor(token, None, terms, example)

    def tensor_of(self, token: Token, dtype: Any, terms: Any, example: Any = None) -> _Term:
        if not isinstance(dtype, np.dtype):
            raise Fault(token, f"expected a dtype, got {brief(repr(dtype))}")
        return self._tensor(token, dtype, terms, example)

    def _tensor(self, token: Token, dtype: Any, terms: tuple[_Term, ...], example: Any) -> _Term:
        has_any_shape = len(terms) == 1 and terms[0].token == "..."
        shape = None if has_any_shape else tuple(map(self._size, terms))
        if example:
            sizes, *itemsize = example
            if not itemsize and dtype is None:
                raise Fault(token, "without a dtype, an example needs its item size: [2, 3] * 4")
            width = self._integer(_Term(itemsize[0])) if itemsize else dtype.itemsize
            example = Example(tuple(map(self._integer, sizes)), width)
        return _Term(token, TensorType(dtype, shape, example))

    def literal_type(self, token: Token, item: Any) -> _Term:
        if type(item) is Value:
            raise Fault(token, "expected a literal, got a value")
        return _Term(token, LiteralType(item))

    def enum_type(self, token: Token, kind: Any) -> _Term:
        return _Term(token, EnumType(_subclass(token, kind, enum.Enum)))

    def sequence_type(self, token: Token, kind: Any, terms: tuple[_Term, ...]) -> _Term:
        items = tuple(map(self.type_of, terms))
        return _Term(token, SequenceType(_subclass(token, kind, slice, list, tuple), items))

    def object_type(self, token: Token, kind: Any, fields: _Term) -> _Term:
        assert isinstance(fields.meaning, DictType)
        if not all(isinstance(name, str) for name, _ in fields.meaning.items):
            raise Fault(fields.token, "the names of attributes are strings")
        return _Term(token, ObjectType(_subclass(token, kind, object), fields.meaning.items))

    def fields(self, brace: Token, *fields: tuple[Any, Type]) -> _Term:
        return _Term(brace, DictType(tuple(self._keyed(brace, fields).items())))


def _subclass(token: Token, kind: Any, *bases: type) -> Any:
    if not isinstance(kind, type) or not issubclass(kind, bases):
        raise Fault(token, f"expected a subclass of {bases[-1].__name__}, got {brief(repr(kind))}")
    return kind
