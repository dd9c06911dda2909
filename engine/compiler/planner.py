"""Planning a placed graph: strands, slots, and a call for every node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any

from anabranch.devices import CPU, Device
from anabranch.engine.compiler import task_paths
from anabranch.engine.compiler.codegen import Storage, StrandCall, generate
from anabranch.engine.compiler.dependencies import find_dependencies, is_bound_ahead, turnstiles_of
from anabranch.engine.compiler.memory import Footprint, allocates, check_size
from anabranch.engine.compiler.optimise.lone_nodes import in_one_launch
from anabranch.engine.compiler.state import StateLayout
from anabranch.engine.compiler.strands import cut
from anabranch.engine.compiler.weights import Weights
from anabranch.engine.ir import Block, Node, Value, nodes
from anabranch.engine.ir.nodes import free_values, nodes_within, reads_of
from anabranch.engine.ir.task import Turnstile
from anabranch.engine.ir.types import TensorType, examples_in
from anabranch.engine.ops.calls import call_of, find_kernel, fits_result
from anabranch.engine.ops.draws import CounterGenerator
from anabranch.engine.ops.subclass_results import check_result, is_task_result
from anabranch.engine.passes.aliases import Aliases
from anabranch.engine.runtime import control, forks, steps
from anabranch.engine.runtime.arguments import PLAIN
from anabranch.engine.runtime.frames import StrandRun
from anabranch.engine.runtime.plan import ForkPlan, Plan, Strand

_REUSE_BYTES = 1 << 14  # Below this, a new buffer costs less than NumPy's check for overlap.


class Planner:
    def __init__(
        self,
        aliases: Aliases,
        weights: Weights,
        state: StateLayout,
        sizes_vary: bool,
        mixes_back_ends: bool,
        memory_limit: int | None,
    ) -> None:
        self._aliases = aliases
        self._weights = weights
        self._state = state
        self._sizes_vary = sizes_vary
        self._mixes_back_ends = mixes_back_ends
        self._memory_limit = memory_limit
        self._code: dict[str, CodeType] = {}
        self._kernels: dict[tuple[str, Device], Callable[..., Any]] = {}
        self._uses_of_turnstile: dict[Turnstile, list[Node]] = defaultdict(list)
        self._footprints: dict[Block, Footprint] = {}
        # With an accelerator: the values whose memory may outlast a run that fails.
        self._lasting: dict[Value, None] | None = None
        self._state_in: dict[Value, list[int]] = defaultdict(list)  # Its indices, by storage.
        self.footprint: Footprint | None = None  # That of the whole graph.
        self.streams: dict[Device, int] = {}  # How many each device needs.
        self.task_devices: set[Device] = set()

    @property
    def turnstiles(self) -> list[Turnstile]:
        return list(self._uses_of_turnstile)

    def plan(self, block: Block, captured: Sequence[Value] = ()) -> Plan:
        strands = cut(find_dependencies(block, self._aliases), self._sizes_vary)
        if self._memory_limit is not None:
            footprints = self._footprints
            footprints[block] = Footprint(block, strands, self._memory_limit, footprints)
        if block.owner is None:
            self._prepare_root(block)
        bound = {node.output: self._bound_value(node) for node in block if is_bound_ahead(node)}
        strand_of = {node: strand for strand in strands for node in strand.nodes}
        readers: dict[Value, dict[Strand, None]] = defaultdict(dict)
        for node, strand in strand_of.items():
            for value in reads_of(node):
                if value not in bound and strand_of.get(value.producer) is not strand:
                    readers[value][strand] = None
        stored = dict.fromkeys([*block.inputs, *captured, *readers, *block.outputs])
        slots = {value: slot for slot, value in enumerate(stored)}

        counts: list[int] = []
        for strand in strands:
            if len(strand.after) > 1:
                strand.join = len(counts)
                counts.append(len(strand.after))
        results = set(block.outputs)
        sole_reader: dict[Value, Strand] = {}
        releases: dict[Strand, list[tuple[int, int]]] = defaultdict(list)
        borrows: dict[Strand, list[int]] = defaultdict(list)
        for value, others in readers.items():
            if value not in results and len(others) == 1:
                (sole_reader[value],) = others
            elif value not in results:
                for strand in others:
                    releases[strand].append((slots[value], len(counts)))
                counts.append(len(others))
            for strand in others:
                if self._is_borrowed(value, strand_of.get(value.producer), strand):
                    borrows[strand].append(slots[value])

        storage = Storage(slots, sole_reader, bound)
        for strand in strands:
            strand.releases, strand.borrows = tuple(releases[strand]), tuple(borrows[strand])
            generate(strand, list(map(self._call, strand.nodes)), storage, self._code)
            if (device := strand.device) is not CPU:
                self.streams[device] = max(self.streams.get(device, 0), strand.stream + 1)
        return Plan(
            strands,
            [strand for strand in reversed(strands) if not strand.after],
            [strand for strand in strands if not strand.successors],
            [bound.get(value) for value in slots],
            [slots[value] for value in block.outputs],
            [list(range(count)) for count in counts],
            self._footprints.get(block),
        )

    def _prepare_root(self, block: Block) -> None:
        for node in block:
            for turnstile in turnstiles_of(node) if _may_take_turns(node) else ():
                self._uses_of_turnstile[turnstile].append(node)
        for index, value in enumerate(self._state.inputs):
            for storage in self._aliases.storages(value):
                self._state_in[storage].append(index)
        self.footprint = self._footprints.get(block)
        if any(node.device not in (None, CPU) for node in block.walk()):
            kept = [*block.inputs, *self._aliases.handed_out()]
            for node in block.walk():
                if node.task or node.target == nodes.CONSTANT:
                    kept += node.outputs
                elif node.target in (nodes.FORK, nodes.LAZY):  # It fails alone.
                    kept += self._aliases.sources_of(free_values(node.blocks[0]))
            self._lasting = self._aliases.views_of(kept)

    def _bound_value(self, node: Node) -> Any:
        if node.target == nodes.LITERAL:
            return node.attributes["value"]
        return self._weights.get(node.attributes["name"], node.device or CPU)

    def _is_borrowed(self, value: Value, producer: Strand | None, reader: Strand) -> bool:
        """Whether `reader` may be reading memory that belongs to another stream's pool."""
        if reader.device is CPU or not value.type.may_hold_arrays():
            return False
        return (
            producer is None
            or (producer.device, producer.stream) != (reader.device, reader.stream)
            or value.producer.task is not None
            or self._aliases.is_view(value)
        )

    def _call(self, node: Node) -> StrandCall:
        call = self._plain_call(node)
        if node.block.owner is None and self._state_written_by(node):
            self._state.writers.append(node)
            if node.target not in (nodes.FORK, nodes.LAZY):  # Those return before they have run.
                call.function = self._state.count(node, call.function, call.in_steps)
        if _may_take_turns(node) and node.block.owner is None:
            uses = [(t, self._uses_of_turnstile[t]) for t in dict.fromkeys(turnstiles_of(node))]
            if uses:
                first = [turnstile for turnstile, users in uses if users[0] is node]
                last = [turnstile for turnstile, users in uses if users[-1] is node]
                call.function = partial(steps.in_turn, first, last, call.function)
        footprint = self.footprint
        is_intermediate = footprint and not footprint.outputs.issuperset(node.outputs)
        if footprint and is_intermediate and allocates(node) and not _has_exact_size(node):
            call.checks += [(v, partial(check_size, node, footprint.limit)) for v in node.outputs]
        call.checks += [(v, partial(check_result, v)) for v in node.outputs if is_task_result(v)]
        return call

    def _state_written_by(self, node: Node) -> list[int]:
        storages = self._aliases.writes(node) if self._state_in else ()
        return [index for storage in storages for index in self._state_in.get(storage, ())]

    def _watched(self, node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
        indices = self._state_written_by(node)
        return self._state.watch(node, indices, function) if indices else function

    def _plain_call(self, node: Node) -> StrandCall:
        args, kwargs = node.op.arrange(node.arguments)
        device = node.device or CPU
        if task := node.task:
            self.task_devices.add(device)
            fn = node.in_errstate(task.fn)
            if self._sizes_vary:  # So it may be batched.
                fn = partial(task_paths.call, fn)
            in_steps = partial(steps.call_task, task, fn)
            if task.turnstile or task.blocking or task.op.writes or device is not CPU:
                return StrandCall(self._watched(node, in_steps), args, kwargs, in_steps=True)
            return StrandCall(fn, args, kwargs, settle=(PLAIN, steps.settle), on_streams=in_steps)
        if node.target == nodes.WAIT:
            return StrandCall(forks.wait, args, in_steps=True)
        if node.blocks:
            return self._control_call(node, args)
        if node.target == nodes.TRANSFER:
            return self._transfer_call(node, args)
        plain = call_of(node, in_one_launch(node, self._kernel(node, device)))
        call = StrandCall(plain.function, plain.args, plain.kwargs)
        if node.op.random:
            call.rng = partial(_new_generator, _is_users(node))
        if node.op.elementwise and not (kwargs or call.kwargs) and not node.written():
            call.spare = [value for value in node.operands if self._can_take_result(value, node)]
        call.function = self._watched(node, call.function)
        if self._has_lasting_effect(node):
            call.function, call.in_steps = partial(steps.call_checked, call.function), True
        return call

    def _control_call(self, node: Node, args: list[Any]) -> StrandCall:
        captured = list(dict.fromkeys(v for block in node.blocks for v in free_values(block)))
        plans = [self.plan(block, captured) for block in node.blocks]
        if node.target == nodes.IF:
            function = partial(control.run_if, plans)
        elif node.target == nodes.LOOP:
            function = partial(control.run_loop, plans[0], len(node.outputs))
        elif node.target == nodes.CALL:
            function = partial(control.run_call, plans[0])
        else:
            begin = forks.fork if node.target == nodes.FORK else forks.defer
            function = partial(begin, self._fork_plan(node, plans[0]))
        return StrandCall(function, [*args, *captured], in_steps=True)

    def _fork_plan(self, node: Node, plan: Plan) -> ForkPlan:
        aliases, turnstiles = self._aliases, list(dict.fromkeys(turnstiles_of(node)))
        unwaited = aliases.returned_unwaited
        return ForkPlan(
            plan,
            dict(self.streams),  # Enough for its block, which has just been planned.
            turnstiles,
            is_random=any(inner.op.random for inner in nodes_within(node)),
            conflicts=bool(turnstiles or aliases.reads(node) or self.footprint),
            may_be_returned=node.output in unwaited,
            writes=bool(aliases.writes(node)),
            notes_reads=any(v.producer.target in (nodes.FORK, nodes.LAZY) for v in unwaited),
        )

    def _has_lasting_effect(self, node: Node) -> bool:
        """Whether it must not act on a value that is yet to pass a device's check."""
        if self._lasting is None:
            return False
        has_effects = node.op.random and _is_users(node)
        return has_effects or any(v in self._lasting for v in node.written())

    def _transfer_call(self, node: Node, args: list[Any]) -> StrandCall:
        if node.device is CPU:
            return StrandCall(steps.to_host, args, in_steps=True)
        move = partial(steps.to_current_device, isinstance(node.output.type, TensorType))
        if self._mixes_back_ends:
            return StrandCall(partial(steps.by_way_of_host, move), args, in_steps=True)
        return StrandCall(move, args)

    def _kernel(self, node: Node, device: Device) -> Callable[..., Any]:
        key = (node.target, device)
        if key not in self._kernels:
            self._kernels[key] = find_kernel(node)
        return self._kernels[key]

    def _can_take_result(self, value: Value, node: Node) -> bool:
        """Whether `node` may write its result over `value`, if that is the value's last use."""
        source = value.producer
        if not fits_result(value, node):
            return False
        given: Any = value.type
        if given.is_static and given.example.size * given.example.itemsize < _REUSE_BYTES:
            return False
        if source.block is not node.block or source is node.block.input_node or source.blocks:
            return False
        if not (source.op.elementwise or source.op.cost) or self._aliases.is_view(value):
            return False
        # A task may have kept it.
        return not (self._aliases.is_viewed(value) or any(user.task for user in value.users))


def _new_generator(is_users: bool, strand_run: StrandRun) -> Any:
    """A generator for one draw. One that lived longer would be shared between streams.

    A user's operator may call any method of the array library's own.
    """
    seed, device = int(strand_run.run.seeds().integers(1 << 63)), strand_run.strand.device
    if device.kind == "cuda" and not is_users:
        return CounterGenerator(device.xp, seed)
    return device.xp.random.default_rng(seed)


def _is_users(node: Node) -> bool:
    return not node.target.startswith(("torch.ops.aten.", "numpy."))


def _may_take_turns(node: Node) -> bool:
    return bool(node.task or node.blocks or node.op.waits)


def _has_exact_size(node: Node) -> bool:
    outputs = [examples_in(value.type) for value in node.outputs]
    return all(found is not None and all(t.is_static for t, _ in found) for found in outputs)
