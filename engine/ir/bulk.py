"""Keeping work on a whole graph linear in its size."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Building or analysing a graph makes many objects that collections would only rescan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:  # Of overlapping pauses, the first one in turns it back on.
            gc.enable()
