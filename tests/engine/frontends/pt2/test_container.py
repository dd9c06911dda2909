"""However an archive was stored, it gives the same graph."""

import io
import itertools
import os
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import anabranch as ab
from tests.engine.frontends.pt2.samples import (
    PROGRAM,
    WEIGHTS,
    assert_answers,
    edited,
    entries_of,
    path_of,
    zipped,
)

RENAMINGS = {
    "same": lambda name: name,
    "no top folder": lambda name: name.removeprefix("archive/"),
    "deeper": lambda name: f"my modèls/v2/{name}",
    "called models": lambda name: name.replace("archive/", "models/"),
    "backslashes": lambda name: name.replace("/", "\\"),
    "program with a name": lambda name: name.replace("/model.", "/net.").replace(
        "/model_", "/net_"
    ),
}


def assert_loads(source, name):
    assert_answers(partial(ab.interpret, ab.load(source)), name)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("rename", RENAMINGS.values(), ids=RENAMINGS)
def test_an_archive_that_was_zipped_again_loads(tmp_path, rename, method):
    entries = {rename(name): data for name, data in reversed(entries_of("layouts").items())}
    litter = {"archive/": "", "__MACOSX/archive/models/._model.json": "\0", ".DS_Store": "\0"}
    path = tmp_path / "renamed.zip"
    path.write_bytes(zipped(litter | entries, method).getvalue())
    for mmap in (False, True):
        graph = ab.load(path, mmap=mmap)
        assert_answers(partial(ab.interpret, graph), "layouts")
        assert all(array.flags.aligned for array in graph.constants.values())


def test_a_file_object_loads_from_its_start_and_may_then_be_reused():
    with path_of("layers").open("rb") as file:
        assert_loads(file, "layers")
        assert not file.closed
    buffer = io.BytesIO()
    size = buffer.write(path_of("layers").read_bytes())
    graph = ab.load(buffer)
    buffer.seek(0)
    buffer.write(bytes(size))
    assert_answers(partial(ab.interpret, graph), "layers")


def test_a_stream_that_cannot_seek_loads():
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(zipped(entries_of("layers"), zipfile.ZIP_DEFLATED).getvalue())
    with os.fdopen(reading, "rb") as pipe:
        assert_loads(pipe, "layers")


def test_eight_threads_load_at_once():
    names = ["layers", "guarded", "branches", "dtypes"] * 2
    everyone = threading.Barrier(len(names), timeout=30)

    def load(name):
        everyone.wait()
        return ab.load(str(path_of(name)))

    with ThreadPoolExecutor(len(names)) as pool:
        for name, graph in zip(names, pool.map(load, names), strict=True):
            assert_answers(partial(ab.interpret, graph), name)


FORKED_DURING_A_PARSE = """
import os, signal, sys
import anabranch as ab
from anabranch.engine.frontends import python_syntax

with python_syntax._parsing:  # As by another thread, which the child will not have.
    if (child := os.fork()) == 0:
        signal.alarm(25)
        ab.load(sys.argv[1])
        os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_a_child_that_is_forked_during_a_load_can_load():
    subprocess.run([sys.executable, "-c", FORKED_DURING_A_PARSE, path_of("guarded")], check=True)


def test_tied_weights_are_one_array():
    result = ab.load(path_of("layouts")).outputs[0].producer
    products = dict(zip(result.attributes["keys"], result.inputs, strict=True))
    assert products["tied"].producer.inputs == products["twin"].producer.inputs


def test_the_work_of_loading_grows_linearly():
    def calls_to_load(copies):
        def repeat(program):
            program["graph_module"]["graph"]["nodes"] *= copies

        file, calls = edited("layers", repeat), itertools.count()
        sys.setprofile(lambda *event: next(calls))
        try:
            ab.load(file)
        finally:
            sys.setprofile(None)
        return next(calls)

    assert calls_to_load(400) < 10 * calls_to_load(40)


@pytest.mark.parametrize("change", ["zeroed", "truncated", "deleted"])
def test_a_loaded_model_does_not_depend_on_its_file(engine, tmp_path, change):
    path = tmp_path / "model.pt2"
    size = path.write_bytes(path_of("layouts").read_bytes())
    graph = ab.load(path)
    program = engine.compile(graph)
    if change == "deleted":
        path.unlink()
    else:
        path.write_bytes(bytes(size if change == "zeroed" else 0))
    assert_answers(program, "layouts")
    assert_answers(engine.compile(graph), "layouts")


@pytest.mark.parametrize("mmap", [False, True])
def test_a_weight_that_fails_its_checksum_is_refused(tmp_path, mmap):
    content = bytearray(path_of("layers").read_bytes())
    weights = [data for name, data in entries_of("layers").items() if "/weight_" in name]
    content[content.index(max(weights, key=len))] ^= 1
    (path := tmp_path / "model.pt2").write_bytes(content)
    with pytest.raises(ab.ArchiveError, match=r"damaged.*CRC.*weight_\d+.*download it again"):
        ab.load(path, mmap=mmap)


def test_only_a_path_can_be_mapped():
    assert_answers(partial(ab.interpret, ab.load(path_of("layouts"), mmap=True)), "layouts")
    with pytest.raises(TypeError, match="needs a path"):
        ab.load(io.BytesIO(path_of("layouts").read_bytes()), mmap=True)


@pytest.mark.parametrize(("mmap", "copies"), [(False, 1), (True, 0)])
def test_loading_and_compiling_copy_the_weights_once_or_map_them(engine, tmp_path, mmap, copies):
    rows = 2 << 20
    entries = entries_of("automatic_sizes")
    for name in (PROGRAM, WEIGHTS):
        entries[name] = entries[name].replace(b'{"as_int": 2}', b'{"as_int": %d}' % rows)
    path = tmp_path / "large.pt2"
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in entries.items():
            info = zipfile.ZipInfo(name)
            padding = -(file.tell() + 30 + len(name) + 4) % 64  # As PyTorch aligns them.
            info.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
            archive.writestr(info, data * (rows // 2) if "/weight_" in name else data)
    engine.compile(ab.load(path_of("automatic_sizes")))  # Imports are not to be counted.
    tracemalloc.start()
    try:
        graph = ab.load(path, mmap=mmap)
        engine.compile(graph)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    small = ab.load(path_of("automatic_sizes")).constants["linear.weight"]
    np.testing.assert_array_equal(graph.constants["linear.weight"][-2:], small)
    assert peak < path.stat().st_size * (copies + 0.1)
