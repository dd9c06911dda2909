"""Which errors a fast path may keep to itself, leaving the work to the function's own code."""

from __future__ import annotations

import traceback

from anabranch.devices import DeviceError
from anabranch.engine.frontends.tracing.failures import words
from anabranch.engine.frontends.tracing.locations import is_users
from anabranch.engine.ir.recording import package_of

# NumPy raises these for its arguments, and so before it writes.
BEFORE_A_STORE = (ArithmeticError, LookupError, NotImplementedError, TypeError, ValueError, Warning)
_LIBRARIES = words("bytecode cupy cupy_backends cupyx llvmlite ml_dtypes scipy threadpoolctl")


class PastDeclining(BaseException):
    """Its cause may have come after a store, which the function's own code would make again."""


def raise_unless_ours(error: Exception) -> None:
    """A fast path calls none of the user's code. So a frame of theirs is a signal handler's."""
    packages = {package_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)}
    if isinstance(error, DeviceError) or any(map(is_users, packages - _LIBRARIES)):
        raise error
