"""Running a block node by node on this thread, with NumPy: the plain meaning of a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from anabranch.engine.ir import Block, Node, Value, nodes
from anabranch.engine.ir.operators import as_result
from anabranch.engine.ops.direct_call import call_directly
from anabranch.engine.ops.subclass_results import check_result, is_task_result
from anabranch.futures import Future, Lazy


class Evaluator:
    def __init__(
        self, constants: Mapping[str, Any], blame: Callable[[Exception, Node], None]
    ) -> None:
        self._blame = blame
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
                    for value in filter(is_task_result, node.outputs):
                        check_result(value, values[value])
            except Exception as error:
                self._blame(error, node)
                raise
        return [values[value] for value in block.outputs]

    def _defer(self, block: Block) -> Lazy[Any]:
        later = Evaluator(self._constants, self._blame)
        # As they are now: the next trip of a loop will replace them.
        later._values = {value: self._values[value] for value in nodes.free_values(block)}
        return Lazy(lambda: later.run_block(block, ())[0])

    def _run_node(self, node: Node) -> Any:
        arguments = {
            name: self._values[item] if isinstance(item, Value) else item
            for name, item in node.arguments.items()
        }
        if node.task:
            return node.in_errstate(call_directly)(node.task, node.device, arguments)[0]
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
            case nodes.CALL:
                return as_result(self.run_block(node.blocks[0], args))
            case nodes.LAZY:
                return self._defer(node.blocks[0])
            case nodes.FORK:
                return self._defer(node.blocks[0]).then(Future.value)  # Chaining runs it now.
            case nodes.WAIT:
                return args[0].wait() if isinstance(args[0], Future) else args[0]
        if node.op.random:
            kwargs["rng"] = np.random.default_rng()
        return node.in_errstate(node.op.kernel_for(np))(*args, **kwargs)
