"""A pipeline's progress bar."""

from __future__ import annotations

import sys


class ProgressBar:
    """Counts items on standard error. Outside a terminal only its last state is written."""

    def __init__(self, total: int | None) -> None:
        from rich import console, progress

        self._display = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            *([] if total is None else [progress.TimeRemainingColumn()]),
            console=console.Console(stderr=True),
            redirect_stdout=sys.stdout.isatty(),  # What is printed into a pipe must stay there.
        )
        self._task = self._display.add_task("", total=total)
        self._display.start()

    def advance(self) -> None:
        self._display.advance(self._task)

    def stop(self) -> None:
        self._display.stop()
