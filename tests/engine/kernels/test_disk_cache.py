"""The kernel cache is private, trusts nobody else, and is bounded."""

import errno
import os
from pathlib import Path

import pytest

from anabranch.engine.kernels.numba import disk_cache
from anabranch.engine.kernels.numba.disk_cache import DiskCache

pytestmark = pytest.mark.skipif(os.name != "posix", reason="is about owners and modes")
A, B, C, D = (letter * 64 for letter in "abcd")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANABRANCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/kernels"


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(disk_cache.log, "warning", lambda *args: seen.append(args))
    return seen


def test_the_cache_is_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        DiskCache().write(A, b"code")
    finally:
        os.umask(umask)
    modes = [path.stat().st_mode & 0o777 for path in (folder.parent, folder, folder / A)]
    assert modes == [0o700, 0o700, 0o600]
    folder.chmod(0o755)
    assert DiskCache().read(A) == b"code" and folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("name", "mode"), [(".", 0o770), (".", 0o1707), ("..", 0o777)])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(folder, warnings, name, mode):
    DiskCache().write(A, b"code")
    (folder / name).chmod(mode)
    DiskCache().write(B, b"code")
    assert DiskCache().read(A) is None and not (folder / B).exists() and len(warnings) == 1


def test_what_another_user_owns_is_not_loaded(folder, warnings, monkeypatch):
    checked_before = DiskCache()
    checked_before.write(A, b"code")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert checked_before.read(A) is None
    assert DiskCache().read(A) is None and len(warnings) == 1


def test_a_file_that_others_can_write_or_that_was_renamed_is_not_loaded(folder):
    kernels = DiskCache()
    kernels.write(A, b"code"), kernels.write(B, b"code")
    (folder / A).chmod(0o666), (folder / B).rename(folder / C)
    assert (kernels.read(A), kernels.read(C)) == (None, None)


def test_the_cache_drops_old_drafts_and_the_kernels_that_were_used_longest_ago(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAX_BYTES", 25_000)
    kernels = DiskCache()
    for name in (A, B, C):
        kernels.write(name, bytes(10_000))
    for time, name in enumerate(["notes.txt", f"{D}.123", A, B, C]):
        (folder / name).touch()
        os.utime(folder / name, (time, time))
    (folder / f"{D}.456").touch()
    assert kernels.read(A)
    kernels.trim()
    assert {path.name for path in folder.iterdir()} == {A, C, "notes.txt", f"{D}.456"}


def test_a_full_disk_leaves_no_partial_file(folder, monkeypatch):
    def write_half(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    DiskCache().write(A, b"code")
    assert not list(folder.iterdir())
