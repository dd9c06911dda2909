"""What serving needs to know of a program, be it local or on a cluster."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from anabranch.engine.compiler.compiling import Compiled, outline_of
from anabranch.engine.compiler.signature import Signature
from anabranch.engine.ir import Graph
from anabranch.engine.ir.types import LiteralType, SequenceType, Type
from anabranch.engine.passes.aliases import Aliases
from anabranch.engine.passes.ownership import (
    returns_written_inputs,
    written_constants,
    written_inputs,
)
from anabranch.engine.runtime.scheduler import Scheduler


@dataclass(frozen=True, slots=True)
class Interface:
    signature: Signature  # Binds a call's arguments, and checks them.
    inputs: dict[str, Type]
    output: Type  # Of what a run returns: None, the only output, or a tuple of several.
    state: tuple[str, ...]  # What one run leaves for the next, in words.
    written_inputs: tuple[str, ...]
    outline: Graph | None = None  # The graph as it was written, without its weights.
    scheduler: Scheduler | None = None  # Of its engine, or of its cluster's batchers.
    runs_at_once: int | None = None  # More would only queue. None if that is not known.
    returns_written_inputs: bool = False  # Whether its result may share memory with them.
    # Whether it queues kernels in this process, and so takes `future.for_device_run()` as an input.
    uses_streams: bool = False
    replicas: int = 1
    is_remote: bool = False  # Whether it runs in another process.

    @classmethod
    def of_graph(cls, graph: Graph) -> Interface:
        aliases = Aliases(graph)
        signature = Signature(graph, written_inputs(graph, aliases))
        return cls._of(graph, signature, written_constants(graph, aliases), outline_of(graph))

    @classmethod
    def of_compiled(cls, compiled: Compiled) -> Interface:
        return cls._of(compiled.graph, compiled.signature, compiled.state.names, compiled.outline)

    @classmethod
    def _of(
        cls, graph: Graph, signature: Signature, buffers: Iterable[str], outline: Graph | None
    ) -> Interface:
        ordered = {n.task.name for n in graph.block.walk() if n.task and n.task.turnstile}
        state = [f"writes its constant {name!r}" for name in buffers]
        state += [f"has the ordered task {name!r}" for name in ordered]
        outputs = [value.type for value in graph.outputs] or [LiteralType(None)]
        return cls(
            signature,
            dict(signature.types),
            outputs[0] if len(outputs) == 1 else SequenceType(tuple, tuple(outputs)),
            tuple(sorted(state)),
            tuple(dict.fromkeys(path[0] for path in signature.written)),
            outline,
            returns_written_inputs=signature.writes and returns_written_inputs(graph),
        )
