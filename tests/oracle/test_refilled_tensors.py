"""A pipeline's source may refill one of PyTorch's tensors."""

import numpy as np
import pytest
import torch

import anabranch as ab


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (lambda: torch.zeros(2), lambda buffer: buffer),
        (lambda: torch.zeros(2, dtype=torch.bfloat16), lambda buffer: buffer[:1]),
        (lambda: np.zeros(2), torch.from_numpy),
    ],
)
def test_each_item_is_what_the_tensor_held(engine, make, wrap):
    def source():
        buffer = make()
        for buffer[0] in range(8):
            yield wrap(buffer)

    results = list(ab.Pipeline(engine, [lambda x: x]).map(source()))
    assert [float(x[0]) for x in results] == list(range(8))


def test_writes_reach_the_tensor(engine):
    rows = torch.zeros(8, 2)
    list(ab.Pipeline(engine, [lambda row: row.add_(1)]).map(row for row in rows))
    assert rows.sum() == 16
