"""Graphs and what runs them: the IR, operators, front ends, passes and the runtime."""
