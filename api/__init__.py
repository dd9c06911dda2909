"""Anabranch: an async execution engine for NumPy and CuPy, built around stream-aware futures."""

import importlib
from typing import TYPE_CHECKING, Any

from anabranch.devices import (
    Device,
    DeviceError,
    Error,
    Event,
    RaceError,
    Stream,
    available_devices,
    current_device,
    current_stream,
    record_stream,
    to_device,
    to_host,
)
from anabranch.futures import (
    BrokenPromise,
    Future,
    FutureCancelled,
    InvalidStateError,
    Lazy,
    Promise,
    after,
    as_completed,
    as_future,
    collect_all,
    collect_any,
    first_success,
    gather,
    priority,
    stop_requested,
    wait_all,
)

if TYPE_CHECKING:
    from anabranch import ir as ir
    from anabranch import passes as passes
    from anabranch import testing as testing
    from anabranch.engine.cluster import Cluster
    from anabranch.engine.collectives import (
        all_gather,
        all_reduce,
        broadcast,
        exchange_halos,
        scatter,
    )
    from anabranch.engine.engine import Engine
    from anabranch.engine.errors import (
        ArchiveError,
        EngineClosed,
        GraphError,
        InputError,
        Overloaded,
        ParseError,
        StateError,
    )
    from anabranch.engine.frontends.load import load
    from anabranch.engine.frontends.text import parse
    from anabranch.engine.frontends.tracing import cond, fork, join, on_device, trace, while_loop
    from anabranch.engine.groups import Group
    from anabranch.engine.ir import Graph
    from anabranch.engine.ir.scalar import Scalar
    from anabranch.engine.ir.task import task
    from anabranch.engine.jit.decorator import Jitted, jit
    from anabranch.engine.ops.custom import register_op
    from anabranch.engine.passes.splitting import split
    from anabranch.engine.pipelines.pipeline import Pipeline
    from anabranch.engine.profiling.profile import Profile
    from anabranch.engine.programs.interpreter import interpret
    from anabranch.engine.programs.program import Program
    from anabranch.engine.programs.sessions import Session
    from anabranch.engine.serving.batcher import Batcher
    from anabranch.engine.statistics import Statistics

__all__ = [
    "ArchiveError",
    "Batcher",
    "BrokenPromise",
    "Cluster",
    "Device",
    "DeviceError",
    "Engine",
    "EngineClosed",
    "Error",
    "Event",
    "Future",
    "FutureCancelled",
    "Graph",
    "GraphError",
    "Group",
    "InputError",
    "InvalidStateError",
    "Jitted",
    "Lazy",
    "Overloaded",
    "ParseError",
    "Pipeline",
    "Profile",
    "Program",
    "Promise",
    "RaceError",
    "Scalar",
    "Session",
    "StateError",
    "Statistics",
    "Stream",
    "after",
    "all_gather",
    "all_reduce",
    "as_completed",
    "as_future",
    "available_devices",
    "broadcast",
    "collect_all",
    "collect_any",
    "cond",
    "current_device",
    "current_stream",
    "exchange_halos",
    "first_success",
    "fork",
    "gather",
    "interpret",
    "jit",
    "join",
    "load",
    "on_device",
    "parse",
    "priority",
    "record_stream",
    "register_op",
    "scatter",
    "split",
    "stop_requested",
    "task",
    "to_device",
    "to_host",
    "trace",
    "wait_all",
    "while_loop",
]

# Loaded at first use, so that a program that needs only futures pays for nothing else.
_SUBMODULES = ("ir", "passes", "testing")
_HOMES = {
    "ArchiveError": "engine.errors",
    "Batcher": "engine.serving.batcher",
    "Cluster": "engine.cluster",
    "Engine": "engine.engine",
    "EngineClosed": "engine.errors",
    "Graph": "engine.ir",
    "GraphError": "engine.errors",
    "Group": "engine.groups",
    "InputError": "engine.errors",
    "Jitted": "engine.jit.decorator",
    "Overloaded": "engine.errors",
    "ParseError": "engine.errors",
    "Pipeline": "engine.pipelines.pipeline",
    "Profile": "engine.profiling.profile",
    "Program": "engine.programs.program",
    "Scalar": "engine.ir.scalar",
    "Session": "engine.programs.sessions",
    "StateError": "engine.errors",
    "Statistics": "engine.statistics",
    "all_gather": "engine.collectives",
    "all_reduce": "engine.collectives",
    "broadcast": "engine.collectives",
    "cond": "engine.frontends.tracing",
    "exchange_halos": "engine.collectives",
    "fork": "engine.frontends.tracing",
    "interpret": "engine.programs.interpreter",
    "jit": "engine.jit.decorator",
    "join": "engine.frontends.tracing",
    "load": "engine.frontends.load",
    "on_device": "engine.frontends.tracing",
    "parse": "engine.frontends.text",
    "register_op": "engine.ops.custom",
    "scatter": "engine.collectives",
    "split": "engine.passes.splitting",
    "task": "engine.ir.task",
    "trace": "engine.frontends.tracing",
    "while_loop": "engine.frontends.tracing",
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES and name not in _SUBMODULES:
            raise AttributeError(f"module 'anabranch' has no attribute {name!r}")
        from anabranch.engine.late_imports import importing

        with importing():
            module = importlib.import_module(f"anabranch.{_HOMES.get(name, name)}")
            value = globals()[name] = getattr(module, name) if name in _HOMES else module
        return value

    def __dir__() -> list[str]:
        return [*__all__, *_SUBMODULES]
