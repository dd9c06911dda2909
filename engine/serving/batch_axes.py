"""Following the rows and the padded axes through a graph, to see what works along them.

An export's types name its axes. A trace's do not, so common operators have rules. Past any other,
and past a task, the example's shapes suggest where the axes went. That is reason enough to keep
requests apart, but no output is ever trimmed by it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.nodes import reads_of
from anabranch.engine.ir.sizes import Size
from anabranch.engine.ops.numpy_ops import GET_ITEM
from anabranch.engine.passes.ownership import Path
from anabranch.engine.serving.batch_inputs import ROWS, Axis, Joiner

# Fixed, or that of the input axes that were broadcast together to give it, or unknown.
Length: TypeAlias = int | frozenset[Axis] | None
Shape: TypeAlias = tuple[Length, ...]

_REDUCING = """all amax amin aminmax any argmax argmin average count_nonzero linalg_vector_norm
logsumexp max mean median min norm prod ptp std std_mean sum var var_mean"""
_SCANNING = "_log_softmax _softmax cummax cummin cumprod cumsum flip log_softmax softmax"
# For each operator that works along axes: where NumPy takes them, and its default.
_REDUCTIONS: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(_REDUCING.split(), ("1", None)),
    **dict.fromkeys(["linalg.norm", "percentile", "quantile"], ("2", None)),
}
_SCANS: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(_SCANNING.split(), ("1", None)),
    **dict.fromkeys(["argsort", "sort"], ("1", -1)),
    **dict.fromkeys(["argpartition", "partition"], ("2", -1)),
    "roll": ("2", None),
}
_RESIZING: dict[str, tuple[str, int | None]] = {}
_RESIZING |= dict.fromkeys(["diff", "fft.fft", "fft.ifft", "fft.rfft", "topk"], ("2", -1))
_OF_SAMPLES = """fft_fft fft_hfft fft_ifft fft_ihfft fft_irfft fft_rfft gradient histc
histogram kthvalue logcumsumexp mode"""
_RESIZING |= dict.fromkeys(_OF_SAMPLES.split(), ("axis", None))
_RESIZING |= dict.fromkeys(["cumulative_trapezoid", "trapezoid", "trapz"], ("3", -1))
_ALONG = _REDUCTIONS | _SCANS | _RESIZING
_BY_ELEMENT = {"around", "astype", "clip", "copy", "masked_fill", "round", "to", "where"}
_UFUNC_REDUCTIONS = {"maximum": "max", "minimum": "min", "logical_and": "all", "logical_or": "any"}


def operation(node: Node) -> str:
    """The name that NumPy's and PyTorch's forms of an operator share, or "" for any other node."""
    if node.target.startswith("torch.ops.aten."):
        name = node.target.split(".")[3].removeprefix("nan")
        return {"max": "maximum", "min": "minimum"}.get(name, name) if _is_binary(node) else name
    if not node.target.startswith("numpy."):
        return ""
    name = node.target.removeprefix("numpy.").removeprefix("ndarray.")
    ufunc, _, method = name.partition(".")
    if method == "reduce":
        return _UFUNC_REDUCTIONS.get(ufunc, "sum")
    return "cumsum" if method == "accumulate" else name.removeprefix("nan")


def _is_binary(node: Node) -> bool:
    return "other" in node.arguments


def works_by_element(node: Node) -> bool:
    is_selection = node.target == "numpy.where" and "2" not in node.arguments
    return node.op.elementwise or (operation(node) in _BY_ELEMENT and not is_selection)


def subject(node: Node) -> Any:
    """Its first argument."""
    return node.arguments.get(next(iter(node.op.parameters or "0")))


def example_shape(value: Any) -> tuple[int, ...] | None:
    example = getattr(getattr(value, "type", None), "example", None)
    return example.shape if example else None


def operands(node: Node) -> Iterator[Value]:
    for value in reads_of(node):
        if value.producer.target in nodes.PACKS:
            yield from operands(value.producer)
        else:
            yield value


class Axes:
    def __init__(self, graph: Graph, joiner: Joiner) -> None:
        self.paths: dict[Value, Path] = {value: (value.name,) for value in graph.inputs}
        self.shapes: dict[Value, Shape] = {}
        self._suggested: set[Value] = set()
        self._graph = graph
        self._pads_left = joiner.pads_left
        self._named: dict[Size, frozenset[Axis]] = {}
        for axis, size in joiner.declared.items():
            self._named.setdefault(size, frozenset([ROWS if joiner.is_rows(axis) else axis]))
        for value in graph.inputs:
            self._follow(value, None)
        for node in graph.block.walk():
            is_part = node.target == nodes.GET_ITEM and "key" in node.attributes
            if is_part and (path := self.paths.get(subject(node))):
                self.paths[node.output] = (*path, node.attributes["key"])
            for value in (*node.outputs, *(v for block in node.blocks for v in block.inputs)):
                self._follow(value, node)

    def output_lengths(self) -> dict[Axis, int | frozenset[Axis]]:
        """Those that are certain."""
        outputs = self._graph.outputs
        pending: list[tuple[Path, Value]]
        pending = [((i,) if len(outputs) > 1 else (), value) for i, value in enumerate(outputs)]
        found: dict[Axis, int | frozenset[Axis]] = {}
        while pending:
            path, value = pending.pop()
            if (pack := value.producer).target in nodes.PACKS:
                keys = pack.attributes.get("keys")
                for name, item in pack.arguments.items():
                    if isinstance(item, Value) and name.isdecimal():
                        pending.append(((*path, keys[int(name)] if keys else int(name)), item))
            elif value not in self._suggested:
                lengths = enumerate(self.shapes.get(value, ()))
                found |= {(path, i): length for i, length in lengths if length is not None}
        return found

    def worked_along(self, node: Node) -> frozenset[Axis]:
        """The input axes along which one element of its result depends on others."""
        name, shape = operation(node), self._shape_of(subject(node)) or ()
        indices: Sequence[int] = ()
        if name in _ALONG:
            indices = _axes_of(node, len(shape)) or ()
        elif name in ("dot", "linear", "matmul", "mm"):
            indices = [-1]
        elif "batch_norm" in name and node.arguments.get("training") is True:
            indices = [index for index in range(len(shape)) if index != 1]
        elif node.target == GET_ITEM:
            parts = enumerate(p for p in _index_parts(node, len(shape)) or () if p is not None)
            indices = [
                index for index, part in parts if _picks(part, shape[index], self._pads_left)
            ]
        lengths = [shape[index] for index in indices if shape]
        return frozenset().union(*(item for item in lengths if isinstance(item, frozenset)))

    def keeps_rows_apart(self, node: Node) -> bool:
        """Whether each row of its result surely comes from that row of its operands alone."""
        name, rows = operation(node), frozenset([ROWS])
        if not name or len(node.outputs) != 1 or node.output in self._suggested:
            return False
        given = [self._shape_of(value) for value in (node.output, *node.inputs)]
        shapes = [shape for shape in given if shape is not None and None not in shape]
        if len(shapes) < len(given) or ROWS in self.worked_along(node):
            return False
        if any(isinstance(n, frozenset) and ROWS in n for shape in shapes for n in shape[1:]):
            return False
        result, *read = shapes
        with_rows = [shape for shape in read if shape[:1] == (rows,)]
        if result[:1] != (rows,):
            return not with_rows
        if works_by_element(node):
            return all(len(s) < len(result) or s[0] in (1, rows) for s in read)
        if name == "matmul":
            return with_rows == [self._shape_of(subject(node))] and len(read[-1]) <= 2
        return name in _ALONG and len(read) == 1 and _axes_of(node, len(read[0])) is not None

    def _shape_of(self, item: Any) -> Shape | None:
        if isinstance(item, Value):
            return self.shapes.get(item, None if item.type.may_hold_arrays() else ())
        return None if isinstance(item, list | tuple) else ()

    def _follow(self, value: Value, node: Node | None) -> None:
        declared, example = getattr(value.type, "shape", None), example_shape(value)
        if declared is not None and None not in declared:
            self.shapes[value] = tuple(
                s if type(s) is int else self._named.get(s) for s in declared
            )
        elif node is not None and example is not None:
            shape = self._by_rule(node) if len(node.outputs) == 1 and operation(node) else None
            if shape is None or len(shape) != len(example):
                shape = self._suggest(node, example)
                self._suggested.add(value)
            elif not self._suggested.isdisjoint(operands(node)):
                self._suggested.add(value)
            self.shapes[value] = shape

    def _suggest(self, node: Node, example: tuple[int, ...]) -> Shape:
        known = [(example_shape(v) or (), self.shapes.get(v, ())) for v in operands(node)]
        with_rows = [(seen, shape) for seen, shape in known if shape[:1] == (frozenset([ROWS]),)]
        for seen, shape in sorted(with_rows, key=lambda pair: pair[0] != example):
            same = [a == b for a, b in zip(seen, example, strict=False)]
            if kept := len(list(itertools.takewhile(bool, same))):
                return (*shape[:kept], *[None] * (len(example) - kept))
        return (None,) * len(example)

    def _by_rule(self, node: Node) -> Shape | None:
        name, arguments = operation(node), node.arguments
        shape = self._shape_of(subject(node))
        if works_by_element(node):
            arrays = [item for key, item in arguments.items() if key not in ("dtype", "decimals")]
            return _broadcast([self._shape_of(item) for item in arrays])
        if shape is None or not node.target.startswith("numpy."):
            return None
        if name in _ALONG and (along := _axes_of(node, len(shape))) is not None:
            if name in _SCANS:
                return shape
            if name in _RESIZING or "tile" in name:  # Quantiles may add an axis.
                return None
            keeps = len(example_shape(node.output) or ()) == len(shape)
            return tuple(
                1 if i in along else n for i, n in enumerate(shape) if keeps or i not in along
            )
        if name == "matmul" and "axes" not in arguments:
            return _product(shape, self._shape_of(arguments.get("1")))
        if node.target == GET_ITEM:
            return self._indexed(node, shape)
        return _permuted(node, shape)

    def _indexed(self, node: Node, shape: Shape) -> Shape | None:
        index = node.arguments["1"]
        if isinstance(index, Value):
            dtype, picks = getattr(index.type, "dtype", None), self.shapes.get(index)
            is_lookup = dtype is not None and dtype.kind in "iu" and picks is not None
            return (*(picks or ()), *shape[1:]) if is_lookup else None
        if (parts := _index_parts(node, len(shape))) is None:
            return None
        lengths, result = iter(shape), list[Length]()
        for part in parts:
            length = 1 if part is None else next(lengths)
            if part is None or part == slice(None):
                result.append(length)
            elif isinstance(part, slice):
                result.append(len(range(length)[part]) if isinstance(length, int) else None)
        return tuple(result)


def _axes_of(node: Node, rank: int) -> list[int] | None:
    """The axes that an operator of `_ALONG` is given. None if only a run can tell."""
    arguments, parameters = node.arguments, node.op.parameters
    if parameters is not None:
        name = "dims" if "dims" in parameters else "dim"
        axes = arguments.get(name, parameters.get(name))
        axes = None if axes in ((), []) else axes
    else:
        position, default = _ALONG[operation(node)]
        default = 0 if node.target.endswith((".reduce", ".accumulate")) else default
        axes = arguments.get("axis", arguments.get(position, default))
    listed = range(rank) if axes is None else axes if isinstance(axes, list | tuple) else [axes]
    if not rank or any(type(axis) is not int for axis in listed):
        return None
    return [axis % rank for axis in listed]


def _index_parts(node: Node, rank: int) -> list[Any] | None:
    """A basic index that is written out, with one part for each axis and each new axis."""
    index = node.arguments["1"]
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        return None
    if (rest := rank - sum(part is not None and part is not ... for part in parts)) < 0:
        return None
    at = parts.index(...) if ... in parts else len(parts)
    return [*parts[:at], *[slice(None)] * rest, *parts[at + 1 :]]


def _picks(part: Any, length: Length, pads_left: bool) -> bool:
    """Whether it picks among the rows, or counts from the padded end of another axis."""
    if isinstance(length, frozenset) and ROWS in length:
        return bool(part != slice(None))
    if not isinstance(part, slice):
        return bool(part >= 0) == pads_left
    if pads_left:
        return (part.stop is not None and part.stop >= 0) or part.step not in (None, 1)
    return any(bound is not None and bound < 0 for bound in (part.start, part.step))


def _broadcast(shapes: Sequence[Shape | None]) -> Shape | None:
    known = [shape[::-1] for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    result: list[Length] = []
    for column in itertools.zip_longest(*known, fillvalue=1):
        lengths = {length for length in column if length != 1} or {1}
        sources = [length for length in lengths if isinstance(length, frozenset)]
        if len(sources) == len(lengths):
            result.append(frozenset().union(*sources))
        elif frozenset([ROWS]) in lengths:  # Whatever it meets, the rows stay where they are.
            result.append(frozenset([ROWS]))
        else:
            result.append(lengths.pop() if len(lengths) == 1 else None)
    return tuple(result[::-1])


def _product(left: Shape, right: Shape | None) -> Shape | None:
    if not (left and right) or (stacked := _broadcast([left[:-2], right[:-2]])) is None:
        return None
    return (*stacked, *left[-2:-1], *right[1:][-1:])


def _permuted(node: Node, shape: Shape) -> Shape | None:
    name, order = operation(node), list(range(len(shape)))
    given = [item for key, item in sorted(node.arguments.items()) if key != "0"]
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = list(given[0])
    if not shape or any(type(item) is not int for item in given):
        return None
    if name == "transpose":
        return tuple(shape[index] for index in given or order[::-1])
    if name == "swapaxes" and len(given) == 2:
        order[given[0]], order[given[1]] = order[given[1]], order[given[0]]
        return tuple(shape[index] for index in order)
    return None
