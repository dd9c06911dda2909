"""Checking one call's inputs against their types, and converting those that differ harmlessly."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import operator
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from anabranch.devices import CPU, Device, DeviceError, current_stream, device_of
from anabranch.devices.fence import all_arrays
from anabranch.devices.foreign import as_array, is_foreign
from anabranch.devices.subclasses import lost_meaning
from anabranch.engine.errors import InputError
from anabranch.engine.ir.sizes import Expression, Size, Symbol, evaluate, symbols_in
from anabranch.engine.ir.type_rules import conflicts
from anabranch.engine.ir.types import (
    DeviceType,
    DictType,
    DTypeType,
    EnumType,
    FutureType,
    LazyType,
    ListType,
    LiteralType,
    MappingType,
    ObjectType,
    OptionalType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
    sequence_of,
    type_of,
)
from anabranch.engine.ordering.regions import Layout, Region, RegionIndex
from anabranch.engine.passes.intervals import Bounds
from anabranch.engine.passes.ownership import Path
from anabranch.engine.passes.widening import Widening
from anabranch.futures import Future, Lazy

_NUMBER_CLASSES: dict[type, Any] = {
    bool: (bool, np.bool_),
    int: numbers.Integral,
    float: numbers.Real,
    complex: numbers.Complex,
}


class _Attribute(NamedTuple):
    """A step of a path that is no key."""

    name: str


def label(path: Path, kind: str = "input") -> str:
    """As in `input 'pair'[0]`."""
    steps = (f".{key.name}" if isinstance(key, _Attribute) else f"[{key!r}]" for key in path[1:])
    return f"{kind} {path[0]!r}{''.join(steps)}"


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray) or device_of(value):
        return str(TensorType(value.dtype, value.shape))
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    return repr(value) if isinstance(value, numbers.Number | None) else type(value).__name__


def _mismatch(path: Path, type_: Type, value: Any, detail: str = "") -> InputError:
    return InputError(f"{label(path)}: expected {type_}, got {_describe(value)}{detail}")


def _lost_meaning_in(value: Any) -> str | None:
    """NumPy makes one plain array of a list of rows, whatever they were."""
    if isinstance(value, list | tuple) and value and not isinstance(value[0], numbers.Number):
        return next(filter(None, map(_lost_meaning_in, value)), None)
    return None if device_of(value) else lost_meaning(value)


class InputChecker:
    def __init__(
        self,
        written: Mapping[Path, Device],
        widening: Widening,
        as_given: Mapping[Path, bool],
        unbounded: Container[Symbol],
    ) -> None:
        """`as_given` has the inputs that stay narrow, and whether each needs a widened copy."""
        self._as_given = as_given
        self._unbounded = unbounded
        self.widened_copies: dict[Path, Any] = {}
        self._written = written
        self._widening = widening
        self._setters: dict[Symbol, tuple[Path, str]] = {}
        self._derived: list[tuple[Expression, int, Path, str]] = []
        self._written_arrays: list[Any] = []
        self._written_paths: list[Path] = []
        self.sizes: dict[Symbol, int] = {}
        self.scale = 1.0
        self.widened: list[tuple[Path, Any, TensorType]] = []  # Each array as it was given.
        self._numbers: dict[Path, int] = {}

    def value(self, value: Any, type_: Type, path: Path) -> Any:
        accepted = self._convert(value, type_, path)
        if self._written and path in self._written:
            self._check_written(value, accepted, path)
        return accepted

    def _convert(self, value: Any, type_: Type, path: Path) -> Any:
        if isinstance(type_, TensorType):
            return self._tensor(value, type_, path)
        if isinstance(type_, ScalarType):
            return self._scalar(value, type_, path)
        match type_:
            case LiteralType(fixed):
                if not _is_same_literal(value, fixed):
                    raise InputError(f"{label(path)} is fixed: expected {type_}, got {value!r}")
                if type_.held and type_.held.has_changed(value):
                    raise InputError(
                        f"{label(path)} has changed since it was traced, and the graph holds its "
                        "old values. Trace again, or pass what changes as arrays or numbers"
                    )
            case SequenceType() | ListType():
                return self._sequence(value, type_, path)
            case DictType() | MappingType():
                return self._mapping(value, type_, path)
            case OptionalType(item):
                return None if value is None else self._convert(value, item, path)
            case FutureType(item) | LazyType(item):
                # A program has waited for the futures among its inputs, and passes their values.
                if not isinstance(value, Future):
                    return Lazy.ready(self._convert(value, item, path))
            case ObjectType():
                self._object(value, type_, path)
            case EnumType(kind):
                if not isinstance(value, kind):
                    raise _mismatch(path, type_, value)
            case DeviceType() | DTypeType():
                return _device_or_dtype(value, type_, path)
            case _ if is_foreign(value):
                return self._as_array(value, TensorType(), path)
        return value

    def _sequence(self, value: Any, type_: SequenceType | ListType, path: Path) -> Any:
        if not isinstance(value, list | tuple):
            raise _mismatch(path, type_, value)
        kind: Any = list if isinstance(type_, ListType) else type_.kind
        types = (type_.item,) * len(value) if isinstance(type_, ListType) else type_.items
        if len(value) != len(types):
            raise _mismatch(path, type_, value)
        items = [self.value(value[i], t, (*path, i)) for i, t in enumerate(types)]
        # Only a graph that may grow the list, or name the fields, can tell the kinds apart.
        kind_matters = isinstance(type_, ListType) or hasattr(kind, "_make")
        if any(map(operator.is_not, items, value)) or (kind_matters and type(value) is not kind):
            return sequence_of(kind, items)
        return value

    def _mapping(self, value: Any, type_: DictType | MappingType, path: Path) -> Any:
        if not isinstance(value, Mapping):
            raise _mismatch(path, type_, value)
        if isinstance(type_, DictType):
            types = dict(type_.items)
            if value.keys() != types.keys():
                raise _mismatch(path, type_, value)
        else:
            types = dict.fromkeys(value, type_.value)
            for key in value:
                if conflicts(type_.key, type_of(key)):
                    raise InputError(
                        f"{label(path)}: expected keys of the type {type_.key}, got {key!r}"
                    )
        parts = {key: self.value(value[key], t, (*path, key)) for key, t in types.items()}
        if all(part is value[key] for key, part in parts.items()):
            return value
        return {key: parts[key] for key in value}  # In the caller's order, which may be read.

    def _object(self, value: Any, type_: ObjectType, path: Path) -> None:
        if not isinstance(value, type_.kind):
            raise _mismatch(path, type_, value)
        for name, item in type_.attributes:
            if not hasattr(value, name):
                raise _mismatch(path, type_, value, f" without the attribute {name!r}")
            part, inner = getattr(value, name), (*path, _Attribute(name))
            if self.value(part, item, inner) is not part and item.may_hold_arrays():
                raise _mismatch(inner, item, part, ", and an attribute is never converted")

    def _scalar(self, value: Any, type_: ScalarType, path: Path) -> Any:
        kind = type_.kind
        if type(value) is not kind:
            is_allowed = isinstance(value, _NUMBER_CLASSES.get(kind, kind))
            if not is_allowed or type(value) is bool:
                raise _mismatch(path, type_, value)
            if isinstance(value, numbers.Integral) and kind is not int and abs(int(value)) > 2**53:
                raise _mismatch(path, type_, value, f", which would be rounded: pass {type_}(x)")
            if isinstance(value, np.integer) and (
                why := self._widening.objection_to_number(path, value.dtype)
            ):
                remedy = f"Trace with np.{value.dtype}(x), or pass int(x) if that is what you mean"
                raise _mismatch(path, type_, value, f": as an int, {why}. {remedy}")
            value = kind(value)
        if kind is int:
            self._numbers[path] = value
        if type_.size is not None:
            if type(type_.size) is int and type_.size != value:
                raise InputError(f"{label(path)} is fixed: expected {type_.size}, got {value!r}")
            self._size(type_.size, value, path, "its value")
        return value

    def _tensor(self, value: Any, type_: TensorType, path: Path) -> Any:
        array = value if type(value) is np.ndarray else self._as_array(value, type_, path)
        dtype, shape, narrow = type_.dtype, type_.shape, None
        if dtype is not None and array.dtype != dtype:
            widens = array.dtype.kind in "biu" and dtype.kind in "iu"
            if not np.can_cast(array.dtype, dtype, "safe" if widens else "equiv"):
                raise _mismatch(path, type_, array, ": the dtype differs")
            if not np.can_cast(array.dtype, dtype, "equiv"):
                self.widened.append((path, array, type_))
                narrow = array if path in self._as_given else None
            if narrow is None or self._as_given[path]:
                device = device_of(array)
                with current_stream(device) if device else contextlib.nullcontext():
                    array = array.astype(dtype)
        if shape is not None and array.shape != shape:
            if array.ndim != len(shape):
                raise _mismatch(path, type_, array, f": it has {array.ndim} axes, not {len(shape)}")
            for axis, (size, actual) in enumerate(zip(shape, array.shape, strict=True)):
                if type(size) is int and size != actual:
                    raise _mismatch(path, type_, array, f": axis {axis} must have the size {size}")
                self._size(size, actual, path, f"axis {axis}")
            if type_.example:
                self.scale = max(self.scale, array.size / max(type_.example.size, 1))
        if array is not value and isinstance(value, np.generic) and path not in self._written:
            # It stays a scalar, which is what a task or the caller would get.
            array, narrow = array[()], None if narrow is None else value
        if self._as_given and self._as_given.get(path):
            self.widened_copies[path] = array
        return array if narrow is None else narrow

    def _as_array(self, value: Any, type_: TensorType, path: Path) -> Any:
        if loss := _lost_meaning_in(value):
            raise _mismatch(path, type_, value, f": {loss}")
        try:
            array = as_array(value)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise _mismatch(path, type_, value, f" ({error})") from None
        if array.dtype.kind in "OSU":
            raise _mismatch(path, type_, value)
        if type_.dtype is None or hasattr(value, "dtype") or is_foreign(value):
            return array
        # Python's numbers have no width of their own, so they need only fit.
        ladder = "buifc"
        wanted = {"u": "i", "V": "f"}.get(type_.dtype.kind, type_.dtype.kind)
        if array.size and ladder.find(array.dtype.kind) > ladder.find(wanted):
            raise _mismatch(path, type_, value, f" holding {array.dtype} values")
        if array.size and array.dtype.kind == "b" and wanted == "i":
            return array  # It may be a mask, so it is widened only as an array of bools would be.
        try:
            return np.asarray(value, type_.dtype)
        except OverflowError as error:
            raise _mismatch(path, type_, value, f" ({error})") from None

    def _size(self, size: Size, actual: int, path: Path, what: str) -> None:
        if isinstance(size, Expression):
            self._derived.append((size, actual, path, what))
        elif isinstance(size, Symbol):
            first_path, first = self._setters.setdefault(size, (path, what))
            if self.sizes.setdefault(size, actual) != actual:
                raise InputError(
                    f"{label(path)}: {what} is {actual}, but expected {self.sizes[size]}, "
                    f"to match {first} of {label(first_path)}"
                )
            if not size.allows(actual) and (
                size not in self._unbounded or actual < (size.low or 0)
            ):
                raise InputError(f"{label(path)}: {what} is {actual}, but expected {_range(size)}")

    def derived_sizes(self) -> None:
        for size, actual, path, what in self._derived:
            for symbol in symbols_in(size):
                if symbol not in self.sizes:
                    self._solve(size, symbol, actual)
            expected = evaluate(size, self.sizes)
            if expected != actual:
                ranges = ", ".join(f"{symbol} is {_range(symbol)}" for symbol in symbols_in(size))
                wanted = f"{size}, where {ranges}" if expected is None else f"{size} = {expected}"
                raise InputError(f"{label(path)}: {what} is {actual}, but expected {wanted}")

    def _solve(self, size: Expression, symbol: Symbol, actual: int) -> None:
        """PyTorch derives an input's size from another only as `a * symbol + b`."""
        at_zero, at_one = (evaluate(size, self.sizes | {symbol: n}) for n in (0, 1))
        if at_zero is not None and at_one is not None and at_one != at_zero:
            solution, remainder = divmod(actual - at_zero, at_one - at_zero)
            if not remainder and symbol.allows(solution):
                self.sizes[symbol] = solution

    def harmless_widening(self) -> None:
        objection, widened, numbers = self._widening.objection, self.widened, self._numbers
        # The dtypes alone mostly settle it. Reading the values would wait for their device.
        if not objection({path: Bounds.of_dtype(a.dtype) for path, a, _ in widened}, numbers, {}):
            return
        bounds = {path: _bounds_of(array) for path, array, _ in widened}
        arrays = {path: array for path, array, _ in widened}
        if why := objection(bounds, numbers, arrays):
            alone = (w for w in widened if objection({w[0]: bounds[w[0]]}, numbers, arrays))
            path, array, type_ = next(alone, widened[0])
            raise _mismatch(
                path,
                type_,
                array,
                f": it is not widened, since {why}. Trace or export with {array.dtype}, or "
                f"convert it with astype({str(type_.dtype)!r}) if that is what you mean",
            )

    def _check_written(self, given: Any, accepted: Any, path: Path) -> None:
        problem = f"{label(path)} is written by the graph, so it"
        # DLPack and subclasses of ndarray give views, unless the dtype had to change as well.
        if accepted is not given and not (
            is_foreign(given)
            and (not accepted.size or Layout.of(accepted) == Layout.of(as_array(given)))
        ):
            raise InputError(
                f"{problem} cannot be converted: expected {_describe(accepted)}, "
                f"got {_describe(given)}"
            )
        home = self._written[path]
        for array in _arrays_in(accepted):
            if (device := device_of(array) or CPU) is not home:
                raise InputError(f"{problem} must be on {home}, but it is on {device}")
            if device is CPU and not array.flags.writeable:
                raise InputError(f"{problem} must be writable, but it is read-only")
            self._written_arrays.append(array)
            self._written_paths.append(path)

    def no_overlap(self, inputs: Mapping[str, Any]) -> None:
        leaves = {name: _leaves(value) for name, value in inputs.items()}
        arrays = list(itertools.chain(*leaves.values()))
        owners = {id(a) for a in arrays if type(a) is np.ndarray and a.flags.owndata}
        if len(owners) == len(arrays):  # Each has an allocation of its own.
            return
        index = RegionIndex()
        names = {_region_of(a): name for name, found in leaves.items() for a in found if a.size}
        for region in names:
            index.add(region)
        for path, written in zip(self._written_paths, self._written_arrays, strict=True):
            region = _region_of(written)
            near = index.near(region) if written.size else ()
            sharing = [names[other] for other in near if region.shares_memory(other, exactly=True)]
            if len(sharing) > 1:
                sharing.remove(path[0])
                raise InputError(
                    f"{label(path)} is written by the graph, so it must not overlap "
                    f"input {sharing[0]!r}"
                )


def _bounds_of(array: Any) -> Bounds:
    if not array.size:
        return Bounds(array.dtype, 0, 0)
    with current_stream(device_of(array) or CPU):
        return Bounds(array.dtype, int(array.min()), int(array.max()))


def _region_of(array: Any) -> Region:
    return Region(Layout.of(array), lambda: array)


def _is_same_literal(value: Any, fixed: Any) -> bool:
    if value is fixed:
        return True
    try:
        # NaN differs from itself, yet is the value that the graph was made for.
        return type(value) is type(fixed) and bool(
            value == fixed or (value != value and fixed != fixed)
        )
    except ValueError:  # A table compares element by element.
        return False


def _device_or_dtype(value: Any, type_: Type, path: Path) -> Any:
    try:
        if isinstance(type_, DeviceType):
            return Device(value)
        if isinstance(value, np.dtype | type | str):  # NumPy would take None, or an array, too.
            return np.dtype(value)
    except (TypeError, ValueError, DeviceError) as error:
        raise _mismatch(path, type_, value, f" ({error})") from None
    raise _mismatch(path, type_, value)


def _range(symbol: Symbol) -> str:
    low = symbol.low or 0
    return f"at least {low}" if symbol.high is None else f"from {low} to {symbol.high}"


def _arrays_in(value: Any) -> list[Any]:
    return [value] if type(value) is np.ndarray else all_arrays(value)


def _leaves(value: Any) -> list[Any]:
    """Like `_arrays_in`, but an array that a container holds twice counts twice."""
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [array for part in parts for array in _leaves(part)]
    return _arrays_in(value)
