"""What is known of a value before it exists. At run time values are Python's own objects."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np

from anabranch.devices import Device
from anabranch.engine.ir.contents import AttributeSnapshot
from anabranch.engine.ir.sizes import Expression, Size, Symbol


@dataclass(frozen=True, slots=True)
class Type:
    """Any value at all. Its subclasses know more."""

    def may_hold_arrays(self) -> bool:
        """False only where no array, and nothing else that a node could change, is inside."""
        return type(self) not in _WITHOUT_ARRAYS

    def __str__(self) -> str:
        return "Any"

    def __deepcopy__(self, memo: object) -> Type:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return "ANY" if self is ANY else object.__reduce_ex__(self, protocol)  # Compared with `is`.


ANY = Type()
NUMBERS = (bool, int, float, complex)  # Each widens to those after it.
SCALAR_KINDS = (*NUMBERS, str)
_ONLY_INT = frozenset([int])


class Example(NamedTuple):
    """A tensor as it was when traced or exported: a basis for estimates, never for results."""

    shape: tuple[int, ...]
    itemsize: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class TensorType(Type):
    """An array. A dtype, shape or size of None is unknown. A name as a size is a `Symbol`."""

    dtype: np.dtype[Any] | None = None
    shape: tuple[Size, ...] | None = None
    example: Example | None = field(default=None, compare=False)

    if TYPE_CHECKING:  # It takes more forms than it keeps.

        def __init__(
            self,
            dtype: np.typing.DTypeLike | None = None,
            shape: Iterable[Size | str] | None = None,
            example: Example | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))
        if self.shape is not None and not self.is_static:
            object.__setattr__(self, "shape", tuple(map(_as_size, self.shape)))
        if self.example is None and self.dtype is not None and self.is_static:
            object.__setattr__(self, "example", Example(self.shape, self.dtype.itemsize))  # type: ignore[arg-type]

    @property
    def is_static(self) -> bool:
        """Whether every size is a known int."""
        return self.shape is not None and _ONLY_INT.issuperset(map(type, self.shape))

    def __str__(self) -> str:
        name = "Tensor" if self.dtype is None else self.dtype.name
        if self.shape is None:
            return name
        return f"{name}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


def _as_size(size: Any) -> Size:
    if isinstance(size, str):
        return Symbol(size, 0)
    return size if isinstance(size, Symbol | Expression | None) else operator.index(size)


@dataclass(frozen=True, slots=True)
class ScalarType(Type):
    """A Python bool, int, float, complex or str. With a `size`, the number is symbolic."""

    kind: type
    size: Size = None

    def __post_init__(self) -> None:
        if self.kind not in SCALAR_KINDS:
            raise TypeError(f"expected bool, int, float, complex or str, got {self.kind!r}")

    def __str__(self) -> str:
        return self.kind.__name__


@dataclass(frozen=True, slots=True)
class LiteralType(Type):
    """One fixed value, such as None or a flag that the graph was made for. It may be omitted."""

    value: Any
    # For an object that can change: what a trace has read of it.
    held: AttributeSnapshot | None = field(default=None, init=False, compare=False, repr=False)

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, slots=True)
class SequenceType(Type):
    """A list, tuple or named tuple of fixed length, or a slice with its three bounds."""

    kind: type
    items: tuple[Type, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "items", tuple(self.items))

    def may_hold_arrays(self) -> bool:
        return any(item.may_hold_arrays() for item in self.items)

    def __str__(self) -> str:
        return f"{self.kind.__name__}[{', '.join(map(str, self.items))}]"


@dataclass(frozen=True, slots=True)
class DictType(Type):
    """A dict with fixed keys."""

    items: tuple[tuple[Any, Type], ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "items", _pairs(self.items))

    def may_hold_arrays(self) -> bool:
        return any(item.may_hold_arrays() for _, item in self.items)

    def __str__(self) -> str:
        return f"{{{', '.join(f'{key!r}: {item}' for key, item in self.items)}}}"


@dataclass(frozen=True, slots=True)
class ListType(Type):
    """A list of any length."""

    item: Type = ANY

    def __str__(self) -> str:
        return f"list[{self.item}, ...]"


@dataclass(frozen=True, slots=True)
class MappingType(Type):
    """A dict with any keys."""

    key: Type = ANY
    value: Type = ANY

    def __str__(self) -> str:
        return f"dict[{self.key}, {self.value}]"


@dataclass(frozen=True, slots=True)
class OptionalType(Type):
    """None, or a value of the type `item`. Such an input may be omitted."""

    item: Type

    def may_hold_arrays(self) -> bool:
        return self.item.may_hold_arrays()

    def __str__(self) -> str:
        return f"Optional[{self.item}]"


@dataclass(frozen=True, slots=True)
class DeviceType(Type):
    """A `Device`."""

    def __str__(self) -> str:
        return "Device"


@dataclass(frozen=True, slots=True)
class DTypeType(Type):
    """A `numpy.dtype`."""

    def __str__(self) -> str:
        return "DType"


@dataclass(frozen=True, slots=True)
class EnumType(Type):
    """A member of the enumeration `kind`."""

    kind: type[enum.Enum]

    def __str__(self) -> str:
        return self.kind.__name__


@dataclass(frozen=True, slots=True)
class ObjectType(Type):
    """An instance of `kind` that has at least these attributes."""

    kind: type = object
    attributes: tuple[tuple[str, Type], ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "attributes", _pairs(self.attributes))

    def __str__(self) -> str:
        attributes = ", ".join(f"{name}: {item}" for name, item in self.attributes)
        return f"{self.kind.__name__}({attributes})"


@dataclass(frozen=True, slots=True)
class FutureType(Type):
    """Work that has been started, and whose value will have the type `item`."""

    item: Type = ANY

    def __str__(self) -> str:
        return f"Future[{self.item}]"


@dataclass(frozen=True, slots=True)
class LazyType(Type):
    """Work that starts at the first wait for its value, which has the type `item`."""

    item: Type = ANY

    def __str__(self) -> str:
        return f"Lazy[{self.item}]"


_WITHOUT_ARRAYS = frozenset([ScalarType, LiteralType, DeviceType, DTypeType, EnumType])


def _pairs(items: Any) -> tuple[tuple[Any, Type], ...]:
    return tuple(items.items() if isinstance(items, Mapping) else items)


def type_of(value: object) -> Type:
    """The exact type of a constant or a literal."""
    if isinstance(value, np.ndarray | np.generic):
        return TensorType(value.dtype, value.shape)
    if type(value) in SCALAR_KINDS:
        return ScalarType(type(value))
    if isinstance(value, list | tuple):
        return SequenceType(type(value), tuple(map(type_of, value)))
    if isinstance(value, dict):
        return DictType(tuple((key, type_of(item)) for key, item in value.items()))
    if isinstance(value, Device):
        return DeviceType()
    if isinstance(value, np.dtype):
        return DTypeType()
    if isinstance(value, enum.Enum):
        return EnumType(type(value))
    return LiteralType(None) if value is None else ANY


def item_types(type_: Type) -> dict[Any, Type]:
    """By position or key, for a sequence or a dict of fixed size. Empty for any other type."""
    if isinstance(type_, SequenceType):
        return dict(enumerate(type_.items))
    return dict(type_.items) if isinstance(type_, DictType) else {}


def is_named_tuple(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_make")


def sequence_of(kind: Any, items: Iterable[Any]) -> Any:
    """A list, a tuple or a named tuple."""
    return getattr(kind, "_make", kind)(items)


def examples_in(type_: Type) -> list[tuple[TensorType, Example]] | None:
    """Each tensor in a value of this type with its example, or None if any size is unknown."""
    if isinstance(type_, TensorType):
        return None if type_.example is None else [(type_, type_.example)]
    if not type_.may_hold_arrays():
        return []
    if isinstance(type_, OptionalType):
        return examples_in(type_.item)
    if not isinstance(type_, SequenceType | DictType):
        return None
    parts = [examples_in(item) for item in item_types(type_).values()]
    return None if None in parts else [tensor for part in parts for tensor in part or ()]
