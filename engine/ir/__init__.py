"""The graph representation, and how operators and tasks are declared."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph
    from anabranch.engine.ir.nodes import Block, Node, Value
    from anabranch.engine.ir.task import Task

__all__ = ["Block", "Graph", "Node", "Task", "Value"]

if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> Any:
        """Each is loaded at first use, since a plain `submit` needs tasks and no graph."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = {"Graph": "graph", "Task": "task"}.get(name, "nodes")
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
