"""The graph: a root block, its constants, and the means to build and copy it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anabranch.devices import Device, DeviceLike, Error, device_of, to_host
from anabranch.devices.foreign import as_array, is_foreign
from anabranch.engine.errors import GraphError
from anabranch.engine.ir import nodes, pickling
from anabranch.engine.ir.copying import copy_block, copy_node
from anabranch.engine.ir.keywords import lookalikes, possible_swap
from anabranch.engine.ir.nodes import (
    Block,
    Node,
    Value,
    by_position,
    nodes_within,
    type_of_argument,
)
from anabranch.engine.ir.operators import REGISTRY, as_result, op_for_function
from anabranch.engine.ir.recording import recording, users_line
from anabranch.engine.ir.task import Task, bound
from anabranch.engine.ir.type_rules import as_type, common_type, conflicts
from anabranch.engine.ir.types import (
    ANY,
    DictType,
    FutureType,
    LazyType,
    LiteralType,
    OptionalType,
    ScalarType,
    SequenceType,
    Type,
    is_named_tuple,
    type_of,
)
from anabranch.engine.ir.verify import verify


class Graph:
    """A program as data. Build one by hand, or get one from `trace`, `parse` or `load`.

    `constants` holds the arrays that it names. It can be pickled if its tasks' functions can.
    """

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self.value_names: dict[str, int] = {}  # Each name in use, with the last suffix tried on it.
        self.constant_names: dict[int, str] = {}
        self.by_keyword: set[Value] = set()  # The inputs that were exported by keyword.
        self.default_device: Device | None = None
        self._scope = ""
        self.block = Block(self, None)
        self.insertion_point = self.block.output_node

    @property
    def inputs(self) -> tuple[Value, ...]:
        """What callers pass, in order."""
        return self.block.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        """What a run returns, in order."""
        return self.block.outputs

    @property
    def nodes(self) -> list[Node]:
        """The top-level nodes, in program order."""
        return list(self.block)

    @property
    def functions(self) -> dict[str, Any]:
        """The tasks and other Python objects that its text names, for `parse`."""
        return _printer(self).named  # type: ignore[no-any-return]

    def input(self, name: str, type: Any = ANY) -> Value:
        """Add an input, which callers pass by position or as `name`.

        `type` is a `Type`, a NumPy dtype, or an annotation such as `int` or `list[float] | None`.
        """
        type_ = as_type(type)
        if holder := self._claim_name(name):
            if holder.producer is self.block.input_node:
                raise GraphError(f"there is already an input named {name!r}")
            holder.name = self.unique_name(name)  # Callers depend on the names of inputs alone.
        value = Value(self.block.input_node, name, type_)
        self.block.input_node.outputs.append(value)
        return value

    def call(self, target: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        """Add a node and return its result.

        `target` is an operator's name, a NumPy function, a task, or any other function, which
        becomes a task. Arguments may be values, arrays and literals, in lists, tuples and dicts.
        """
        resolved: str | Task
        target = bound(target)
        if isinstance(target, str | Task):
            resolved = target
        elif known := op_for_function(target):
            resolved = known.name
        elif callable(target):
            resolved = Task(target)
        else:
            raise GraphError(f"expected an operator's name or a function, got {target!r}")
        op = REGISTRY.get(resolved) if isinstance(resolved, str) else resolved.op
        # With no operator, it may yet be registered. If not, verifying or compiling says so.
        arguments = op.name_arguments(args, kwargs) if op else by_position(args) | kwargs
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
        packed = {key: self.pack(item) for key, item in arguments.items()}
        point = self.insertion_point if self.insertion_point.order > 0 else self._live_point()
        node = point.block.insert(point, target, packed, outputs, name)
        node.device = (node.task and node.task.device) or self.default_device
        node.scope = self._scope
        return node

    def cond(self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """Add a `prim.If`. Each function is called now, to add the nodes of its branch.

        Both return the same number of results: None, one, or a tuple. So does this.
        """
        with self._control(nodes.IF, {"condition": condition}) as node:
            first, second = (self._fill(node.add_block(), build) for build in (if_true, if_false))
            if len(first) != len(second):
                raise GraphError(f"one branch has {len(first)} results, the other {len(second)}")
        pairs = zip(first, second, strict=True)
        return as_result([node.add_output(common_type(a.type, b.type)) for a, b in pairs])

    def loop(
        self, body: Callable[..., Any], *carried: Any, trips: Any = None, condition: Any = True
    ) -> Any:
        """Add a `prim.Loop`, which runs while its condition holds, at most `trips` times.

        `body(trip, *carried)` is called now, to add the nodes of one trip. It returns the next
        condition, then the next carried values. This returns the last ones: None, one, or a tuple.
        """
        operands = (nodes.NO_TRIP_LIMIT if trips is None else trips, condition, *carried)
        with self._control(nodes.LOOP, by_position(operands)) as node:
            block = node.add_block()
            for type_ in (ScalarType(int), *(ANY for _ in carried)):
                block.add_input(type_)
            if (count := len(self._fill(block, body))) != len(block.inputs):
                raise GraphError(
                    f"a loop's body must return a condition and {len(carried)} carried values, "
                    f"got {count} results"
                )
        return as_result([node.add_output() for _ in carried])

    def fork(self, body: Callable[[], Any]) -> Value:
        """Add a `prim.Fork` of the nodes that `body` adds. `prim.Wait` gives its result."""
        return self._defer(nodes.FORK, FutureType, body)

    def lazy(self, body: Callable[[], Any]) -> Value:
        """Add a `prim.Lazy`: like `fork`, but nothing runs until the first `prim.Wait`."""
        return self._defer(nodes.LAZY, LazyType, body)

    def _defer(self, target: str, kind: Callable[[Type], Type], body: Callable[[], Any]) -> Value:
        with self._control(target, {}) as node:
            (result,) = self._fill(node.add_block(), lambda: (body(),))
        return node.add_output(kind(result.type))

    @contextlib.contextmanager
    def _control(self, target: str, arguments: Mapping[str, Any]) -> Iterator[Node]:
        node = self.insert(target, arguments, [])
        node.origin = users_line()
        try:
            yield node
        except BaseException:
            node.erase()
            raise

    def _fill(self, block: Block, build: Callable[..., Any]) -> tuple[Value, ...]:
        with self.inserting_before(block):
            built = build(*block.inputs)
            for item in built if type(built) is tuple else () if built is None else (built,):
                block.add_output(self.value_of(item))
        return block.outputs

    def inline(
        self,
        other: Graph,
        inputs: Sequence[Any] | Mapping[str, Any] = (),
        twins: dict[Value, Value] | None = None,
    ) -> tuple[Value, ...]:
        """Copy the nodes and constants of `other` to the insertion point. Returns its outputs.

        `inputs` go by position or by name, and may be anything that `call` takes. Nodes without
        a device get the current one. `twins` is filled with the copy of each value of `other`.
        """
        other.verify()
        twins = {} if twins is None else twins
        point, sources = self._live_point(), other.nodes
        if other is self and point.block is not self.block:
            raise GraphError("to inline a graph into one of its own blocks, inline a copy")
        given = list(zip(other.inputs, bind_arguments(other, inputs), strict=True))
        for value, item in given:
            if conflicts(value.type, found := type_of_argument(item)):
                raise GraphError(f"input {value.name!r}: expected {value.type}, got {found}")
        twins.update({value: self.value_of(item) for value, item in given})
        for source in sources:
            if source.target == nodes.KEYWORD_ORDER:  # It is about the other graph's own inputs.
                continue
            for node in nodes_within(copy_node(source, point, twins)):
                node.device = node.device or self.default_device
                node.scope = ".".join(filter(None, (self._scope, node.scope)))
                if node.target == nodes.CONSTANT:
                    name = node.attributes["name"]
                    node.attributes["name"] = self._keep(other.constants[name], name)
        return tuple(twins[value] for value in other.outputs)

    def constant(self, array: Any, name: str | None = None) -> Value:
        """A value for `array`, which is kept in `constants`."""
        array = as_array(array) if is_foreign(array) else array
        if device_of(array):
            array = to_host(array)
        key = self._keep(array, name)
        return self.insert(nodes.CONSTANT, {"name": key}, [type_of(array)], "c").output

    def _keep(self, array: Any, name: str | None) -> str:
        key = self.constant_names.get(id(array))
        if key is None or self.constants.get(key) is not array:
            key = name or "constant"
            while key in self.constants:
                key = self.unique_name(name or "constant")
            self.constants[key] = array
            self.constant_names[id(array)] = key
        return key

    def value_of(self, item: Any) -> Value:
        """`item` as a value: itself, a constant, a literal, or nodes that pack its parts."""
        item = self.pack(item)
        if isinstance(item, Value):
            return item
        if type(item) in (list, dict):  # Each run must get one of its own.
            return self.pack(item, always=True)  # type: ignore[no-any-return]
        return self.insert(nodes.LITERAL, {"value": item}, [type_of(item)]).output

    def pack(self, item: Any, always: bool = False) -> Any:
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
            extra = {"kind": type(item)} if is_named_tuple(type(item)) else {}
        elif isinstance(item, dict):
            target, parts, extra = nodes.DICT_PACK, list(item.values()), {"keys": tuple(item)}
        else:
            return item
        parts = [self.pack(part) for part in parts]
        if not always and not any(isinstance(part, Value) for part in parts):
            return item
        types = tuple(map(type_of_argument, parts))
        type_: Type = ANY if isinstance(item, slice) else SequenceType(type(item), types)
        if isinstance(item, dict):
            type_ = DictType(tuple(zip(item, types, strict=True)))
        point = self._live_point()
        return point.block.insert(point, target, by_position(parts) | extra, [type_]).output

    def _live_point(self) -> Node:
        """The node that new ones go before. If it has been erased, they go where it was."""
        point = self.insertion_point
        while point.order < 0 and point is not point.block.output_node:
            point = point.following
        point._require_insertable(self)
        return point

    @contextlib.contextmanager
    def inserting_before(self, place: Node | Block) -> Iterator[None]:
        """Inside the block, new nodes go before a node, or at the end of a block."""
        point = place.output_node if isinstance(place, Block) else place
        point._require_insertable(self)
        outer, self.insertion_point = self.insertion_point, point
        try:
            yield
        finally:
            self.insertion_point = outer

    def inserting_after(self, place: Node | Block) -> contextlib.AbstractContextManager[None]:
        """Inside the block, new nodes go after a node, or at the start of a block, in order."""
        node = place.input_node if isinstance(place, Block) else place
        return self.inserting_before(node._successor())

    @contextlib.contextmanager
    def in_scope(self, name: str) -> Iterator[None]:
        """Inside the block, new nodes belong to the layer `name`. Nested scopes join with dots."""
        outer, self._scope = self._scope, ".".join(filter(None, (self._scope, name)))
        try:
            yield
        finally:
            self._scope = outer

    @contextlib.contextmanager
    def on_device(self, device: DeviceLike | None) -> Iterator[None]:
        """Inside the block, new nodes are placed on `device`."""
        outer, self.default_device = self.default_device, None if device is None else Device(device)
        try:
            yield
        finally:
            self.default_device = outer

    def unique_name(self, wanted: str | None = None) -> str:
        """Reserve and return a name that no value has."""
        names, stem = self.value_names, wanted or "v"
        name = wanted or "v0"
        while name in names:
            suffix = names[stem] = names.get(stem, 0) + 1
            name = f"{wanted}_{suffix}" if wanted else f"v{suffix}"
        names[name] = 0
        return name

    def _claim_name(self, name: str) -> Value | None:
        """Reserve `name`, and return the value that has it now, if any."""
        if not isinstance(name, str) or not name:
            raise GraphError(f"expected a name, got {name!r}")
        if name in self.value_names:
            return self.find_value(name)
        self.value_names[name] = 0
        return None

    def find_value(self, name: str) -> Value | None:
        """The value of that name, in any block, if there is one."""
        for node in (self.block.input_node, *self.block.walk()):
            for value in (*node.outputs, *(v for block in node.blocks for v in block.inputs)):
                if value.name == name:
                    return value
        return None

    def find_nodes(
        self, target: str | Callable[..., Any] | None = None, *, scope: str = ""
    ) -> list[Node]:
        """The nodes, in any block, that call `target` and lie in `scope` or a scope inside it."""
        known = op_for_function(target)
        name = known.name if known else target

        def calls(node: Node) -> bool:
            return node.target == name or bool(node.task and target in (node.task, node.task.fn))

        return [
            node
            for node in self.block.walk()
            if (target is None or calls(node))
            and (not scope or f"{node.scope}.".startswith(f"{scope}."))
        ]

    def verify(self) -> None:
        """Raise `GraphError`, saying what is wrong and where, unless the graph is well formed."""
        verify(self)

    def copy(self) -> Graph:
        """An independent graph. The constants' arrays and the tasks are shared."""
        duplicate = Graph()
        duplicate.constants = dict(self.constants)
        copies: dict[Value, Value] = {}
        copy_block(self.block, duplicate.block, copies)
        duplicate.by_keyword = {copies[value] for value in self.by_keyword if value in copies}
        return duplicate

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        return pickling.flatten(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Graph.__init__(self)
        pickling.restore(self, state)

    def draw(
        self, path: str | os.PathLike[str], *, scope: str = "", depth: int | None = None
    ) -> None:
        """Save a picture of it, coloured by device. The suffix is `.svg`, `.png` or `.dot`.

        This needs the `viz` extra and, except for DOT, Graphviz's `dot` program.

        Args:
            scope: Draw only this layer.
            depth: Layers that are this many names deep become one box each. By default a large
                graph is folded as little as keeps it legible.
        """
        _drawing().save(self, path, scope, depth)

    def to_dot(self, *, scope: str = "", depth: int | None = None) -> str:
        """What `draw` gives, in Graphviz's language."""
        return str(_drawing().render(self, "dot", scope, depth), "utf-8")

    def to_svg(self, *, scope: str = "", depth: int | None = None) -> str:
        """What `draw` gives, as an SVG document."""
        return str(_drawing().render(self, "svg", scope, depth), "utf-8")

    def to_png(self, *, scope: str = "", depth: int | None = None) -> bytes:
        """What `draw` gives, as the bytes of a PNG file."""
        return bytes(_drawing().render(self, "png", scope, depth))

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        """A notebook shows the picture, or why there is none."""
        try:
            return {"image/svg+xml": self.to_svg(), "text/plain": repr(self)}
        except (ImportError, Error) as reason:
            return {"text/plain": f"{self!r}\nNot drawn: {reason}"}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Inside a traced function, make this graph a part of the one being traced."""
        recorder: Any = recording.recorder
        if recorder is None:
            raise GraphError(
                "a Graph can be called only inside a trace. To run it, use "
                "ab.interpret(graph, ...), or Engine.compile(graph) for a Program"
            )
        return recorder.call_graph(self, args, kwargs)

    def __str__(self) -> str:
        """Its text, which `parse` reads back."""
        return _printer(self).text  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in self.inputs)
        return f"<Graph ({inputs}) of {sum(1 for _ in self.block.walk())} nodes>"


def _printer(graph: Graph) -> Any:
    from anabranch.engine.ir.printing import Printer  # Most programs print no graph.

    return Printer(graph)


def _drawing() -> Any:
    from anabranch.engine.ir import drawing

    return drawing


def bind_arguments(graph: Graph, inputs: Sequence[Any] | Mapping[str, Any]) -> list[Any]:
    """What is given for each input of `graph`, in order."""
    names = [value.name for value in graph.inputs]
    if not isinstance(inputs, Mapping):
        if len(inputs) > len(names):
            raise GraphError(f"expected the inputs {names}, got {len(inputs)} values")
        if problem := possible_swap(lookalikes(graph), len(inputs), ()):
            raise GraphError(problem)
        inputs = dict(zip(names, inputs, strict=False))
    if unknown := inputs.keys() - set(names):
        raise GraphError(f"expected the inputs {names}, got {unknown.pop()!r}")
    bound = []
    for value in graph.inputs:
        if value.name not in inputs and not isinstance(value.type, LiteralType | OptionalType):
            raise GraphError(f"the input {value.name!r} is missing")
        bound.append(inputs.get(value.name, getattr(value.type, "value", None)))
    return bound
