"""Importing parts of the engine at first use, which may be on any thread."""

import contextlib
import importlib
import os
import sys
import threading
from contextlib import AbstractContextManager

from anabranch.devices.threads import guarded

_lock = guarded(threading.RLock())


def importing() -> AbstractContextManager[object]:
    """Imports inside the block take turns, and a fork waits for them.

    Python may fail two threads that enter one package by different modules, as a deadlock. And a
    child that is forked during another thread's import can never import that module.
    """
    return _lock


def _finish_other_imports() -> None:
    """An `import` statement or an unpickling enters our modules without the lock."""
    for name in [name for name in list(sys.modules) if name.startswith("anabranch.")]:
        importlib.import_module(name)  # It waits for a thread that is still running the module.


def _after_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # Ctrl-C has ended the wait for the lock.
        _lock.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = guarded(threading.RLock())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
    os.register_at_fork(before=_finish_other_imports)  # It runs first: they may need the lock.
