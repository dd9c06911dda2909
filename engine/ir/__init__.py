"""The graph representation, and how operators and tasks are declared."""

from anabranch.engine.ir.graph import Graph
from anabranch.engine.ir.nodes import Block, Node, Value
from anabranch.engine.ir.task import Task

__all__ = ["Block", "Graph", "Node", "Task", "Value"]
