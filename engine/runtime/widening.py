"""Whether integer inputs that are narrower than their types mean the same once widened.

The narrow values are followed through the graph, each with its bounds. Widening is harmless where
nothing asks for their width, takes them for a mask, or would have wrapped round.
"""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.types import ANY, ScalarType, TensorType
from anabranch.engine.ops.prim import GUARD, LEN, PROPERTY, SIZE
from anabranch.engine.passes.aliases import Path, input_parts

# Operators go by the last part of their names, which NumPy and PyTorch mostly share.
_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
    "multiply": operator.mul,
    "mul": operator.mul,
    "negative": operator.neg,
    "neg": operator.neg,
}
_SIZES = ("dim", "numel", "size", "sym_numel", "sym_size", "sym_stride")
_INDEXING = "__getitem__ __setitem__ at index index_put index_put_ _unsafe_index delete insert"
# These give some elements of their first argument. Any other argument only says which.
_SELECTING = """__getitem__ amax amin clone copy flatten gather index index_select max min repeat
roll sort take take_along_axis tile tril triu unique"""
_CHOOSING = """absolute abs append bitwise_and bitwise_or cat clamp clip concatenate floor_divide
hstack masked_fill maximum minimum pad remainder stack vstack where zeros_like ones_like"""
# Their result has one dtype, whichever narrower integers they are given.
_FORGETTING = """argmax argmin argpartition argsort argwhere astype bincount count_nonzero cumprod
cumsum digitize flatnonzero nonzero one_hot prod searchsorted sum tolist _to_copy
_assert_tensor_metadata"""


class Bounds(NamedTuple):
    dtype: np.dtype[Any] | None  # None for a Python int, which takes the other operand's.
    low: int
    high: int

    @classmethod
    def of_dtype(cls, dtype: np.dtype[Any]) -> Bounds:
        if dtype.kind == "b":
            return cls(dtype, 0, 1)
        return cls(dtype, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


class _Kind(enum.Enum):
    FORGETS = enum.auto()
    SELECTS = enum.auto()
    CHOOSES = enum.auto()
    COMPUTES = enum.auto()
    DEPENDS = enum.auto()


class _Step(NamedTuple):
    """Values go by name, so that a signature holds no graph."""

    kind: _Kind
    name: str
    where: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    dtype: np.dtype[Any] | None
    written: tuple[str, ...]
    # For arithmetic: each argument's name if it is a value, and its bounds unless it is narrow.
    terms: tuple[tuple[str | None, Bounds | None], ...]


class Widening:
    def __init__(self, graph: Graph) -> None:
        self._names: dict[Path, list[str]] = {}
        self._steps: list[_Step] = []
        parts = input_parts(graph)
        for value, path in parts.items():
            self._names.setdefault(path, []).append(value.name)
        reached = {value for value in parts if value.type != ANY and _may_hold_integers(value)}
        if reached:
            self._follow(graph, parts, reached)

    def _follow(self, graph: Graph, parts: Mapping[Value, Path], reached: set[Value]) -> None:
        for node in graph.block.walk():
            is_part = bool(node.outputs) and node.outputs[0] in parts
            if not is_part and not reached.isdisjoint(node._inputs):
                self._steps.append(step := _step_for(node))
                if step.kind not in (_Kind.FORGETS, _Kind.DEPENDS):
                    reached.update(node.outputs)
        for node in graph.block.walk():
            if results := [v for block in node.blocks for v in block.outputs if v in reached]:
                names = tuple(value.name for value in results)
                self._steps.append(_Step(_Kind.DEPENDS, "", _where(node), names, (), None, (), ()))

    def objection(self, given: Mapping[Path, Bounds], numbers: Mapping[Path, int]) -> str | None:
        """What would differ if inputs within these bounds were widened. `numbers` are the ints."""
        narrow: dict[str, Bounds] = {}
        for path, bounds in given.items():
            whole = next(path[:n] for n in range(len(path), 0, -1) if path[:n] in self._names)
            for name in self._names[whole]:
                narrow[name] = bounds if whole == path else _any_of(bounds, narrow.get(name))
        known = {
            name: Bounds(None, number, number)
            for path, number in numbers.items()
            for name in self._names.get(path, ())
        }
        for step in self._steps:
            found = [narrow[name] for name in step.operands if name in narrow]
            if not found:
                continue
            if step.kind is _Kind.DEPENDS or not narrow.keys().isdisjoint(step.written):
                return f"{step.where} may depend on its width"
            if step.name in _INDEXING.split() and any(
                narrow[name].dtype in _masks(step) for name in step.operands[1:] if name in narrow
            ):
                return f"{step.where} would take a mask for indices"
            result = None
            if step.kind is _Kind.SELECTS:
                result = narrow.get(step.operands[0])
            elif step.kind is _Kind.CHOOSES:
                result = _any_of(*found)
            elif step.kind is _Kind.COMPUTES:
                terms = [narrow.get(n or "") or known.get(n or "") or b for n, b in step.terms]
                if None in terms:
                    return f"{step.where} may depend on its width"
                result = _computed(step.name, list(filter(None, terms)))
                assert result.dtype is not None
                if result.dtype == step.dtype or result.dtype.kind not in "biu":
                    continue
                limits = Bounds.of_dtype(result.dtype)
                if result.low < limits.low or result.high > limits.high:
                    return f"{step.where} could wrap round in {result.dtype}"
            if result is not None:
                narrow.update(dict.fromkeys(step.results, result))
        return None


def _masks(step: _Step) -> tuple[type, ...]:
    return (np.bool_, np.uint8) if "index" in step.name else (np.bool_,)  # PyTorch has both.


def _any_of(*found: Bounds | None) -> Bounds:
    """The narrowest dtype is the first to wrap round."""
    dtypes = [bounds.dtype for bounds in found if bounds and bounds.dtype is not None]
    return Bounds.of_dtype(min(dtypes, key=lambda dtype: (dtype.itemsize, dtype.kind)))


def _computed(name: str, terms: list[Bounds]) -> Bounds:
    corners = itertools.product(*((term.low, term.high) for term in terms))
    extremes = list(itertools.starmap(_ARITHMETIC[name], corners))
    dtype = np.result_type(*(0 if term.dtype is None else term.dtype for term in terms))
    return Bounds(dtype, min(extremes), max(extremes))


def _may_hold_integers(value: Value) -> bool:
    dtype = getattr(value.type, "dtype", None)
    return value.type._may_hold_arrays() if dtype is None else dtype.kind in "iu"


def _where(node: Node) -> str:
    what = "the use of its dtype" if node.target == PROPERTY else node.target
    what = f"the task {node.task.name}" if node.task else what
    return f"{what} at {node.origin}" if node.origin else what


def _step_for(node: Node) -> _Step:
    is_aten = node.target.startswith("torch.ops.aten.")
    name = node.target.split(".")[3 if is_aten else -1]
    kind = _kind_of(node, name, is_aten)
    terms: list[Any] = []
    if kind is _Kind.COMPUTES:
        terms, options = node._op.arrange(node.arguments)
        count = 1 if name.startswith("neg") else 2
        if options or any(type(scale) is not int or scale != 1 for scale in terms[count:]):
            kind = _Kind.DEPENDS
        terms = terms[:count]
    return _Step(
        kind,
        name,
        _where(node),
        tuple(value.name for value in node._inputs),
        tuple(value.name for value in node.outputs),
        getattr(node.outputs[0].type, "dtype", None) if node.outputs else None,
        tuple(value.name for value in node._written()),
        tuple(map(_term, terms)),
    )


def _term(item: Any) -> tuple[str | None, Bounds | None]:
    if not isinstance(item, Value):
        return None, Bounds(None, item, item) if isinstance(item, int) else None
    dtype = item.type.dtype if isinstance(item.type, TensorType) else None
    return item.name, Bounds.of_dtype(dtype) if dtype is not None and dtype.kind in "biu" else None


def _kind_of(node: Node, name: str, is_aten: bool) -> _Kind:
    if node.target == PROPERTY:
        return _Kind.DEPENDS if node.attributes.get("name") == "dtype" else _Kind.FORGETS
    if node.target in (SIZE, LEN, GUARD, nodes.IF) or (is_aten and name in _SIZES):
        return _Kind.FORGETS
    reinterprets = node.target in ("numpy.ndarray.view", "torch.ops.aten.view.dtype")
    is_built_in = is_aten or node.target.startswith(("numpy.", "prim."))
    if node.task or node.blocks or reinterprets or not is_built_in:
        return _Kind.DEPENDS
    if node._op.structural:
        return _Kind.DEPENDS if node._op.writes else _Kind.CHOOSES
    casts = name == "to" and isinstance(node.arguments.get("dtype"), np.dtype)
    types = [value.type for value in node.outputs if _may_hold_integers(value)]
    is_number = any(isinstance(value.type, ScalarType) for value in node.outputs)
    if casts or name in _FORGETTING.split() or not (types or is_number):
        return _Kind.FORGETS
    if name in _ARITHMETIC:
        return _Kind.COMPUTES
    if name in _SELECTING.split():
        return _Kind.SELECTS
    if node._viewed() and not node._written() and name not in ("einsum", "diff", "matrix_power"):
        return _Kind.SELECTS if len(node._viewed()) == 1 == len(node._inputs) else _Kind.CHOOSES
    return _Kind.CHOOSES if name in _CHOOSING.split() else _Kind.DEPENDS
