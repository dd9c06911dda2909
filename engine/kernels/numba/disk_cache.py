"""Compiled kernels on disk. They are machine code, so only this user's own files are trusted."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import secrets
import stat
import time
from pathlib import Path

from anabranch.devices.threads import log

_MAX_BYTES = 1 << 26
_BLOCK_BYTES = 4096  # What a file takes at least.
_DRAFT_SECONDS = 60  # An older one was left by a process that was killed.
_DIGEST_SIZE = 32
_OWN_NAME = re.compile(r"[0-9a-f]{64}(?P<draft>\.[0-9a-f]+)?")


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("ANABRANCH_CACHE") or Path(base, "anabranch"), "kernels")


def _is_private(status: os.stat_result) -> bool:
    if os.name != "posix":  # There a user's profile is private by its access list.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _lets_anyone_rename(status: os.stat_result) -> bool:
    return os.name == "posix" and status.st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH


@functools.cache
def _warn_once(folder: Path) -> None:
    log.warning("kernels are not cached, because another user can write to %s", folder)


def _private_folder() -> Path | None:
    folder = cache_folder()
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        if _lets_anyone_rename(folder.parent.stat()):
            _warn_once(folder.parent)
            return None
        folder.mkdir(0o700, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None  # A container's home is often read-only.
    if not _is_private(status):
        _warn_once(folder)
        return None
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        with contextlib.suppress(OSError):
            folder.chmod(status.st_mode & stat.S_IRWXU)
    return folder


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


class DiskCache:
    """Without a private folder, or with a full disk, it keeps nothing. That costs only time."""

    def __init__(self) -> None:
        self._folder = _private_folder()

    def read(self, name: str) -> bytes | None:
        """None if the file is missing, damaged or open to others."""
        if self._folder is None:
            return None
        try:
            with (self._folder / name).open("rb") as file:
                # The open file is checked, since the folder may have been swapped after its check.
                content = file.read() if _is_private(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        digest, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        if digest != _digest(name, code):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._folder / name)  # For `trim`.
        return code

    def write(self, name: str, code: bytes) -> None:
        if self._folder is None:
            return
        draft = self._folder / f"{name}.{secrets.token_hex(8)}"
        with contextlib.suppress(OSError):
            try:
                draft.touch(0o600, exist_ok=False)
                draft.write_bytes(_digest(name, code) + code)
                draft.replace(self._folder / name)
            finally:
                draft.unlink(missing_ok=True)

    def trim(self) -> None:
        """Delete abandoned drafts, and the kernels past the bound that were used longest ago."""
        if self._folder is None:
            return
        kernels = []
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                with contextlib.suppress(OSError):  # Another process may be trimming too.
                    if not (name := _OWN_NAME.fullmatch(path.name)):
                        continue
                    status = path.lstat()
                    if not name["draft"]:
                        kernels.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), path))
                    elif status.st_mtime < time.time() - _DRAFT_SECONDS:
                        path.unlink()
        room = _MAX_BYTES
        for _, size, path in sorted(kernels, reverse=True):
            if (room := room - size) < 0:
                with contextlib.suppress(OSError):
                    path.unlink()
