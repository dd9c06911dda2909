"""Which objects the variables of the watched frames held, to tell whose an attribute is."""

from __future__ import annotations

import ast
import inspect
import types
from typing import Any

import numpy as np

from anabranch.devices.structure import Opaque
from anabranch.engine.frontends.tracing.bytecode import code_of, instructions, shared_names
from anabranch.engine.frontends.tracing.locations import is_users
from anabranch.engine.ir.contents import attributes_of

_MOST_CALLS = 64  # Of one function. After more, its variables may have held anything.
_AN_ARRAY = object()  # Or a proxy. None is kept, since an array may have to die when it is written.


class Owners:
    def __init__(self) -> None:
        self._calls: dict[types.CodeType, list[dict[str, Any]]] = {}
        self._globals: dict[types.CodeType, dict[str, Any]] = {}
        self._found: dict[ast.AST, list[int] | None] = {}
        self._rebound: set[str] = set()  # These may have held other objects than they do now.

    def note(self, frame: types.FrameType) -> None:
        """It is about to return."""
        code = code_of(frame)
        calls = self._calls_of(code)
        if len(calls) <= _MOST_CALLS and not code.co_flags & inspect.CO_GENERATOR:
            self._globals[code] = frame.f_globals
            calls.append({name: _kept(item) for name, item in frame.f_locals.items()})

    def objects(self) -> list[Any]:
        return [item for calls in self._calls.values() for call in calls for item in call.values()]

    def clear(self) -> None:
        self._calls.clear()

    def forget(self, code: types.CodeType) -> None:
        """It also runs where it is not watched."""
        self._calls_of(code)[:] = [{}] * (_MOST_CALLS + 1)

    def _calls_of(self, code: types.CodeType) -> list[dict[str, Any]]:
        if code not in self._calls:
            self._rebound |= shared_names(code, "STORE")
        return self._calls.setdefault(code, [])

    def of(self, code: types.CodeType, node: ast.AST) -> list[int] | None:
        """The ids of all that an expression has been, or None if that is not known."""
        if node not in self._found:
            calls = self._calls.get(code, [])
            found = [self._value(code, node, call) for call in calls if len(calls) <= _MOST_CALLS]
            is_known = found and all(item is not None for item in found)
            self._found[node] = list(set(map(id, found))) if is_known else None
        return self._found[node]

    def _value(self, code: types.CodeType, node: ast.AST, variables: dict[str, Any]) -> Any:
        if isinstance(node, ast.Attribute) and node.attr not in self._rebound:
            owner = self._value(code, node.value, variables)
            return None if owner is None else _kept(attributes_of(owner).get(node.attr))
        if not isinstance(node, ast.Name):
            return None
        if node.id not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            return None if node.id in self._rebound else _kept(self._globals[code].get(node.id))
        found = variables.get(node.id)
        is_set_here = any(
            item.opname.startswith("STORE_") and node.id in item.argrepr.split(", ")
            for item in instructions(code)
        )
        return found if found is _AN_ARRAY or not is_set_here else None


def _kept(item: Any) -> Any:
    kind = type(item)
    if issubclass(kind, np.ndarray | Opaque):
        return _AN_ARRAY
    is_instance = is_users(kind.__module__) and not issubclass(kind, type)
    return item if is_instance or kind in (types.SimpleNamespace, types.ModuleType) else None
