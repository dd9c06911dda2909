"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path


def require_writable(path: Path) -> None:
    """Raise the `OSError` that `write_all` would, before any work is spent on the content."""
    with _draft_of(path):
        pass


def write_all(writers: Mapping[Path, Callable[[Path], object]]) -> None:
    """Have each function write a draft. Only if all succeed do the drafts become the files."""
    with contextlib.ExitStack() as stack:
        drafts = {}
        for path, write in writers.items():
            drafts[path] = stack.enter_context(_draft_of(path))
            write(drafts[path])
        # Copies first: they need descriptors and room, which renames do not.
        for path in sorted(drafts, key=_is_special, reverse=True):
            with _blaming(path):
                _put_in_place(drafts[path], path)


def _is_special(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _put_in_place(draft: Path, path: Path) -> None:
    if _is_special(path):  # A rename would destroy a pipe or a device.
        with draft.open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
    else:
        draft.replace(os.path.realpath(path))


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A new file that can be renamed to `path`, and is gone afterwards."""
    with _blaming(path):
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        # Beside what a link points to, since a rename cannot cross file systems.
        folder = tempfile.gettempdir() if _is_special(path) else Path(os.path.realpath(path)).parent
        draft = Path(folder, f".anabranch-{secrets.token_hex(8)}")
        try:
            draft.touch(exist_ok=False)
            if path.is_file():
                shutil.copymode(path, draft)
            yield draft
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """An error names the user's file, and not its draft."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # It has been through here, for another file.
            raise
        reason = "its folder does not exist" if error.errno == errno.ENOENT else error.strerror
        raise type(error)(f"cannot write {path}: {reason}") from None
