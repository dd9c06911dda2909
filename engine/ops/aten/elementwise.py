"""Arithmetic, comparisons and activations."""

from __future__ import annotations

from typing import Any

from anabranch.engine.ops.aten import special
from anabranch.engine.ops.aten.rules import aten, promoted, tensor


def _scaled(name: str, ufunc: str) -> None:
    @aten(f"{name}.Tensor", f"{name}.Scalar", elementwise=True)
    def kernel(xp: Any, self: Any, other: Any, alpha: Any = 1, *, out: Any = None) -> Any:
        self, other = promoted(self, other)
        if alpha != 1:
            other = other * other.dtype.type(alpha)
        return tensor(getattr(xp, ufunc)(self, other, out=out))


def _binary(name: str, ufunc: str, to_float: bool = False) -> None:
    @aten(f"{name}.Tensor", f"{name}.Scalar", elementwise=True)
    def kernel(xp: Any, self: Any, other: Any, *, out: Any = None) -> Any:
        return tensor(getattr(xp, ufunc)(*promoted(self, other, to_float=to_float), out=out))


def _floating(name: str) -> None:
    @aten(name, elementwise=True, seconds_per_element=2e-9)
    def kernel(xp: Any, self: Any, *, out: Any = None) -> Any:
        return tensor(getattr(xp, name)(*promoted(self, to_float=True), out=out))


_scaled("add", "add")
_scaled("sub", "subtract")
_binary("mul", "multiply")
_binary("div", "divide", to_float=True)
for _name, _ufunc in {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "ne": "not_equal",
}.items():
    _binary(_name, _ufunc)
for _name in ("exp", "log", "sqrt", "tanh"):
    _floating(_name)


@aten("relu", elementwise=True)
def _relu(xp: Any, self: Any, *, out: Any = None) -> Any:
    return tensor(xp.maximum(self, self.dtype.type(0), out=out))


@aten("gelu", elementwise=True, seconds_per_element=2e-9)
def _gelu(xp: Any, self: Any, approximate: str = "none", *, out: Any = None) -> Any:
    if approximate == "none":
        return special.gelu(xp, self, out)
    inner = self * (0.7978845608028654 + 0.035677408136300125 * self * self)
    return tensor((0.5 * self * (1 + xp.tanh(inner))).astype(self.dtype, copy=False))
