"""The formula of each operator that has one, for NumPy's rules and for PyTorch's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import aten, tensor_of
from anabranch.engine.ir.types import ScalarType
from anabranch.engine.kernels.formulas import (
    BOOL,
    COMPARISONS,
    REALS,
    Element,
    Formula,
    FormulaBuilder,
    Unsupported,
    is_narrow,
)
from anabranch.engine.ops.aten.normalization import FAR_MEAN
from anabranch.engine.ops.aten.rules import FLOAT32, limits

# PyTorch refuses a number for these arguments if it does not fit the result's type.
_STORED = {"alpha", "max", "max_val", "min", "min_val", "value"}


def _computed_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return FLOAT32 if is_narrow(dtype) else dtype


class _Site:
    """The node that is being lowered, as its rule sees it: with halves as float32."""

    def __init__(self, builder: FormulaBuilder, node: Node, has_axes: bool) -> None:
        self.node = node
        self.has_axes = has_axes  # Its kernel is told which axes make a row.
        self.is_numpy = node.target.startswith("numpy.")
        self._builder = builder
        type_ = tensor_of(node.outputs[0])
        self.dtype, self.shape = _computed_as(type_.dtype), type_.shape
        deciding = node.operands if type_.dtype == BOOL else node.outputs[:1]
        dtypes = (tensor.dtype for tensor in map(tensor_of, deciding) if tensor)
        self.half: Any = next(filter(is_narrow, dtypes), None)

    def argument(self, name: str, known: dict[Value, Element]) -> Any:
        """Widened, after the rounding that the node's own kernel gives it."""
        given = self.node.arguments[name]
        item = known[given] if isinstance(given, Value) else given
        is_number = type(given) in (int, float) or (item is not given and not tensor_of(given))
        if self.half is not None and is_number:
            item = self._number(name, item)
        elif item is not given and item.dtype.kind in "iu" and tensor_of(given).shape:
            item = self.rounded(item)
        if isinstance(item, Element):
            return self._builder.cast(item, _computed_as(item.dtype))
        return item

    def _number(self, name: str, item: Any) -> Any:
        """PyTorch's arithmetic keeps a number's precision. Its comparisons and NumPy do not."""
        is_rounded = self.is_numpy or self.dtype == BOOL
        if is_rounded and isinstance(item, Element):
            return self.rounded(item)
        if is_rounded or name in _STORED or ".where." in self.node.target:
            _require(not isinstance(item, Element))
            _require(not float(limits(self.half).max) < abs(item) < math.inf)
        nearest = float(self.half.type(item)) if is_rounded else item
        return item if nearest == item else nearest

    def rounded(self, x: Element) -> Element:
        return x if self.half is None else self._builder.cast(x, self.half)

    def real(self, item: Any) -> Any:
        """An operand as the result's floating-point type, in which both libraries compute."""
        _require(self.dtype in REALS)
        return self._builder.cast(item, self.dtype)

    def compared(self, *items: Any) -> list[Element]:
        """The libraries promote mixed operands differently, so those have no formula."""
        dtypes = {tensor_of(value).dtype for value in self.node.operands if tensor_of(value)}
        dtypes |= {item.dtype for item in items if isinstance(item, np.generic)}
        _require(len(dtypes) == 1 and (dtype := _computed_as(*dtypes)) in REALS)
        return [self._builder.cast(item, dtype) for item in items]

    def row(self, x: Any, axis: Any, keepdims: Any = True) -> Any:
        """`x`, if the node works along its last axis."""
        _require(isinstance(x, Element) and x.dtype == self.dtype)
        if self.half is not None:  # Asked for in half precision, it would be rounded first.
            _require(tensor_of(self.node.operands[0]).dtype == self.half)
        if self.has_axes:
            return self.real(x)
        axes = list(axis) if isinstance(axis, list | tuple) else [axis]
        _require(keepdims is True and axes in ([-1], [len(self.shape) - 1]))
        # A fused loop tells rows from the columns beside them by their example lengths.
        _require(
            all(tensor_of(v).example.shape[-1:] != (1,) for v in self.node.operands if tensor_of(v))
        )
        return self.real(x)


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}


def _rule(numpy: str = "", torch: str = "") -> Callable[[Rule], Rule]:
    """In `torch`, a trailing * stands for the overloads for a tensor and for a number."""
    overloads = [
        overload
        for name in torch.split()
        for overload in ([f"{name[:-1]}.Tensor", f"{name[:-1]}.Scalar"] if "*" in name else [name])
    ]

    def register(rule: Rule) -> Rule:
        names = [*(f"numpy.{name}" for name in numpy.split()), *map(aten, overloads)]
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


_signature = cache(inspect.signature)


def has_rule(target: str) -> bool:
    return target in _RULES


def has_halves(node: Node) -> bool:
    tensors = filter(None, map(tensor_of, (*node.operands, node.outputs[0])))
    return any(is_narrow(tensor.dtype) for tensor in tensors)


def formula_of(
    members: Sequence[Node], operands: Sequence[Value], has_axes: bool = False
) -> Formula | None:
    if not all(node.target in _RULES for node in members):
        return None
    if members[-1].device is CPU and any(map(has_halves, members)):  # Numba has no such types.
        return None
    builder = FormulaBuilder()
    try:
        known = {v: builder.operand(position, _dtype_of(v)) for position, v in enumerate(operands)}
        for node in members:
            site, rule = _Site(builder, node, has_axes), _RULES[node.target]
            args, kwargs = node.op.arrange({n: site.argument(n, known) for n in node.arguments})
            try:
                _signature(rule).bind(site, *args, **kwargs)
            except TypeError:  # It has an argument, such as `where`, that the rule does not know.
                return None
            result = rule(site, *args, **kwargs)
            _require(result.dtype == site.dtype)
            result = known[node.outputs[0]] = builder.cast(result, _dtype_of(node.outputs[0]))
    except Unsupported:
        return None
    return builder.finish(result)


def _dtype_of(value: Value) -> np.dtype[Any]:
    if isinstance(value.type, ScalarType):
        _require(value.type.kind in (int, float))
        return np.dtype(float)
    return tensor_of(value).dtype  # type: ignore[no-any-return]


def _unary(op: str, torch: str = "") -> None:
    _rule(op, torch or op)(lambda site, x, /: site.real(x).apply(op))


def _binary(op: str, numpy: str, torch: str) -> None:
    _rule(numpy, torch)(lambda site, x, y, /: site.real(x).apply(op, y))


def _extreme(op: str) -> None:
    @_rule(op, op)
    def extreme(site: _Site, x: Any, y: Any, /) -> Any:
        if site.is_numpy and site.half == np.float16:  # Of two zeros, that loop gives the first.
            x, y = y, x
        return site.real(x).apply(op, y)


def _comparison(op: str, torch: str) -> None:
    @_rule(op, f"{torch}*")
    def compare(site: _Site, x: Any, y: Any, /) -> Element:
        left, right = site.compared(x, y)
        return left.apply(op, right)


def _logic(op: str, numpy: str, torch: str) -> None:
    @_rule(numpy, torch)
    def combine(site: _Site, *truths: Any) -> Any:
        _require(all(isinstance(truth, Element) and truth.dtype == BOOL for truth in truths))
        return truths[0].apply(op, *truths[1:])


for op in ("ceil", "cos", "exp", "expm1", "floor", "log", "log1p", "sin", "sqrt", "tanh"):
    _unary(op)
_unary("absolute", "abs")
_unary("negative", "neg")
_unary("rint", "round")
_binary("add", "add", "")
_binary("subtract", "subtract", "")
_binary("multiply", "multiply", "mul*")
_binary("divide", "divide", "div*")
_extreme("maximum")
_extreme("minimum")
for op, _short in zip(COMPARISONS, ("eq", "gt", "ge", "lt", "le", "ne"), strict=True):
    _comparison(op, _short)
_logic("and", "bitwise_and logical_and", "bitwise_and.Tensor __and__.Tensor logical_and")
_logic("or", "bitwise_or logical_or", "bitwise_or.Tensor __or__.Tensor logical_or")
_logic("not", "invert logical_not", "bitwise_not logical_not")


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _sigmoid(x: Any, numerator: Any = 1) -> Any:
    return numerator / (1 + (-x).apply("exp"))


@_rule(torch="clamp clip hardtanh")
def _clamp(site: _Site, x: Any, low: Any, high: Any, /) -> Any:
    """Of two zeros, `maximum` and `minimum` give the second. So `x` keeps its sign."""
    _require(low is not None or high is not None)
    x = site.real(x) if low is None else site.real(low).apply("maximum", x)
    return x if high is None else site.real(high).apply("minimum", x)


@_rule("clip")
def _clip(site: _Site, x: Any, low: Any, high: Any, /) -> Any:
    """NumPy keeps the sign of a zero only between two single numbers, and in float16."""
    _require(low is not None or high is not None)
    if site.half == np.float16:
        return _clamp(site, x, low, high)
    _require(site.half is None)
    bounds = [tensor_of(v) for v in list(site.node.arguments.values())[1:] if isinstance(v, Value)]
    if low is not None and high is not None and all(not b or b.example.size == 1 for b in bounds):
        return _clamp(site, x, low, high)
    x = site.real(x) if low is None else site.real(x).apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


@_rule("power", "pow.Tensor_Scalar")
def _power(site: _Site, x: Any, exponent: Any, /) -> Any:
    x = site.real(x)
    _require(type(exponent) in (int, float))
    # Unlike NumPy, PyTorch defines these two as a root, which gives NaN for minus infinity.
    if exponent in (0.5, -0.5) and site.node.target != "numpy.power":
        return x.apply("sqrt") if exponent > 0 else 1 / x.apply("sqrt")
    _require(exponent in (2, 3, 4, -1))
    square = x * x
    return (
        square if exponent == 2 else 1 / x if exponent < 0 else square * (x, square)[exponent > 3]
    )


@_rule(torch="gelu")
def _gelu(site: _Site, x: Any, approximate: Any) -> Any:
    x = site.real(x)
    if approximate == "none":
        return x.apply("gelu")
    _require(approximate == "tanh")
    root = math.sqrt(2 / math.pi)
    return (((x * x * (0.044715 * root) + root) * x).apply("tanh") + 1) * 0.5 * x


@_rule("where", "where.self where.ScalarOther where.ScalarSelf")
def _where(site: _Site, condition: Any, x: Any, y: Any, /) -> Any:
    _require(isinstance(condition, Element))
    return condition.choose(site.real(x), y, site.dtype)


@_rule("astype ndarray.astype")
def _cast(site: _Site, x: Any, dtype: Any, /) -> Any:
    return site.real(site.rounded(x))


@_rule(torch="to.dtype _to_copy")
def _convert(site: _Site, x: Any, dtype: Any, *options: Any) -> Any:
    """Without a change of type, `to` may give `x` itself."""
    source, result = (tensor_of(v) for v in (site.node.operands[0], site.node.output))
    _require(site.node.device is not CPU and source.dtype != result.dtype)
    _require(options[-1] in (None, "preserve_format"))
    return _cast(site, x, dtype)


_rule("square", "square")(lambda site, x, /: site.real(x) * x)
_rule("reciprocal", "reciprocal")(lambda site, x, /: 1 / site.real(x))
_rule("isnan", "isnan")(lambda site, x, /: site.compared(x)[0].apply("not_equal", x))
for _overloads, _formula in {
    "add*": lambda site, x, y, alpha: site.real(x) + _scaled(site.real(y), alpha),
    "sub*": lambda site, x, y, alpha: site.real(x) - _scaled(site.real(y), alpha),
    "rsub*": lambda site, x, y, alpha: site.real(y) - _scaled(site.real(x), alpha),
    "clamp_max": lambda site, x, high: _clamp(site, x, None, high),
    "clamp_min": lambda site, x, low: _clamp(site, x, low, None),
    "erf": lambda site, x: site.real(x).apply("erf"),
    "hardsigmoid": lambda site, x: _clamp(site, site.real(x) + 3, 0, 6) / 6,
    "hardswish": lambda site, x: _clamp(site, site.real(x) + 3, 0, 6) * x / 6,
    "leaky_relu": lambda site, x, slope: _where(site, site.real(x) > 0, x, site.real(x) * slope),
    "masked_fill*": lambda site, x, mask, value: _where(site, mask, value, x),
    "relu": lambda site, x: _clamp(site, x, 0, None),
    "relu6": lambda site, x: _clamp(site, x, 0, 6),
    "rsqrt": lambda site, x: 1 / site.real(x).apply("sqrt"),
    "sigmoid": lambda site, x: _sigmoid(site.real(x)),
    "silu": lambda site, x: _sigmoid(site.real(x), site.real(x)),
}.items():
    _rule(torch=_overloads)(_formula)  # type: ignore[arg-type]


def _variance(x: Any) -> Any:
    centred = x - x.mean()
    return (centred * centred).mean()


def _reduction(numpy: str, torch: str, formula: Rule) -> None:
    @_rule(numpy)
    def in_numpy(site: _Site, x: Any, /, axis: Any = None, *, keepdims: Any = False) -> Any:
        # NumPy rounds after each step of a variance, and of a sum in bfloat16.
        _require(site.half is None or (site.half == np.float16 and torch))
        return formula(site.row(x, axis, keepdims))

    @_rule(torch=torch)
    def in_torch(site: _Site, x: Any, dim: Any, keepdim: Any, dtype: Any = None) -> Any:
        return formula(site.row(x, dim, keepdim))


_reduction("sum", "sum.dim_IntList", lambda x: x.apply("sum"))
_reduction("max amax", "amax", lambda x: x.apply("max"))
_reduction("min amin", "amin", lambda x: x.apply("min"))
_reduction("mean", "mean.dim", Element.mean)
_reduction("var", "", _variance)
_reduction("std", "", lambda x: _variance(x).apply("sqrt"))


@_rule(torch="_safe_softmax")
def _safe_softmax(site: _Site, x: Any, dim: Any, dtype: Any) -> Any:
    """A row that is masked throughout gives zeros."""
    x = site.row(x, dim)
    floors = np.finfo(x.dtype)
    weights = (x - x.apply("max").apply("maximum", floors.min)).apply("exp")
    return weights * (1 / weights.apply("sum").apply("maximum", floors.tiny))


@_rule(torch="softmax.int _softmax")
def _softmax(site: _Site, x: Any, dim: Any, dtype: Any) -> Any:
    weights = (site.row(x, dim) - x.apply("max")).apply("exp")
    return weights * (1 / weights.apply("sum"))


@_rule(torch="log_softmax.int _log_softmax")
def _log_softmax(site: _Site, x: Any, dim: Any, dtype: Any) -> Any:
    shifted = site.row(x, dim) - x.apply("max")
    return shifted - shifted.apply("exp").apply("sum").apply("log")


def _normalized(site: _Site, x: Any, square: Any, shape: Any, weight: Any, eps: Any) -> Any:
    _require(site.has_axes or shape == [site.shape[-1]])
    scaled = x * (1 / (square + eps).apply("sqrt"))
    return scaled if weight is None else scaled * weight


@_rule(torch="layer_norm native_layer_norm")
def _layer_norm(site: _Site, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, *_: Any) -> Any:
    centred = site.row(x, -1) - x.mean()
    # The second mean is the rounding of the first, which may exceed the row's spread. The
    # variance is corrected afterwards, so that one pass over the row serves both sums.
    rounding = centred.mean()
    variance = (centred * centred).mean() - rounding * rounding
    variance = (variance > 0).choose(variance, 0, x.dtype)
    scaled = _normalized(site, centred - rounding, variance, shape, weight, eps)
    return scaled if bias is None else scaled + bias


@_rule(torch="rms_norm")
def _rms_norm(site: _Site, x: Any, shape: Any, weight: Any, eps: Any) -> Any:
    x = site.row(x, -1)
    eps = np.finfo(x.dtype).eps if eps is None else eps
    return _normalized(site, x, (x * x).mean(), shape, weight, eps)


@_rule(torch="group_norm")
def _group_norm(site: _Site, x: Any, groups: Any, weight: Any, bias: Any, eps: Any, *_: Any) -> Any:
    _require(site.has_axes)
    return _layer_norm(site, x, None, weight, bias, eps)


@_rule(torch="native_group_norm")
def _native_group_norm(site: _Site, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    return _group_norm(site, x, rest[-2], weight, bias, rest[-1])


@_rule(torch="batch_norm native_batch_norm instance_norm")
def _batch_norm(site: _Site, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, is_from_input, _, eps, *_ = rest
    _require(site.has_axes)
    if is_from_input:
        return _layer_norm(site, x, None, weight, bias, eps)
    scale = 1 / (site.real(variance) + eps).apply("sqrt")
    is_far = (site.real(mean) * scale).apply("absolute") > FAR_MEAN
    centred = site.row(x, None) - is_far.choose(mean, 0, site.dtype)
    scale = scale if weight is None else scale * weight
    shift = -is_far.choose(0, mean, site.dtype) * scale
    return centred * scale + (shift if bias is None else shift + bias)


@_rule(torch="_native_batch_norm_legit.no_stats")
def _batch_norm_without_running_statistics(site: _Site, *args: Any) -> Any:
    _require(args[3] is True)
    return _batch_norm(site, *args[:3], *(None, None, *args[3:]))


@_rule(torch="_native_batch_norm_legit_no_training")
def _batch_norm_in_eval_mode(site: _Site, *args: Any) -> Any:
    return _batch_norm(site, *args[:5], *(False, *args[5:]))
