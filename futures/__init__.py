"""Futures, their combinators, and the bridge to event loops."""

# isort: off
from anabranch.futures.future import Future  # First: it imports the modules that extend it.

# isort: on
from anabranch.futures.adapters import as_future
from anabranch.futures.combinators import (
    as_completed,
    collect_all,
    collect_any,
    first_success,
    gather,
    wait_all,
)
from anabranch.futures.dispatch import stop_requested
from anabranch.futures.errors import BrokenPromise, FutureCancelled, InvalidStateError
from anabranch.futures.lazy import Lazy
from anabranch.futures.priorities import priority
from anabranch.futures.promise import Promise
from anabranch.futures.timers import after

__all__ = [
    "BrokenPromise",
    "Future",
    "FutureCancelled",
    "InvalidStateError",
    "Lazy",
    "Promise",
    "after",
    "as_completed",
    "as_future",
    "collect_all",
    "collect_any",
    "first_success",
    "gather",
    "priority",
    "stop_requested",
    "wait_all",
]
