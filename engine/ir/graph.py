"""The graph: a root block, its constants, and the means to build and copy it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from anabranch.devices import Device, DeviceLike, device_of, to_host
from anabranch.engine.ir import nodes
from anabranch.engine.ir.errors import GraphError
from anabranch.engine.ir.nodes import Block, Node, Value
from anabranch.engine.ir.operators import REGISTRY, op_for_function
from anabranch.engine.ir.recording import users_line
from anabranch.engine.ir.task import Task
from anabranch.engine.ir.types import ANY, DictType, SequenceType, Type, type_of
from anabranch.engine.ir.verify import verify


class Graph:
    """A program as data. Build one by hand, or get one from `trace` or `load`.

    `constants` holds the arrays that it names.
    """

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self._names: dict[str, int] = {}  # Each name in use, with the last suffix tried on it.
        self._constant_names: dict[int, str] = {}
        self._device: Device | None = None
        self.block = Block(self, None)
        self._point = self.block._last

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.block.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.block.outputs

    @property
    def nodes(self) -> list[Node]:
        """The top-level nodes, in program order."""
        return list(self.block)

    def input(self, name: str, type: Type = ANY) -> Value:
        """Add an input, which callers pass by position or as `name`."""
        if not isinstance(name, str) or not name:
            raise GraphError(f"an input needs a name, got {name!r}")
        if name in self._names:
            holder = self._value_named(name)
            if holder is not None and holder.producer is self.block._first:
                raise GraphError(f"there is already an input named {name!r}")
            if holder is not None:  # Callers depend on an input's name, and on no other.
                holder.name = self.unique_name(name)
            del self._names[name]
        return self.block.add_input(type, name)

    def call(self, target: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        """Add a node and return its result.

        `target` is an operator's name, a NumPy function, a task, or any other function, which
        becomes a task. Arguments may be values, arrays and literals, in lists, tuples and dicts.
        """
        resolved: str | Task
        if isinstance(target, str | Task):
            resolved = target
        elif known := op_for_function(target):
            resolved = known.name
        elif callable(target):
            resolved = Task(target)
        else:
            raise GraphError(f"expected an operator's name or a function, got {target!r}")
        op = REGISTRY.get(resolved) if isinstance(resolved, str) else resolved.op
        if op is None:  # It may yet be registered. If not, verifying or compiling says so.
            arguments = {str(position): item for position, item in enumerate(args)} | kwargs
        else:
            arguments = op.name_arguments(args, kwargs)
        node = self.insert(resolved, arguments)
        node.origin = users_line()
        return node.output

    def output(self, *values: Any) -> None:
        """Add outputs. A graph returns None, its only output, or a tuple of several."""
        for value in values:
            self.block.add_output(self.value_of(value))

    def insert(
        self,
        target: str | Task,
        arguments: Mapping[str, Any],
        outputs: Iterable[Type] = (ANY,),
        name: str | None = None,
    ) -> Node:
        """Add a node with named arguments and any number of outputs, at the insertion point."""
        packed = {key: self._pack(item) for key, item in arguments.items()}
        node = self._point.block._insert(self._point, target, packed, outputs, name)
        node.device = (node.task and node.task.device) or self._device
        return node

    def constant(self, array: Any, name: str | None = None) -> Value:
        """A value for `array`, which is kept in `constants`."""
        if device_of(array):
            array = to_host(array)
        key = self._constant_names.get(id(array))
        if key is None or self.constants.get(key) is not array:
            key = name or "constant"
            while key in self.constants:
                key = self.unique_name(name or "constant")
            self.constants[key] = array
            self._constant_names[id(array)] = key
        return self.insert(nodes.CONSTANT, {"name": key}, [type_of(array)], "c").output

    def value_of(self, item: Any) -> Value:
        """`item` as a value: itself, a constant, a literal, or nodes that pack its parts."""
        item = self._pack(item)
        if isinstance(item, Value):
            return item
        if type(item) in (list, dict):  # Each run must get one of its own.
            return self._pack(item, always=True)  # type: ignore[no-any-return]
        return self.insert(nodes.LITERAL, {"value": item}, [type_of(item)]).output

    def _pack(self, item: Any, always: bool = False) -> Any:
        """Turn whatever holds values or arrays into a value. Literals stay as they are."""
        if isinstance(item, Value | int | float | str | None):
            return item
        if isinstance(item, np.ndarray) or device_of(item):
            return self.constant(item)
        extra: dict[str, Any] = {}
        if isinstance(item, slice):
            target, parts = nodes.SLICE_PACK, [item.start, item.stop, item.step]
        elif isinstance(item, list):
            target, parts = nodes.LIST_PACK, item
        elif isinstance(item, tuple):
            target, parts = nodes.TUPLE_PACK, list(item)
            extra = {"kind": type(item)} if hasattr(item, "_make") else {}
        elif isinstance(item, dict):
            target, parts, extra = nodes.DICT_PACK, list(item.values()), {"keys": tuple(item)}
        else:
            return item
        parts = [self._pack(part) for part in parts]
        if not always and not any(isinstance(part, Value) for part in parts):
            return item
        types = tuple(part.type if isinstance(part, Value) else type_of(part) for part in parts)
        type_: Type = SequenceType(type(item), types)
        if isinstance(item, dict):
            type_ = DictType(tuple(zip(item, types, strict=True)))
        arguments = {str(position): part for position, part in enumerate(parts)} | extra
        return self._point.block._insert(self._point, target, arguments, [type_]).output

    @contextlib.contextmanager
    def inserting_before(self, place: Node | Block) -> Iterator[None]:
        """Inside the block, new nodes go before a node, or at the end of a block."""
        outer, self._point = self._point, place._last if isinstance(place, Block) else place
        try:
            yield
        finally:
            self._point = outer

    @contextlib.contextmanager
    def on_device(self, device: DeviceLike | None) -> Iterator[None]:
        """Inside the block, new nodes are placed on `device`."""
        outer, self._device = self._device, None if device is None else Device(device)
        try:
            yield
        finally:
            self._device = outer

    def unique_name(self, wanted: str | None = None) -> str:
        """Reserve and return a name that no value has."""
        names, stem = self._names, wanted or "v"
        name = wanted or "v0"
        while name in names:
            suffix = names[stem] = names.get(stem, 0) + 1
            name = f"{wanted}_{suffix}" if wanted else f"v{suffix}"
        names[name] = 0
        return name

    def _value_named(self, name: str) -> Value | None:
        for node in (self.block._first, *self.block.walk()):
            for value in (*node.outputs, *(v for block in node.blocks for v in block.inputs)):
                if value.name == name:
                    return value
        return None

    def verify(self) -> None:
        """Raise `GraphError`, saying what is wrong and where, unless the graph is well formed."""
        verify(self)

    def copy(self) -> Graph:
        """An independent graph. The constants' arrays and the tasks are shared."""
        twin = Graph()
        twin.constants = dict(self.constants)
        copy_block(self.block, twin.block, {})
        return twin

    def __repr__(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in self.inputs)
        return f"<Graph ({inputs}) of {sum(1 for _ in self.block.walk())} nodes>"


def copy_block(source: Block, target: Block, twins: dict[Value, Value]) -> None:
    for value in source.inputs:
        twins[value] = target.add_input(value.type, value.name)
    for node in source:
        copy_node(node, target._last, twins)
    for value in source.outputs:
        target.add_output(twins[value])


def copy_node(node: Node, before: Node, twins: dict[Value, Value]) -> Node:
    """Copy `node` to just before another. `twins` maps its inputs, and gains its outputs."""
    twin = Node(before.block, node.target, node.task)
    for name, value in zip(node._input_names, node._inputs, strict=True):
        twin.add_input(name, twins[value])
    twin.attributes.update(node.attributes)
    twin.device, twin.origin, twin.scope = node.device, node.origin, node.scope
    twin._views = node._views
    twin._link_before(before)
    for block in node.blocks:
        copy_block(block, twin.add_block(), twins)
    for value in node.outputs:
        twins[value] = twin.add_output(value.type, value.name)
    return twin
