"""Each example and each GPU benchmark runs. All of them check their own answers."""

import numpy as np
import pytest

import anabranch as ab
from examples import digits
from tests.gpu.processes import PATIENCE, ROOT, run_python

pytestmark = pytest.mark.timeout(PATIENCE + 10)
EXTRAS = {
    "images": ["PIL"],
    "cluster": ["distributed"],
    "embedding_service": ["fastapi", "httpx", "uvicorn"],
}
ON_THE_CPU = {"cluster", "digits", "generation"}


def names(pattern):
    return sorted(path.stem for path in ROOT.glob(pattern))


@pytest.mark.parametrize("name", names("examples/*.py"))
def test_an_example(name, tmp_path):
    for module in EXTRAS.get(name, []):
        pytest.importorskip(module)
    printed = run_python(f"examples/{name}.py", ANABRANCH_MODELS=str(tmp_path))
    assert ("cuda:0" in printed) == (name not in ON_THE_CPU)


def test_the_chat_server_gives_the_same_answers_on_a_gpu():
    assert "The Nile is long." in run_python("examples/generation.py", "--device", "cuda:0")


def test_the_digits_example_gives_pytorchs_scores_on_a_gpu(rig, engine):
    with np.load(digits.DATA / "digits.npz") as held_out:
        images, scores = held_out["images"][:8], held_out["scores"][:8]
    graphs = ab.trace(digits.features, images), ab.load(digits.DATA / "digits.pt2")
    prepare, classify = (engine.compile(graph, device=rig.device) for graph in graphs)
    np.testing.assert_allclose(ab.to_host(classify(prepare.submit(images))), scores, atol=1e-4)


@pytest.mark.parametrize("name", names("benchmarks/gpu*.py"))
def test_a_benchmark_at_a_tiny_size(name):
    assert " ran\n" in run_python("-m", f"benchmarks.{name}", "--tiny")
