"""What the caller of `parse` supplies for the names in a text."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

from lark import Token

from anabranch.engine.frontends.text.syntax import Fault
from anabranch.engine.ir import Task
from anabranch.engine.ir.types import is_named_tuple


class Supplied:
    def __init__(self, functions: Mapping[str, Any]) -> None:
        self.functions = functions
        self._tasks: dict[str, Task] = {}
        self._named_tuples: dict[tuple[str, ...], Any] = {}

    def object(self, token: Token, name: str) -> Any:
        if name not in self.functions:
            raise Fault(token, f"{name!r} is not in the text: pass functions={{{name!r}: ...}}")
        return self.functions[name]

    def task(self, token: Token, name: str, options: Mapping[str, Any]) -> Task:
        """One task for each name, since an ordered one must be the same at all its calls."""
        if name not in self._tasks:
            task = self.object(token, name)
            if not isinstance(task, Task):
                try:
                    task = Task(task, **options)
                except (TypeError, ValueError) as error:
                    raise Fault(token, f"cannot make a task of {name!r}: {error}") from None
                task.name = name
            self._tasks[name] = task
        return self._tasks[name]

    def named_tuple(self, name: str, *fields: str) -> Any:
        """The caller's class of that name, or else one with the same fields."""
        given = self.functions.get(name)
        if is_named_tuple(given) and given._fields == fields:  # type: ignore[union-attr]
            return given
        key = (name, *fields)
        if key not in self._named_tuples:
            make: Any = collections.namedtuple
            kind = self._named_tuples[key] = make("Record", fields, rename=True)
            kind.__name__ = kind.__qualname__ = name
        return self._named_tuples[key]
