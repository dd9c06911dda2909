"""Opening a graph that is stored in a file."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from anabranch.engine.errors import ArchiveError, ParseError
from anabranch.engine.frontends.pt2 import HOW_TO_EXPORT, read_program
from anabranch.engine.frontends.training_mode import adopt_training_mode
from anabranch.engine.ir import Graph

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
    *,
    mmap: bool = False,
) -> Graph:
    """Read a `torch.export` archive (`.pt2`), without PyTorch, or graph text in UTF-8.

    Nothing in the file is unpickled or evaluated, and the only module that it can have imported
    is `scipy.special`, by naming one of its ufuncs. An archive's weights are checked
    against their checksums and read into memory, so the file may then change or go. A binary file
    object is read from its start. `constants` and `functions` serve text, as in `parse`.
    A model that was exported in training mode runs as in PyTorch, with a `UserWarning`.

    Args:
        mmap: Given a path, map the weights, so that processes share one copy. Replace such a
            file only by renaming another over it: writing to it changes or kills the process.
    """
    is_path = isinstance(path, str | os.PathLike)
    if not is_path and (isinstance(path, io.TextIOBase) or not hasattr(path, "read")):
        raise TypeError(f"expected a path or a binary file object, got {type(path).__name__}")
    if mmap and not is_path:
        raise TypeError("mmap=True needs a path, since a file object cannot be mapped")
    name = path if is_path else getattr(path, "name", "the file")
    try:
        with _opened(path) as file:
            file.seek(0)
            if not _is_zip(start := file.read(64)):
                return _read_text(file, start, constants, functions)
            if constants or functions:
                raise TypeError(
                    "constants and functions are for graph text: an archive has its own"
                )
            graph = read_program(file, mmap and not isinstance(file, io.BytesIO))
            adopt_training_mode(graph, name)
            return graph
    except ArchiveError as error:
        raise ArchiveError(f"cannot load {name}: {error}") from error.__cause__
    except ParseError as error:
        error.add_note(f"while loading {name}")
        raise


@contextlib.contextmanager
def _opened(source: str | os.PathLike[str] | IO[bytes]) -> Iterator[IO[bytes]]:
    """A file that can seek."""
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            yield file if file.seekable() else io.BytesIO(file.read())
    elif isinstance(getattr(source, "raw", source), io.BytesIO | io.FileIO):
        yield source if source.seekable() else io.BytesIO(source.read())
    else:  # Seeking may be slow in it, as in a download or a compressed stream.
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        yield io.BytesIO(source.read())


def _is_zip(start: bytes) -> bool:
    return start[:2] == b"PK" and start[2:4] in b"\x03\x04\x05\x06"


def _read_text(
    file: IO[bytes],
    start: bytes,
    constants: Mapping[str, Any] | None,
    functions: Mapping[str, Any] | None,
) -> Graph:
    from anabranch.engine.frontends import text  # Its parser is slow to import.

    if not start:
        raise ArchiveError("it is empty: copy or export it again")
    for pattern, what in _OTHER_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            raise ArchiveError(f"it is {what}")
    if file.seek(0, io.SEEK_END) > text.MAX_CHARACTERS:
        raise ArchiveError(
            f"it is no .pt2 archive, and is past the limit of {text.MAX_CHARACTERS:,} bytes "
            f"for graph text: {HOW_TO_EXPORT}"
        )
    file.seek(0)
    if _GRAPH_TEXT.search(content := file.read()):
        with contextlib.suppress(UnicodeDecodeError):
            return text.parse(str(content, "utf-8-sig"), constants, functions)
    raise ArchiveError(
        f"it is no .pt2 archive, nor graph text in UTF-8, and starts with {start[:16]!r}: "
        f"{HOW_TO_EXPORT}"
    )
