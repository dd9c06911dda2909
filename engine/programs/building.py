"""From a graph and the options of `Engine.compile` to a program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from anabranch.devices import DeviceLike
from anabranch.engine.compiler.compiling import compile_graph
from anabranch.engine.ir import Graph
from anabranch.engine.programs.program import Program
from anabranch.engine.runtime.scheduler import Scheduler


def build_program(
    engine: object,
    scheduler: Scheduler,
    graph: Graph,
    *,
    device: DeviceLike | None,
    devices: Iterable[DeviceLike] | None,
    placement: Mapping[DeviceLike, DeviceLike] | None,
    output_device: DeviceLike | None,
    optimize: bool,
    seed: int | None,
    max_in_flight: int | None,
    max_queued: int | None,
    memory_limit: int | None,
    jit: bool,
    capture: bool,
) -> Program:
    if max_queued is not None and max_in_flight is None:
        max_in_flight = scheduler.workers.size
    home = "cpu" if device is None else device
    compiled = compile_graph(
        graph, home, placement, output_device, optimize, memory_limit, jit, capture
    )
    return Program(engine, scheduler, compiled, seed, max_in_flight, max_queued)
