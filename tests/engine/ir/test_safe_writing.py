"""A file that cannot be written whole stays as it was."""

import contextlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import anabranch as ab
from anabranch.cli import array_files
from anabranch.engine.ir.safe_writing import write_all

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def limited(kind, amount):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.fixture(params=["graph.dot", "profile.json", "arrays.npz"])
def writer(request, engine, tmp_path):
    x = np.ones(100)
    graph = ab.trace(np.sin, x)
    with engine.profile() as profile:
        engine.compile(graph)(x)
    path = tmp_path / request.param
    return path, {
        ".dot": partial(graph.draw, path),
        ".json": partial(profile.save, path),
        ".npz": partial(write_all, {path: partial(array_files.write, arrays={"x": x})}),
    }[path.suffix]


@pytest.mark.parametrize(("what", "amount"), [("RLIMIT_FSIZE", 50), ("RLIMIT_NOFILE", 0)])
def test_the_old_file_stays_whole_when_room_or_descriptors_run_out(writer, what, amount):
    path, write = writer
    write()
    old = path.read_bytes()
    with pytest.raises(OSError, match="cannot write"), limited(getattr(resource, what), amount):
        write()
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_no_file_is_replaced_if_a_later_copy_to_a_device_fails(tmp_path):
    path = tmp_path / "profile.json"
    path.write_text("old")
    with pytest.raises(OSError, match="/dev/full"):
        write_all(dict.fromkeys([path, Path("/dev/full")], lambda draft: draft.write_text("new")))
    assert path.read_text() == "old"
