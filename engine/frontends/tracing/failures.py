"""What a traced call may raise in a run, though it passes on the example."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.engine.ir import Value
from anabranch.engine.ir.operators import Op
from anabranch.engine.ir.types import ANY, TensorType

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.proxies import Traced

Errors = tuple[type[BaseException], ...]

ARRAY_LIBRARIES = ("numpy.", "scipy.")  # How the names of their operators begin.
# NumPy raises these only if the caller asks for that.
ON_REQUEST: Errors = (FloatingPointError, RuntimeWarning)
_BAD_ARGUMENT: Errors = (ValueError, IndexError, ZeroDivisionError, OverflowError)


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CHECK_VALUES = words("""bincount histogram histogram2d nanargmax nanargmin choose
ravel_multi_index unravel_index floordiv truediv mod pow lshift rshift ceil floor trunc""")
# These check the values of each argument but the first.
_CHECK_THE_REST = words("""__getitem__ __setitem__ at average compress cov delete digitize insert
nanpercentile nanquantile percentile place put put_along_axis quantile reduceat repeat searchsorted
take take_along_axis""")
_NEVER_SINGULAR = words("cross det matmul multi_dot outer qr slogdet vecdot vector_norm")
_TAKE_ANY_SIZE = words("""all any astype clip copy cumprod cumsum flatten flip mean nan_to_num
ones_like prod ravel round sort std sum swapaxes transpose var where zeros_like""")


def possible_errors(
    op: Op, lowered: Mapping[str, Any], operands: Sequence[Traced], is_sized: bool
) -> Errors:
    """Apart from `ON_REQUEST`. `is_sized` says that an operand serves as a size or an axis."""
    name = op.name.rpartition(".")[2]
    is_plain_norm = name == "norm" and lowered.keys() <= {"0", "axis", "keepdims"}
    if name == "polyfit" or (
        "linalg" in op.name and not (name in _NEVER_SINGULAR or is_plain_norm)
    ):
        return (np.linalg.LinAlgError, *_BAD_ARGUMENT)
    if not op.name.startswith(
        ARRAY_LIBRARIES
    ):  # Python's own arithmetic, or a part of a container.
        may_fail = name in _CHECK_VALUES or any(item._type is ANY for item in operands)
        return _BAD_ARGUMENT if may_fail else ()
    may_fail = _sizes_matter(op, name, lowered, operands) or _values_matter(name, lowered, operands)
    return _BAD_ARGUMENT if may_fail or is_sized else ()


def _sizes_matter(
    op: Op, name: str, lowered: Mapping[str, Any], operands: Sequence[Traced]
) -> bool:
    types = [item._type for item in operands]
    arrays = [type_ for type_ in types if type(type_) is TensorType]
    if any(t is ANY for t in types) or any(t.dtype is None or t.shape is None for t in arrays):
        return True
    if all(type_.is_static for type_ in arrays):
        return False
    if name == "__getitem__":
        parts = lowered["1"] if type(lowered["1"]) is tuple else [lowered["1"]]
        return not all(type(part) is slice or part is None or part is ... for part in parts)
    # Only two arrays can fail to fit each other.
    with_axes = {id(item._value) for item in operands if np.ndim(item._example)}
    with_axes |= {id(x) for x in lowered.values() if isinstance(x, list | np.ndarray)}
    return len(with_axes) > 1 or not (op.elementwise or name in _TAKE_ANY_SIZE)


def _values_matter(name: str, lowered: Mapping[str, Any], operands: Sequence[Traced]) -> bool:
    rest = [item for key, item in lowered.items() if key != "0"]
    # Stored in integers, a number may be too large or NaN. Nor have they negative powers.
    examples = [item._example for item in operands] + _leaves(rest)
    kinds = {item.dtype.kind for item in examples if isinstance(item, np.ndarray | np.generic)}
    is_inexact = bool(kinds) and kinds <= set("fc")
    has_numbers = any(type(item._type) is not TensorType for item in operands)
    if name in _CHECK_VALUES or not kinds <= set("biufc") or (has_numbers and not is_inexact):
        return True
    if name == "__setitem__" and is_inexact:
        rest = rest[:1]
    checks_the_rest = name in _CHECK_THE_REST or (name in ("power", "fill") and not is_inexact)
    return checks_the_rest and any(type(item) is Value for item in _leaves(rest))


def _leaves(item: Any) -> list[Any]:
    """A general search would go on from a value through the whole graph."""
    return [x for part in item for x in _leaves(part)] if isinstance(item, list | tuple) else [item]
