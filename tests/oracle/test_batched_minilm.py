"""Padded batches of MiniLM give each request the answer that PyTorch gives it alone."""

import numpy as np
import pytest
import torch
import transformers

import anabranch as ab
from tools.export_models import token_batch

WIDTH = 384


@pytest.fixture(scope="module")
def pytorch():
    return transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()


class Held:
    """A program that notes its batches, and runs none until `go` completes."""

    def __init__(self, program):
        self._program, self.shapes, self.go = program, [], ab.Future()

    def __getattr__(self, name):
        return getattr(self._program, name)

    def submit(self, input_ids, attention_mask):
        self.shapes.append(input_ids.shape)
        return self._program.submit(
            self.go.then(lambda _: input_ids), attention_mask=attention_mask
        )


@pytest.mark.parametrize(
    ("device", "shapes", "batch"),
    [
        # As long as the model is wide, so that only its symbol tells the padded axis apart.
        ("cpu", [(1, 4), (1, WIDTH), (1, 260), (1, 290)], (4, WIDTH)),
        ("sim:0", [(1, 4), (1, 9), (1, 1), (2, 17)], (5, 17)),
    ],
)
def test_requests_of_different_lengths_and_a_bad_one(
    engine, models, pytorch, device, shapes, batch
):
    program = Held(engine.compile(ab.load(models / "minilm.pt2"), device=device))
    batcher = ab.Batcher(program, 16, float("inf"), pad={"input_ids": 0, "attention_mask": 0})
    last = (1, batch[1] - 12)
    requests = [token_batch(np.random.default_rng(0), *shape) for shape in [*shapes, last]]
    for bad in ([], [{"input_ids": [[-1]], "attention_mask": [[1]]}]):
        program.shapes, program.go = [], ab.Future()
        futures = [batcher.submit(**request) for request in [*requests, *bad]]
        program.go.set_result(None)
        for request, future in zip(requests, futures, strict=False):
            with torch.inference_mode():
                expected = pytorch(**{name: torch.from_numpy(a) for name, a in request.items()})
            answer = ab.to_host(future.result())
            assert list(answer) == list(expected)
            for name, array in answer.items():
                np.testing.assert_allclose(array, expected[name].numpy(), atol=2e-4, strict=True)
        if bad:
            with pytest.raises(IndexError):
                futures[-1].result()
        else:
            assert program.shapes == [shapes[0], batch, *shapes[1:], last]  # With its checks.
