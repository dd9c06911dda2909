"""The zip container: finding its program, and reading its entries within limits."""

from __future__ import annotations

import json
import re
import struct
import zipfile
from typing import IO, Any

import numpy as np

from anabranch.engine.ir.errors import ArchiveError

HOW_TO_EXPORT = (
    "export the model with torch.export.save(torch.export.export(model, args), path), "
    "in PyTorch 2.9 or later"
)

# All entries together may expand to the larger of a size and a multiple of the file's size.
MAX_EXPANDED_BYTES, MAX_EXPANSION = 256 << 20, 100
# The same for one JSON entry, whose objects take many times the memory of its text.
MAX_JSON_BYTES, MAX_JSON_EXPANSION = 32 << 20, 200

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # It ends with the lengths of a name and an extra field.
_ALIGNMENT = 16
_ENCRYPTED = 1
# The top folder is named after the file as it was called when it was saved.
_PROGRAM = re.compile(r"(|.*/)models/([^./][^/]*)\.json")
# What a zip file without a program is, going by one of its entries.
_OTHER_ZIPS = {
    "serialized_exported_program.json": "in the pickled layout of PyTorch 2.7 and earlier",
    "constants.pkl": "a TorchScript file, from torch.jit.save",
    "data.pkl": "a pickle from torch.save, which holds no graph",
    ".so": "compiled code from AOTInductor, without its graph",
    ".npy": "a NumPy .npz file",
    ".pt2": "a zip file with an archive inside, so unzip it first, or else",
}


class Archive:
    """`content` holds the same bytes as `file`, and the weights become views of it."""

    def __init__(self, file: IO[bytes], content: Any) -> None:
        self._content = content
        self._zip = zipfile.ZipFile(file)
        # Some Windows tools write their own separator.
        self._entries = {info.filename.replace("\\", "/"): info for info in self._zip.infolist()}
        self._root, self.program_name = self._find_program()
        expanded = sum(info.file_size for info in self._entries.values())
        _limit("it", expanded, len(content), MAX_EXPANDED_BYTES, MAX_EXPANSION)
        if "byteorder" in self and self._read(self._entry("byteorder")).strip() != b"little":
            raise ArchiveError("its weights are not little-endian: export it on such a machine")

    def _find_program(self) -> tuple[str, str]:
        matches = filter(None, map(_PROGRAM.fullmatch, self._entries))
        found = [(match[1], match[2]) for match in matches]
        found = [each for each in found if each[1] == "model"] or found
        if len(found) > 1:
            names = ", ".join(f"{root}{name}" for root, name in found[:5])
            raise ArchiveError(f"it holds several programs ({names}): save each to its own file")
        if found:
            return found[0]
        for ending, what in _OTHER_ZIPS.items():
            if any(name.endswith(ending) for name in self._entries):
                raise ArchiveError(f"it is {what}: {HOW_TO_EXPORT}")
        raise ArchiveError(f"it is a zip file that holds no exported program: {HOW_TO_EXPORT}")

    def __contains__(self, name: str) -> bool:
        return self._root + name in self._entries

    def json(self, name: str) -> Any:
        info = self._entry(name)
        stored = min(info.compress_size, len(self._content))
        _limit(f"its entry {name}", info.file_size, stored, MAX_JSON_BYTES, MAX_JSON_EXPANSION)
        return json.loads(self._read(info))

    def payload(self, name: str) -> np.ndarray[Any, Any]:
        """An entry's bytes, read-only. They are copied only if another tool has zipped them."""
        info = self._entry(name)
        magic, *lengths = _LOCAL_HEADER.unpack_from(self._content, info.header_offset)
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if info.compress_type != zipfile.ZIP_STORED or start % _ALIGNMENT:
            return np.frombuffer(self._read(info), np.uint8)
        if magic != b"PK\x03\x04" or info.file_size != info.compress_size:
            raise zipfile.BadZipFile(f"the header of {name} is wrong")
        return np.frombuffer(self._content, np.uint8, info.file_size, start)

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if name not in self:
            raise ArchiveError(f"its entry {name} is missing: copy or export it again")
        info = self._entries[self._root + name]
        if info.flag_bits & _ENCRYPTED:
            raise ArchiveError("it is encrypted: zip it again without a password")
        # The other methods cannot be stopped at the size that the entry claims to have.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ArchiveError("it is compressed by an unusual method: zip it again with deflate")
        return info

    def _read(self, info: zipfile.ZipInfo) -> bytes:
        with self._zip.open(info) as entry:
            return entry.read(info.file_size)


def _limit(what: str, expanded: int, stored: int, allowance: int, ratio: int) -> None:
    if expanded > max(allowance, ratio * stored):
        raise ArchiveError(
            f"{what} expands from {stored:,} to {expanded:,} bytes, past the limit of "
            f"{allowance >> 20} MiB or {ratio} times its size: if you trust it, zip it again "
            "without compression"
        )
