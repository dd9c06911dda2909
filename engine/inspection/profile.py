"""What `Engine.profile` gives its user."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from anabranch.engine.inspection.perfetto import write_trace
from anabranch.engine.inspection.records import Recording
from anabranch.engine.inspection.timeline import Timeline
from anabranch.engine.ir.bulk import collector_paused

MAX_SPANS = 100_000
_PICTURE_FORMATS = ("png", "svg", "pdf")


class Profile:
    """What ran, where and when. Each method reports what has happened so far, and never waits."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON trace for https://ui.perfetto.dev, with a lane per thread and stream."""
        with _replacing(path) as file, collector_paused():
            write_trace(Timeline(self._recording), file)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the timeline as PNG, SVG or PDF, by the name's ending. Needs the `viz` extra."""
        format = Path(path).suffix.lower()[1:]
        if format not in _PICTURE_FORMATS:
            raise ValueError(f"cannot plot to {path}: the name must end in .png, .svg or .pdf")
        try:
            from anabranch.engine.inspection.picture import draw
        except ImportError as error:
            raise ImportError(
                "plotting a profile needs matplotlib: install Anabranch with its 'viz' extra"
            ) from error
        with _replacing(path) as file, collector_paused():
            draw(Timeline(self._recording)).savefig(file, format=format, dpi="figure")

    def summary(self, top: int | None = 10) -> str:
        """The speed-up, the costliest nodes, the critical path, and what strands waited for.

        Each table has at most `top` rows, or all of them for None.
        """
        if top is not None and top < 1:
            raise ValueError(f"top must be None or at least 1, got {top!r}")
        from anabranch.engine.inspection.summary import summarize  # Rich is slow to import.

        with collector_paused():
            return summarize(Timeline(self._recording), top)


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device must stay one.
        with Path(path).open("wb") as file:
            yield file
        return
    target = Path(path).resolve()  # A link stays a link.
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.filename != str(draft):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
