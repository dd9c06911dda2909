"""A model that loops over a dict must get it in the exported order."""

import io

import numpy as np
import pytest
import torch

import anabranch as ab


class ByValues(torch.nn.Module):
    def forward(self, parts):
        return torch.cat(list(parts.values())) + parts["a"] * parts["b"]


class ByLoop(torch.nn.Module):
    def forward(self, parts):
        total = 0
        for name in parts:
            total = total * 2 + parts[name]
        return total


class ByKey(torch.nn.Module):
    def forward(self, parts):
        return parts["a"] - parts["b"]


def compiled(engine, model):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, ({"a": torch.ones(1), "b": torch.ones(1)},)), file)
    return engine.compile(ab.parse(str(ab.load(io.BytesIO(file.getvalue())))))


A, B = np.float32([1]), np.float32([3])


@pytest.mark.parametrize("model", [ByValues(), ByLoop()])
def test_another_order_is_refused(engine, model):
    program = compiled(engine, model)
    expected = model({"a": torch.from_numpy(A), "b": torch.from_numpy(B)})
    np.testing.assert_array_equal(program({"a": A, "b": B}), expected)
    with pytest.raises(ab.InputError, match="exported order"):
        program({"b": B, "a": A})


def test_a_dict_that_is_read_by_key_may_come_in_any_order(engine):
    assert compiled(engine, ByKey())({"b": B, "a": A}) == -2
