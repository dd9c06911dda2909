"""A product of halves is rounded once, after its bias has been added, on every device."""

import ml_dtypes
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.matching import aten

# The shapes of each operator's arguments, by their parts in `row @ ones + bias`.
LAYERS = {
    "linear": {"row": (1, 2), "ones": (1, 2), "bias": (1,)},
    "addmm": {"bias": (1,), "row": (1, 2), "ones": (2, 1)},
    "addmv": {"bias": (1,), "row": (1, 2), "ones": (2,)},
    "baddbmm": {"bias": (1,), "row": (1, 1, 2), "ones": (1, 2, 1)},
    "addbmm": {"bias": (1,), "row": (2, 1, 1), "ones": (2, 1, 1)},
    "conv1d": {"row": (1, 1, 2), "ones": (1, 1, 2), "bias": (1,)},
    "conv_transpose1d": {"row": (1, 2, 1), "ones": (2, 1, 1), "bias": (1,)},
}


@pytest.mark.parametrize("name", list(LAYERS))
@pytest.mark.parametrize(
    ("dtype", "row"),
    [(np.float16, [2048, 1]), (np.float16, [6e4, 6e4]), (ml_dtypes.bfloat16, [256, 1])],
)
def test_the_bias_is_added_before_rounding(engine, rig, name, dtype, row):
    parts = {"row": row, "ones": [1, 1], "bias": [-row[0]]}
    inputs = [np.array(parts[part], dtype).reshape(shape) for part, shape in LAYERS[name].items()]
    graph = ab.Graph()
    graph.output(graph.call(aten(name), *map(graph.input, LAYERS[name])))
    for device in ("cpu", rig.device):
        result = ab.to_host(engine.compile(graph, device=device)(*inputs))
        assert (result.dtype, result.item()) == (dtype, row[1])
