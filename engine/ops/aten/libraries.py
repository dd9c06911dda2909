"""SciPy, which is optional, and is imported when the first operator that needs it is compiled."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from anabranch.devices.device import is_cuda
from anabranch.engine.errors import GraphError
from anabranch.engine.late_imports import importing


@cache
def scipy(part: str) -> Any:
    try:
        with importing():
            return importlib.import_module(f"scipy.{part}")
    except ImportError as error:
        raise GraphError("it needs SciPy: pip install 'anabranch[scipy]'") from error


def needs_special(xp: Any) -> None:
    if not is_cuda(xp):  # CuPy has its own.
        scipy("special")


def only_on_host(part: str) -> Callable[[Any], None]:
    def require(xp: Any) -> None:
        if xp is not np:
            raise AttributeError(f"CuPy lacks this function of scipy.{part}")
        scipy(part)

    return require
