"""A small archive cannot exhaust memory."""

import subprocess
import sys
import tracemalloc
import zipfile

import pytest

import anabranch as ab
from anabranch.engine.frontends.pt2 import budget
from tests.engine.frontends.pt2.samples import PROGRAM, WEIGHTS, edited, entries_of, zipped

LIMIT = 4 << 20


def in_place_of(entry, text):
    return lambda: entries_of("guarded") | {entry: text}


def after(edit):
    def entries():
        with zipfile.ZipFile(edited("guarded", edit)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    return entries


def json_in_a_string(program):
    call = program["graph_module"]["module_call_graph"][0]["signature"]
    call["out_spec"] = f"[{'[],' * 9_000}[]]"


def long_guards(program):
    program["guards_code"] = [f"max({'1,' * 2_000}{n}) > 0" for n in range(20)]


def one_long_shape_for_many_values(program):
    graph = program["graph_module"]["graph"]
    node = next(node for node in graph["nodes"] if "as_tensor" in node["outputs"][0])
    graph["tensor_values"][node["outputs"][0]["as_tensor"]["name"]]["sizes"] = [{"as_int": 1}] * 999
    graph["nodes"] += [node] * 100


HUNGRY = {
    "lists": in_place_of(PROGRAM, f"[{'[],' * 200_000}[]]"),
    "dicts in the weights": in_place_of(WEIGHTS, "[" + '{"a":{}},' * 100_000 + "0]"),
    "wide text": in_place_of(PROGRAM, f'"\N{GRINNING FACE}{"a" * 600_000}"'),
    "JSON in a string": after(json_in_a_string),
    "guards": after(long_guards),
    "shapes": after(one_long_shape_for_many_values),
}


@pytest.mark.parametrize("entries", HUNGRY.values(), ids=HUNGRY)
def test_what_would_take_too_much_memory_is_refused_early(monkeypatch, entries):
    monkeypatch.setattr(budget, "MAX_GRAPH_BYTES", LIMIT)
    ab.load(zipped(entries_of("guarded"), zipfile.ZIP_DEFLATED))
    file = zipped(entries(), zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    try:
        with pytest.raises(ab.ArchiveError, match=r"memory past the limit of 4 MiB.*in parts"):
            ab.load(file)
        assert tracemalloc.get_traced_memory()[1] < LIMIT
    finally:
        tracemalloc.stop()


def test_a_real_graph_of_any_size_fits_if_it_is_not_compressed(monkeypatch):
    def repeat(program):
        program["graph_module"]["graph"]["nodes"] *= 50

    monkeypatch.setattr(budget, "MAX_GRAPH_BYTES", 0)
    assert len(ab.load(edited("layers", repeat)).nodes) > 50


CAPPED = """
import resource, sys, anabranch as ab
load = ab.load
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (32 << 20),) * 2)
try:
    load(sys.argv[1])
except ab.ArchiveError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_archive_that_passes_the_memory_cap_is_refused(tmp_path):
    entries = entries_of("layers") | {PROGRAM: f"[{'[],' * 2_000_000}[]]"}
    (path := tmp_path / "model.pt2").write_bytes(zipped(entries, zipfile.ZIP_DEFLATED).getvalue())
    command = [sys.executable, "-c", CAPPED, path]
    said = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert "more memory than this process may have" in said
