"""A timeline as a matplotlib figure: a bar per span, and a row per thread and stream."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from anabranch.engine.ir.spelling import printable
from anabranch.engine.profiling.critical_path import overlap_of, speed_up
from anabranch.engine.profiling.timeline import SIMULATED, Row, Span, Timeline
from anabranch.engine.profiling.wording import brief, unit_for

MAX_ROWS = 48

_COLOURS = ("#8ec4ee", "#fbbf77", "#9bd69a", "#f3a6c8", "#c3aeee", "#efe06f", "#86d9cf")
_OTHER, _INK, _FAILED = "#c5cad1", "#24292f", "#cf222e"
_WIDTH_INCHES, _ROW_INCHES, _DPI = 9.0, 0.36, 130
_BAR_HEIGHT = 0.62
_LETTERS_ACROSS = 115  # About how many fit side by side within the axes.
_NAME_LETTERS = 28
# Else a name with two dollar signs would be typeset as a formula, or refused as a bad one.
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False, "color": _INK}


def draw(timeline: Timeline) -> Figure:
    """Made without pyplot, so it needs no display and touches no figure of the user's."""
    return _Picture(timeline).figure


class _Picture:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._letters = _letters_of_fonts()
        self._overlap = overlap_of(timeline)
        rows = _busiest_rows(timeline)
        self._heights = {row: height for height, row in enumerate(rows)}
        self._spans = [span for span in timeline.spans if span.row in self._heights]
        self._length = max((span.end - timeline.origin for span in self._spans), default=0) or 1000
        unit, self._unit = unit_for(self._length)
        self._colours = _colours(self._spans)

        notes = timeline.notes()
        if left_out := len(timeline.rows()) - len(rows):
            notes.append(f"The {left_out} least busy lanes are left out. A saved trace has all.")
        height = 1.35 + _ROW_INCHES * max(len(rows), 1) + 0.15 * len(notes)
        self.figure = Figure((_WIDTH_INCHES, height), _DPI, facecolor="white", layout="constrained")
        axes = self.figure.add_subplot(facecolor="white")
        self._frame(axes, rows, "\n".join([f"time, {unit}", *notes]))
        self._bars(axes)
        self._underline_critical_path(axes)
        self._legend()

    def _text(self, name: str) -> str:
        """Letters that the fonts lack are spelled as escapes, not drawn as empty boxes."""
        name = name if len(name) <= _NAME_LETTERS else f"{name[: _NAME_LETTERS - 3]}..."
        return "".join(c if ord(c) in self._letters else ascii(c)[1:-1] for c in printable(name))

    def _extent(self, span: Span) -> tuple[float, float]:
        return (span.start - self._timeline.origin) / self._unit, span.duration / self._unit

    def _frame(self, axes: Axes, rows: Sequence[Row], caption: str) -> None:
        title = speed_up(self._overlap) if self._spans else "Nothing ran"
        axes.set_title(title, loc="left", fontsize=10, **_AS_TEXT)
        axes.set_xlabel(caption, fontsize=8, **_AS_TEXT)
        names = [self._text(row.name) + self._mark_of(row) for row in rows]
        axes.set_yticks(range(len(rows)), names, fontsize=9, **_AS_TEXT)
        axes.set_xlim(0, 1.005 * self._length / self._unit)
        axes.set_ylim(max(len(rows), 1) - 0.4, -0.5)
        axes.tick_params("x", labelsize=8, colors=_INK)
        axes.tick_params("y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.grid(axis="x", color="#e8eaed")
        axes.set_axisbelow(True)

    def _mark_of(self, row: Row) -> str:
        return SIMULATED if row.group.endswith(SIMULATED) else ""

    def _bars(self, axes: Axes) -> None:
        # One collection for each look in a row: an artist per span would take minutes.
        groups: dict[tuple[bool, bool, Row, str, bool], list[Span]] = defaultdict(list)
        nested = {span for step in self._timeline.steps if step.is_nested for span in step.spans}
        for span in self._spans:
            colour = self._colours.get(span.label.name, _OTHER)
            is_wide = span.duration > self._length / 300
            has_failed = span.outcome.startswith("failed")
            groups[has_failed, span in nested, span.row, colour, is_wide].append(span)
        # Where thin bars share a pixel, the colour that took the most time ends up on top.
        order = sorted(groups, key=lambda key: (key[:2], sum(s.duration for s in groups[key])))
        for key in order:
            (has_failed, is_nested, row, colour, is_wide), spans = key, groups[key]
            thickness = _BAR_HEIGHT / 4 if is_nested else _BAR_HEIGHT
            axes.broken_barh(
                list(map(self._extent, spans)),
                (self._heights[row] + _BAR_HEIGHT / 2 - thickness, thickness),
                facecolor=colour,
                # White parts wide neighbours. It would wipe out a thin bar, which its own keeps.
                edgecolor=_FAILED if has_failed else "white" if is_wide else colour,
                linewidth=1.5 if has_failed else 0.6 if is_wide else 0.3,
            )
            for span in spans if is_wide and not is_nested else ():
                self._name_bar(axes, span)

    def _name_bar(self, axes: Axes, span: Span) -> None:
        name = self._text(brief(span.label.name))
        if len(name) + 1 <= _LETTERS_ACROSS * span.duration / self._length:
            start, width = self._extent(span)
            place = start + width / 2, self._heights[span.row]
            axes.text(*place, name, ha="center", va="center", fontsize=7.5, **_AS_TEXT)

    def _underline_critical_path(self, axes: Axes) -> None:
        by_row: dict[Row, list[Span]] = defaultdict(list)
        for step in self._overlap.path:
            span = max(step.spans, key=lambda span: span.duration)
            if span.row in self._heights:
                by_row[span.row].append(span)
        for row, spans in by_row.items():
            band = (self._heights[row] + _BAR_HEIGHT / 2 + 0.04, 0.07)
            axes.broken_barh(list(map(self._extent, spans)), band, facecolor=_INK, linewidth=0)

    def _legend(self) -> None:
        entries: list[tuple[Any, str]] = [
            (Patch(facecolor=colour), brief(name)) for name, colour in self._colours.items()
        ]
        if any(span.label.name not in self._colours for span in self._spans):
            entries.append((Patch(facecolor=_OTHER), "others"))
        if any(span.outcome.startswith("failed") for span in self._spans):
            entries.append((Patch(facecolor="white", edgecolor=_FAILED), "failed"))
        if not entries:
            return
        entries.append((Line2D([], [], color=_INK), "critical path"))
        names = [self._text(name) for _, name in entries]
        widths = [len(name) + 6 for name in names]
        fits_one_line = sum(widths) <= _LETTERS_ACROSS * 1.15  # It may reach past the axes.
        legend = self.figure.legend(
            [handle for handle, _ in entries],
            [""] * len(entries),  # Set below, since a legend drops a name with a leading "_".
            loc="outside lower center",
            ncols=len(names) if fits_one_line else _LETTERS_ACROSS // max(widths),
            fontsize=8,
            frameon=False,
            handlelength=1.2,
            columnspacing=1.2,
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=name, **_AS_TEXT)


def _busiest_rows(timeline: Timeline) -> list[Row]:
    time: Counter[Row] = Counter()
    for span in timeline.spans:
        time[span.row] += span.duration
    kept = {row for row, _ in time.most_common(MAX_ROWS)}
    return [row for row in timeline.rows() if row in kept]


def _colours(spans: Sequence[Span]) -> dict[str, str]:
    """A colour for each of the costliest names, in the order in which they first ran."""
    time: Counter[str] = Counter()
    for span in spans:
        time[span.label.name] += span.duration
    visible = time.total() / 1000
    costliest = {name for name, spent in time.most_common(len(_COLOURS)) if spent >= visible}
    return dict(zip((name for name in time if name in costliest), _COLOURS, strict=False))


def _letters_of_fonts() -> set[int]:
    families = font_manager.FontProperties().get_family()
    paths = [font_manager.findfont(font_manager.FontProperties(family=[f])) for f in families]
    return {letter for path in paths for letter in font_manager.get_font(path).get_charmap()}
