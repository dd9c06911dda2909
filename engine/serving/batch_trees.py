"""Nested inputs and outputs as flat tables, with a path to each leaf."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anabranch.devices import device_of, to_host
from anabranch.devices.foreign import as_array, is_foreign
from anabranch.devices.pytorch import tensor_types
from anabranch.engine.ir.types import DictType, ObjectType, OptionalType, SequenceType, Type
from anabranch.engine.passes.ownership import Path


def is_array(item: Any) -> bool:
    return type(item) is np.ndarray or device_of(item) is not None


def is_tensor(item: Any) -> bool:
    return isinstance(item, tensor_types())


def is_joinable(item: Any) -> bool:
    """A function gets PyTorch's tensors as they are, so they are joined as tensors."""
    return is_array(item) or is_tensor(item)


def foreign_to_host(leaf: Any) -> Any:
    if is_tensor(leaf):
        leaf = leaf.detach().cpu()
    return to_host(as_array(leaf)) if is_foreign(leaf) else leaf


def is_output_array(item: Any) -> bool:
    """A task may return another library's array, and each request then gets one too."""
    return is_array(item) or (is_foreign(item) and hasattr(item, "__getitem__"))


def leaf_types(type_: Type, path: Path = ()) -> Iterator[tuple[Path, Type]]:
    if isinstance(type_, OptionalType):
        yield from leaf_types(type_.item, path)
    elif isinstance(type_, SequenceType):
        for index, item in enumerate(type_.items):
            yield from leaf_types(item, (*path, index))
    elif isinstance(type_, DictType | ObjectType):
        for key, item in type_.items if isinstance(type_, DictType) else type_.attributes:
            yield from leaf_types(item, (*path, key))
    else:
        yield path, type_


def _parts(item: Any) -> Mapping[Any, Any] | None:
    if type(item) is np.ndarray:
        return None
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if isinstance(item, dict):
        return item
    if dataclasses.is_dataclass(type(item)):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return None


def flatten(value: Any) -> tuple[dict[Path, Any], list[type]]:
    """The leaves of `value`, and the classes of its containers."""
    leaves: dict[Path, Any] = {}
    containers: list[type] = []
    _collect(value, (), leaves, containers)
    return leaves, containers


def _collect(item: Any, path: Path, leaves: dict[Path, Any], containers: list[type]) -> None:
    parts = _parts(item)
    if parts is None:
        leaves[path] = item
        return
    containers.append(type(item))
    for key, part in parts.items():
        _collect(part, (*path, key), leaves, containers)


def rebuild(value: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """`value` with these leaves in place of its own. It shares no container with `value`."""
    parts = _parts(value)
    if parts is None:
        return leaves.get(path, value)
    rebuilt = {key: rebuild(part, leaves, (*path, key)) for key, part in parts.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(rebuilt.values())
    copied = copy.copy(value)
    for key, part in rebuilt.items():
        if isinstance(copied, dict):
            copied[key] = part
        else:
            object.__setattr__(copied, key, part)  # The dataclass may be frozen.
    return copied
