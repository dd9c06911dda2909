"""Selecting a GPU for a while, without touching any other.

Selecting a GPU makes its context, which takes memory there. A thread that has never chosen one
reports GPU 0, so CuPy's `with Device(1):` makes a context on GPU 0 when it ends.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from cupy.cuda import driver, runtime

# The GPU that was selected, and whether the thread had its context. None if nothing was changed.
Selection = tuple[int, bool] | None


def select(index: int) -> Selection:
    outer = runtime.getDevice()
    if outer == index:
        return None
    had_context = bool(driver.ctxGetCurrent())
    runtime.setDevice(index)
    return outer, had_context


def restore(selection: Selection) -> None:
    if selection is None:
        return
    outer, had_context = selection
    if not had_context:
        driver.ctxSetCurrent(0)
    # Also if the runtime remembers our choice, or the thread's own arrays would go to that GPU.
    if had_context or runtime.getDevice() != outer:
        runtime.setDevice(outer)


@contextlib.contextmanager
def selecting(index: int) -> Iterator[None]:
    selection = select(index)
    try:
        yield
    finally:
        restore(selection)
