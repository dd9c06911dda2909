"""Opening a graph that is stored in a file."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from anabranch.engine.frontends.pt2 import HOW_TO_EXPORT, read_program
from anabranch.engine.ir import Graph
from anabranch.engine.ir.errors import ArchiveError, ParseError

# Files that are easily taken for an archive, by their first bytes.
_OTHER_FORMATS = {
    rb"\x80[\x02-\x05]": f"a pickle, such as an old torch.save file: {HOW_TO_EXPORT}",
    rb".{5}\0\0\0\{": f"a safetensors file, which holds weights but no graph: {HOW_TO_EXPORT}",
    rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]": f"an ONNX model: {HOW_TO_EXPORT}",
    rb"GGUF": f"a GGUF file: {HOW_TO_EXPORT}",
    rb".{4}ET\d\d": f"an ExecuTorch program: {HOW_TO_EXPORT}",
    rb"\x1f\x8b": "a gzip file: unpack it first",
    rb"version https://git-lfs": "a Git LFS pointer: fetch the real file with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "a web page: download the file itself",
}
_GRAPH_TEXT = re.compile(rb"graph\s*+\(|anabranch\s++format|^[ \t]*+%\w", re.MULTILINE)


def load(
    path: str | os.PathLike[str] | IO[bytes],
    constants: Mapping[str, Any] | None = None,
    functions: Mapping[str, Any] | None = None,
) -> Graph:
    """Read a `torch.export` archive (`.pt2`), without PyTorch, or graph text in UTF-8.

    Nothing in the file is unpickled, imported or evaluated. Given a path, an archive's weights are
    mapped, not copied, so do not overwrite the file while the graph is in use. A binary file object
    is read into memory, from its start. `constants` and `functions` serve text, as in `parse`.
    """
    is_path = isinstance(path, str | os.PathLike)
    if not is_path and (isinstance(path, io.TextIOBase) or not hasattr(path, "read")):
        raise TypeError(f"expected a path or a binary file object, got {type(path).__name__}")
    name = path if is_path else getattr(path, "name", "the file")
    try:
        with _opened(path) as (file, content):
            if not _is_zip(content[:4]):
                return _read_text(content, constants, functions)
            if constants or functions:
                raise TypeError(
                    "constants and functions are for graph text: an archive has its own"
                )
            return read_program(file, content)
    except ArchiveError as error:
        raise ArchiveError(f"cannot load {name}: {error}") from error.__cause__
    except ParseError as error:
        error.add_note(f"while loading {name}")
        raise


@contextlib.contextmanager
def _opened(source: str | os.PathLike[str] | IO[bytes]) -> Iterator[tuple[IO[bytes], Any]]:
    """A file that can seek, and a buffer with the same bytes that outlives it."""
    if not isinstance(source, str | os.PathLike):
        yield _in_memory(source)
        return
    with Path(source).open("rb") as file:
        if os.fstat(file.fileno()).st_size:
            yield file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        else:  # Empty, or a pipe: neither can be mapped.
            yield _in_memory(file)


def _in_memory(stream: IO[bytes]) -> tuple[IO[bytes], bytes]:
    if hasattr(stream, "seekable") and stream.seekable():
        stream.seek(0)
    content = stream.read()
    return io.BytesIO(content), content


def _is_zip(start: bytes) -> bool:
    return start[:2] == b"PK" and start[2:] in b"\x03\x04\x05\x06"


def _read_text(
    content: Any, constants: Mapping[str, Any] | None, functions: Mapping[str, Any] | None
) -> Graph:
    from anabranch.engine.frontends import text  # Its parser is slow to import.

    start = content[:64]
    if not start:
        raise ArchiveError("it is empty: copy or export it again")
    for pattern, what in _OTHER_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            raise ArchiveError(f"it is {what}")
    if len(content) > text.MAX_CHARACTERS:
        raise ArchiveError(
            f"it is no .pt2 archive, and is past the limit of {text.MAX_CHARACTERS:,} bytes "
            f"for graph text: {HOW_TO_EXPORT}"
        )
    if _GRAPH_TEXT.search(content):
        with contextlib.suppress(UnicodeDecodeError):
            return text.parse(str(content, "utf-8-sig"), constants, functions)
    raise ArchiveError(
        f"it is no .pt2 archive, nor graph text in UTF-8, and starts with {start[:16]!r}: "
        f"{HOW_TO_EXPORT}"
    )
