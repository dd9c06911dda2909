"""Parsing Python's syntax, from any thread."""

import ast
import threading
from typing import Any

from anabranch.devices.threads import after_fork, guarded

# CPython 3.11 counts the depth of the trees that it builds in state that all threads share.
_parsing = guarded(threading.Lock())


def syntax_tree(text: str, mode: str = "exec") -> Any:
    with _parsing:
        return ast.parse(text, mode=mode)


def _renew_lock() -> None:
    global _parsing
    _parsing = guarded(threading.Lock())


after_fork(_renew_lock)
