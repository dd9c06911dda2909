"""The built-in operators. Importing a module declares its operators."""

from anabranch.engine.ops import (
    aten,
    numpy_ops,
    numpy_random,
    prim,
    python_ops,
    scipy_ufuncs,
    torchscript,
    views,
)

__all__ = [
    "aten",
    "numpy_ops",
    "numpy_random",
    "prim",
    "python_ops",
    "scipy_ufuncs",
    "torchscript",
    "views",
]
