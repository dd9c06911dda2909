"""What differs in the lowest NumPy that is admitted, whichever one is installed."""

import numpy as np

from anabranch.engine.ops.numpy_devices import translate_function


def test_an_optional_shape_of_reshape_reaches_cupy_by_position(monkeypatch):
    monkeypatch.setattr(np, "reshape", lambda a, /, shape=None, order="C", *, newshape=None: None)
    assert translate_function("reshape", ["x", (2, 3), "F"], {}) == (["x", (2, 3)], {"order": "F"})
    assert translate_function("reshape", ["x"], {"shape": 6}) == (["x", 6], {})
