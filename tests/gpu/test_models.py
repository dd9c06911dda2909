"""A transformer that the local PyTorch exports from random weights, so nothing is downloaded."""

import numpy as np
import pytest

import anabranch as ab
from tools.export_models import token_batch


@pytest.mark.filterwarnings("ignore")  # PyTorch's own, while it exports.
def test_an_encoder_of_minilms_shape_matches_pytorch(rig, engine, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    model, rng = transformers.BertModel(config).eval(), np.random.default_rng(0)

    def tensors(arrays):
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    example = tensors(token_batch(rng, 2, 16))
    axes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)}
    exported = torch.export.export(model, (), example, dynamic_shapes=dict.fromkeys(example, axes))
    torch.export.save(exported, tmp_path / "encoder.pt2")
    program = engine.compile(ab.load(tmp_path / "encoder.pt2"), device=rig.device)

    requests = [token_batch(rng, rng.integers(1, 9), rng.integers(1, 129)) for _ in range(40)]
    futures = [program.submit(**request) for request in requests]
    for request, future in zip(requests, futures, strict=True):
        with torch.inference_mode():
            expected = model(**tensors(request)).last_hidden_state.numpy()
        actual = ab.to_host(future.result()["last_hidden_state"])
        np.testing.assert_allclose(actual, expected, atol=2e-4)
    with pytest.raises(IndexError, match="embedding"):
        program(input_ids=[[10**6]], attention_mask=[[1]])
