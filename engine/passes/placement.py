"""Giving every node a device, and inserting the transfers between them."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Hashable, Mapping, MutableMapping
from typing import TypeAlias

from anabranch.devices import CPU, Device, DeviceLike
from anabranch.engine.ir import Block, Graph, Node, Value, nodes
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.copying import copy_node
from anabranch.engine.ir.types import ANY
from anabranch.engine.ops.prim import COPY_INTO
from anabranch.engine.ops.views import VIEW
from anabranch.engine.passes.aliases import Aliases, may_change
from anabranch.engine.passes.slices import is_view, only_sliced, outermost_loop

Copies: TypeAlias = MutableMapping[Hashable, Value]


@collector_paused()
def place(
    graph: Graph,
    device: DeviceLike = CPU,
    placement: Mapping[DeviceLike, DeviceLike] | None = None,
    output_device: DeviceLike | None = None,
) -> Graph:
    """Put each node on its device as `placement` maps it, or else on `device`.

    A value is then transferred once to each other device that reads it, and again only after a
    write. Memory that is written stays on the device of its first writer.
    """
    default = Device(device)
    mapping = {Device(old): Device(new) for old, new in (placement or {}).items()}
    destination = None if output_device is None else Device(output_device)
    used = {destination or CPU}
    for node in graph.block.walk():
        node.device = mapping.get(node.device, node.device) if node.device else None
        if node.op.on_host:
            node.device = CPU
        used.add(node.device or default)
    if used == {CPU}:
        for node in graph.block.walk():
            node.device = CPU
    else:
        _Placer(graph, default, destination).place_block(graph.block, {})
    return graph


class _Placer:
    def __init__(self, graph: Graph, default: Device, destination: Device | None) -> None:
        self._graph = graph
        self._default = default
        self._destination = destination
        self._aliases = Aliases(graph, parts_apart=True)
        # A list that began empty may hold arrays by now. An input keeps its type, for callers.
        for value in self._aliases.views_of(self._aliases.containers):
            if may_change(value) and value.producer is not graph.block.input_node:
                value.type = value.type if value.type.may_hold_arrays() else ANY
        # Where a value's arrays are. Inputs and the results of tasks and blocks may be anywhere.
        self._location: dict[Value, Device] = {}
        self._copies_in: dict[Block, Copies] = {}
        self._versions: Counter[Value] = Counter()
        # A weight is moved once for all runs, and what is written has a home.
        self._only_sliced = {
            (value, device)
            for value, device in only_sliced(graph, default)
            if value.producer.target != nodes.CONSTANT and not self._aliases.storages(value)
        }
        self._homes: dict[Value, Device] = {}
        for node in graph.block.walk():
            # A list or a dict is on no device, whichever its arrays are on.
            for value in () if node.op.structural else node.written():
                for storage in self._aliases.storages(value):
                    self._homes.setdefault(storage, node.device or default)

    def _home_of(self, values: list[Value]) -> Device | None:
        homes = (self._homes.get(s) for value in values for s in self._aliases.storages(value))
        return next(filter(None, homes), None)

    def place_block(self, block: Block, copies: Copies) -> None:
        self._copies_in[block] = copies
        for node in block:
            self._place_node(node, copies)
        if block.owner is None and self._destination:
            self._bring_inputs(block.output_node, self._destination, copies)

    def _place_node(self, node: Node, copies: Copies) -> None:
        if self._is_taken_first(node):
            self._slice_then_transfer(node)
            return
        op, written = node.op, node.written()
        storages = self._aliases.writes(node)  # Now, while its inputs are not yet copies.
        if node.task or op.on_host:
            device = node.device or self._home_of(written) or self._default
        elif op.structural and node.operands:
            located = (self._location.get(value) for value in node.operands)
            device = next(filter(None, located), node.device or self._default)
        else:
            # A view of a copy would miss later writes, and a write to a copy would be lost.
            device = self._home_of([*written, *node.outputs]) or node.device or self._default
        node.device = device

        if node.blocks:
            self._place_control(node, copies)
        elif not op.structural and node.target != nodes.TRANSFER:
            self._bring_inputs(node, device, copies)
        if storages:
            self._versions.update(storages)
        for original, given in zip(written, node.written(), strict=True):
            self._write_back(node, original, given)

        if node.task or op.waits:
            self._pin_written_outputs(node)
        elif not (node.blocks or op.waits) and (not op.structural or self._all_at(node, device)):
            settled = (value for value in node.outputs if value not in self._aliases.containers)
            self._location.update(dict.fromkeys(settled, device))

    def _is_taken_first(self, node: Node) -> bool:
        """Whether it is a slice that is better taken wherever its array lies, and then moved."""
        device = node.device or self._default
        if not node.operands or (node.operands[0], device) not in self._only_sliced:
            return False
        return self._location.get(node.operands[0]) is not device and is_view(node, device)

    def _slice_then_transfer(self, node: Node) -> None:
        device, old = node.device or self._default, node.output
        args, kwargs = node.op.arrange(node.arguments)
        arguments = nodes.by_position(args) | kwargs | {"by": node.target}
        taken = node.block.insert(node, VIEW, arguments, [old.type])
        taken.device, taken.origin, taken.scope = device, node.origin, node.scope
        new = taken.output
        if (old, device) in self._only_sliced:
            self._only_sliced.add((new, device))
        else:
            new = self._transfer(new, device, node, node)
            self._location[new] = device
        old.replace_all_uses_with(new)
        node.erase()

    def _all_at(self, node: Node, device: Device) -> bool:
        updated = self._aliases.containers
        arrays = (v for v in node.operands if v.type.may_hold_arrays() or v in updated)
        return all(self._location.get(value) is device for value in arrays)

    def _place_control(self, node: Node, copies: Copies) -> None:
        conditions = {nodes.IF: ("condition",), nodes.LOOP: ("0", "1")}.get(node.target, ())
        for position, name in enumerate(node.operand_names):
            if name in conditions:
                node.set_input(position, self._on(node.operands[position], CPU, node, copies))
        # A copy from before a loop is stale from its second trip on, if the loop writes.
        self._versions.update(self._aliases.writes(node))
        for block in node.blocks:
            inner: Copies = ChainMap({}, copies)
            self.place_block(block, inner)
            if node.target == nodes.LOOP:
                block.output_node.set_input(
                    0, self._on(block.outputs[0], CPU, block.output_node, inner)
                )

    def _bring_inputs(self, node: Node, device: Device, copies: Copies) -> None:
        for position, value in enumerate(node.inputs):
            node.set_input(position, self._on(value, device, node, copies))

    def _on(self, value: Value, device: Device, reader: Node, copies: Copies) -> Value:
        """`value` as it is on `device` at the point where `reader` runs."""
        location, producer = self._location.get(value), value.producer
        if location is device or not value.type.may_hold_arrays():
            return value
        storages = self._aliases.storages(value)
        if not storages and (loop := outermost_loop(reader, producer.block)):
            reader, copies = loop, self._copies_in[loop.block]  # Once, and not on every trip.
        key = (value, device, *(self._versions[storage] for storage in storages))
        if key not in copies:
            if producer.target == nodes.CONSTANT and not storages:
                copy = self._repeat(producer, device, reader, {})
            elif producer.target in nodes.PACKS and value not in self._aliases.written:
                # Part by part, since a part may be needed there by itself too.
                parts = {part: self._on(part, device, reader, copies) for part in producer.operands}
                copy = self._repeat(producer, device, reader, parts)
            else:
                copy = self._transfer(value, device, reader, reader)
            self._location[copy] = device
            copies[key] = copy
        return copies[key]

    def _repeat(self, node: Node, device: Device, before: Node, parts: dict[Value, Value]) -> Value:
        duplicate = copy_node(node, before, parts)
        duplicate.device = device
        return duplicate.output

    def _transfer(self, value: Value, device: Device, before: Node, blamed: Node) -> Value:
        node = before.block.insert(before, nodes.TRANSFER, {"value": value}, [value.type])
        node.device, node.origin, node.scope = device, blamed.origin, blamed.scope
        return node.output

    def _write_back(self, node: Node, original: Value, given: Value) -> None:
        """A task that runs away from the memory that it writes has written to a copy."""
        home = self._home_of([original])
        if given is not original and home is not None and home is not node.device:
            following = node.following
            arguments = {
                "destination": original,
                "source": self._transfer(given, home, following, node),
            }
            copy_into = node.block.insert(following, COPY_INTO, arguments, [])
            copy_into.device, copy_into.origin = home, node.origin

    def _pin_written_outputs(self, node: Node) -> None:
        """Move a task's result to where it will be written, before anything takes a view of it."""
        for value in node.outputs:
            if value in self._aliases.written and (home := self._home_of([value])):
                uses = value.uses
                pinned = self._transfer(value, home, node.following, node)
                for user, position in uses:
                    user.set_input(position, pinned)
                self._aliases.treat_alike(pinned, value)
                self._location[pinned] = home
