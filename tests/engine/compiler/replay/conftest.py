import pytest

import anabranch as ab
from anabranch.engine.compiler.replay.device_graphs import DeviceGraph
from anabranch.engine.ir.operators import REGISTRY


@pytest.fixture
def replays(monkeypatch):
    """The device graph of each replay so far."""
    seen, replay = [], DeviceGraph.replay
    monkeypatch.setattr(DeviceGraph, "replay", lambda self, a: seen.append(self) or replay(self, a))
    return seen


@pytest.fixture
def register(monkeypatch):
    def add(kernel, **options):
        monkeypatch.setitem(REGISTRY, "test.op", None)
        ab.register_op("test.op", kernel, replace=True, **options)
        return "test.op"

    return add


@pytest.fixture
def compiled(rig, engine):
    def compile_(function, *examples, **options):
        is_graph = isinstance(function, ab.Graph)
        graph = function if is_graph else ab.trace(function, *examples, **options)
        # Unoptimised, so that the segments are the ones that the test has written.
        program = engine.compile(graph, device=rig.device, capture=True, optimize=False)
        program.compiled.graph.verify()
        return program

    return compile_
