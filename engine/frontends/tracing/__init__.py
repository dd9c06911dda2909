"""Turning NumPy code into a graph, by running it on stand-ins for its arrays."""

from anabranch.engine.frontends.tracing.trace import on_device, trace

__all__ = ["on_device", "trace"]
