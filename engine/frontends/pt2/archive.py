"""The zip container: its JSON entries, and its weights as views of the mapped file."""

from __future__ import annotations

import json
import mmap
import os
import struct
import zipfile
from typing import Any

import numpy as np

from anabranch.engine.frontends.pt2.schema import dtype_of
from anabranch.engine.ir.errors import ArchiveError

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field.
_ALIGNMENT = 16


class Archive:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._zip = zipfile.ZipFile(path)
        try:
            assert self._zip.fp is not None
            self._mapped = mmap.mmap(self._zip.fp.fileno(), 0, access=mmap.ACCESS_READ)
            # The top folder is named after the file as it was called when it was saved.
            programs = [n for n in self._zip.namelist() if n.endswith("models/model.json")]
            if not programs:
                raise ArchiveError(
                    "it is a zip file, but holds no exported program. Write it with "
                    "torch.export.save(torch.export.export(...)), from PyTorch 2.9 or later"
                )
        except BaseException:
            self._zip.close()
            raise
        self._root = programs[0].removesuffix("models/model.json")
        self._payloads: dict[str, Any] = {}

    def close(self) -> None:
        """Close the file. The mapping lasts for as long as any weight does."""
        self._zip.close()

    def json(self, name: str) -> Any:
        return json.loads(self._zip.read(self._root + name))

    def tensors(self) -> dict[str, Any]:
        """Every weight and constant by its qualified name. Tied weights are one array."""
        tensors, by_layout = {}, {}
        for folder in ("weights", "constants"):
            config = f"data/{folder}/model_{folder}_config.json"
            if self._root + config not in self._zip.NameToInfo:
                raise ArchiveError("its weights are pickled: export it with PyTorch 2.9 or later")
            for name, entry in self.json(config)["config"].items():
                if entry["use_pickle"]:
                    raise ArchiveError(f"{name} is a pickled object, and nothing is unpickled")
                payload = f"data/{folder}/{entry['path_name']}"
                layout = (payload, json.dumps(entry["tensor_meta"]))
                if layout not in by_layout:
                    by_layout[layout] = self._tensor(name, payload, entry["tensor_meta"])
                tensors[name] = by_layout[layout]
        return tensors

    def _payload(self, name: str) -> Any:
        if name not in self._payloads:
            info = self._zip.getinfo(self._root + name)
            lengths = _LOCAL_HEADER.unpack_from(self._mapped, info.header_offset)
            start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if info.compress_type == zipfile.ZIP_STORED and start % _ALIGNMENT == 0:
                self._payloads[name] = np.frombuffer(self._mapped, np.uint8, info.file_size, start)
            else:  # It has been zipped again by another tool.
                self._payloads[name] = np.frombuffer(self._zip.read(info), np.uint8)
        return self._payloads[name]

    def _tensor(self, name: str, payload: str, meta: dict[str, Any]) -> Any:
        dtype = dtype_of(meta["dtype"])
        shape = [size["as_int"] for size in meta["sizes"]]
        if 0 in shape:
            return np.empty(shape, dtype)
        strides = [stride["as_int"] * dtype.itemsize for stride in meta["strides"]]
        offset = meta["storage_offset"]["as_int"] * dtype.itemsize
        storage = self._payload(payload)
        if not storage.size:
            raise ArchiveError(f"{name} has no data: the model was exported with fake weights")
        try:
            return np.ndarray(shape, dtype, storage, offset, strides)
        except (TypeError, ValueError) as error:
            raise ArchiveError(f"the sizes and strides of {name} leave its storage") from error
