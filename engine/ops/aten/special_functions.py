"""PyTorch's special functions, by way of `scipy.special` or `cupyx.scipy.special`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anabranch.engine.ops import numpy_elements as elements
from anabranch.engine.ops.aten.declaring import alias, aten, schema
from anabranch.engine.ops.aten.libraries import needs_special, only_on_host, scipy
from anabranch.engine.ops.aten.pointwise import pointwise
from anabranch.engine.ops.aten.rules import INT64, Tensor, floating, widened
from anabranch.engine.ops.aten.special import log_gamma
from anabranch.engine.ops.device_special import on_device

_COST = 5e-8
_declare = partial(pointwise, to_float=True, in_place=False, seconds_per_element=_COST)

# By SciPy's name. Those without the prefix `special_` also have a form that writes in place.
_OF_ONE = {
    "entr": "special_entr",
    "erfcx": "special_erfcx",
    "i0e": "special_i0e",
    "i1": "special_i1 special_modified_bessel_i1",
    "i1e": "special_i1e",
    "j0": "special_bessel_j0",
    "j1": "special_bessel_j1",
    "k0": "special_modified_bessel_k0",
    "k1": "special_modified_bessel_k1",
    "log_ndtr": "special_log_ndtr",
    "ndtr": "special_ndtr",
    "ndtri": "special_ndtri",
    "psi": "digamma special_digamma special_psi",
    "y0": "special_bessel_y0",
    "y1": "special_bessel_y1",
}
_OF_X = {"k0e": "special_scaled_modified_bessel_k0", "k1e": "special_scaled_modified_bessel_k1"}
_OF_TWO = {
    "gammainc": "igamma special_gammainc",
    "gammaincc": "igammac special_gammaincc",
    "xlog1py": "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar",
    "zeta": "special_zeta special_zeta.self_scalar special_zeta.other_scalar",
}


def _evaluate(name: str, xp: Any, *operands: Any) -> Tensor:
    """In float64, for which both libraries have every function."""
    if any(np.iscomplexobj(operand) for operand in operands):
        raise TypeError(f"{name} takes no complex numbers")
    arrays = [xp.asarray(operand, np.float64) for operand in operands]
    return getattr(scipy("special"), name)(*arrays) if xp is np else on_device(name, xp, *arrays)


def _declare_function(name: str, overloads: str, arguments: str) -> None:
    parameters, first = schema(arguments), overloads.split()[0]
    in_place = not first.startswith("special_") and f"{first}_"
    _declare(overloads, len(parameters), parameters, in_place=in_place, needs=needs_special)(
        lambda xp, *operands: _evaluate(name, xp, *operands)
    )


for _table, _arguments in ((_OF_ONE, "self"), (_OF_X, "x"), (_OF_TWO, "self other")):
    for _name, _overloads in _table.items():
        _declare_function(_name, _overloads, _arguments)
_declare("i0 special_i0 special_modified_bessel_i0", in_place="i0_")(
    lambda xp, self: elements.i0(xp, self.astype(np.float64))
)
_declare("special_spherical_bessel_j0")(
    lambda xp, x: xp.where(xp.isinf(x), 0, xp.where(x == 0, 1, xp.sin(x) / x))
)
_declare("special_airy_ai", needs=only_on_host("special"))(
    lambda xp, x: scipy("special").airy(x.astype(np.float64))[0]
)


@aten("polygamma special_polygamma", needs=needs_special, seconds_per_element=_COST)
def _polygamma(xp: Any, n: int, self: Tensor) -> Tensor:
    if n < 0:
        raise ValueError(f"the order of a derivative cannot be negative, got {n}")
    self = floating(self)
    if n:
        factor = (-1) ** (n + 1) * float(np.exp(math.lgamma(n + 1)))
        result = factor * _evaluate("zeta", xp, n + 1, widened(self))
    else:
        result = _evaluate("psi", xp, widened(self))
    return result.astype(self.dtype)


aten("", in_place="polygamma_", needs=needs_special, seconds_per_element=_COST)(
    lambda xp, self, n: _polygamma(xp, n, self)
)


@_declare("mvlgamma", in_place=True)
def _multivariate_log_gamma(xp: Any, self: Tensor, p: int) -> Tensor:
    if p < 1:
        raise ValueError(f"the number of dimensions must be at least 1, got {p}")
    terms = log_gamma(xp, self[..., None] - xp.arange(p, dtype=self.dtype) / 2)
    return terms.sum(axis=-1) + p * (p - 1) / 4 * math.log(math.pi)


alias("special_multigammaln", "mvlgamma")


def _declare_polynomial(name: str, evaluate: Callable[[Tensor, Tensor], Tensor]) -> None:
    overloads = f"special_{name} special_{name}.x_scalar special_{name}.n_scalar"

    @_declare(overloads, 2, needs=only_on_host("special"))
    def formula(xp: Any, x: Tensor, n: Tensor) -> Tensor:
        """A degree loses its fraction, and a negative one gives zero."""
        degree = n.astype(INT64)
        return np.where(degree < 0, 0, evaluate(np.maximum(degree, 0), x.astype(np.float64)))


def _polynomial(name: str, n: Tensor, x: Tensor) -> Tensor:
    return getattr(scipy("special"), f"eval_{name}")(n, x)


def _declare_chebyshev(kind: str, evaluate: Callable[[Tensor, Tensor], Tensor]) -> None:
    _declare_polynomial(f"chebyshev_polynomial_{kind}", evaluate)
    _declare_polynomial(f"shifted_chebyshev_polynomial_{kind}", lambda n, x: evaluate(n, 2 * x - 1))


_second_kind = partial(_polynomial, "chebyu")
_declare_chebyshev("t", partial(_polynomial, "chebyt"))
_declare_chebyshev("u", _second_kind)
_declare_chebyshev("v", lambda n, x: _second_kind(n, x) - _second_kind(n - 1, x))
_declare_chebyshev("w", lambda n, x: _second_kind(n, x) + _second_kind(n - 1, x))
_declare_polynomial("hermite_polynomial_h", partial(_polynomial, "hermite"))
_declare_polynomial("hermite_polynomial_he", partial(_polynomial, "hermitenorm"))
_declare_polynomial("laguerre_polynomial_l", partial(_polynomial, "laguerre"))
_declare_polynomial("legendre_polynomial_p", partial(_polynomial, "legendre"))
