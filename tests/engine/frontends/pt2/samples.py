"""The committed archives, PyTorch's answers to them, and ways to alter them."""

import io
import json
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np

import anabranch as ab

FOLDER = Path(__file__).parent / "archives"
PROGRAM = "archive/models/model.json"
WEIGHTS = "archive/data/weights/model_weights_config.json"


def path_of(name):
    return FOLDER / f"{name}.pt2"


def decode(item):
    if not isinstance(item, dict):
        return item
    if "bytes" in item:
        dtype = getattr(ml_dtypes, item["dtype"], item["dtype"])
        return np.frombuffer(bytearray.fromhex(item["bytes"]), dtype).reshape(item["shape"])
    if "dict" in item:
        return {key: decode(part) for key, part in item["dict"]}
    return list(map(decode, item["list"])) if "list" in item else tuple(map(decode, item["tuple"]))


def calls_of(name):
    calls = json.loads((FOLDER / f"{name.removesuffix('.core')}.json").read_text())
    return [{key: decode(item) for key, item in call.items()} for call in calls]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        tolerance = {"bfloat16": 1e-2, "float64": 1e-14}.get(expected.dtype.name, 1e-5)
        wide = complex if expected.dtype.kind == "c" else float
        np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), tolerance, tolerance)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert actual == expected


def assert_answers(run, name):
    for call in calls_of(name):
        assert_same(ab.to_host(run(*call["args"], **call["kwargs"])), call["result"])


def entries_of(name):
    with zipfile.ZipFile(path_of(name)) as archive:
        return {entry: archive.read(entry) for entry in archive.namelist()}


def zipped(entries, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for entry, data in entries.items():
            archive.writestr(zipfile.ZipInfo(entry), data, method)
    return file


def edited(name, edit, entry=PROGRAM):
    """The archive as a file object, after `edit` has changed one of its JSON entries in place."""
    entries = entries_of(name)
    document = json.loads(entries[entry])
    edit(document)
    return zipped(entries | {entry: json.dumps(document)})
