"""Traced and random graphs give the same with as much replayed as can be."""

import copy
import random

import numpy as np
import pytest

import anabranch as ab
from anabranch.devices.device import backend_of
from anabranch.engine.compiler.replay import device_graphs
from tests.engine.frontends.tracing.test_numpy_cases import assert_same, on
from tests.engine.passes.test_random_blocks import Builder
from tests.numpy_cases import CASES
from tests.rigs import TIMEOUT, rig_for


@pytest.fixture
def eagerly(monkeypatch):
    """Record even what gains nothing, and keep to one stream, so that a few calls replay."""
    monkeypatch.setattr(device_graphs, "_is_worth_it", lambda *counts: True)
    monkeypatch.setattr("anabranch.engine.compiler.replay.finding._MIN_NODES", 1)
    monkeypatch.setattr(backend_of(rig_for("sim").device), "prefers_warm_streams", True)
    monkeypatch.setattr("anabranch.devices.pool._pools", {})


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[2]])
def test_traced_numpy_code(rig, compiled, eagerly, name):
    function, examples, _ = CASES[name]
    program, untraced = compiled(function, *examples), copy.deepcopy(examples)
    expected = function(*untraced)
    for _ in range(5):
        given = on(rig.device, examples)
        assert_same(ab.to_host(program(*given)), expected)
        assert_same(ab.to_host(given), untraced)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_with_blocks_views_and_writes(rig, engine, eagerly, seed):
    devices = [[rig.device], [rig.device] * 4 + ["cpu", "sim:1"]][seed % 2]
    graph = Builder(seed, devices).graph
    program = engine.compile(graph, capture=True, optimize=random.Random(seed).random() < 0.5)
    program.compiled.graph.verify()
    inputs = np.random.default_rng(seed).random((6, 2, 2))
    results = [program(x) for x in inputs[:3]]
    results += ab.wait_all([program.submit(x) for x in inputs[3:]], TIMEOUT)
    for x, found in zip(inputs, results, strict=True):
        assert_same(ab.to_host(found), ab.interpret(graph, x))
