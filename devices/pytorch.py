"""What PyTorch keeps for each thread, and its tensors. It is used only if the user imported it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar
from sys import modules
from typing import Any, NamedTuple, TypeVar, cast

from anabranch.devices.registry import unwatched, watch_tensor_library

T = TypeVar("T")

_AUTOCAST_DEVICES = ("cpu", "cuda")


def tensor_types() -> tuple[type[Any], ...]:
    tensor = getattr(modules.get("torch"), "Tensor", None)
    return (tensor,) if tensor else ()


def current_stream_on(index: int) -> int | None:
    """The handle of its current stream on that GPU. None until it has used one."""
    try:
        cuda = modules["torch"].cuda
        return cuda.current_stream(index).cuda_stream if cuda.is_initialized() else None
    except (KeyError, AttributeError):  # It is not imported, or not yet in full.
        return None


class Modes(NamedTuple):
    """By default, those of a new thread."""

    has_grad: bool = True
    is_inference: bool = False
    autocasts: tuple[tuple[str, Any], ...] = ()

    def entered(self) -> contextlib.ExitStack[Any]:
        """Leaving puts the thread's own back, whatever the code inside has set."""
        torch = modules["torch"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for kind in _AUTOCAST_DEVICES:
                stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
                stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
                torch.set_autocast_enabled(kind, False)
            for kind, dtype in self.autocasts:
                stack.enter_context(torch.autocast(kind, dtype))
            return stack.pop_all()

    def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with self.entered():
            return fn(*args, **kwargs)


def in_modes(modes: Modes | None) -> contextlib.AbstractContextManager[Any]:
    return modes.entered() if modes else contextlib.nullcontext()


class SteppedModes:
    """A coroutine's own. What it has set in one step still holds in the next."""

    def __init__(self, first: Modes) -> None:
        self._modes = first

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        with self._modes.entered():
            try:
                yield
            finally:
                self._modes = modes_here() or Modes()


# For a coroutine's steps, which its event loop runs in a plain context.
inherited_modes: ContextVar[Modes | None] = ContextVar("inherited_modes", default=None)


def modes_here() -> Modes | None:
    """None if they are those of a new thread."""
    if (torch := modules.get("torch")) is None:
        return None
    try:
        has_grad = torch.is_grad_enabled()
        if has_grad and not torch._C._is_any_autocast_enabled():
            return None
        kinds = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        autocasts = tuple([(kind, torch.get_autocast_dtype(kind)) for kind in kinds])
        return Modes(has_grad, torch.is_inference_mode_enabled(), autocasts)
    except AttributeError:  # It is not yet imported in full.
        return None


class _ContextWithModes(NamedTuple):
    context: Context
    modes: Modes

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self.context.run(self.modes.call, fn, *args, **kwargs)

    def get(self, variable: ContextVar[T], default: Any = None) -> Any:
        return self.context.get(variable, default)

    def copy(self) -> _ContextWithModes:
        return _ContextWithModes(self.context.copy(), self.modes)


def with_modes(context: Context) -> Context:
    """`context`, for `run`, `get` and `copy` alone, in this thread's modes, such as `no_grad`."""
    if unwatched and "torch" in modules:
        watch_tensor_library()
    modes = modes_here()
    if modes is not context.get(inherited_modes):
        context.run(inherited_modes.set, modes)
    return context if modes is None else cast(Context, _ContextWithModes(context, modes))
