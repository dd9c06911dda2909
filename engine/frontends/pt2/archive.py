"""The zip container: finding its program, and reading its entries within limits."""

from __future__ import annotations

import io
import mmap
import re
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from anabranch.engine.errors import ArchiveError
from anabranch.engine.frontends.pt2.budget import Budget

HOW_TO_EXPORT = (
    "export the model with torch.export.save(torch.export.export(model, args), path), "
    "in PyTorch 2.9 or later"
)

# All entries together may expand to the larger of a size and a multiple of the file's size.
MAX_EXPANDED_BYTES, MAX_EXPANSION = 256 << 20, 100
# The same for one JSON entry, whose objects take many times the memory of its text.
MAX_JSON_BYTES, MAX_JSON_EXPANSION = 32 << 20, 200

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of a name and an extra field.
_ALIGNMENT = 16
_CACHE_LINE = 64
_CHUNK = 1 << 18  # It stays in the cache while it is read, checked and copied.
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
    """With `mapped`, the weights become views of the file itself where they can."""

    def __init__(self, file: IO[bytes], mapped: bool) -> None:
        self._size = file.seek(0, io.SEEK_END)
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else None
        self.budget = Budget(self._size)
        self._zip = zipfile.ZipFile(file)
        # Some Windows tools write their own separator.
        self._entries = {info.filename.replace("\\", "/"): info for info in self._zip.infolist()}
        self._root, self.program_name = self._find_program()
        expanded = sum(info.file_size for info in self._entries.values())
        _limit("it", expanded, self._size, MAX_EXPANDED_BYTES, MAX_EXPANSION)
        if "byteorder" in self and self._text("byteorder").strip() != "little":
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
        return self.budget.parse_json(self._text(name))

    def _text(self, name: str) -> str:
        info = self._entry(name)
        stored = min(info.compress_size, self._size)
        _limit(f"its entry {name}", info.file_size, stored, MAX_JSON_BYTES, MAX_JSON_EXPANSION)
        self.budget.spend(2 * info.file_size)
        return str(self._read(info).data, "utf-8-sig")

    def payload(self, name: str) -> np.ndarray[Any, Any]:
        """An entry's bytes, read-only, which have matched their checksum."""
        info = self._entry(name)
        if self._mapping is None or info.compress_type != zipfile.ZIP_STORED:
            return self._read(info)
        start = data_offset(self._mapping, info)
        if start % _ALIGNMENT:  # Another tool has zipped it again.
            return self._read(info)
        for _ in self._chunks(info):  # Not through the mapping, which would make it all resident.
            pass
        return np.frombuffer(self._mapping, np.uint8, info.file_size, start)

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

    def _read(self, info: zipfile.ZipInfo) -> np.ndarray[Any, Any]:
        room = np.empty(info.file_size + _CACHE_LINE, np.uint8)
        start = end = -room.ctypes.data % _CACHE_LINE
        for chunk in self._chunks(info):
            room.data[end : end + len(chunk)] = chunk
            end += len(chunk)
        room.flags.writeable = False
        return room[start:end]

    def _chunks(self, info: zipfile.ZipInfo) -> Iterator[bytes]:
        """`zipfile` compares the checksum once it has read the last of them."""
        with self._zip.open(info) as entry:
            left = info.file_size
            while chunk := entry.read(min(left, _CHUNK)):
                left -= len(chunk)
                yield chunk
        if left:
            raise zipfile.BadZipFile(f"{info.filename} is shorter than it claims")


def data_offset(whole: Any, info: zipfile.ZipInfo) -> int:
    """Where an entry's own bytes begin in those of its zip file."""
    lengths: tuple[int, ...] = _LOCAL_HEADER.unpack_from(whole, info.header_offset)
    return info.header_offset + _LOCAL_HEADER.size + sum(lengths)


def _limit(what: str, expanded: int, stored: int, allowance: int, ratio: int) -> None:
    if expanded > max(allowance, ratio * stored):
        raise ArchiveError(
            f"{what} expands from {stored:,} to {expanded:,} bytes, past the limit of "
            f"{allowance >> 20} MiB or {ratio} times its size: if you trust it, zip it again "
            "without compression"
        )
