"""How names, strings and literals are written in graph text."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from anabranch.devices import Device
from anabranch.engine.ir.scalar import Scalar
from anabranch.engine.ir.types import is_named_tuple

FORMAT_VERSION = 1
ESCAPES = {"\\": "\\", '"': '"', "n": "\n", "r": "\r", "t": "\t"}
PYTHON_TYPES = {
    kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, slice, object)
}

_ESCAPED = {character: f"\\{letter}" for letter, character in ESCAPES.items()}
_NAME = re.compile(r"[A-Za-z_]\w*(?:\.\w+)*", re.ASCII)
_WORD = re.compile(r"\w+", re.ASCII)
_DTYPE = re.compile(r"[<>|=]?[A-Za-z]\w*(?:\[\w+\])?", re.ASCII)
_KEYWORDS = {"anabranch", "format", "graph", "block", "return", "like", "Device"}
_KEYWORDS |= {"Tensor", "Literal", "Enum", "Sequence", "Object"}
_NUMPY_TYPES = {kind.__name__: kind for kind in np.sctypeDict.values()}
_NARROW_FLOATS = ("bfloat16", "float8_", "float6_", "float4_")
_DECIMAL_BITS = 2000  # Python refuses long decimals, since converting them takes quadratic time.


def quoted(text: str) -> str:
    if text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    return f'"{"".join(map(_escaped, text))}"'


def printable(text: str) -> str:
    """`text` with escapes for the characters that a terminal or a picture would not just show."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escaped(c) for c in text)


def _escaped(character: str) -> str:
    if character in _ESCAPED or character.isprintable():
        return _ESCAPED.get(character, character)
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def name(text: str) -> str:
    """The name of an operator, an argument or a size."""
    return text if _NAME.fullmatch(text) and text not in _KEYWORDS else quoted(text)


def word(text: str) -> str:
    """What follows `%` or `&`."""
    return text if _WORD.fullmatch(text) else quoted(text)


def dtype_named(text: str) -> np.dtype[Any]:
    """The dtype of a name or a type string. Raises `TypeError` for any other text."""
    if not _DTYPE.fullmatch(text):
        raise TypeError(f"{text!r} is no dtype")
    if text.startswith(_NARROW_FLOATS):
        import ml_dtypes  # noqa: F401  # It teaches NumPy these names.
    return np.dtype(text)


def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """What `dtype_named` takes for `dtype`, or None for one with fields or parameters."""
    for text in (dtype.name, dtype.str):
        try:
            if dtype.metadata is None and dtype_named(text) == dtype:
                return text
        except TypeError:
            continue
    return None


def numpy_type_named(text: str) -> Any:
    return dtype_named(text).type if text.startswith(_NARROW_FLOATS) else _NUMPY_TYPES.get(text)


def _is_numpy_type(kind: type) -> bool:
    return issubclass(kind, np.generic) and numpy_type_named(kind.__name__) is kind


def _float(number: float) -> str:
    return "-nan" if math.isnan(number) and math.copysign(1, number) < 0 else repr(number)


class LiteralWriter:
    """Writes literals. Whatever has no spelling gets a name, and is kept under it in `named`."""

    def __init__(self) -> None:
        self.named: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._suffixes: dict[str, int] = {}
        self._enclosing: set[int] = set()

    def name_of(self, item: object, wanted: object = None) -> str:
        if id(item) not in self._names:
            wanted = wanted or getattr(item, "__name__", None)
            chosen = stem = wanted if isinstance(wanted, str) else type(item).__name__
            while chosen in self.named:
                self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
                chosen = f"{stem}_{self._suffixes[stem]}"
            self.named[chosen], self._names[id(item)] = item, chosen
        return self._names[id(item)]

    def reference(self, item: object, wanted: str | None = None) -> str:
        return f"&{word(self.name_of(item, wanted))}"

    def literal(self, item: Any) -> str:
        kind = type(item)
        if kind is int:
            return str(item) if item.bit_length() <= _DECIMAL_BITS else hex(item)
        if kind is str:
            return quoted(item)
        if kind is float:
            return _float(item)
        if kind is bool:
            return "true" if item else "false"
        if item is None or item is ...:
            return "None" if item is None else "..."
        if id(item) in self._enclosing:
            return self.reference(item)
        self._enclosing.add(id(item))
        text = self._container(item) or self._object(item) or self.reference(item)
        self._enclosing.remove(id(item))
        return text

    def literals(self, items: Iterable[Any]) -> str:
        return ", ".join([self.literal(item) for item in items])

    def _container(self, item: Any) -> str | None:
        kind = type(item)
        if kind is list:
            return f"[{self.literals(item)}]"
        if kind is tuple:
            return f"({self.literals(item)}{',' * (len(item) == 1)})"
        if kind is dict:
            pairs = [f"{self.literal(key)}: {self.literal(part)}" for key, part in item.items()]
            return f"{{{', '.join(pairs)}}}"
        if kind in (slice, range):
            return f"{kind.__name__}({self.literals((item.start, item.stop, item.step))})"
        if is_named_tuple(kind):
            return f"record({self.literals((kind, *item))})"
        return None

    def _object(self, item: Any) -> str | None:
        kind = type(item)
        if kind is complex:
            return f"complex({self.literals((item.real, item.imag))})"
        if kind is bytes:
            return f'bytes("{item.hex()}")'
        if kind is Device:
            return f"Device{{{item}}}"
        if kind is Scalar and not item.is_symbolic:
            return f"Scalar({self.literal(item.value)})"
        if isinstance(item, np.dtype) and (text := dtype_name(item)):
            return f'dtype("{text}")'
        if isinstance(item, enum.Enum) and kind.__members__.get(item.name) is item:
            return f"member({self.literals((kind, item.name))})"
        if isinstance(item, type):
            return self._class(item)
        return self._numpy_scalar(item) if _is_numpy_type(kind) else None

    def _class(self, kind: Any) -> str | None:
        if kind in PYTHON_TYPES.values():
            return str(kind.__name__)
        if is_named_tuple(kind):
            return f"namedtuple({self.literals((self.name_of(kind), *kind._fields))})"
        return f"numpy.{kind.__name__}" if _is_numpy_type(kind) else None

    def _numpy_scalar(self, item: Any) -> str | None:
        kind, plain = type(item), item.item()
        if item.dtype.kind in "mM" or isinstance(plain, np.generic):  # No Python number holds it.
            return f'scalar("{dtype_name(item.dtype)}", "{item.tobytes().hex()}")'
        if kind is np.void or (item.dtype.kind in "SU" and len(plain) != len(item)):
            return None
        if type(plain) is float and math.isfinite(plain):
            with np.errstate(all="ignore"):
                plain = float(str(item)) if kind(float(str(item))) == item else plain
        return f"numpy.{kind.__name__}({self.literal(plain)})"
