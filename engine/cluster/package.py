"""What a worker needs to compile a graph, and what the client must know of that graph."""

from __future__ import annotations

import contextlib
import copyreg
import inspect
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from anabranch.devices import to_host
from anabranch.devices.fence import merge_fences
from anabranch.devices.threads import guarded
from anabranch.engine.cluster.payloads import Payload
from anabranch.engine.compiler.weights import snapshot
from anabranch.engine.engine import Engine
from anabranch.engine.errors import GraphError
from anabranch.engine.frontends.text import parse
from anabranch.engine.ir import Graph, Node, operators
from anabranch.engine.ir.operators import EVERY_ARGUMENT, REGISTRY, Op
from anabranch.engine.ir.printing import Printer
from anabranch.engine.ops import custom, torchscript
from anabranch.engine.programs.program import Program

_compiling = guarded(threading.Lock())


def _every_argument() -> object:
    return operators.EVERY_ARGUMENT


# The marker of what an operator may alias is compared by identity.
copyreg.pickle(type(EVERY_ARGUMENT), lambda _: (_every_argument, ()))  # type: ignore[arg-type, return-value]


def has_effects(graph: Graph) -> bool:
    """Whether a second run could be noticed. Random draws could not, since each run has a seed."""

    def is_noticed(node: Node) -> bool:
        if node.task:
            return not node.task.pure
        if node.op.random and (call := custom.users_kernel(node.op)):
            return bool(inspect.getclosurevars(call).nonlocals["effects"])
        return node.target == f"{torchscript.PREFIX}print"

    return any(map(is_noticed, graph.block.walk()))


def pack(graph: Graph, options: Mapping[str, Any]) -> Payload:
    """A payload of a function that returns the `Package` of `graph`.

    The nodes go as text, which is read only once the user's operators are registered.
    """
    printer = Printer(graph)
    text, functions = printer.text, printer.named
    targets = {node.target for node in graph.block.walk() if not node.task}
    ops = {target: REGISTRY[target] for target in targets if custom.users_kernel(REGISTRY[target])}
    # Plain arrays in place of memory maps, and still one for the names of a tied weight.
    frozen = snapshot(graph.constants)
    plain = {id(a): a.view(np.ndarray) if isinstance(a, np.memmap) else a for a in frozen.values()}
    constants = {name: plain[id(array)] for name, array in frozen.items()}
    return Package(text, constants, functions, ops, options).payload()


def _culprit(named: Mapping[str, Any]) -> str:
    for name, item in named.items():
        try:
            Payload(item)
        except TypeError:
            return repr(name)
    return "a constant"


@dataclass(frozen=True, slots=True)
class Saved:
    """A program's state as its runs have left it. The package keeps the initial one, for resets."""

    buffers: list[Any] | None  # In the order of the plan. None for the initial ones.
    resets: int
    damage: str | None
    out_of_step: tuple[int, str] | None


@dataclass(frozen=True, slots=True)
class Package:
    text: str
    constants: Mapping[str, Any]
    functions: Mapping[str, Any]
    ops: Mapping[str, Op]
    options: Mapping[str, Any]
    saved: Saved | None = None  # From a worker that has left.

    def payload(self) -> Payload:
        try:
            # For a closure Dask turns to cloudpickle, and so heeds `register_pickle_by_value`.
            return Payload(lambda: self)
        except TypeError as error:
            culprit = _culprit({**self.functions, **self.ops})
            raise GraphError(f"{culprit} cannot be sent to the workers: {error}") from None

    def compile(self, engine: Engine) -> Program:
        for array in self.constants.values():
            array.flags.writeable = False  # Or compiling would copy it.
        ops = self.ops
        # A program binds its kernels now, so two programs may mean different things by one name.
        with _compiling:
            displaced = {name: REGISTRY[name] for name in ops if name in REGISTRY}
            REGISTRY.update(ops)
            try:
                graph = parse(self.text, self.constants, self.functions)
                program = engine.compile(graph, **self.options)
            finally:
                REGISTRY.update(displaced)
                for name in ops.keys() - displaced.keys():  # A kernel may hold weights of its own.
                    del REGISTRY[name]
        if self.saved:
            _, state = program.contents()
            if self.saved.buffers is not None:
                weights = program.compiled.weights  # Every run follows their fence.
                uploads = state.fill(program.compiled.state, self.saved.buffers)
                weights.fence = merge_fences([weights.fence, uploads])
            state.resets, state.damage = self.saved.resets, self.saved.damage
            state.out_of_step = self.saved.out_of_step
        return program

    def with_state_of(self, program: Program) -> Payload:
        """A payload that compiles to `program` as its runs have left it. No more may be submitted.

        The functions are the very objects that it calls, so they bring what they have captured.
        """
        _, state = program.contents()
        for turnstile in program.turnstiles:
            turnstile.last_turn.wait()  # The nodes of a cancelled run may still be writing.
        if uploads := program.compiled.weights.fence:
            uploads.order_current_streams()
        current = (
            None if state.damage or not state.arrays else list(map(np.array, to_host(state.arrays)))
        )
        saved = Saved(current, state.resets, state.damage, state.out_of_step)
        tasks = [node.task for node in program.compiled.graph.block.walk() if node.task]
        with _compiling, contextlib.ExitStack() as stack:
            for task in tasks:
                if task.turnstile:
                    stack.enter_context(_sent_whole(task.fn))
            return replace(self, saved=saved).payload()


@contextlib.contextmanager
def _sent_whole(fn: Any) -> Iterator[None]:
    """A module's own function would go by name, and leave behind the state in its globals."""
    module = sys.modules.get(fn.__module__) if inspect.isfunction(fn) else None
    goes_by_name = module and getattr(module, fn.__name__, None) is fn
    if not goes_by_name or fn.__module__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)
