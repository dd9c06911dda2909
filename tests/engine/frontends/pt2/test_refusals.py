"""A file that cannot be run gets an error that says what it is and what to do."""

import gzip
import io
import json
import random
import re
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.frontends.pt2 import archive
from tests.engine.frontends.pt2.samples import (
    PROGRAM,
    WEIGHTS,
    calls_of,
    edited,
    entries_of,
    path_of,
    zipped,
)

WHOLE = path_of("layers").read_bytes()
ENTRIES = entries_of("layers")
WITHOUT_WEIGHTS = {name: data for name, data in ENTRIES.items() if "/data/" not in name}


def zip_of(*names):
    return zipped(dict.fromkeys(names, "0")).getvalue()


FILES = {
    "is empty": b"",
    "truncated.*download it again": WHOLE[: len(WHOLE) // 2],
    "truncated": WHOLE[:2],
    "from torch.save.*torch.export.save": zip_of("m/data.pkl", "m/data/0", "m/version"),
    "old torch.save.*torch.export.save": b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.",
    "TorchScript.*torch.export.save": zip_of("m/data.pkl", "m/code/a.py", "m/constants.pkl"),
    "ONNX.*torch.export.save": b"\x08\x0a\x12\x07pytorch\x1a\x062.13.0:\x00",
    "safetensors": struct.pack("<Q", 2) + b"{}",
    "pickled layout of PyTorch 2.7": zip_of("version", "serialized_exported_program.json"),
    "pickled layout of PyTorch 2.8": zipped(
        WITHOUT_WEIGHTS | {"archive/data/weights/model.pt": ""}
    ).getvalue(),
    "AOTInductor": zip_of("m/archive_format", "m/data/aotinductor/model/a.wrapper.so"),
    "NumPy .npz": zip_of("weights.npy"),
    "unzip it first": zip_of("model.pt2"),
    "holds no exported program": zip_of(),
    r"several programs \(m/a, m/b\)": zip_of("m/models/a.json", "m/models/b.json"),
    "GGUF": b"GGUF\x03\0\0\0",
    "ExecuTorch": b"\x24\0\0\0ET12",
    "without a password": re.sub(rb"(PK\x01\x02....).", b"\\1\x01", WHOLE, flags=re.DOTALL),
    "gzip": gzip.compress(WHOLE),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "web page": b"<!DOCTYPE html><html></html>",
    r"no \.pt2 archive": random.Random(0).randbytes(100),
    "weights_config.json is missing": zipped(WITHOUT_WEIGHTS).getvalue(),
    "little-endian": zipped(ENTRIES | {"archive/byteorder": "big"}).getvalue(),
    "with deflate": zipped(ENTRIES, zipfile.ZIP_BZIP2).getvalue(),
    "fake or meta weights": zipped(ENTRIES | {"archive/data/weights/weight_0": ""}).getvalue(),
    "leave its storage": zipped(ENTRIES | {"archive/data/weights/weight_0": "1234"}).getvalue(),
    "damaged": zipped(ENTRIES | {PROGRAM: "[" * 100_000}).getvalue(),
}


@pytest.mark.parametrize(("message", "content"), FILES.items(), ids=FILES)
def test_the_error_says_what_the_file_is(tmp_path, message, content):
    path = tmp_path / "model.pt2"
    path.write_bytes(content)
    with pytest.raises(ab.ArchiveError, match=rf"model\.pt2: .*{message}"):
        ab.load(path)
    with pytest.raises(ab.ArchiveError, match=message):
        ab.load(io.BytesIO(content))


@pytest.mark.parametrize("source", [None, 3, WHOLE, io.StringIO("")], ids=type)
def test_the_wrong_kind_of_argument_is_named(source):
    with pytest.raises(TypeError, match=f"or a binary file object, got {type(source).__name__}"):
        ab.load(source)


def test_a_missing_file_is_an_ordinary_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        ab.load(tmp_path / "absent.pt2")


def numbers(*items):
    return [{"as_int": item} for item in items]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": numbers(-4, 1)}, "leave its storage"),
        ({"strides": numbers(5, 1)}, "leave its storage"),
        ({"strides": numbers(2**62, 1)}, "leave its storage"),
        ({"strides": numbers(4.0, 1)}, "leave its storage"),
        ({"strides": numbers(4)}, "damaged"),
        ({"storage_offset": {"as_int": -1}}, "leave its storage"),
        ({"storage_offset": {"as_int": 1}}, "leave its storage"),
        ({"sizes": numbers(-1, 4)}, "leave its storage"),
        ({"sizes": numbers(2**40, 4), "strides": numbers(0, 1)}, r"needs .* as float32\[6, 4\]"),
        ({"dtype": 4}, r"give int32\[6, 4\]"),
        ({"dtype": 9}, "complex32"),
        ({"dtype": 99}, "dtype number 99"),
        ({"layout": 1}, "not a dense tensor"),
    ],
)
def test_a_weight_must_lie_in_its_storage_and_fit_the_program(change, message):
    def edit(weights):
        weights["config"]["block.0.weight"]["tensor_meta"].update(change)

    with pytest.raises(ab.ArchiveError, match=message):
        ab.load(edited("layers", edit, WEIGHTS))


def test_a_pickled_weight_is_refused_by_name():
    file = edited("layers", lambda w: w["config"]["head.bias"].update(use_pickle=True), WEIGHTS)
    with pytest.raises(ab.ArchiveError, match=r"head\.bias is a pickled object"):
        ab.load(file)


@pytest.mark.parametrize(("major", "message"), [(9, "newer.*upgrade"), (7, "older.*export")])
def test_another_major_schema_is_refused(major, message):
    file = edited("layers", lambda program: program["schema_version"].update(major=major))
    with pytest.raises(ab.ArchiveError, match=f"major version {major}.*{message}"):
        ab.load(file)


@pytest.mark.parametrize(
    ("side", "spec", "message"),
    [
        ("input_specs", {"custom_obj": {"custom_obj_name": "queue"}}, "queue is a pickled object"),
        ("input_specs", {"novel": {}}, "input of the kind novel"),
        ("output_specs", {"loss_output": {}}, "training graph"),
    ],
)
def test_an_unsupported_part_of_the_signature_is_named(side, spec, message):
    def edit(program):
        program["graph_module"]["signature"][side][0] = spec

    with pytest.raises(ab.ArchiveError, match=message):
        ab.load(edited("layers", edit))


def test_outputs_nest_only_so_far():
    def nest(program):
        tree = {"type": None}
        for _ in range(40):
            tree = {"type": "builtins.list", "context": "null", "children_spec": [tree]}
        call = program["graph_module"]["module_call_graph"][0]["signature"]
        call["out_spec"] = json.dumps([1, tree])

    with pytest.raises(ab.ArchiveError, match="nest past the limit of 32"):
        ab.load(edited("layers", nest))


def test_an_unknown_operator_with_a_subgraph_is_named():
    entries = entries_of("loop")
    entries[PROGRAM] = entries[PROGRAM].replace(b"order.while_loop", b"order.flex_attention")
    with pytest.raises(ab.ArchiveError, match=r"higher_order\.flex_attention.*not supported"):
        ab.load(zipped(entries))


def test_subgraphs_nest_only_so_far():
    def nest(program):
        graph = program["graph_module"]["graph"]
        flat = json.dumps(graph)
        for _ in range(40):
            wrapper = next(node for node in graph["nodes"] if "grad_enabled" in node["target"])
            graph = wrapper["inputs"][1]["arg"]["as_graph"]["graph"] = json.loads(flat)

    with pytest.raises(ab.ArchiveError, match="nest past the limit of 32"):
        ab.load(edited("wrappers", nest))


@pytest.mark.parametrize(
    "guard",
    [
        "open({path!r}, 'w')",
        "__import__('pathlib').Path({path!r}).touch()",
        "L['x'].__class__",
        "L['absent'].size()[0] > 1",
        "L['x'].size()[2] > 1",
        "[n for n in range(9)]",
        "1 << 10000000000",
        "'a' * 9",
        "1 +",
        "-" * 20_000 + "1",
        "1 + " * 20_000 + "1",
    ],
    ids=lambda guard: guard[:20],
)
def test_a_guard_that_is_not_arithmetic_is_refused_and_never_run(tmp_path, guard):
    marker = tmp_path / "marker"
    guards = [guard.format(path=str(marker))]
    with pytest.raises(ab.ArchiveError, match="cannot be checked"):
        ab.load(edited("layers", lambda program: program.update(guards_code=guards)))
    assert not marker.exists()


def with_size(text):
    def edit(program):
        size = program["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][0]
        size["as_expr"]["expr_str"] = text

    return edited("layers", edit)


@pytest.mark.parametrize("code", ["open({!r}, 'w')", "Add(__import__('os').mkdir({!r}), 1)"])
def test_a_size_that_is_not_arithmetic_is_refused_and_never_run(tmp_path, code):
    marker = tmp_path / "marker"
    with pytest.raises(ab.ArchiveError, match="is not a size"):
        ab.load(with_size(code.format(str(marker))))
    assert not marker.exists()


@pytest.mark.parametrize(
    "text", ["Later(Float('0.5', precision=53), -oo)", "Abs(" * 500 + ")" * 500], ids=len
)
def test_a_size_that_is_not_modelled_is_left_open(text):
    assert ab.load(with_size(text)).inputs[0].type.shape == (None, 4)


def peak_memory_of_refusal(file, message):
    tracemalloc.start()
    try:
        with pytest.raises(ab.ArchiveError, match=message):
            ab.load(file)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_zip_that_expands_too_far_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(archive, "MAX_EXPANDED_BYTES", 4 << 20)
    file = zipped(ENTRIES | {"archive/data/weights/weight_0": bytes(8 << 20)}, zipfile.ZIP_DEFLATED)
    assert peak_memory_of_refusal(file, "past the limit of 4 MiB or 100 times") < 1 << 20


def test_json_has_a_tighter_limit():
    file = zipped(ENTRIES | {PROGRAM: b" " * (33 << 20)}, zipfile.ZIP_DEFLATED)
    assert peak_memory_of_refusal(file, "model.json expands.*limit of 32 MiB") < 1 << 20


def test_an_entry_cannot_expand_past_the_size_that_it_claims():
    size = (8 << 20) + 12345
    content = zipped(ENTRIES | {PROGRAM: b" " * size}, zipfile.ZIP_DEFLATED).getvalue()
    lying = content.replace(struct.pack("<I", size), struct.pack("<I", 100))
    assert peak_memory_of_refusal(io.BytesIO(lying), "damaged") < 1 << 20


@pytest.mark.parametrize("name", ["layers", "branches"])
def test_damaged_bytes_give_the_right_shape_or_an_archive_error(name):
    rng, whole, call = random.Random(name), path_of(name).read_bytes(), calls_of(name)[0]
    directory = whole.index(b"PK\x01\x02")
    outcomes = set()
    for _ in range(400):
        content = bytearray(whole)
        at = rng.randrange(rng.choice([0, directory]), len(whole))
        length = rng.choice([1, 1, 4, 64, len(whole)])
        content[at : at + length] = rng.choice([b"", b"\xff" * length, rng.randbytes(length)])
        try:
            graph = ab.load(io.BytesIO(content))
        except ab.ArchiveError:
            outcomes.add("refused")
            continue
        outcomes.add("loaded")
        with np.errstate(all="ignore"):  # The weights themselves may be damaged.
            result = ab.interpret(graph, *call["args"])
        assert shapes(result) == shapes(call["result"])
    assert outcomes == {"refused", "loaded"}


def shapes(result):
    return [array.shape for array in (result if isinstance(result, tuple) else [result])]


def places_in(document):
    for key in document if isinstance(document, dict) else range(len(document)):
        yield document, key
        if isinstance(document[key], dict | list):
            yield from places_in(document[key])


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        *((name, PROGRAM) for name in ["guarded", "loop", "mapped", "nested", "autocast"]),
        *((name, PROGRAM) for name in ["counter.core", "custom.core"]),
        ("layouts", WEIGHTS),
    ],
)
def test_damaged_json_gives_a_sound_graph_or_an_archive_error(name, entry):
    rng, refused = random.Random(name), 0

    def damage(document):
        container, key = rng.choice(list(places_in(document)))
        junk = [None, True, -1, 0, 2**70, 1.5, "", "x", [], [[]], {}, {"as_int": 1}]
        if rng.random() < 0.3:
            del container[key]
        else:
            container[key] = rng.choice(junk)

    for _ in range(100):
        try:
            graph = ab.load(edited(name, damage, entry))
        except ab.ArchiveError:
            refused += 1
        else:
            graph.verify()
    assert 0 < refused < 100
