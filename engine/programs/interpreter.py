"""The plain, serial meaning of a graph. Every optimised run must agree with it."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.devices import CPU, to_host
from anabranch.devices.device import backend_of
from anabranch.devices.structure import map_leaves
from anabranch.engine.compiler.signature import Signature
from anabranch.engine.compiler.support import require_runnable
from anabranch.engine.ir import Graph
from anabranch.engine.ir.notes import blame
from anabranch.engine.ir.operators import as_result
from anabranch.engine.ops.evaluation import Evaluator
from anabranch.engine.passes.aliases import Aliases
from anabranch.engine.passes.as_given import AsGiven
from anabranch.engine.passes.ownership import written_constants, written_inputs


def interpret(graph: Graph, /, *args: Any, **kwargs: Any) -> Any:
    """Run `graph` node by node on this thread, with NumPy, and return host values.

    Only tasks go to their devices. A constant that the graph writes starts afresh at each call.
    """
    require_runnable(graph)
    aliases = Aliases(graph)
    signature = Signature(graph, dict.fromkeys(written_inputs(graph, aliases), CPU))
    inputs = to_host(signature.accept(signature.bind(args, kwargs)).with_widened())
    if signature.widened:
        graph = AsGiven(graph.copy()).rewrite()
    state = {name: np.array(graph.constants[name]) for name in written_constants(graph, aliases)}
    results = Evaluator(graph.constants | state, blame).run_block(graph.block, inputs)

    memory_of = backend_of(CPU).memory_of
    constants = {id(memory_of(array)) for array in graph.constants.values()}

    def own(item: Any) -> Any:
        is_shared = isinstance(item, np.ndarray) and id(memory_of(item)) in constants
        return item.copy() if is_shared else item

    return map_leaves(as_result(results), own)
