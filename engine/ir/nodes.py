"""Values, nodes and blocks: a typed SSA form that keeps its use lists up to date."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anabranch.devices import Device
from anabranch.engine.errors import GraphError
from anabranch.engine.ir import order
from anabranch.engine.ir.operators import REGISTRY, Op
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.ir.task import Task
from anabranch.engine.ir.types import ANY, Type, type_of
from anabranch.engine.ir.warning_filters import filtered

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph

INPUT = "prim.Input"
OUTPUT = "prim.Output"
KEYWORD_ORDER = "prim.KeywordOrder"
CONSTANT = "prim.Constant"
LITERAL = "prim.Literal"
MISSING = "prim.Missing"  # What a text lacked. It has a `reason`, and no kernel.
LIST_PACK = "prim.ListPack"
TUPLE_PACK = "prim.TuplePack"
DICT_PACK = "prim.DictPack"
SLICE_PACK = "prim.SlicePack"
PACKS = (LIST_PACK, TUPLE_PACK, DICT_PACK)
GET_ITEM = "prim.GetItem"
TRANSFER = "prim.Transfer"
IF = "prim.If"
LOOP = "prim.Loop"
FORK = "prim.Fork"
LAZY = "prim.Lazy"
WAIT = "prim.Wait"
CALL = "prim.Call"
UNPACK = "prim.ListUnpack"

NO_TRIP_LIMIT = 2**63 - 1


class Use(NamedTuple):
    """One place where a value is read: `node.inputs[position]`."""

    node: Node
    position: int


class Value:
    """The result of a node, or a parameter of a block."""

    __slots__ = ("name", "producer", "type", "use_set")

    def __init__(self, producer: Node, name: str, type: Type) -> None:
        self.producer = producer
        self.name = name
        self.type = type
        self.use_set: dict[tuple[Node, int], None] = {}

    @property
    def uses(self) -> list[Use]:
        """Each place where it is read."""
        return [Use(*use) for use in self.use_set]

    @property
    def users(self) -> list[Node]:
        """The distinct nodes that read it. A block's results count as read by its last node."""
        return list(dict.fromkeys(node for node, _ in self.use_set))

    def replace_all_uses_with(
        self,
        other: Value,
        where: Callable[[Node], bool] | None = None,
        *,
        after: Node | None = None,
        dominated_by: Node | None = None,
    ) -> None:
        """Make the users read `other` instead, the results of blocks and of the graph included.

        Args:
            where: Only the users for which this holds.
            after: Only those that come after this node, in any block.
            dominated_by: Only those that can read this node's outputs.
        """
        _require_readable(other, self.producer.block.graph)
        for node, position in list(self.use_set):
            if (
                (where is None or where(node))
                and (after is None or after.is_before(node))
                and (dominated_by is None or dominated_by.dominates(node))
            ):
                node.set_input(position, other)

    def rename(self, name: str) -> None:
        """Give it a name that no other value has. Callers pass an input by its name."""
        if name != self.name:
            graph = self.producer.block.graph
            if graph._claim_name(name) is not None:
                raise GraphError(f"there is already a value named {name!r}")
            self.name = name

    def _require_unused(self, action: str) -> None:
        if self.use_set:
            raise GraphError(f"cannot {action}: {self!r} is used by {self.users[0]}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _output_at, (self.producer, self.producer.outputs.index(self))

    def __repr__(self) -> str:
        return f"%{self.name}"


def _require_readable(value: Value, graph: Graph) -> None:
    if not isinstance(value, Value):
        raise GraphError(f"expected a Value, got {type(value).__name__}")
    if value.producer.block.graph is not graph:
        raise GraphError(f"{value!r} belongs to another graph")


class Node:
    """One operation. Its named arguments are `inputs` (values) or `attributes` (literals).

    A graph makes its nodes. `attributes`, `device`, `scope` and `origin` may be changed in place;
    the rest changes through methods, which keep the use lists right.
    """

    __slots__ = (
        "attributes",
        "block",
        "blocks",
        "device",
        "errstate",
        "following",
        "operand_names",
        "operands",
        "order",
        "origin",
        "outputs",
        "preceding",
        "scope",
        "target",
        "task",
        "task_views",
    )

    following: Node
    preceding: Node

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
        self.operands: list[Value] = []
        self.operand_names: list[str] = []
        self.task_views: frozenset[str] | None = None  # For a task, what tracing saw it alias.
        self.errstate: Mapping[str, Any] | None = None  # What it was traced under.
        self.order = 0

    def in_errstate(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        if not self.errstate:
            return kernel
        modes = dict(self.errstate)
        if filters := modes.pop("warnings", None):
            kernel = filtered(filters)(kernel)
        return np.errstate(**modes)(kernel)

    @property
    def op(self) -> Op:
        try:
            return self.task.op if self.task else REGISTRY[self.target]
        except KeyError:
            raise GraphError(f"there is no operator {self.target}, needed by {self}") from None

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The values among its arguments."""
        return tuple(self.operands)

    @property
    def arguments(self) -> dict[str, Any]:
        """Inputs and attributes together, by name."""
        return dict(zip(self.operand_names, self.operands, strict=True)) | self.attributes

    @property
    def output(self) -> Value:
        """Its only output. Raises `GraphError` if it has none or several."""
        if len(self.outputs) != 1:
            raise GraphError(f"{self} has {len(self.outputs)} outputs, not one")
        return self.outputs[0]

    @property
    def next(self) -> Node | None:
        """The node after it in its block, if any."""
        last = self.block.output_node
        return None if self is last or self.following is last else self.following

    @property
    def previous(self) -> Node | None:
        """The node before it in its block, if any."""
        first = self.block.input_node
        return None if self is first or self.preceding is first else self.preceding

    def add_input(self, name: str, value: Value) -> None:
        """Add `value` as the argument `name`, after the other inputs."""
        if not isinstance(value, Value) or value.producer.block.graph is not self.block.graph:
            _require_readable(value, self.block.graph)
        value.use_set[self, len(self.operands)] = None
        self.operands.append(value)
        self.operand_names.append(name)

    def set_input(self, position: int, value: Value) -> None:
        """Read `value` in place of `inputs[position]`."""
        _require_readable(value, self.block.graph)
        position = range(len(self.operands))[position]
        del self.operands[position].use_set[self, position]
        self.operands[position] = value
        value.use_set[self, position] = None

    def set_argument(self, name: str, item: Any) -> None:
        """Add or replace an argument. It may be anything that `Graph.call` takes."""
        self._require_ordinary("edit")
        graph = self.block.graph
        with graph.inserting_before(self):
            item = graph.pack(item)
        if isinstance(item, Value) and name in self.operand_names:
            self.set_input(self.operand_names.index(name), item)
        elif isinstance(item, Value):
            self.add_input(name, item)
            self.attributes.pop(name, None)
        else:
            if name in self.operand_names:
                self.remove_argument(name)
            self.attributes[name] = item

    def remove_argument(self, name: str) -> None:
        """Remove an input or an attribute. The others keep their names."""
        self._require_ordinary("edit")
        if name in self.attributes:
            del self.attributes[name]
        elif name in self.operand_names:
            kept = [
                pair
                for pair in zip(self.operand_names, self.operands, strict=True)
                if pair[0] != name
            ]
            self._drop_inputs()
            for pair in kept:
                self.add_input(*pair)
        else:
            raise GraphError(f"{self} has no argument {name!r}")

    def add_output(self, type: Type = ANY, name: str | None = None) -> Value:
        """Add a result, named `name` or something like it that is still free."""
        value = Value(self, self.block.graph.unique_name(name), type)
        self.outputs.append(value)
        return value

    def remove_output(self, position: int) -> None:
        """Remove an output, which must be unused."""
        self.outputs[position]._require_unused("remove a value")
        del self.outputs[position]

    def add_block(self) -> Block:
        """Add a nested block, whose nodes may read the values defined before this node."""
        block = Block(self.block.graph, self)
        self.blocks += (block,)
        return block

    def is_before(self, other: Node) -> bool:
        """Whether it ends before `other` begins, in program order. Constant time within a block.

        So a node is neither before nor after the nodes in its own blocks.
        """
        self._require_present("compare")
        other._require_present("compare")
        if other.block is self.block:
            return self.order < other.order
        theirs = {node.block: node for node in other._ancestry()}
        inner: Block | None = None
        for mine in self._ancestry():
            if (peer := theirs.get(mine.block)) is None:
                inner = mine.block
            elif peer is not mine:
                return mine.order < peer.order
            else:  # One node holds both, in different blocks, or is itself one of the two.
                later = mine.blocks[mine.blocks.index(inner) + 1 :] if inner else ()
                return any(block in theirs for block in later)
        raise GraphError(f"{self} and {other} are in different graphs")

    def dominates(self, other: Node) -> bool:
        """Whether `other` may read its outputs: it is later in this block, or nested in such."""
        return any(node.block is self.block and self.is_before(node) for node in other._ancestry())

    def move_before(self, other: Node) -> None:
        """Move it, with its blocks, to just before `other`, which may be in any block."""
        self._require_ordinary("move")
        other._require_insertable(self.block.graph)
        if other is not self:
            if self in other._ancestry():
                raise GraphError(f"cannot move {self} into its own block")
            order.unlink(self)
            self.block = other.block
            order.link(self, other)

    def move_after(self, other: Node) -> None:
        """Move it, with its blocks, to just after `other`, which may be in any block."""
        self.move_before(other._successor())

    def erase(self) -> None:
        """Remove the node and its blocks. Its outputs must be unused."""
        if self.order <= 0 or self is self.block.output_node:
            self._require_ordinary("erase")
        for value in self.outputs:
            if value.use_set:
                value._require_unused(f"erase {self}")
        inside = [node for block in self.blocks for node in with_ends(block)]
        for node in (self, *inside):
            node._drop_inputs()
            node.order = order.ERASED
        order.unlink(self)

    def _ancestry(self) -> Iterator[Node]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.block.owner

    def _successor(self) -> Node:
        self._require_present("put a node after")
        if self is self.block.output_node:
            raise GraphError("nothing can come after the results of a block")
        return self.following

    def _require_present(self, action: str) -> None:
        if self.order == order.ERASED:
            raise GraphError(f"cannot {action} {self}: it has been erased")

    def _require_ordinary(self, action: str) -> None:
        self._require_present(action)
        if self is self.block.input_node or self is self.block.output_node:
            raise GraphError(f"cannot {action} {self}, which stands for a block's edge")

    def _require_insertable(self, graph: Graph) -> None:
        self._require_present("put a node before")
        if self.block.graph is not graph:
            raise GraphError(f"{self} belongs to another graph")
        if self is self.block.input_node:
            raise GraphError("nothing can come before the inputs of a block")

    def _drop_inputs(self) -> None:
        for position, value in enumerate(self.operands):
            del value.use_set[self, position]
        self.operands, self.operand_names = [], []

    def operands_named(self, names: Any) -> list[Value]:
        if not names:
            return []
        return [
            v for name, v in zip(self.operand_names, self.operands, strict=True) if name in names
        ]

    def written(self) -> list[Value]:
        return self.operands_named(self.op.writes)

    def viewed(self) -> list[Value]:
        """The inputs whose memory the outputs may share."""
        return self.operands_named(self.op.views if self.task_views is None else self.task_views)

    def __reduce__(self) -> tuple[Any, ...]:
        """A part of a graph is copied as its place in a copy of the whole."""
        self._require_present("copy")
        graph = self.block.graph
        return _node_at, (graph, operator.indexOf(with_ends(graph.block), self))

    def __str__(self) -> str:
        what = f"task {self.task.name}" if self.task else self.target
        return f"node %{self.outputs[0].name} ({what})" if self.outputs else f"node ({what})"

    def __repr__(self) -> str:
        return f"<{self}>"


class Block:
    """Parameters, a list of nodes in program order, and results.

    A `prim.Input` node produces the parameters and a `prim.Output` node reads the results.
    Iteration leaves those two out.
    """

    __slots__ = ("graph", "input_node", "output_node", "owner")

    def __init__(self, graph: Graph, owner: Node | None) -> None:
        self.graph = graph
        self.owner = owner
        self.input_node = Node(self, INPUT)
        self.output_node = Node(self, OUTPUT)
        self.input_node.following, self.output_node.preceding = self.output_node, self.input_node
        self.output_node.order = order.GAP

    @property
    def inputs(self) -> tuple[Value, ...]:
        """Its parameters."""
        return tuple(self.input_node.outputs)

    @property
    def outputs(self) -> tuple[Value, ...]:
        """Its results."""
        return self.output_node.inputs

    def add_input(self, type: Type = ANY, name: str | None = None) -> Value:
        """Add a parameter, named `name` or something like it that is still free."""
        return self.input_node.add_output(type, name)

    def add_output(self, value: Value) -> None:
        """Add a result."""
        self.output_node.add_input(str(len(self.output_node.operands)), value)

    def remove_input(self, position: int) -> None:
        """Remove a parameter, which must be unused."""
        self.input_node.remove_output(position)

    def set_output(self, position: int, value: Value) -> None:
        """Replace a result."""
        self.output_node.set_input(position, value)

    def remove_output(self, position: int) -> None:
        """Remove a result. The later ones move up."""
        kept = list(self.outputs)
        del kept[position]
        self.output_node._drop_inputs()
        for value in kept:
            self.add_output(value)

    def __iter__(self) -> Iterator[Node]:
        """Its own nodes. Any may be erased meanwhile. Those put next to the current one are not
        visited."""
        node, last = self.input_node.following, self.output_node
        while node is not last:
            following = node.following
            if node.order != order.ERASED:
                yield node
            node = following

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.input_node, "block")

    def walk(self) -> Iterator[Node]:
        """Its nodes and those nested in them, each before its blocks."""
        for node in self:
            yield node
            for block in node.blocks:
                yield from block.walk()

    def insert(
        self,
        before: Node,
        target: str | Task,
        arguments: Mapping[str, Any],
        outputs: Iterable[Type],
        name: str | None = None,
    ) -> Node:
        node = Node(self, target) if isinstance(target, str) else Node(self, target.op.name, target)
        try:
            for argument_name, argument in arguments.items():
                if isinstance(argument, Value):
                    node.add_input(argument_name, argument)
                else:
                    node.attributes[argument_name] = argument
            for type_ in outputs:
                node.add_output(type_, name)
        except BaseException:
            node._drop_inputs()  # Or a node that is in no block would count as a user.
            raise
        order.link(node, before)
        return node


def with_ends(block: Block) -> Iterator[Node]:
    """Every node in `block` at any depth, with the input and output nodes."""
    for node in (block.input_node, *block, block.output_node):
        yield node
        for nested in node.blocks:
            yield from with_ends(nested)


def _node_at(graph: Graph, position: int) -> Node:
    return next(itertools.islice(with_ends(graph.block), position, None))


def _output_at(node: Node, position: int) -> Value:
    return node.outputs[position]


def free_values(block: Block) -> list[Value]:
    """The values of enclosing blocks that `block` reads, at any depth."""
    found: dict[Value, None] = {}
    for node in (*block, block.output_node):
        found.update(dict.fromkeys(reads_of(node)))
    return [value for value in found if value.producer.block is not block]


def reads_of(node: Node) -> list[Value]:
    """A node's inputs, and the enclosing values that its blocks read."""
    if not node.blocks:
        return node.operands
    return [*node.operands, *(value for block in node.blocks for value in free_values(block))]


def nodes_within(node: Node) -> list[Node]:
    """The node, and those in its blocks at any depth."""
    return [node, *(inner for block in node.blocks for inner in block.walk())]


def by_position(items: Iterable[Any]) -> dict[str, Any]:
    """As the arguments of an operator that declares no names for them."""
    return {str(position): item for position, item in enumerate(items)}


def type_of_argument(item: Any) -> Type:
    return item.type if isinstance(item, Value) else type_of(item)
