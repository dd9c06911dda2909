"""Noticing when a traced function uses the order of its `**kwargs`.

Python makes that dict itself, so it is exchanged for a proxy as the frame begins. Passing it on
with `**` uses no order yet: that depends on the function that gets it.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from anabranch.engine.frontends.tracing.bytecode import operation_of
from anabranch.engine.frontends.tracing.input_dicts import InputDict
from anabranch.engine.ir import Graph, Task, nodes
from anabranch.engine.ir.keywords import used_orders
from anabranch.engine.ir.recording import SourceLine, package_of, recording, users_line


class KeywordOrder:
    def __init__(self, names: Iterable[str], caller: FrameType) -> None:
        self._names = list(names)
        self.used: dict[tuple[str, ...], SourceLine | None] = {}
        # Calls with `**` whose function has yet to begin. One that is written in C never does.
        self._calls: list[tuple[FrameType, tuple[str, ...], SourceLine | None]] = []
        self.note_call(caller, self._names)

    def _among(self, keys: Iterable[Any]) -> tuple[str, ...]:
        found = set(keys)
        return tuple(name for name in self._names if name in found)

    def note_use(self, keys: Iterable[Any]) -> None:
        self.used.setdefault(self._among(keys), users_line())

    def note_call(self, caller: FrameType, keys: Iterable[Any]) -> None:
        self._calls.append((caller, self._among(keys), users_line()))

    def on_call(self, frame: FrameType) -> None:
        if not self._calls or frame.f_back is not self._calls[-1][0]:
            return
        if not operation_of(self._calls[-1][0]).endswith("CALL_FUNCTION_EX"):
            return
        code, variables = frame.f_code, frame.f_locals
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        rest = None
        if code.co_flags & inspect.CO_VARKEYWORDS:
            rest = code.co_varnames[len(named) + bool(code.co_flags & inspect.CO_VARARGS)]
        given: Any = variables.get(rest or "", {})
        _, names, line = self._calls[-1]
        if not {*named, *given}.issuperset(names):  # Another function, called from one in C.
            return
        self._calls.pop()
        if package_of(frame) == "anabranch":
            callee = variables.get("fn", variables.get("self"))
            self.used.setdefault(self._among(_ordered_for(callee, given)), line)
        elif rest and len(self._among(given)) > 1:
            proxy = variables[rest] = _Keywords(given)
            proxy._keywords = self

    def note_in(self, graph: Graph) -> None:
        """At the start, where the first stage of a split graph has it."""
        used = {names: line for _, names, line in self._calls} | self.used
        self._calls.clear()
        for names, line in used.items():
            if len(names) > 1:
                with graph.inserting_before(next(iter(graph.block), graph.block)):
                    graph.insert(nodes.KEYWORD_ORDER, {"names": names}, []).origin = line


class _Keywords(InputDict):
    __slots__ = ("_keywords",)
    _keywords: KeywordOrder

    def fix_order(self) -> None:
        if recording.recorder is None:
            return
        caller = sys._getframe(2)
        if operation_of(caller) != "DICT_MERGE":
            self._keywords.note_use(dict.keys(self))
        else:
            self._keywords.note_call(caller, dict.keys(self))


def _ordered_for(callee: Any, keys: Iterable[str]) -> Iterable[str]:
    """The keywords whose order a graph, a task or a forked function may use."""
    if isinstance(callee, Graph):
        return [name for names in used_orders(callee) for name in names if name in keys]
    if not callable(callee):
        return ()
    named = parameters_of(callee.fn if isinstance(callee, Task) else callee)
    return [key for key in keys if key not in named]


def parameters_of(fn: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except ValueError:  # Some built-ins have no signature.
        return {}
