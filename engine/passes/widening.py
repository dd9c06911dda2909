"""Whether integer inputs that are narrower than their types mean the same once widened.

The narrow values are followed through the graph, each with its bounds. Widening is harmless where
nothing asks for their width, takes them for a mask, or would have wrapped round.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.errors import GraphError
from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.types import ANY, ScalarType, TensorType
from anabranch.engine.ops.prim import COPY, GUARD, LEN, PROPERTY, SIZE, USES_WIDTH
from anabranch.engine.passes import intervals
from anabranch.engine.passes.aliases import Path, input_parts
from anabranch.engine.passes.intervals import Bounds

# Operators go by the last part of their names, which NumPy and PyTorch mostly share.
_SIZES = ("dim", "numel", "size", "sym_numel", "sym_size", "sym_stride")
_INDEXING = "__getitem__ __setitem__ at index index_put index_put_ _unsafe_index delete insert"
# These give some elements of their first argument. Any other argument only says which.
_SELECTING = """__getitem__ amax amin cat clone column_stack concatenate copy flatten gather hstack
index index_select max median min repeat roll sort stack take take_along_axis tile unique vstack"""
# Their result has one dtype, whichever narrower integers they are given.
_FORGETTING = """argmax argmin argpartition argsort argwhere astype bincount count_nonzero cumprod
cumsum digitize flatnonzero nonzero one_hot prod searchsorted sum tolist _to_copy
_assert_tensor_metadata"""
# NumPy's keep the signedness of their operand, though not its width.
_TOTALS = ("cumprod", "cumsum", "prod", "sum")


class _Kind(enum.StrEnum):
    FORGETS = enum.auto()
    SELECTS = enum.auto()
    HOLDS = enum.auto()
    COMPUTES = enum.auto()
    TOTALS = enum.auto()
    DEPENDS = enum.auto()


class _Step(NamedTuple):
    """Values go by name, so that a signature holds no graph."""

    kind: _Kind
    where: str
    operands: tuple[str, ...]
    results: tuple[str, ...] = ()
    name: str = ""
    dtype: np.dtype[Any] | None = None
    written: tuple[str, ...] = ()
    # What it computes with: each one's name if it is a value, and its bounds unless it is narrow.
    terms: tuple[tuple[str | None, Bounds | None], ...] = ()


class Widening:
    def __init__(
        self, graph: Graph, readers: Collection[Node], as_given: Collection[Value]
    ) -> None:
        """The nodes `readers` get the inputs `as_given` unwidened."""
        self._names: dict[Path, list[str]] = {}
        parts = input_parts(graph)
        for value, path in parts.items():
            self._names.setdefault(path, []).append(value.name)
        reached = set(filter(_may_be_widened, parts))
        rest = (node for node in graph.block if not (node.outputs and node.outputs[0] in parts))
        self._steps = list(_follow(rest, reached, readers, as_given)) if reached else []
        self._small_results = dict(_small_results(parts))

    def objection(
        self, given: Mapping[Path, Bounds], numbers: Mapping[Path, int], arrays: Mapping[Path, Any]
    ) -> str | None:
        """What would differ if inputs within these bounds were widened.

        `numbers` are the ints among the inputs, and `arrays` those whose values may be read.
        """
        narrow: dict[str, Bounds] = {}
        readable = {name: a for path, a in arrays.items() for name in self._names.get(path, ())}
        for path, bounds in given.items():
            whole = next(path[:n] for n in range(len(path), 0, -1) if path[:n] in self._names)
            for name in self._names[whole]:
                narrow[name] = intervals.any_of([bounds, narrow.get(name, bounds)])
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
            terms = [narrow.get(n or "") or known.get(n or "") or b for n, b in step.terms]
            result = None
            if step.kind is _Kind.SELECTS:
                result = narrow.get(step.operands[0])
            elif step.kind is _Kind.HOLDS:
                others = (bounds._replace(dtype=None) for bounds in terms if bounds)
                result = intervals.any_of([*found, *others])
                if None in terms and result.dtype is not None:
                    result = Bounds.of_dtype(result.dtype)
            elif step.kind is _Kind.TOTALS:
                result = _total(step, narrow.get(step.operands[0]), readable)
            elif step.kind is _Kind.COMPUTES and any(name in narrow for name, _ in step.terms):
                if (result := intervals.computed(step.name, terms)) is None:
                    return f"{step.where} may depend on its width"
                assert result.dtype is not None
                if result.dtype == step.dtype or result.dtype.kind not in "biu":
                    continue
                if not result.fits():
                    return f"{step.where} could wrap round in {result.dtype}"
                is_integer = step.dtype is not None and step.dtype.kind in "iu"
                if is_integer and not result._replace(dtype=step.dtype).fits():
                    return f"{step.where} could wrap round in {step.dtype}"
            if result is not None:
                narrow.update(dict.fromkeys(step.results, result))
        return None

    def objection_to_number(self, path: Path, dtype: np.dtype[Any]) -> str | None:
        """What would differ if a NumPy integer became an int, which takes an array's dtype."""
        small, where = self._small_results.get(path, (dtype, ""))
        return None if np.can_cast(dtype, small) else f"{where} could wrap round in {small}"


def _total(step: _Step, operand: Bounds | None, readable: Mapping[str, Any]) -> Bounds | None:
    """None if it has the same dtype with and without widening."""
    if operand is None or operand.dtype is None:
        return None
    dtype = np.dtype(np.uint64 if operand.dtype.kind == "u" else np.int64)
    if dtype == (np.int64 if step.dtype is None else step.dtype):
        return None
    if not step.terms:  # It has options, such as a first term.
        return Bounds.of_dtype(dtype)
    (_, count), (_, axis) = step.terms
    if (array := readable.get(step.operands[0])) is not None and array.size:
        return intervals.measured_total(step.name, array, axis and axis.low, dtype)
    return intervals.total(step.name, operand, count and count.low, dtype)


def reads_only_a_shape(node: Node) -> bool:
    is_shape = node.target == PROPERTY and node.attributes.get("name") != "dtype"
    return is_shape or node.target in (SIZE, LEN)


def works_in_any_width(node: Node) -> bool:
    """Whether it can be given narrow integers, with no change to the shapes of its results."""
    if not (node.target.startswith("numpy.") or node.op.structural) or node.written():
        return False
    name = node.target.split(".")[-1]
    may_mask = name in _INDEXING.split() and any(map(_may_hold_integers, node.operands[1:]))
    return not may_mask and _kind_of(node, name, False) not in (_Kind.FORGETS, _Kind.DEPENDS)


def note_later_uses(stage: Graph, later: Iterable[Node], forwarded: Sequence[Value]) -> None:
    """Tell a first stage what the `later` nodes do with its outputs, which they call `forwarded`.

    Only the first sees that an input was narrow. A node carries this through text and passes.
    """
    steps = list(_follow(later, set(filter(_may_be_widened, forwarded)), (), ()))
    if any(
        step.kind in (_Kind.COMPUTES, _Kind.DEPENDS) or step.name in _INDEXING.split()
        for step in steps
    ) or any(step.written for step in steps):
        text = json.dumps([[value.name for value in forwarded], steps], default=str)
        stage.insert(USES_WIDTH, nodes.by_position(stage.outputs) | {"later": text}, [])


def drop_input_notes(graph: Graph) -> Graph:
    """For a graph whose signature is made from another copy. A reader keeps a value from fusing."""
    for node in graph.block.walk():
        if node.target in (USES_WIDTH, nodes.KEYWORD_ORDER):
            node.erase()
    return graph


def _follow(
    block: Iterable[Node],
    reached: set[Value],
    readers: Collection[Node],
    as_given: Collection[Value],
) -> Iterator[_Step]:
    for node in block:
        if reached.isdisjoint(node.operands):
            pass
        elif node in readers:
            yield _Step(
                _Kind.DEPENDS, _where(node), _names(set(node.operands).difference(as_given))
            )
        elif node.target == USES_WIDTH and "later" in node.attributes:
            yield from _later_steps(node)
        else:
            yield (step := _step_for(node))
            if step.kind not in (_Kind.FORGETS, _Kind.DEPENDS):
                reached.update(node.outputs)
        for inner in node.blocks:
            yield from _follow(inner, reached, readers, as_given)
        if node.target == nodes.IF:
            for result, *sources in zip(
                node.outputs, *(b.outputs for b in node.blocks), strict=True
            ):
                if not reached.isdisjoint(sources):
                    reached.add(result)
                    terms = tuple(map(_term, _narrow_peers(sources)))
                    yield _Step(_Kind.HOLDS, "", _names(sources), (result.name,), terms=terms)
        elif results := [v for inner in node.blocks for v in inner.outputs if v in reached]:
            yield _Step(_Kind.DEPENDS, _where(node), _names(results))


def _later_steps(note: Node) -> list[_Step]:
    def named(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(own.get(name, f"later {name}") for name in names)

    def term(name: str | None, bounds: Any) -> tuple[str | None, Bounds | None]:
        found = bounds and Bounds(bounds[0] and np.dtype(bounds[0]), *map(int, bounds[1:]))
        return name and named([name])[0], found

    try:
        names, steps = json.loads(note.attributes["later"])
        own = dict(zip(names, _names(note.operands), strict=True))
        return [
            _Step(
                _Kind(kind),
                where,
                named(operands),
                named(results),
                name,
                dtype and np.dtype(dtype),
                named(written),
                tuple(term(*pair) for pair in terms),
            )
            for kind, where, operands, results, name, dtype, written, terms in steps
        ]
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise GraphError(f"a {USES_WIDTH} node is damaged ({error}): split again") from None


def _small_results(parts: Mapping[Value, Path]) -> Iterator[tuple[Path, tuple[Any, str]]]:
    """For each int among the inputs, arithmetic on it that gives integers of 8 or 16 bits."""
    for value, path in parts.items():
        pending = [value] if value.type == ScalarType(int) else []
        seen = set(pending)
        while pending:
            for user in pending.pop().users:
                dtype = getattr(user.outputs[0].type, "dtype", None) if user.outputs else None
                if user.target.startswith("_operator.") and user.output not in seen:
                    seen.add(user.output)
                    pending.append(user.output)
                elif dtype is not None and dtype.kind in "iu" and dtype.itemsize <= 2:
                    is_numpy = user.target.startswith("numpy.") and not user.written()
                    if is_numpy and user.target.split(".")[-1] in intervals.GROWING:
                        yield path, (dtype, _where(user))


def _masks(step: _Step) -> tuple[type, ...]:
    return (np.bool_, np.uint8) if "index" in step.name else (np.bool_,)  # PyTorch has both.


def _may_be_widened(value: Value) -> bool:
    return value.type != ANY and _may_hold_integers(value)


def _may_hold_integers(value: Value) -> bool:
    dtype = getattr(value.type, "dtype", None)
    return value.type.may_hold_arrays() if dtype is None else dtype.kind in "iu"


def _names(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(value.name for value in values)


def _where(node: Node) -> str:
    what = "the use of its dtype" if node.target in (PROPERTY, USES_WIDTH) else node.target
    what = f"the task {node.task.name}" if node.task else what
    return f"{what} at {node.origin}" if node.origin else what


def _step_for(node: Node) -> _Step:
    is_aten = node.target.startswith("torch.ops.aten.")
    name = node.target.split(".")[3 if is_aten else -1]
    if is_aten and name in ("max", "min") and "other" in node.arguments:
        name += "imum"
    kind = _kind_of(node, name, is_aten)
    terms: Sequence[Any] | None = ()
    if kind is _Kind.COMPUTES:
        terms = intervals.terms_of(name, *node.op.arrange(node.arguments), is_aten)
    elif kind is _Kind.TOTALS:
        terms = intervals.count_and_axis(*node.op.arrange(node.arguments))
    elif kind is _Kind.HOLDS:
        terms = _narrow_peers(node.operands)
    return _Step(
        _Kind.DEPENDS if terms is None else kind,
        _where(node),
        _names(node.operands),
        _names(node.outputs),
        name,
        _dtype_of(node.outputs[0]) if node.outputs else None,
        _names(node.written()),
        tuple(map(_term, terms or ())),
    )


def _narrow_peers(values: Iterable[Value]) -> list[Value]:
    """Those that may be joined to a narrow array and leave it narrow."""
    return [v for v in values if _may_hold_integers(v) and _dtype_of(v) != np.dtype(np.int64)]


def _dtype_of(value: Value) -> np.dtype[Any] | None:
    return value.type.dtype if isinstance(value.type, TensorType) else None


def _term(item: Any) -> tuple[str | None, Bounds | None]:
    if isinstance(item, np.integer):
        return None, Bounds(item.dtype, int(item), int(item))
    if not isinstance(item, Value):
        return None, Bounds(None, int(item), int(item)) if isinstance(item, int) else None
    dtype = _dtype_of(item)
    return item.name, Bounds.of_dtype(dtype) if dtype is not None and dtype.kind in "biu" else None


def _has_dtype_argument(node: Node) -> bool:
    args, kwargs = node.op.arrange(node.arguments)
    return kwargs.get("dtype", args[2] if len(args) > 2 else None) is not None


def _kind_of(node: Node, name: str, is_aten: bool) -> _Kind:
    if node.target == PROPERTY:
        return _Kind.DEPENDS if node.attributes.get("name") == "dtype" else _Kind.FORGETS
    if node.target in (SIZE, LEN, GUARD, nodes.IF) or (is_aten and name in _SIZES):
        return _Kind.FORGETS
    reads_width = node.target in (USES_WIDTH, "numpy.ndarray.view", "torch.ops.aten.view.dtype")
    is_built_in = is_aten or node.target.startswith(("numpy.", "prim."))
    if node.task or node.blocks or reads_width or not is_built_in:
        return _Kind.DEPENDS
    if node.op.structural:
        return _Kind.DEPENDS if node.op.writes else _Kind.HOLDS
    casts = name == "to" and isinstance(node.arguments.get("dtype"), np.dtype)
    types = [value.type for value in node.outputs if _may_hold_integers(value)]
    is_number = any(isinstance(value.type, ScalarType) for value in node.outputs)
    if name in _TOTALS and types and not is_aten and not _has_dtype_argument(node):
        return _Kind.TOTALS
    if casts or name in _FORGETTING.split() or not (types or is_number):
        return _Kind.FORGETS
    if name in intervals.RULES:
        return _Kind.COMPUTES
    if name in _SELECTING.split() or node.target in (nodes.TRANSFER, COPY):
        return _Kind.SELECTS
    if node.viewed() and not node.written() and name not in ("einsum", "matrix_power"):
        return _Kind.SELECTS if node.viewed() == [node.operands[0]] else _Kind.HOLDS
    return _Kind.DEPENDS
