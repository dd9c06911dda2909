"""An archive's parameters, buffers and tensor constants, as views of its payloads."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.errors import ArchiveError
from anabranch.engine.frontends.pt2.archive import HOW_TO_EXPORT, Archive
from anabranch.engine.frontends.pt2.schema import ATEN, dtype_of, natural
from anabranch.engine.frontends.pt2.subclasses import Pickled
from anabranch.engine.ir import Graph, Value
from anabranch.engine.ir.types import TensorType, Type

_STRIDED = 7


class _Layout(NamedTuple):
    """Where a tensor lies in its payload, counted in elements."""

    payload: str
    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return 0
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((size - 1) * stride for size, stride in steps) + 1


class Subclass:
    """A weight, or a part of one, that the program can only take apart."""

    def __init__(self, name: str, read: Callable[[], Pickled], path: tuple[str, ...] = ()) -> None:
        self.name, self._read, self._path = name, read, path
        self._parts: dict[str, Value | Subclass] = {}

    def part(self, graph: Graph, attribute: str, type_: Type) -> Value | Subclass:
        if attribute not in self._parts:
            name, path = f"{self.name}.{attribute}", (*self._path, attribute)
            if (inner := self._read().find(path)) is None:
                self._parts[attribute] = Subclass(name, self._read, path)
            else:
                layout = _Layout("", inner.storage.dtype, *inner[1:])
                _require_type(name, layout, type_)
                with graph.inserting_before(next(iter(graph.block), graph.block.output_node)):
                    self._parts[attribute] = graph.constant(
                        _view(name, layout, inner.storage), name
                    )
        return self._parts[attribute]


def add_weights(graph: Graph, archive: Archive, wanted: Mapping[str, Type]) -> dict[str, Any]:
    """A value for each qualified name in `wanted`, which gives the type that the program expects.

    Weights that share memory in PyTorch do so here, so that a write to one shows in the others.
    """
    entries = _entries(archive)
    storages: dict[tuple[str, np.dtype[Any]], dict[_Layout, list[str]]] = defaultdict(dict)
    values: dict[str, Value | Subclass] = {}
    subclasses: dict[str, Subclass] = {}  # By their payloads, which tied weights share.
    for name, type_ in wanted.items():
        if name not in entries:
            raise ArchiveError(f"it lacks the weight {name}: export it again")
        folder, entry = entries[name]
        if entry["use_pickle"]:
            path = folder + entry["path_name"]
            subclass = Subclass(name, cache(partial(_read_pickled, archive, name, path)))
            values[name] = subclasses.setdefault(path, subclass)
            continue
        layout = _layout(name, folder, entry)
        _require_type(name, layout, type_)
        storages[layout.payload, layout.dtype].setdefault(layout, []).append(name)

    payloads = {path: archive.payload(path) for path in dict.fromkeys(p for p, _ in storages)}
    for (path, dtype), users in storages.items():
        storage = np.frombuffer(payloads[path], dtype, payloads[path].size // dtype.itemsize)
        arrays = {layout: _view(names[0], layout, storage) for layout, names in users.items()}
        whole = graph.constant(storage, path.rpartition("/")[2]) if _overlap(users) else None
        for layout, names in users.items():
            if whole is None or not layout.end:
                value = graph.constant(arrays[layout], names[0])
            else:  # Compiling folds these views, unless the program writes to one of them.
                view = {"size": list(layout.shape), "stride": list(layout.strides)}
                arguments = {"self": whole, **view, "storage_offset": layout.offset}
                target = f"{ATEN}as_strided.default"
                value = graph.insert(target, arguments, [wanted[names[0]]], "c").output
            values.update(dict.fromkeys(names, value))
    return values


def _read_pickled(archive: Archive, name: str, path: str) -> Pickled:
    return Pickled(name, archive.payload(path), archive.budget)


def _require_type(name: str, layout: _Layout, type_: Type) -> None:
    if (stored := TensorType(layout.dtype, layout.shape)) != type_:
        raise ArchiveError(
            f"its program needs {name} as {type_}, but the sizes or dtype of its storage "
            f"give {stored}: export it again"
        )


def _entries(archive: Archive) -> dict[str, tuple[str, Any]]:
    entries: dict[str, tuple[str, Any]] = {}
    for kind in ("weights", "constants"):
        folder = f"data/{kind}/"
        config = f"{folder}{archive.program_name}_{kind}_config.json"
        if config not in archive and f"{folder}{archive.program_name}.pt" in archive:
            raise ArchiveError(f"it has the pickled layout of PyTorch 2.8: {HOW_TO_EXPORT}")
        entries |= {name: (folder, entry) for name, entry in archive.json(config)["config"].items()}
    return entries


def _layout(name: str, folder: str, entry: Mapping[str, Any]) -> _Layout:
    meta = entry["tensor_meta"]
    if meta["layout"] != _STRIDED:
        raise ArchiveError(f"{name} is not a dense tensor: call to_dense() and export it again")
    try:
        # NumPy would accept a negative stride, and read before the storage.
        offset = natural(meta["storage_offset"]["as_int"])
        shape = tuple(natural(size["as_int"]) for size in meta["sizes"])
        strides = tuple(natural(stride["as_int"]) for stride in meta["strides"])
    except ValueError as error:
        raise _leaves_storage(name, str(error)) from None
    return _Layout(folder + entry["path_name"], dtype_of(meta["dtype"]), offset, shape, strides)


def _view(name: str, layout: _Layout, storage: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if not layout.end:
        return storage[:0].reshape(layout.shape)
    if not storage.size:
        raise ArchiveError(
            f"{name} has no data, so the model had fake or meta weights: "
            "load its real weights and export it again"
        )
    if layout.end > storage.size:
        raise _leaves_storage(name, f"they need {layout.end} elements of {storage.size}")
    width = layout.dtype.itemsize
    strides = [stride * width for stride in layout.strides]
    return np.ndarray(
        layout.shape, layout.dtype, storage.view(np.uint8), layout.offset * width, strides
    )


def _leaves_storage(name: str, detail: str) -> ArchiveError:
    return ArchiveError(
        f"the sizes, strides and offset of {name} leave its storage ({detail}): "
        "copy or export it again"
    )


def _overlap(layouts: Mapping[_Layout, object]) -> bool:
    spans = sorted((layout.offset, layout.end) for layout in layouts if layout.end)
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))
