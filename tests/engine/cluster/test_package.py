"""What is decided on the client, with no cluster."""

import subprocess
import sys

import pytest

import anabranch as ab
from anabranch.engine.cluster.package import has_effects
from anabranch.engine.ir.operators import REGISTRY


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("numpy.random.random", False),
        ("tests.plain", False),
        ("tests.draws", False),
        (ab.task(abs, pure=True), False),
        ("tests.effects", True),
        ("torchscript.print", True),
        (abs, True),
    ],
)
def test_which_graphs_have_effects(target, expected):
    ab.register_op("tests.plain", lambda xp, x: x)
    ab.register_op("tests.draws", lambda xp, x, *, rng: x, random=True)
    ab.register_op("tests.effects", lambda xp, x: x, effects=True)
    try:
        graph = ab.Graph()
        graph.cond(graph.input("x"), lambda: graph.call(target, 1), lambda: 0)
        assert has_effects(graph) is expected
    finally:
        for name in ("plain", "draws", "effects"):
            del REGISTRY[f"tests.{name}"]


def test_without_dask_the_error_names_the_extra():
    script = "import sys; sys.modules['distributed'] = None; import anabranch as ab; ab.Cluster(0)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "anabranch[cluster]" in process.stderr.splitlines()[-1]
