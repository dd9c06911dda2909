"""Values, nodes and blocks: a typed SSA form that keeps its use lists up to date."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from anabranch.devices import Device
from anabranch.engine.ir.errors import GraphError
from anabranch.engine.ir.operators import REGISTRY, Op
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.ir.task import Task
from anabranch.engine.ir.types import ANY, Type

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph

INPUT = "prim.Input"
OUTPUT = "prim.Output"
CONSTANT = "prim.Constant"
LITERAL = "prim.Literal"
LIST_PACK = "prim.ListPack"
TUPLE_PACK = "prim.TuplePack"
DICT_PACK = "prim.DictPack"
SLICE_PACK = "prim.SlicePack"
PACKS = (LIST_PACK, TUPLE_PACK, DICT_PACK)
GET_ITEM = "prim.GetItem"
TRANSFER = "prim.Transfer"
IF = "prim.If"
LOOP = "prim.Loop"

_ORDER_GAP = 1 << 20


class Use(NamedTuple):
    node: Node
    position: int


class Value:
    """The result of a node, or a parameter of a block."""

    __slots__ = ("_uses", "name", "producer", "type")

    def __init__(self, producer: Node, name: str, type: Type) -> None:
        self.producer = producer
        self.name = name
        self.type = type
        self._uses: dict[tuple[Node, int], None] = {}

    @property
    def uses(self) -> list[Use]:
        return [Use(*use) for use in self._uses]

    @property
    def users(self) -> list[Node]:
        """The distinct nodes that read it. A block's results count as read by its last node."""
        return list(dict.fromkeys(node for node, _ in self._uses))

    def replace_all_uses_with(
        self, other: Value, where: Callable[[Node], bool] | None = None
    ) -> None:
        """Make every user, or each one for which `where` holds, read `other` instead."""
        for node, position in list(self._uses):
            if where is None or where(node):
                node.set_input(position, other)

    def __repr__(self) -> str:
        return f"%{self.name}"


class Node:
    """One operation. Its named arguments are `inputs` (values) or `attributes` (literals)."""

    __slots__ = (
        "_input_names",
        "_inputs",
        "_next",
        "_order",
        "_previous",
        "_views",
        "attributes",
        "block",
        "blocks",
        "device",
        "origin",
        "outputs",
        "scope",
        "target",
        "task",
    )

    _next: Node
    _previous: Node

    def __init__(self, block: Block, target: str, task: Task | None = None) -> None:
        self.block = block
        self.target = target
        self.task = task
        self.attributes: dict[str, Any] = {}
        self.outputs: list[Value] = []
        self.blocks: tuple[Block, ...] = ()
        self.device: Device | None = None
        self.origin: SourceLine | None = None
        self.scope = ""  # The path of the module that it came from.
        self._inputs: list[Value] = []
        self._input_names: list[str] = []
        self._views: frozenset[str] | None = None  # For a task, what tracing saw it alias.
        self._order = 0

    @property
    def op(self) -> Op:
        try:
            return self.task.op if self.task else REGISTRY[self.target]
        except KeyError:
            raise GraphError(f"there is no operator {self.target}, needed by {self}") from None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(self._inputs)

    @property
    def arguments(self) -> dict[str, Any]:
        """Inputs and attributes together, by name."""
        return dict(zip(self._input_names, self._inputs, strict=True)) | self.attributes

    @property
    def output(self) -> Value:
        if len(self.outputs) != 1:
            raise GraphError(f"{self} has {len(self.outputs)} outputs, not one")
        return self.outputs[0]

    def add_input(self, name: str, value: Value) -> None:
        if value.producer.block.graph is not self.block.graph:
            raise GraphError(f"{value!r} belongs to another graph")
        value._uses[self, len(self._inputs)] = None
        self._inputs.append(value)
        self._input_names.append(name)

    def set_input(self, position: int, value: Value) -> None:
        del self._inputs[position]._uses[self, position]
        self._inputs[position] = value
        value._uses[self, position] = None

    def add_output(self, type: Type = ANY, name: str | None = None) -> Value:
        value = Value(self, self.block.graph.unique_name(name), type)
        self.outputs.append(value)
        return value

    def add_block(self) -> Block:
        """Add a nested block, whose nodes may read the values defined before this node."""
        block = Block(self.block.graph, self)
        self.blocks += (block,)
        return block

    def is_before(self, other: Node) -> bool:
        """Whether it comes before `other` in their common block, in constant amortised time."""
        if other.block is not self.block:
            raise GraphError(f"{self} and {other} are in different blocks")
        self.block._renumber_if_needed()
        return self._order < other._order

    def erase(self) -> None:
        """Remove the node, whose outputs must be unused."""
        for value in self.outputs:
            if value._uses:
                raise GraphError(f"cannot erase {self}: {value!r} is used by {value.users[0]}")
        for block in self.blocks:
            block._last._drop_inputs()
            for node in reversed(list(block)):
                node.erase()
        self._drop_inputs()
        self._previous._next, self._next._previous = self._next, self._previous

    def _drop_inputs(self) -> None:
        for position, value in enumerate(self._inputs):
            del value._uses[self, position]
        self._inputs, self._input_names = [], []

    def _link_before(self, successor: Node) -> None:
        previous = successor._previous
        self._previous, self._next = previous, successor
        previous._next = successor._previous = self
        if successor is self.block._last:
            self._order = previous._order + _ORDER_GAP
            successor._order = self._order + _ORDER_GAP
        else:
            self._order = (previous._order + successor._order) // 2
            self.block._is_numbered &= self._order > previous._order

    def _inputs_named(self, names: Any) -> list[Value]:
        if not names:
            return []
        return [v for name, v in zip(self._input_names, self._inputs, strict=True) if name in names]

    def _written(self) -> list[Value]:
        return self._inputs_named(self.op.writes)

    def _viewed(self) -> list[Value]:
        """The inputs whose memory the outputs may share."""
        return self._inputs_named(self.op.views if self._views is None else self._views)

    def __str__(self) -> str:
        what = f"task {self.task.name}" if self.task else self.target
        return f"node %{self.outputs[0].name} ({what})" if self.outputs else f"node ({what})"

    def __repr__(self) -> str:
        return f"<{self}>"


class Block:
    """Parameters, a list of nodes in program order, and results."""

    __slots__ = ("_first", "_is_numbered", "_last", "graph", "owner")

    def __init__(self, graph: Graph, owner: Node | None) -> None:
        self.graph = graph
        self.owner = owner
        self._first = Node(self, INPUT)
        self._last = Node(self, OUTPUT)
        self._first._next, self._last._previous = self._last, self._first
        self._last._order = _ORDER_GAP
        self._is_numbered = True

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(self._first.outputs)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self._last.inputs

    def add_input(self, type: Type = ANY, name: str | None = None) -> Value:
        return self._first.add_output(type, name)

    def add_output(self, value: Value) -> None:
        self._last.add_input(str(len(self._last._inputs)), value)

    def __iter__(self) -> Iterator[Node]:
        """Its own nodes. The current one may be erased, and others inserted before it."""
        node = self._first._next
        while node is not self._last:
            following = node._next
            yield node
            node = following

    def walk(self) -> Iterator[Node]:
        """Its nodes and those nested in them, each before its blocks."""
        for node in self:
            yield node
            for block in node.blocks:
                yield from block.walk()

    def _insert(
        self,
        before: Node,
        target: str | Task,
        arguments: Mapping[str, Any],
        outputs: Iterable[Type],
        name: str | None = None,
    ) -> Node:
        node = Node(self, target) if isinstance(target, str) else Node(self, target.op.name, target)
        for argument_name, argument in arguments.items():
            if isinstance(argument, Value):
                node.add_input(argument_name, argument)
            else:
                node.attributes[argument_name] = argument
        for type_ in outputs:
            node.add_output(type_, name)
        node._link_before(before)
        return node

    def _renumber_if_needed(self) -> None:
        if not self._is_numbered:
            for index, node in enumerate((*self, self._last), 1):
                node._order = index * _ORDER_GAP
            self._is_numbered = True


def free_values(block: Block) -> list[Value]:
    """The values of enclosing blocks that `block` reads, at any depth."""
    found: dict[Value, None] = {}
    for node in (*block, block._last):
        found.update(dict.fromkeys(reads_of(node)))
    return [value for value in found if value.producer.block is not block]


def reads_of(node: Node) -> list[Value]:
    """A node's inputs, and the enclosing values that its blocks read."""
    if not node.blocks:
        return node._inputs
    return [*node._inputs, *(value for block in node.blocks for value in free_values(block))]
