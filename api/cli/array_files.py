"""A graph's inputs and outputs as the flat keys of an `.npz` file.

The parts of a list, a tuple or a dict have keys such as `pair.0` and `table.bias`.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from anabranch.devices import Device, Error, to_host
from anabranch.engine.errors import InputError
from anabranch.engine.ir import Graph
from anabranch.engine.ir.spelling import printable
from anabranch.engine.ir.types import (
    SCALAR_KINDS,
    DeviceType,
    DictType,
    DTypeType,
    FutureType,
    LazyType,
    ListType,
    LiteralType,
    MappingType,
    OptionalType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
)
from anabranch.futures import Future

Arrays = dict[str, np.ndarray[Any, Any]]

_OUTPUT = "output"
_KEYS_SHOWN = 10


def read(path: Path) -> Arrays:
    with path.open("rb") as stream:
        file = stream if stream.seekable() else io.BytesIO(stream.read())  # As from a pipe.
        if not zipfile.is_zipfile(file):
            raise InputError(
                f"{path} is no .npz file, or only part of one: "
                "save the arrays with np.savez(path, name=array)"
            )
        file.seek(0)
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {key: _entry(archive, key, path) for key in archive}


def _entry(archive: Mapping[str, Any], key: str, path: Path) -> Any:
    try:
        array = archive[key]
    except Exception as error:  # NumPy, zipfile and each decompressor have their own.
        problem = str(error)
        if "Object arrays" in problem:
            problem = (
                "it holds Python objects, which are never unpickled. Save plain arrays, with a "
                f"key such as '{key}.0' or '{key}.name' for each part of a list or a dict"
            )
        raise InputError(f"cannot read {key!r} from {path}: {problem}") from None
    if not isinstance(array, np.ndarray):
        raise InputError(f"{path} is a zip file, but its entry {key!r} is no NumPy array")
    # np.savez writes bfloat16 as pairs of raw bytes.
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array


def write(path: Path, arrays: Arrays) -> None:
    # Not np.savez, which takes the keys as keywords and so refuses one called "file".
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def inputs_from(arrays: Arrays, graph: Graph, source: object) -> dict[str, Any]:
    """The inputs of `graph` by name, put together from `arrays`. All of those must be used."""
    builder = _Builder(arrays)
    inputs = {value.name: builder.build(value.name, value.type) for value in graph.inputs}
    unused = [key for key in arrays if key not in builder.used]
    problems = [f"lacks {_listed(map(repr, builder.missing))}"] if builder.missing else []
    problems += [f"has {_listed(map(repr, unused))}, which no input takes"] if unused else []
    if problems:
        expected = _listed(f"{key!r} ({type_})" for key, type_ in input_keys(graph))
        raise InputError(f"{source} {', and '.join(problems)}. The graph takes {expected}")
    return inputs


def _listed(items: Iterable[str]) -> str:
    words = list(items)
    more = f" and {len(words) - _KEYS_SHOWN:,} more" if len(words) > _KEYS_SHOWN else ""
    return ", ".join(words[:_KEYS_SHOWN]) + more or "nothing"


class _Builder:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._steps: dict[str, dict[str, None]] = {}  # For each start of a key, the next names.
        for key in arrays:
            while "." in key:
                key, _, step = key.rpartition(".")
                self._steps.setdefault(key, {})[step] = None
        self.used: set[str] = set()
        self.missing: list[str] = []

    def build(self, key: str, type_: Type) -> Any:
        if key in self._arrays:
            self.used.add(key)
            return _from_array(self._arrays[key], type_)
        steps = self._steps.get(key, {})
        match type_:
            case LiteralType(value):
                return value
            case OptionalType(item):
                return self.build(key, item) if steps else None
            case FutureType(item) | LazyType(item):
                return self.build(key, item)
            case SequenceType(kind, items):
                parts = [self.build(f"{key}.{index}", item) for index, item in enumerate(items)]
                return parts if kind is list else tuple(parts)
            case DictType(fields):
                return {name: self.build(f"{key}.{name}", item) for name, item in fields}
            case ListType(item) if steps:
                return [self.build(f"{key}.{index}", item) for index in range(len(steps))]
            case MappingType(names, item) if steps:
                is_numbered = names == ScalarType(int) and all(map(str.isdecimal, steps))
                convert: Callable[[str], Any] = int if is_numbered else str
                return {convert(step): self.build(f"{key}.{step}", item) for step in steps}
        self.missing.append(key)
        return None


def _from_array(array: Any, type_: Type) -> Any:
    """What np.savez made `array` from. Whatever does not fit is left for the program to refuse."""
    match type_:
        case OptionalType(item) | FutureType(item) | LazyType(item):
            return _from_array(array, item)
        case TensorType(dtype) if dtype is not None and _is_narrow(dtype):
            if array.dtype == np.dtype(f"V{dtype.itemsize}"):
                return array.view(dtype)
            return array.astype(dtype) if array.dtype == np.float32 else array
        case ListType(item) if array.ndim:
            return [_from_array(array[index, ...], item) for index in range(len(array))]
        case SequenceType(kind, items) if array.shape[:1] == (len(items),):
            parts = [_from_array(array[index, ...], item) for index, item in enumerate(items)]
            return parts if kind is list else tuple(parts)
        case ScalarType() | LiteralType() | DeviceType() | DTypeType() if not array.ndim:
            return array.item()
    return array


def _is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of those, like bfloat16, that the file format has no name for."""
    return dtype.type.__module__ == ml_dtypes.__name__


def input_keys(graph: Graph) -> list[tuple[str, Type]]:
    return [leaf for value in graph.inputs for leaf in _typed_keys(value.name, value.type)]


def output_keys(graph: Graph) -> list[tuple[str, Type]]:
    """The keys that `arrays_of` will give, as far as the types tell."""
    types = tuple(value.type for value in graph.outputs)
    whole = types[0] if len(types) == 1 else SequenceType(tuple, types)
    tops = whole.items if isinstance(whole, DictType) else ((_OUTPUT, whole),)
    leaves = (leaf for name, item in tops for leaf in _typed_keys(str(name), item))
    return [(key, type_) for key, type_ in leaves if type_ != LiteralType(None)]


def _typed_keys(key: str, type_: Type) -> Iterator[tuple[str, Type]]:
    parts: Iterable[tuple[Any, Type]]
    match type_:
        case FutureType(item) | LazyType(item):
            yield from _typed_keys(key, item)
            return
        case DictType(fields):
            parts = fields
        case SequenceType(kind, items) if not _is_row(kind, [_kind_of(item) for item in items]):
            parts = enumerate(items)
        case _:
            yield key, type_
            return
    for name, item in parts:
        yield from _typed_keys(f"{key}.{name}", item)


def _kind_of(type_: Type) -> type | None:
    return type_.kind if isinstance(type_, ScalarType) else None


def _is_row(kind: type, item_kinds: Sequence[type | None]) -> bool:
    """Whether a sequence is saved as one array: a list of numbers, or strings, of one kind."""
    kinds = set(item_kinds)
    return kind is list and len(kinds) <= 1 and kinds.issubset(SCALAR_KINDS)


def arrays_of(result: Any, written: Mapping[str, Any]) -> Arrays:
    """What to save for a run's result, and for the inputs that it wrote."""
    tops = list(result.items()) if isinstance(result, dict) else [(_OUTPUT, result)]
    arrays: Arrays = {}
    for name, top in (*tops, ("input", written)):
        for key, leaf in _leaves(str(name), top):
            if (key := printable(key)) in arrays:
                raise Error(f"two outputs would be saved under the key {key!r}")
            arrays[key] = _to_array(key, leaf)
    return arrays


def _leaves(key: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Future):
        yield from _leaves(key, item.result())
    elif isinstance(item, Mapping):
        for name, part in item.items():
            yield from _leaves(f"{key}.{name}", part)
    elif isinstance(item, list | tuple) and not _is_row(type(item), list(map(type, item))):
        for index, part in enumerate(item):
            yield from _leaves(f"{key}.{index}", part)
    elif item is not None:
        yield key, item


def _to_array(key: str, item: Any) -> Any:
    array = np.asarray(str(item) if isinstance(item, Device | np.dtype) else to_host(item))
    if array.dtype.hasobject:
        raise Error(f"cannot save {key!r}: only a pickle could hold this {type(item).__name__}")
    return array.astype(np.float32) if _is_narrow(array.dtype) else array
