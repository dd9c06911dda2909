"""What a task or a callback inherits from the code that submitted or registered it.

That is its `contextvars`, and among them the event loop on which its coroutines are to run.
"""

from __future__ import annotations

import inspect
import sys
from contextvars import Context, ContextVar, copy_context
from sys import modules
from types import FrameType

from anabranch.devices.pytorch import with_modes
from anabranch.devices.registry import TENSOR_LIBRARY
from anabranch.devices.threads import after_fork
from anabranch.futures.dispatch import drain, local
from anabranch.futures.loops import Loop, is_running, running_loop

home_loop: ContextVar[Loop | None] = ContextVar("home_loop", default=None)
# Whether the work was submitted by a task or a callback, and not on that loop itself.
is_handed_down: ContextVar[bool] = ContextVar("is_handed_down", default=False)
after_fork(lambda: home_loop.set(None))


def callers_loop() -> Loop | None:
    """The loop that this code runs on or, in a task or a callback, that it has inherited."""
    loop = running_loop()
    if loop is None or (local.thread.depth and _is_in_callback()):
        loop = home_loop.get()
        return loop if loop is not None and is_running(loop) else None
    return loop


def inherited_context() -> Context:
    """A copy of this context for a callback, which may be called on any thread."""
    loop = running_loop()
    if loop is None or (local.thread.depth and _is_in_callback()):
        return copy_context()
    return context_on(loop)


def context_for_work(loop: Loop | None) -> Context:
    """`context_on`, with the state that PyTorch keeps for each thread, such as `no_grad`."""
    context = context_on(loop)
    return with_modes(context) if TENSOR_LIBRARY in modules else context


def context_on(loop: Loop | None) -> Context:
    """A copy of this context, for work whose coroutines are to run on `loop`."""
    context = copy_context()
    if loop is not home_loop.get():
        context.run(home_loop.set, loop)
    elif loop is not None and running_loop() is None:
        context.run(is_handed_down.set, True)
    # anyio notes its library here. On another thread that would pass for a running loop.
    if "sniffio" in modules:
        marker = getattr(modules["sniffio"], "current_async_library_cvar", None)
        if marker is not None and marker.get() is not None:
            context.run(marker.set, None)
    return context


def _is_in_callback() -> bool:
    """Then the running loop is only that of whichever thread happened to complete the future."""
    frame: FrameType | None = sys._getframe()
    # A callback may itself start a loop, whose coroutines are on their own.
    while frame is not None and not frame.f_code.co_flags & inspect.CO_COROUTINE:
        if frame.f_code is drain.__code__:
            return True
        frame = frame.f_back
    return False
