"""Real models, cut over four simulated GPUs, give PyTorch's answers."""

import numpy as np
import pytest
import torch

import anabranch as ab
from tests.oracle.test_real_models import assert_close
from tools.export_models import MODELS, token_batch

DEVICES = [f"sim:{index}" for index in range(4)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("at", [None, ["encoder.layer.1", "encoder.layer.3", "encoder.layer.5"]])
@pytest.mark.parametrize("form", ["pt2", "core.pt2"])
async def test_minilm_on_micro_batches_of_many_shapes(engine, models, form, at):
    rng = np.random.default_rng(0)
    model, _, _ = MODELS["minilm"](rng)
    graph = ab.load(models / f"minilm.{form}")
    stages = ab.split(graph, DEVICES, at)

    weights = [name for stage in stages for name in stage.constants if name.endswith("weight")]
    assert sorted(weights) == sorted(name for name in graph.constants if name.endswith("weight"))
    if at:
        layers = [{n.split(".")[2] for n in s.constants if "layer." in n} for s in stages]
        assert layers == [{"0"}, {"1", "2"}, {"3", "4"}, {"5"}]
    else:
        sizes = [sum(a.size for n, a in s.constants.items() if "layer." in n) for s in stages]
        assert max(sizes) <= 1.2 * np.mean(sizes)

    batches = [token_batch(rng, *shape) for shape in [(1, 1), (2, 16), (3, 37), (1, 130), (8, 5)]]
    results = [result async for result in ab.Pipeline(engine, stages).map(batches)]
    for batch, result in zip(batches, results, strict=True):
        with torch.inference_mode():
            expected = model(**{name: torch.from_numpy(array) for name, array in batch.items()})
        assert result["pooler_output"].device == DEVICES[-1]
        assert_close(result, [tensor.numpy() for tensor in expected.values()])


@pytest.mark.parametrize("name", [name for name in MODELS if name != "minilm"])
def test_the_other_models(engine, models, name):
    with np.load(models / f"{name}.npz") as saved:
        inputs = {key[3:]: saved[key] for key in saved if key.startswith("in_")}
        expected = [saved[key] for key in saved if key.startswith("out_")]
    stages = ab.split(ab.load(models / f"{name}.pt2"), DEVICES)
    (result,) = ab.Pipeline(engine, stages).map([inputs])
    assert_close(result, expected)
