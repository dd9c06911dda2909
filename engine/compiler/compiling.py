"""From a graph to everything that its runs share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from anabranch.devices import Device, DeviceLike
from anabranch.devices.device import backend_of
from anabranch.engine import passes
from anabranch.engine.compiler.memory import Footprint
from anabranch.engine.compiler.optimise import optimise
from anabranch.engine.compiler.planner import Planner
from anabranch.engine.compiler.replay.finding import replay_segments
from anabranch.engine.compiler.signature import Signature
from anabranch.engine.compiler.state import StateLayout
from anabranch.engine.compiler.support import require_runnable
from anabranch.engine.compiler.weights import Weights, snapshot
from anabranch.engine.ir import Graph, Value
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.nodes import CONSTANT, PACKS
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ir.types import ANY, examples_in
from anabranch.engine.kernels.numba.kernel_cache import has_numba
from anabranch.engine.passes.aliases import Aliases
from anabranch.engine.passes.as_given import AsGiven
from anabranch.engine.passes.ownership import (
    copy_constant_outputs,
    written_constants,
    written_inputs,
)
from anabranch.engine.passes.widening import drop_input_notes
from anabranch.engine.runtime.plan import Plan


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Compiled:
    graph: Graph
    outline: Graph | None  # For a batcher to read: fusion hides the operators in kernels.
    signature: Signature
    plan: Plan
    weights: Weights
    streams: Mapping[Device, int]
    task_devices: frozenset[Device]
    turnstiles: tuple[Turnstile, ...]  # Of its ordered tasks.
    state: StateLayout
    footprint: Footprint | None


@collector_paused()
def compile_graph(
    source: Graph,
    device: DeviceLike,
    placement: Mapping[DeviceLike, DeviceLike] | None,
    output_device: DeviceLike | None,
    optimize: bool,
    memory_limit: int | None,
    jit: bool,
    capture: bool,
) -> Compiled:
    require_runnable(source)
    backend_of(Device(device))
    graph = drop_input_notes(AsGiven(source.copy()).rewrite())
    graph.constants = snapshot(graph.constants)
    for rewrite in passes.OPTIMISATIONS if optimize else ():
        rewrite(graph)
    copy_constant_outputs(graph)
    passes.place(graph, device, placement, output_device)
    devices = {node.device for node in graph.block.walk() if node.device}
    for used in devices:
        backend_of(used)
    accelerator_kinds = {used.kind for used in devices} - {"cpu"}
    if accelerator_kinds:
        _drop_unread_originals(graph)
    # Fused kernels and device graphs keep buffers of their own, which a limit could not count.
    if optimize and memory_limit is None:
        optimise(graph, jit and has_numba())
    aliases = Aliases(graph)
    signature = Signature(source, written_inputs(graph, aliases))
    state = StateLayout(graph, written_constants(graph, aliases))
    # Only now, since a device graph would take the state for weights, and fix their addresses.
    if replays := bool(accelerator_kinds and capture and memory_limit is None):
        replay_segments(graph)
    if replays or state.names:
        aliases = Aliases(graph)
    weights = Weights(graph.constants)
    planner = Planner(
        aliases, weights, state, signature.is_dynamic, len(accelerator_kinds) > 1, memory_limit
    )
    plan = planner.plan(graph.block)
    if planner.footprint and not signature.is_dynamic:
        planner.footprint.measure({}, 1.0)
    return Compiled(
        graph,
        outline_of(source) if any(map(_may_have_rows, source.inputs)) else None,
        signature,
        plan,
        weights,
        planner.streams,
        frozenset(planner.task_devices),
        tuple(planner.turnstiles),
        state,
        planner.footprint,
    )


def outline_of(graph: Graph) -> Graph:
    """A copy that keeps no weights alive. Of the constants it has only the single numbers."""
    outline = drop_input_notes(graph.copy())
    outline.constants = snapshot({name: a for name, a in graph.constants.items() if a.size == 1})
    return outline


def _may_have_rows(value: Value) -> bool:
    """Whether its type shows a first axis that may vary. Other graphs are spared the copy."""
    if (tensors := examples_in(value.type)) is None:
        return value.type != ANY
    return any(tensor.shape and type(tensor.shape[0]) is not int for tensor, _ in tensors)


def _drop_unread_originals(graph: Graph) -> None:
    """Placement repeats constants and packs where they are read. The first may be left unread."""
    for node in reversed(list(graph.block.walk())):
        if node.target in (CONSTANT, *PACKS) and not node.output.use_set:
            node.erase()
