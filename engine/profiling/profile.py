"""What `Engine.profile` gives its user."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.safe_writing import write_all
from anabranch.engine.profiling.perfetto import write_trace
from anabranch.engine.profiling.records import Recording
from anabranch.engine.profiling.timeline import Timeline

_PICTURE_FORMATS = ("png", "svg", "pdf")


class Profile:
    """What ran, where and when. Each method reports what has happened so far, and never waits."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON trace for https://ui.perfetto.dev, with a lane per thread and stream."""
        with collector_paused():
            write_all({Path(path): partial(write_trace, Timeline(self._recording))})

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the timeline as PNG, SVG or PDF, by the name's ending. Needs the `viz` extra."""
        format = Path(path).suffix.lower()[1:]
        if format not in _PICTURE_FORMATS:
            raise ValueError(f"cannot plot to {path}: the name must end in .png, .svg or .pdf")
        try:
            from anabranch.engine.profiling.picture import draw
        except ImportError as error:
            raise ImportError(
                "plotting a profile needs matplotlib: install Anabranch with its 'viz' extra"
            ) from error
        with collector_paused():
            figure = draw(Timeline(self._recording))
        write_all({Path(path): partial(figure.savefig, format=format, dpi="figure")})

    def summary(self, top: int | None = 10) -> str:
        """The speed-up, each pipeline's stages, the costliest nodes, the critical path and waits.

        Each table has at most `top` rows, or all of them for None.
        """
        if top is not None and top < 1:
            raise ValueError(f"top must be None or at least 1, got {top!r}")
        from anabranch.engine.profiling.summary import summarize  # Rich is slow to import.

        with collector_paused():
            return summarize(Timeline(self._recording), top)
