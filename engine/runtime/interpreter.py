"""The plain, serial meaning of a graph. Every optimised run must agree with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.devices import CPU, to_host
from anabranch.devices.device import backend_of
from anabranch.devices.structure import map_leaves
from anabranch.engine.ir import Block, Graph, Node, Value, nodes
from anabranch.engine.ops import prim
from anabranch.engine.ops.direct_call import call_directly
from anabranch.engine.passes.aliases import Aliases
from anabranch.engine.passes.ownership import written_constants, written_inputs
from anabranch.engine.runtime.inputs import Signature
from anabranch.engine.runtime.notes import blame
from anabranch.engine.runtime.support import require_runnable
from anabranch.futures import Future, Lazy


def interpret(graph: Graph, /, *args: Any, **kwargs: Any) -> Any:
    """Run `graph` node by node on this thread, with NumPy, and return host values.

    Only tasks go to their devices. A constant that the graph writes starts afresh at each call.
    """
    require_runnable(graph)
    aliases = Aliases(graph)
    signature = Signature(graph, dict.fromkeys(written_inputs(graph, aliases), CPU))
    inputs = to_host(signature.accept(signature.bind(args, kwargs)).values)
    state = {name: np.array(graph.constants[name]) for name in written_constants(graph, aliases)}
    results = _Interpreter(graph.constants | state).run_block(graph.block, inputs)

    memory_of = backend_of(CPU).memory_of
    constants = {id(memory_of(array)) for array in graph.constants.values()}

    def own(item: Any) -> Any:
        is_shared = isinstance(item, np.ndarray) and id(memory_of(item)) in constants
        return item.copy() if is_shared else item

    return map_leaves(as_result(results), own)


def as_result(outputs: Sequence[Any]) -> Any:
    """What a graph or a node gives for its outputs: None, the only one, or a tuple."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


class _Interpreter:
    def __init__(self, constants: dict[str, Any]) -> None:
        self._constants = constants
        self._values: dict[Value, Any] = {}

    def run_block(self, block: Block, inputs: Sequence[Any]) -> list[Any]:
        values = self._values
        values.update(zip(block.inputs, inputs, strict=True))
        for node in block:
            try:
                result = self._run_node(node)
                if node.outputs:
                    results = [result] if len(node.outputs) == 1 else result
                    values.update(zip(node.outputs, results, strict=True))
            except Exception as error:
                blame(error, node)
                raise
        return [values[value] for value in block.outputs]

    def _defer(self, block: Block) -> Lazy[Any]:
        later = _Interpreter(self._constants)
        # As they are now: the next trip of a loop will replace them.
        later._values = {value: self._values[value] for value in nodes.free_values(block)}
        return Lazy(lambda: later.run_block(block, ())[0])

    def _run_node(self, node: Node) -> Any:
        arguments = {
            name: self._values[item] if isinstance(item, Value) else item
            for name, item in node.arguments.items()
        }
        if node.task:
            return call_directly(node.task, node.device, arguments)[0]
        args, kwargs = node.op.arrange(arguments)
        match node.target:
            case nodes.CONSTANT:
                return self._constants[args[0]]
            case nodes.TRANSFER:
                return args[0]
            case nodes.IF:
                return as_result(self.run_block(node.blocks[0 if args[0] else 1], ()))
            case nodes.LOOP:
                limit, go_on, *carried = args
                trip = 0
                while go_on and trip < limit:
                    go_on, *carried = self.run_block(node.blocks[0], [trip, *carried])
                    trip += 1
                return as_result(carried)
            case prim.CALL:
                return as_result(self.run_block(node.blocks[0], args))
            case prim.LAZY:
                return self._defer(node.blocks[0])
            case prim.FORK:
                return self._defer(node.blocks[0]).then(Future.value)  # Chaining runs it now.
            case prim.WAIT:
                return args[0].wait() if isinstance(args[0], Future) else args[0]
        if node.op.random:
            kwargs["rng"] = np.random.default_rng()
        return node.op.kernel_for(np)(*args, **kwargs)
