"""PyTorch's operators, with PyTorch's rules, written against a device's array namespace."""

from anabranch.engine.ops.aten import creation, elementwise, indexing, layers, shapes

__all__ = ["creation", "elementwise", "indexing", "layers", "shapes"]
