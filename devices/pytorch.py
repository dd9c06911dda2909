"""What PyTorch keeps for each thread, and its tensors. It is used only if the user imported it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextvars import Context, ContextVar
from sys import modules
from typing import Any, NamedTuple, TypeVar, cast

from anabranch.devices.device import own_streams

T = TypeVar("T")

# Lists, as `own_streams` is, since the hottest paths ask them.
unwatched: list[None] = [None]
uses_cuda: list[None] = []


def tensor_types() -> tuple[type[Any], ...]:
    tensor = getattr(modules.get("torch"), "Tensor", None)
    return (tensor,) if tensor else ()


def watch_for_cuda() -> None:
    """Have futures search their values from the moment that PyTorch first uses a GPU."""
    with contextlib.suppress(AttributeError):  # Another thread is still importing it.
        modules["torch"].cuda._lazy_call(_note_cuda)
        unwatched.clear()


def _note_cuda() -> None:
    uses_cuda.append(None)
    own_streams.append(None)


class Modes(NamedTuple):
    has_grad: bool
    is_inference: bool
    autocasts: list[tuple[str, Any]]

    def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        torch = modules["torch"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for device, dtype in self.autocasts:
                stack.enter_context(torch.autocast(device, dtype))
            return fn(*args, **kwargs)


# For a coroutine's steps, which its event loop runs in a plain context.
inherited_modes: ContextVar[Modes | None] = ContextVar("inherited_modes", default=None)


def _modes_here() -> Modes | None:
    """None if they are those of a new thread."""
    try:
        torch = modules["torch"]
        has_grad = torch.is_grad_enabled()
        if has_grad and not torch._C._is_any_autocast_enabled():
            return None
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocasts = [(device, torch.get_autocast_dtype(device)) for device in devices]
        return Modes(has_grad, torch.is_inference_mode_enabled(), autocasts)
    except (KeyError, AttributeError):  # It is not imported, or not yet in full.
        return None


class _ContextWithModes(NamedTuple):
    context: Context
    modes: Modes

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self.context.run(self.modes.call, fn, *args, **kwargs)

    def copy(self) -> _ContextWithModes:
        return _ContextWithModes(self.context.copy(), self.modes)


def with_modes(context: Context) -> Context:
    """`context`, for `run` and `copy` alone, in this thread's modes, such as `no_grad`."""
    if unwatched and "torch" in modules:
        watch_for_cuda()
    modes = _modes_here()
    if modes is not context.get(inherited_modes):
        context.run(inherited_modes.set, modes)
    return context if modes is None else cast(Context, _ContextWithModes(context, modes))
