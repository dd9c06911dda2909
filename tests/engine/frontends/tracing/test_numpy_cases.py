"""Traced NumPy code gives what it gives untraced, on every device that this machine has."""

import copy

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.structure import map_leaves
from tests.numpy_cases import CASES

HAS_GPU = "cuda:0" in map(str, ab.available_devices())
DEVICES = ["cpu", "sim:0", *["cuda:0"] * HAS_GPU]


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert found is None
    else:
        tolerance = 1e-4 if np.asarray(expected).dtype == np.float32 else 1e-9
        np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)


def on(device, inputs):
    def move(item):
        return ab.to_device(item.copy(), device) if isinstance(item, np.ndarray) else item

    return map_leaves(inputs, move)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_results_dtypes_and_writes_are_those_of_the_untraced_function(engine, name, device):
    fn, examples, on_devices = CASES[name]
    graph = ab.trace(fn, *examples)
    if device != "cpu" and not on_devices:
        with pytest.raises(ab.GraphError, match=r"numpy_cases.py.*CuPy lacks.*on_device"):
            engine.compile(graph, device=device)
        return
    untraced, given = copy.deepcopy(examples), on(device, examples)
    found = engine.compile(graph, device=device)(*given)
    assert_same(ab.to_host(found), fn(*untraced))
    assert_same(ab.to_host(given), untraced)


@pytest.mark.parametrize("name", CASES)
def test_another_shape_gives_the_right_answer_or_an_input_error(engine, name):
    fn, examples, _ = CASES[name]
    first = fn.__code__.co_varnames[0]
    program = engine.compile(ab.trace(fn, *examples, dynamic={first: 0}))
    assert_same(program(*on("cpu", examples)), fn(*on("cpu", examples)))

    def longer(item):
        return np.concatenate([item, item[:2] + 1]) if isinstance(item, np.ndarray) else item

    other = (map_leaves(examples[0], longer), *examples[1:])
    try:
        expected = fn(*on("cpu", other))
    except (ValueError, IndexError) as error:
        with pytest.raises(type(error)):
            program(*on("cpu", other))
        return
    try:
        found = program(*on("cpu", other))
    except ab.InputError:
        assert name == "scratch_total"  # It loops over the rows.
    else:
        assert_same(found, expected)
