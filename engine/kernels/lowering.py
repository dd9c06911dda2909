"""The formula of each operator that has one, for NumPy's rules and for PyTorch's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import tensor_of
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.types import ScalarType
from anabranch.engine.kernels import complex_rules, numpy_rules
from anabranch.engine.kernels.formulas import (
    BOOL,
    COMPARISONS,
    Element,
    Formula,
    FormulaBuilder,
    Unsupported,
    is_narrow,
)
from anabranch.engine.kernels.operators import SAME_SHAPE
from anabranch.engine.kernels.sites import (
    RULES,
    Rule,
    Site,
    is_numpys,
    rank_of,
    require,
    rule_for,
    subject_of,
    target_of,
)
from anabranch.engine.ops.aten.normalization import FAR_MEAN
from anabranch.engine.ops.custom import users_kernel

_signature = cache(inspect.signature)


def has_rule(target: str) -> bool:
    if target not in RULES and target not in complex_rules.RULES:
        return False
    return not (target in REGISTRY and users_kernel(REGISTRY[target]))


def has_halves(node: Node) -> bool:
    tensors = filter(None, map(tensor_of, (*node.operands, *node.outputs[:1])))
    return any(is_narrow(tensor.dtype) for tensor in tensors)


def formula_of(
    members: Sequence[Node],
    operands: Sequence[Value],
    has_axes: bool = False,
    results: Sequence[Value] | None = None,
) -> Formula | None:
    """`results` are by default the last member's. If that is a store, its target comes last among
    the operands, and what it stores follows the results."""
    if not all(has_rule(node.target) for node in members):
        return None
    # Numba's kernels round as PyTorch does, by way of float32, and report no overflow in that.
    if members[-1].device is CPU and any(is_numpys(n) and has_halves(n) for n in members):
        return None
    stores = target_of(members[-1]) is not None
    if results is None:
        results = members[-1].outputs[: not stores]
    builder = FormulaBuilder()
    try:
        known = {v: builder.operand(position, *_kind_of(v)) for position, v in enumerate(operands)}
        for node in members:
            last = _lowered(Site(builder, node, has_axes), known)
            known.update(dict.fromkeys(node.outputs[:1], last))
    except Unsupported:
        return None
    dropped = _dropped(members, operands, results) if builder.row and not has_axes else []
    return builder.finish([*map(known.__getitem__, results), *[last] * stores], stores, dropped)


def _is_complex(item: Any, known: dict[Value, Element]) -> bool:
    return known[item].dtype.kind == "c" if isinstance(item, Value) else isinstance(item, complex)


def _rule_of(site: Site, known: dict[Value, Element]) -> Rule:
    node, rules = site.node, RULES
    # The loop of a ufunc may be in halves although none of its arrays is.
    require(site.half is None or node.device is not CPU or not site.is_numpy)
    names = [name for name, item in node.arguments.items() if _is_complex(item, known)]
    if names or site.dtype.kind == "c":
        require(site.is_numpy and node.device is CPU)  # Only Numba's kernels have such numbers.
        is_moved = node.target in complex_rules.MOVERS or node.target == SAME_SHAPE
        is_real = names == ["out"] and site.dtype.kind != "c"
        rules = RULES if is_moved or is_real else complex_rules.RULES
    require(node.target in rules)
    return rules[node.target]


def _lowered(site: Site, known: dict[Value, Element]) -> Any:
    node, rule = site.node, _rule_of(site, known)
    names = [name for name in node.arguments if name != "out" or target_of(node) is None]
    args, kwargs = node.op.arrange({name: site.argument(name, known) for name in names})
    try:
        _signature(rule).bind(site, *args, **kwargs)
    except TypeError:  # It has an argument, such as `where`, that the rule does not know.
        raise Unsupported from None
    result = rule(site, *args, **kwargs)
    require(result.dtype == site.dtype)
    return site.cast(site.cast(result, site.own_dtype), tensor_of(subject_of(node)).dtype)


def _dropped(
    members: Sequence[Node], operands: Sequence[Value], results: Sequence[Value]
) -> list[int]:
    """The operands and results beside a reduction that has not kept its axes."""
    rank = max(rank_of(value) for node in members for value in node.operands)
    readers = [node for node in members if rank_of(subject_of(node)) < rank]
    read = {v for n in readers if n.target not in numpy_rules.REDUCERS for v in n.operands}
    made = [*results, *filter(None, [target_of(members[-1])])]
    found = [position for position, value in enumerate(operands) if value in read]
    return found + [n for n, value in enumerate(made, len(operands)) if rank_of(value) < rank]


def _kind_of(value: Value) -> tuple[np.dtype[Any], bool]:
    """Its dtype, and whether it is a number of Python's."""
    if isinstance(value.type, ScalarType):
        require(value.type.kind in (bool, int, float, complex))
        return np.dtype(np.int64 if value.type.kind is int else value.type.kind), True
    require(tensor_of(value))
    return tensor_of(value).dtype, False


def _unary(op: str, torch: str = "") -> None:
    rule_for(op, torch or op)(lambda site, x, /: site.real(x).apply(op))


def _binary(op: str, numpy: str, torch: str) -> None:
    rule_for(numpy, torch)(lambda site, x, y, /: site.number(x).apply(op, y))


def _extreme(op: str) -> None:
    @rule_for(op, op)
    def extreme(site: Site, x: Any, y: Any, /) -> Any:
        if site.is_numpy and site.half == np.float16:  # Of two zeros, that loop gives the first.
            x, y = y, x
        return site.number(x).apply(op, y)


def _comparison(op: str, torch: str) -> None:
    @rule_for(op, f"{torch}*")
    def compare(site: Site, x: Any, y: Any, /) -> Element:
        left, right = site.compared(x, y)
        return left.apply(op, right)


def _logic(op: str, torch: str) -> None:
    @rule_for(torch=torch)
    def combine(site: Site, *truths: Any) -> Any:
        require(all(isinstance(truth, Element) and truth.dtype == BOOL for truth in truths))
        return truths[0].apply(op, *truths[1:])


for op in ("ceil", "cos", "exp", "expm1", "floor", "log", "log1p", "sin", "sqrt", "tanh"):
    _unary(op)
rule_for("absolute fabs", "abs")(
    lambda site, x, /: (
        site.number(x) if site.dtype.kind in "bu" else site.number(x).apply("absolute")
    )
)
rule_for("negative", "neg")(lambda site, x, /: -site.number(x))
_unary("rint", "round")
_binary("add", "add", "")
_binary("subtract", "subtract", "")
_binary("multiply", "multiply", "mul*")
_binary("divide", "divide", "div*")
_extreme("maximum")
_extreme("minimum")
for op, _short in zip(COMPARISONS, ("eq", "gt", "ge", "lt", "le", "ne"), strict=True):
    _comparison(op, _short)
_logic("and", "bitwise_and.Tensor __and__.Tensor logical_and")
_logic("or", "bitwise_or.Tensor __or__.Tensor logical_or")
_logic("not", "bitwise_not logical_not")


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _sigmoid(x: Any, numerator: Any = 1) -> Any:
    return numerator / (1 + (-x).apply("exp"))


@rule_for(torch="clamp clip hardtanh")
def _clamp(site: Site, x: Any, low: Any, high: Any, /) -> Any:
    """Of two zeros, `maximum` and `minimum` give the second. So `x` keeps its sign."""
    require(low is not None or high is not None)
    x = site.number(x) if low is None else site.number(low).apply("maximum", x)
    return x if high is None else site.number(high).apply("minimum", x)


@rule_for("clip")
def _clip(site: Site, x: Any, low: Any, high: Any, /) -> Any:
    """NumPy keeps the sign of a zero only between two single numbers, and in float16."""
    require(low is not None or high is not None)
    if site.half == np.float16:
        return _clamp(site, x, low, high)
    require(site.half is None)
    bounds = [tensor_of(v) for v in list(site.node.arguments.values())[1:] if isinstance(v, Value)]
    if low is not None and high is not None and all(not b or b.example.size == 1 for b in bounds):
        return _clamp(site, x, low, high)
    x = site.number(x) if low is None else site.number(x).apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


@rule_for(torch="pow.Tensor_Scalar")
def _power(site: Site, x: Any, exponent: Any, /) -> Any:
    x = site.real(x)
    require(type(exponent) in (int, float))
    # Unlike NumPy, PyTorch defines these two as a root, which gives NaN for minus infinity.
    if exponent in (0.5, -0.5):
        return x.apply("sqrt") if exponent > 0 else 1 / x.apply("sqrt")
    require(exponent in (2, 3, 4, -1))
    return 1 / x if exponent < 0 else numpy_rules.multiplied(x, int(exponent))


@rule_for(torch="gelu")
def _gelu(site: Site, x: Any, approximate: Any) -> Any:
    x = site.real(x)
    if approximate == "none":
        return x.apply("gelu")
    require(approximate == "tanh")
    root = math.sqrt(2 / math.pi)
    return (((x * x * (0.044715 * root) + root) * x).apply("tanh") + 1) * 0.5 * x


@rule_for("where", "where.self where.ScalarOther where.ScalarSelf")
def _where(site: Site, condition: Any, x: Any, y: Any, /) -> Any:
    require(isinstance(condition, Element))
    return condition.choose(site.number(x), y, site.dtype)


@rule_for("astype ndarray.astype")
def _cast(site: Site, x: Any, dtype: Any, /) -> Any:
    return site.number(site.rounded(x))


@rule_for(torch="to.dtype _to_copy")
def _convert(site: Site, x: Any, dtype: Any, *options: Any) -> Any:
    """Without a change of type, `to` may give `x` itself."""
    source, result = (tensor_of(v) for v in (site.node.operands[0], site.node.output))
    require(source.dtype != result.dtype)
    if site.node.device is CPU:  # Only what lies around a product with narrow weights.
        require(site.dtype == np.float32 and (source.dtype.itemsize < 4 or site.half is not None))
        require(source.dtype != np.float64)
    require(options[-1] in (None, "preserve_format"))
    return _cast(site, x, dtype)


rule_for("square", "square")(lambda site, x, /: site.number(x) * x)
rule_for("reciprocal", "reciprocal")(lambda site, x, /: 1 / site.real(x))
rule_for("isnan", "isnan")(lambda site, x, /: site.compared(x)[0].apply("not_equal", x))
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
    rule_for(torch=_overloads)(_formula)  # type: ignore[arg-type]


def _reduction(torch: str, formula: Rule) -> None:
    @rule_for(torch=torch)
    def reduce(site: Site, x: Any, dim: Any, keepdim: Any, dtype: Any = None) -> Any:
        return formula(site.row(x, dim, keepdim))


_reduction("sum.dim_IntList", lambda x: x.apply("sum"))
_reduction("amax", lambda x: x.apply("max"))
_reduction("amin", lambda x: x.apply("min"))
_reduction("mean.dim", Element.mean)


@rule_for(torch="_safe_softmax")
def _safe_softmax(site: Site, x: Any, dim: Any, dtype: Any) -> Any:
    """A row that is masked throughout gives zeros."""
    x = site.row(x, dim)
    floors = np.finfo(x.dtype)
    weights = (x - x.apply("max").apply("maximum", floors.min)).apply("exp")
    return weights * (1 / weights.apply("sum").apply("maximum", floors.tiny))


@rule_for(torch="softmax.int _softmax")
def _softmax(site: Site, x: Any, dim: Any, dtype: Any) -> Any:
    weights = (site.row(x, dim) - x.apply("max")).apply("exp")
    return weights * (1 / weights.apply("sum"))


@rule_for(torch="log_softmax.int _log_softmax")
def _log_softmax(site: Site, x: Any, dim: Any, dtype: Any) -> Any:
    shifted = site.row(x, dim) - x.apply("max")
    return shifted - shifted.apply("exp").apply("sum").apply("log")


def _normalized(site: Site, x: Any, square: Any, shape: Any, weight: Any, eps: Any) -> Any:
    require(site.has_axes or shape == [site.shape[-1]])
    scaled = x * (1 / (square + eps).apply("sqrt"))
    return scaled if weight is None else scaled * weight


@rule_for(torch="layer_norm native_layer_norm")
def _layer_norm(site: Site, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, *_: Any) -> Any:
    centred = site.row(x, -1) - x.mean()
    # The second mean is the rounding of the first, which may exceed the row's spread. The
    # variance is corrected afterwards, so that one pass over the row serves both sums.
    rounding = centred.mean()
    variance = (centred * centred).mean() - rounding * rounding
    variance = (variance > 0).choose(variance, 0, x.dtype)
    scaled = _normalized(site, centred - rounding, variance, shape, weight, eps)
    return scaled if bias is None else scaled + bias


@rule_for(torch="rms_norm")
def _rms_norm(site: Site, x: Any, shape: Any, weight: Any, eps: Any) -> Any:
    x = site.row(x, -1)
    eps = np.finfo(x.dtype).eps if eps is None else eps
    return _normalized(site, x, (x * x).mean(), shape, weight, eps)


@rule_for(torch="group_norm")
def _group_norm(site: Site, x: Any, groups: Any, weight: Any, bias: Any, eps: Any, *_: Any) -> Any:
    require(site.has_axes)
    return _layer_norm(site, x, None, weight, bias, eps)


@rule_for(torch="native_group_norm")
def _native_group_norm(site: Site, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    return _group_norm(site, x, rest[-2], weight, bias, rest[-1])


@rule_for(torch="batch_norm native_batch_norm instance_norm")
def _batch_norm(site: Site, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, is_from_input, _, eps, *_ = rest
    require(site.has_axes)
    if is_from_input:
        return _layer_norm(site, x, None, weight, bias, eps)
    scale = 1 / (site.real(variance) + eps).apply("sqrt")
    is_far = (site.real(mean) * scale).apply("absolute") > FAR_MEAN
    centred = site.row(x, None) - is_far.choose(mean, 0, site.dtype)
    scale = scale if weight is None else scale * weight
    shift = -is_far.choose(0, mean, site.dtype) * scale
    return centred * scale + (shift if bias is None else shift + bias)


@rule_for(torch="_native_batch_norm_legit.no_stats")
def _batch_norm_without_running_statistics(site: Site, *args: Any) -> Any:
    require(args[3] is True)
    return _batch_norm(site, *args[:3], *(None, None, *args[3:]))


@rule_for(torch="_native_batch_norm_legit_no_training")
def _batch_norm_in_eval_mode(site: Site, *args: Any) -> Any:
    return _batch_norm(site, *args[:5], *(False, *args[5:]))
