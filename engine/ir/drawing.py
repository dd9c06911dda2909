"""A graph's diagram as DOT, and as the SVG or PNG that Graphviz lays out from that."""

from __future__ import annotations

import html
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anabranch.devices import CPU, Device
from anabranch.engine.errors import GraphError
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.diagram import Box, Diagram, Enclosure, short, wrapped
from anabranch.engine.ir.safe_writing import write_all
from anabranch.engine.ir.spelling import printable

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph

_FORMATS = {".svg": "svg", ".png": "png", ".dot": "dot", ".gv": "dot"}
# Layout time grows with the rows that all arrows cross, and faster than that number does.
_ROWS_CROSSED = 3000
_PNG_INCHES = 125  # 12,000 pixels.

_FONT = "Helvetica"
_UNPLACED, _ON_CPU, _LINE, _FAINT = "#ffffff", "#e6e9ed", "#59636e", "#424a53"
_ON_ACCELERATORS = (
    *("#b7dcf7", "#fdd5a5", "#bfe6bd", "#f7c1d9"),
    *("#d8c9f2", "#f9f0a0", "#abe8e0", "#e0c9b3"),
)
_SHAPES: dict[str, dict[str, str]] = {
    "node": {},
    "task": {"peripheries": "2"},
    "transfer": {"style": "filled,rounded,dashed"},
    "control": {"style": "filled,bold"},
    "end": {"style": "filled"},
    "layer": {"shape": "box3d", "style": "filled"},
    "port": {"fillcolor": "#2f3842", "fontcolor": "white"},
}


def format_of(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in _FORMATS:
        raise ValueError(f"cannot draw to {path}: the name must end in .svg, .png or .dot")
    return _FORMATS[suffix]


def save(graph: Graph, path: str | os.PathLike[str], scope: str, depth: int | None) -> None:
    picture = render(graph, format_of(path), scope, depth)
    write_all({Path(path): lambda draft: draft.write_bytes(picture)})


def render(graph: Graph, format: str, scope: str, depth: int | None) -> bytes:
    try:
        import graphviz
    except ImportError as error:
        raise ImportError(
            "drawing needs the graphviz package: install Anabranch with its 'viz' extra"
        ) from error
    with collector_paused():
        diagram = Diagram(graph, scope, depth, is_limited=format != "dot")
        picture = _DotWriter(diagram).write(graphviz.Digraph("graph"))
    if format == "dot":
        return str(picture.source).encode()
    if format == "png":
        picture.graph_attr["size"] = str(_PNG_INCHES)
    try:
        return bytes(picture.pipe(format=format, quiet=True))
    except graphviz.ExecutableNotFound:
        raise ImportError(
            f"drawing as {format.upper()} needs Graphviz's `dot` program, which is not on the "
            "PATH: install it (`apt install graphviz`, `brew install graphviz`), or draw as DOT"
        ) from None
    except graphviz.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip() or f"status {error.returncode}"
        raise GraphError(f"Graphviz could not draw the graph: {reason}") from None


class _DotWriter:
    def __init__(self, diagram: Diagram) -> None:
        self._diagram = diagram
        self._names = {box: f"n{number}" for number, box in enumerate(diagram.boxes)}
        self._colours = _colours({box.device for box in diagram.boxes if box.device})
        self._too_long = _longest_arrows(diagram.boxes)
        self._frames = itertools.count()

    def write(self, picture: Any) -> Any:
        # Bounds on the passes that only polish the layout.
        effort = {"nslimit": "5", "mclimit": "0.5"}
        picture.graph_attr.update(effort, fontname=_FONT, nodesep="0.25", ranksep="0.3")
        picture.node_attr.update(shape="box", style="filled,rounded", color=_LINE, height="0.3")
        picture.node_attr.update(fontname=_FONT, fontsize="12", margin="0.12,0.05")
        picture.edge_attr.update(color=_LINE, arrowsize="0.7")
        self._parts(picture, self._diagram.parts)
        for box, name in self._names.items():
            for source in box.reads:
                if (source, box) not in self._too_long:
                    picture.edge(self._names[source], name)
            if box.follows:
                picture.edge(self._names[box.follows], name, style="dotted", arrowhead="none")
        return picture

    def _parts(self, picture: Any, parts: Iterable[Box | Enclosure]) -> None:
        for part in parts:
            if isinstance(part, Box):
                looks = {"fillcolor": self._colours[part.device]} | _SHAPES[part.kind]
                picture.node(self._names[part], self._label(part), **looks)
                continue
            with picture.subgraph(name=f"cluster_{next(self._frames)}") as frame:
                frame.graph_attr, frame.node_attr, frame.edge_attr = {}, {}, {}
                frame.attr(label=f"<{_text(part.title)}>" if part.title else "", labeljust="l")
                frame.attr(fontsize="11", fontcolor=_FAINT, color=_LINE)
                frame.attr(style="solid" if part.is_block else "rounded,dashed")
                self._parts(frame, part.parts)

    def _label(self, box: Box) -> str:
        far = [f"reads {what}" for at, what in box.reads.items() if (at, box) in self._too_long]
        notes = [*box.notes, *wrapped(far)]
        lines = [f"<b>{_text(box.title)}</b>" + (f"  on {box.device}" if box.device else "")]
        lines += [f'<font point-size="10"><i>{_text(note)}</i></font>' for note in notes]
        lines += [f'<font point-size="10">{_text(result)}</font>' for result in box.results]
        rows = "".join(f"<tr><td>{line}</td></tr>" for line in lines)
        return f'<<table border="0" cellpadding="1" cellspacing="0">{rows}</table>>'


def _text(text: str) -> str:
    """`text` for an HTML-like label, in which Graphviz still expands escapes such as `\\N`."""
    return html.escape(printable(short(text))).replace("\\", "\\\\") or " "


def _colours(devices: set[Device]) -> dict[Device | None, str]:
    """A device keeps its colour from picture to picture, unless another here has taken it."""
    colours: dict[Device | None, str] = {None: _UNPLACED, CPU: _ON_CPU}
    for device in sorted(devices - {CPU}, key=lambda device: (device.kind, device.index)):
        own = _ON_ACCELERATORS[device.index % len(_ON_ACCELERATORS)]
        free = (colour for colour in (own, *_ON_ACCELERATORS) if colour not in colours.values())
        colours[device] = next(free, own)
    return colours


def _longest_arrows(boxes: Sequence[Box]) -> set[tuple[Box, Box]]:
    """The arrows to leave out, so that the rest can be laid out quickly. Boxes name them."""
    rows: dict[Box, int] = {}
    for box in boxes:
        above = [*box.reads, *filter(None, [box.follows])]
        rows[box] = max((rows[source] + 1 for source in above), default=0)
    # Graphviz moves a box down until it is just above its first reader.
    first_reader: dict[Box, int] = {}
    for box in reversed(boxes):
        rows[box] = first_reader.get(box, rows[box] + 1) - 1
        for source in (*box.reads, *filter(None, [box.follows])):
            first_reader[source] = min(first_reader.get(source, rows[box]), rows[box])
    crossed = {(s, box): rows[box] - rows[s] - 1 for box in boxes for s in box.reads}
    arrows = sorted(crossed, key=crossed.__getitem__)
    totals = itertools.accumulate(map(crossed.__getitem__, arrows))
    return {arrow for arrow, total in zip(arrows, totals, strict=True) if total > _ROWS_CROSSED}
