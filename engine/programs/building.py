"""From a graph and the options of `Engine.compile` to a program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from anabranch.devices import CPU, Device, DeviceLike
from anabranch.engine.compiler.compiling import compile_graph
from anabranch.engine.compiler.support import require_runnable
from anabranch.engine.compiler.weights import snapshot
from anabranch.engine.ir import Graph
from anabranch.engine.ordering.limiter import Limiter
from anabranch.engine.programs.balancing import replica_devices
from anabranch.engine.programs.program import Program
from anabranch.engine.programs.replicas import Replicas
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
    if device is not None and devices is not None:
        raise ValueError("pass device or devices, and not both: devices gives one replica for each")
    homes: tuple[Device, ...] = (CPU if device is None else Device(device),)
    if devices is not None:
        homes = replica_devices(devices)
    if len(homes) > 1:  # So that all share one host copy of the weights.
        require_runnable(graph)
        graph = graph.copy()
        graph.constants = snapshot(graph.constants)
    options = placement, output_device, optimize, memory_limit, jit, capture
    by_home = {home: compile_graph(graph, home, *options) for home in dict.fromkeys(homes)}
    if max_queued is not None and max_in_flight is None:
        max_in_flight = max(scheduler.workers.size, len(homes))
    replicas = Replicas(
        engine,
        scheduler,
        [by_home[home] for home in homes],
        None if devices is None else homes,
        seed,
        None if max_in_flight is None else Limiter(max_in_flight, max_queued),
    )
    weights = {id(array): array.nbytes for array in graph.constants.values()}
    return Program(replicas, (sum(weights.values()) - replicas.first.state.nbytes) * len(by_home))
