"""Nine real models give PyTorch's answers, as exported and after decomposition."""

import numpy as np
import pytest

import anabranch as ab
from tests.engine.kernels.helpers import warm_up
from tools.export_models import MODELS, token_batch


def assert_close(outputs, expected):
    for actual, wanted in zip(ab.to_host(outputs).values(), expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        assert np.abs(actual - wanted).max() <= 1e-3 * np.abs(wanted).max()


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("form", ["pt2", "core.pt2"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_pytorch(models, name, form, device):
    with np.load(models / f"{name}.npz") as saved:
        inputs = {key[3:]: saved[key] for key in saved if key.startswith("in_")}
        expected = [saved[key] for key in saved if key.startswith("out_")]
    with ab.Engine() as engine:
        program = engine.compile(ab.load(models / f"{name}.{form}"), device=device)
        assert_close(program(**inputs), expected)
        if (form, device) == ("pt2", "cpu"):
            warm_up(lambda: program(**inputs))
            assert_close(program(**inputs), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["pt2", "core.pt2"])
def test_minilm_matches_pytorch_at_other_shapes(models, form):
    import torch

    rng = np.random.default_rng(1)
    model, _, _ = MODELS["minilm"](rng)
    with ab.Engine() as engine:
        program = engine.compile(ab.load(models / f"minilm.{form}"))
        for shape in [(1, 1), (1, 9), (3, 37), (1, 512)]:
            inputs = token_batch(rng, *shape)
            with torch.inference_mode():
                expected = model(**{key: torch.from_numpy(item) for key, item in inputs.items()})
            assert_close(program(**inputs), [tensor.numpy() for tensor in expected.values()])
        with pytest.raises(ab.InputError, match="axis 1 is 513"):
            program(**token_batch(rng, 1, 513))
