"""What a picture of a graph shows: boxes, the frames around them, and arrows.

Weights, literals and sizes are written into the boxes that read them. In a model they would
otherwise be half of the boxes, and most of the long arrows.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from anabranch.devices import Device
from anabranch.engine.errors import GraphError
from anabranch.engine.ir import nodes, spelling
from anabranch.engine.ir.nodes import NO_TRIP_LIMIT, Block, Node, Value
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.sizes import symbols_in
from anabranch.engine.ir.types import ScalarType, Type

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph

MAX_BOXES = 1000
MAX_ARROWS = 2000
LEGIBLE_BOXES = 60
_LONG_RUN = 16
_DEEPEST_LAYER = 12
_LINE_WIDTH = 48
_LINES = 4
_FAMILIES = ("torch.ops.aten.", "numpy.ndarray.", "numpy.", "prim.", "_operator.")
_BLOCK_TITLES = {nodes.IF: ("if true", "if false"), nodes.LOOP: ("each trip",)}

Kind = Literal["node", "task", "transfer", "control", "layer", "end", "port"]


@dataclass(slots=True, eq=False)
class Box:
    kind: Kind
    title: str
    device: Device | None = None
    notes: list[str] = field(default_factory=list)  # Its arguments, or what it folds.
    results: list[str] = field(default_factory=list)
    reads: dict[Box, str] = field(default_factory=dict)  # Its arrows, and what comes by each.
    follows: Box | None = None  # The box that decides whether, or how often, it runs.
    layer: tuple[str, ...] = ()


@dataclass(slots=True, eq=False)
class Enclosure:
    title: str
    is_block: bool
    parts: list[Box | Enclosure]
    layer: tuple[str, ...] = ()


class _Mention(NamedTuple):
    """How a value without a box is written where it is read, and what it was made from."""

    text: str
    sources: tuple[Value, ...] = ()


class Diagram:
    """`parts` is the tree of frames. In `boxes`, each comes after those that it reads."""

    def __init__(self, graph: Graph, scope: str, depth: int | None, is_limited: bool) -> None:
        if depth is not None and (not isinstance(depth, int) or depth < 0):
            raise ValueError(f"depth must be None or an integer of at least 0, got {depth!r}")
        self.boxes: list[Box] = []
        self._is_limited = is_limited
        self._arrows = 0
        self._literals = spelling.LiteralWriter()
        self._mentions: dict[Value, _Mention] = {}
        self._box_of: dict[Value, Box] = {}
        self._ports: list[Box] = []
        self._shown: dict[Block, list[Node]] = {}
        self._input_sizes = {
            symbol
            for value in graph.inputs
            for size in getattr(value.type, "shape", None) or ()
            for symbol in symbols_in(size)
        }
        self._choose(graph.block, scope)
        if scope and not self._shown[graph.block]:
            drawn = (n for n in graph.block.walk() if self._mentions.keys().isdisjoint(n.outputs))
            layers = dict.fromkeys(_layer(node)[:1] for node in drawn if node.scope)
            known = short(", ".join(name for (name,) in layers), 200) or "none"
            raise GraphError(f"the scope {scope!r} has nothing to draw; others are: {known}")
        self._depth = self._legible_depth(scope) if depth is None else depth

        for value in () if scope else graph.inputs:
            self._source(value)
        body = self._body(graph.block, 0)
        ends = self._leaving(graph) if scope else self._returned(graph)
        exits = [self._add(Box("port", name), [value]) for name, value in ends]
        for box, (_, value) in zip(exits, ends, strict=True):
            box.notes = [self._mentions[value].text] if value in self._mentions else []
        self.parts: list[Box | Enclosure] = [*self._ports, *body, *exits]

    def _choose(self, block: Block, scope: str) -> None:
        shown = self._shown[block] = []
        for node in block:
            is_inside = not scope or f"{node.scope}.".startswith(f"{scope}.")
            for inner in node.blocks:
                self._choose(inner, "" if is_inside else scope)
            if mention := self._mention(node):
                self._mentions[node.output] = mention
            elif is_inside or any(self._shown[inner] for inner in node.blocks):
                shown.append(node)

    def _mention(self, node: Node) -> _Mention | None:
        if len(node.outputs) != 1 or node.task or node.blocks:
            return None
        value = node.output
        if node.target == nodes.CONSTANT:
            name = str(node.attributes.get("name"))
            return _Mention(".".join(name.split(".")[-2:]))
        if node.target == nodes.LITERAL:
            return _Mention(short(self._literals.literal(node.attributes.get("value"))))
        if isinstance(value.type, ScalarType):
            symbols = set(symbols_in(value.type.size))
            if symbols and symbols <= self._input_sizes:
                return _Mention(short(str(value.type.size)))
        if node.target not in (nodes.LIST_PACK, nodes.TUPLE_PACK) or _is_written(value):
            return None
        parts = [self._mentions.get(part) for part in node.operands]
        sources = tuple(v for v, part in zip(node.operands, parts, strict=True) if part is None)
        # Each of these would multiply the arrows.
        if (sources and len(value.use_set) > 1) or any(part and part.sources for part in parts):
            return None
        arguments = node.arguments
        items = (arguments[name] for name in sorted(filter(str.isdecimal, arguments), key=int))
        return _Mention(short(f"[{', '.join(map(self._spell, items))}]"), sources)

    def _spell(self, item: Any) -> str:
        if not isinstance(item, Value):
            return short(self._literals.literal(item))
        return self._mentions[item].text if item in self._mentions else repr(item)

    def _sources(self, values: Iterable[Value]) -> Iterator[Value]:
        for value in values:
            yield from self._mentions[value].sources if value in self._mentions else (value,)

    def _legible_depth(self, scope: str) -> int:
        """The greatest depth that gives few enough boxes, short of folding all into one."""
        least = len(scope.split(".")) + 1 if scope else 1
        scopes = {node.scope for shown in self._shown.values() for node in shown}
        deepest = min(max((name.count(".") + 1 for name in scopes), default=0), _DEEPEST_LAYER)
        for depth in range(deepest + 1, least, -1):
            runs = (run for shown in self._shown.values() for run in _runs(shown, depth))
            if sum(1 for _ in runs) <= LEGIBLE_BOXES:
                return depth
        return least

    def _add(self, box: Box, reads: Iterable[Value] = (), defines: Iterable[Value] = ()) -> Box:
        for value in self._sources(reads):
            box.reads.setdefault(self._source(value), repr(value))
        self._box_of.update(dict.fromkeys(defines, box))
        self.boxes.append(box)
        self._arrows += len(box.reads)
        if self._is_limited and (len(self.boxes) > MAX_BOXES or self._arrows > MAX_ARROWS):
            raise GraphError(
                f"a picture is limited to {MAX_BOXES:,} boxes and {MAX_ARROWS:,} arrows, and this "
                "one would have more: choose a scope or a smaller depth, or draw as DOT"
            )
        return box

    def _source(self, value: Value) -> Box:
        """The box that gives `value`. One from outside the picture comes in by a port."""
        if value not in self._box_of:
            types = [] if type(value.type) is Type else [str(value.type)]
            self._ports.append(self._add(Box("port", value.name, results=types), (), [value]))
        return self._box_of[value]

    def _body(self, block: Block, framed: int) -> list[Box | Enclosure]:
        parts: list[Box | Enclosure] = []
        for run in _runs(self._shown[block], self._depth):
            if len(run) > 1:
                parts.append(self._folded(run))
            else:
                parts.append(self._control(run[0]) if run[0].blocks else self._node(run[0]))
        return _in_frames(parts, framed)

    def _node(self, node: Node) -> Box:
        kind: Kind = (
            "task" if node.task else "transfer" if node.target == nodes.TRANSFER else "node"
        )
        box = Box(kind, _operator(node), node.device, self._arguments(node), layer=_layer(node))
        box.results = _definitions(node.outputs)
        return self._add(box, node.operands, node.outputs)

    def _arguments(self, node: Node) -> list[str]:
        """Those that no arrow stands for, and that are not the operator's defaults."""
        op = REGISTRY.get(node.target)
        defaults = (op and op.parameters) or {}
        words = []
        for name, item in node.arguments.items():
            if node.target == nodes.LOOP and name == "0" and item == NO_TRIP_LIMIT:
                continue
            if isinstance(item, Value):
                mention = self._mentions.get(item)
                words += [mention.text] if mention and not mention.sources else []
            elif item is not None and not _is_default(item, defaults.get(name)):
                words.append(
                    self._spell(item) if name.isdecimal() else f"{name}={self._spell(item)}"
                )
        return wrapped(words)

    def _folded(self, run: list[Node]) -> Box:
        layer, inside = _layer(run[0])[: self._depth], set(run)
        counts = Counter(map(_operator, run)).most_common(3)
        notes = [f"{len(run):,} nodes", ", ".join(f"{count:,} {name}" for name, count in counts)]
        box = Box("layer", _title(layer) or "top level", run[0].device, notes)
        box.layer = layer[: max(self._depth - 1, 0)]
        defined = [value for node in run for value in node.outputs]
        box.results = _definitions([v for v in defined if self._is_read_outside(v, inside)])
        reads = self._sources(value for node in run for value in node.operands)
        return self._add(box, (value for value in reads if value.producer not in inside), defined)

    def _is_read_outside(self, value: Value, inside: set[Node]) -> bool:
        for user in value.users:
            mention = self._mentions.get(user.outputs[0]) if user.outputs else None
            readers = [user] if mention is None else user.output.users if mention.sources else []
            if not inside.issuperset(readers):
                return True
        return False

    def _control(self, node: Node) -> Enclosure:
        layer, name = _layer(node), _operator(node)
        head = self._add(Box("control", name, node.device, self._arguments(node)), node.operands)
        frame = Enclosure("", True, [head], layer)
        end = Box("end", f"end of {name}", node.device, results=_definitions(node.outputs))
        titles = itertools.chain(_BLOCK_TITLES.get(node.target, ()), itertools.repeat("body"))
        for block, title in zip(node.blocks, titles, strict=False):
            entry = Box("end", title, results=_definitions(block.inputs), follows=head)
            start = len(self.boxes)
            self._add(entry, (), block.inputs)
            body = self._body(block, len(layer))
            results = Box("end", "return", notes=wrapped(list(map(self._spell, block.outputs))))
            self._add(results, block.outputs)
            inside = {box for box in self.boxes[start:] if box.kind != "port"}
            for box in self.boxes[start + 1 :]:
                if box in inside and not box.follows and inside.isdisjoint(box.reads):
                    box.follows = entry
            end.reads[results] = f"the results of {title}"
            frame.parts.append(Enclosure("", True, [entry, *body, results]))
        frame.parts.append(self._add(end, (), node.outputs))
        return frame

    def _returned(self, graph: Graph) -> list[tuple[str, Value]]:
        if len(graph.outputs) == 1:
            return [("output", graph.outputs[0])]
        return [(f"output {position}", value) for position, value in enumerate(graph.outputs)]

    def _leaving(self, graph: Graph) -> list[tuple[str, Value]]:
        shown = self._shown[graph.block]
        inside = {node for drawn in self._shown.values() for node in drawn}
        inside.update(block.output_node for block in self._shown if block.owner)
        defined = (value for node in shown for value in node.outputs)
        return [(value.name, value) for value in defined if self._is_read_outside(value, inside)]


def short(text: str, width: int = _LINE_WIDTH) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _layer(node: Node) -> tuple[str, ...]:
    return tuple(node.scope.split(".", _DEEPEST_LAYER - 1)) if node.scope else ()


def _title(layer: tuple[str, ...]) -> str:
    """A long path keeps its end, which is where layers differ."""
    return short(".".join(layer)[::-1])[::-1]


def _runs(shown: Sequence[Node], depth: int) -> Iterator[list[Node]]:
    """The nodes of each box. Only neighbours share one, so the arrows can form no cycle."""

    def fold(node: Node) -> object:
        return node if node.blocks else (_layer(node)[:depth], node.device)

    runs = [list(run) for _, run in itertools.groupby(shown, fold)]
    is_layer = [len(_layer(run[0])) >= depth for run in runs]
    any_folds = any(deep and len(run) > 1 for run, deep in zip(runs, is_layer, strict=True))
    for run, deep in zip(runs, is_layer, strict=True):
        # Beside folded layers, a long stretch of their parent's own nodes would fill the picture.
        if deep or (any_folds and len(run) >= _LONG_RUN):
            yield run
        else:
            yield from ([node] for node in run)


def _in_frames(parts: Sequence[Box | Enclosure], framed: int) -> list[Box | Enclosure]:
    """Put a frame around the neighbours of each layer. The first `framed` names have theirs."""
    result: list[Box | Enclosure] = []
    for name, group in itertools.groupby(parts, lambda part: part.layer[framed : framed + 1]):
        members = list(group)
        if not name or len(members) == 1:
            result += members
            continue
        inner = _in_frames(members, framed + 1)
        if len(inner) > 1:  # Otherwise the one frame inside says it all.
            inner = [Enclosure(_title(members[0].layer[: framed + 1]), False, inner)]
        result += inner
    return result


def _operator(node: Node) -> str:
    if node.task:
        return node.task.name
    family = next(filter(node.target.startswith, _FAMILIES), "")
    name = node.target.removeprefix(family)
    return name.partition(".")[0] if family == _FAMILIES[0] else name


def _is_written(value: Value) -> bool:
    known = (user for user in value.users if user.task or user.target in REGISTRY)
    return any(user.op.writes and value in user.written() for user in known)


def _is_default(item: Any, default: Any) -> bool:
    return type(item) is type(default) and isinstance(item, int | float | str) and item == default


def _definitions(values: Sequence[Value]) -> list[str]:
    shown = values if len(values) <= _LINES else values[: _LINES - 1]
    lines = [repr(v) if type(v.type) is Type else f"{short(repr(v), 16)}: {v.type}" for v in shown]
    return lines if shown is values else [*lines, f"and {len(values) - len(shown):,} more"]


def wrapped(words: list[str]) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and len(lines[-1]) + len(word) < _LINE_WIDTH - 8:
            lines[-1] += f", {word}"
        elif len(lines) == _LINES:
            return [*lines, "…"]
        else:
            lines.append(word)
    return lines
