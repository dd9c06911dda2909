"""Every CuPy name and argument that kernels use, or `sim` offers, is in the installed CuPy."""

import ast
import functools
import json
from pathlib import Path

import cupy
import pytest

import anabranch as ab
from tools import snapshot_cupy

ROOT = Path(__file__).parents[2]


def uses(folder, roots):
    """Each dotted name under one of `roots`, with the keywords that it is called with."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            called = node.func if isinstance(node, ast.Call) else node
            if not isinstance(called, ast.Attribute):
                continue
            name = ast.unparse(called)
            if all(part.isidentifier() for part in name.split(".")) and roots(name):
                yield name, {keyword.arg for keyword in getattr(node, "keywords", ())} - {None}


def assert_exists(name, owner, attributes, keywords):
    found = functools.reduce(getattr, attributes, owner)
    if keywords and not isinstance(found, cupy.ufunc):
        accepted = snapshot_cupy.keywords(found)
        assert accepted is None or keywords <= accepted, name


def test_what_kernels_take_from_their_namespace():
    # `xp.cuda` loads NVIDIA's libraries. `make test-cuda` runs the code that uses it.
    found = list(uses("engine", lambda name: name.startswith("xp.") and ".cuda." not in name))
    assert len(found) > 30
    for name, keywords in found:
        assert_exists(name, cupy, name.split(".")[1:], keywords)


def test_the_simulators_list_of_names_is_current():
    assert json.loads(snapshot_cupy.SURFACE.read_text()) == snapshot_cupy.snapshot()


@pytest.mark.skipif(cupy.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_driver_says_so_and_the_rest_still_works(engine):
    with pytest.raises(ab.DeviceError, match=r"driver|0 GPU"):
        ab.Stream("cuda:0")
    assert ab.available_devices() == ["cpu"]
    assert engine.submit(sum, [1, 2]).then(lambda parent: [parent.value()]).result() == [3]
