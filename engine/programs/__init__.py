"""Compiled graphs as users call them, and the interpreter that they must agree with."""
