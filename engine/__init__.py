"""Graphs and what runs them: the IR, operators, front ends, passes and the runtime."""

# Imported for its declarations, so that every graph finds the built-in operators.
from anabranch.engine import ops as ops
