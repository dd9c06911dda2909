"""Turning NumPy code into a graph, by running it on proxies for its arrays."""

from anabranch.engine.frontends.tracing.control import cond, fork, join, on_device, while_loop
from anabranch.engine.frontends.tracing.trace import trace

__all__ = ["cond", "fork", "join", "on_device", "trace", "while_loop"]
