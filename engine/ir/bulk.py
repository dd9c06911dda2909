"""Keeping work on a whole graph linear in its size."""

import contextlib
import gc
from collections.abc import Iterator

from anabranch.devices.threads import after_fork

_pauses: set[object] = set()  # Those that have turned the collector off.


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Building or analysing a graph makes many objects that collections would only rescan."""
    # One that finds it off must not touch it: the pause that turned it off may end at any moment.
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        if pause in _pauses:
            gc.enable()
            _pauses.discard(pause)


def _end_pauses() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()


after_fork(_end_pauses)
