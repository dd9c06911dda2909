"""What the rewrites may assume about a graph, and how they put new nodes into it."""

from __future__ import annotations

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.ir import Block, Graph, Node, Value
from anabranch.engine.ir.matching import tensor_of
from anabranch.engine.ir.nodes import CONSTANT, reads_of
from anabranch.engine.ir.types import Example, TensorType
from anabranch.engine.kernels.formulas import REALS, is_narrow
from anabranch.engine.kernels.numpy_rules import REDUCERS
from anabranch.engine.ops.aten.quantized import QUANTIZED
from anabranch.engine.ops.numpy_ops import SET_ITEM
from anabranch.engine.passes.aliases import Aliases, has_effects

# In elements. Below these, the preparations of a fused kernel cost more than it saves.
_SMALL_SIZE = 1 << 11
_SMALL_PRODUCT = 1 << 15
_REDUCERS = {*REDUCERS, "numpy.linalg.norm"}
_ON_NUMBERS = ("_operator.", "math.", "torch.sym_")
_BUILT_IN = ("torch.ops.aten.", "numpy.", "prim.", "fused.", *_ON_NUMBERS, *QUANTIZED)
_order_of = attrgetter("order")
_READS_STRIDES = ("as_strided", "sym_stride", "sym_storage_offset", "sym_is_contiguous")


def is_real(item: object) -> bool:
    type_ = tensor_of(item)
    return type_ is not None and type_.dtype in REALS


def is_float(item: object) -> bool:
    """A real, or a half."""
    type_ = tensor_of(item)
    return type_ is not None and (type_.dtype in REALS or is_narrow(type_.dtype))


def is_elementwise(node: Node) -> bool:
    """It may be asked of a block's ends too, which have no operator."""
    return bool(node.operands and len(node.outputs) == 1 and node.op.elementwise)


def is_foreign(node: Node) -> bool:
    return bool(node.task or not node.target.startswith(_BUILT_IN))


def is_large(node: Node) -> bool:
    """Whether its work is worth a rewrite. On a device, each launch that is saved counts."""
    is_by_operand = node.target == SET_ITEM or node.target in _REDUCERS
    values = node.operands if is_by_operand else node.outputs
    if not values or node.op.structural or not (type_ := tensor_of(values[0])):
        return False
    if node.device is not CPU or not type_.is_static:
        return True
    if not node.op.cost or node.target.startswith("fused."):
        return bool(node.op.cost or type_.example.size >= _SMALL_SIZE)
    tensors = filter(None, map(tensor_of, (*node.operands, *node.outputs)))
    return any(tensor.example.size >= _SMALL_PRODUCT for tensor in tensors)


def sole_result(node: Node) -> Value | None:
    """Its first output, if nothing reads the others."""
    return None if any(value.use_set for value in node.outputs[1:]) else node.outputs[0]


def operands_of(members: Sequence[Node]) -> list[Value]:
    """What they read from outside, each once."""
    inside = set(members)
    return list({v: None for node in members for v in node.operands if v.producer not in inside})


def arguments_of(node: Node) -> dict[str, Any]:
    """With the defaults filled in."""
    return {**(node.op.parameters or {}), **node.arguments}


def retyped(type_: Any, shape: Any, example: Any) -> TensorType:
    return TensorType(type_.dtype, tuple(shape), Example(tuple(example), type_.dtype.itemsize))


def with_dtype(type_: Any, dtype: np.dtype[Any]) -> TensorType:
    return TensorType(dtype, type_.shape, Example(type_.example.shape, dtype.itemsize))


def with_width(type_: Any, width: int) -> TensorType:
    return retyped(type_, (*type_.shape[:-1], width), (*type_.example.shape[:-1], width))


class Editor:
    """Values that a rewrite adds are never written, so one alias analysis serves them all."""

    def __init__(self, graph: Graph, use_numba: bool) -> None:
        self.graph = graph
        self.use_numba = use_numba
        self.has_changed = False
        self.aliases = Aliases(graph)
        self.matrices: dict[Any, Any] = {}  # By their weights' memory, which nodes may share.
        self.casts: dict[Any, Value] = {}  # That the rewrite under way has added.
        self.copied_bytes: list[int] = []  # Of those that have been laid out anew.
        self._replaced: Node | None = None
        self._exposed = self._find_exposed()
        self._may_change_layouts: bool | None = None
        self._writers: dict[tuple[Block, Value], list[Node]] | None = None  # Of each storage.

    def _find_exposed(self) -> dict[Value, None]:
        seen = list(self.graph.outputs)
        for node in self.graph.block.walk():
            if node.blocks or is_foreign(node):
                seen += reads_of(node)
        return self.aliases.sources_of(seen)

    @property
    def may_change_layouts(self) -> bool:
        if self._may_change_layouts is None:
            targets = {node.target for node in self.graph.block.walk()}
            reads = any(word in target for target in targets for word in _READS_STRIDES)
            self._may_change_layouts = not reads
        return self._may_change_layouts

    def is_exposed(self, value: Value) -> bool:
        """Whether its memory may reach code that expects an ordinary array of its own."""
        return value in self._exposed

    def is_pure(self, node: Node) -> bool:
        """Whether it may be moved later, and computed in another way."""
        if node.task or node.blocks or has_effects(node):
            return False
        storages = self.aliases.storages
        return not self.aliases.written or not any(map(storages, (*node.operands, *node.outputs)))

    def is_steady(self, node: Node, until: Node) -> bool:
        """Whether it would give the same just before `until`, which comes later."""
        if node.task or node.blocks or has_effects(node):
            return False
        values = (*node.operands, *node.outputs)
        return not any(self.is_written_between(value, node, until) for value in values)

    def is_written_between(self, value: Value, first: Node, last: Node) -> bool:
        """Or may be. A write by `first` does not count."""
        if not (storages := self.aliases.storages(value)):
            return False
        if self._writers is None:
            self._writers = defaultdict(list)
            for node in self.graph.block.walk():
                for storage in self.aliases.writes(node):
                    self._writers[node.block, storage].append(node)
        for storage in storages:
            writers = self._writers[first.block, storage]
            start, end = (bisect.bisect(writers, n.order, key=_order_of) for n in (first, last))
            if start < end:
                return True
        return first.block is not last.block

    def candidates(self, targets: frozenset[str]) -> Iterator[Node]:
        for node in self.graph.block.walk():
            if node.target in targets and is_large(node) and self.is_pure(node):
                yield node

    def constant(self, item: object) -> Any:
        """The array behind an argument of a pure node, or None if it is no constant."""
        if isinstance(item, Value) and item.producer.target == CONSTANT:
            return self.graph.constants[item.producer.attributes["name"]]
        return None

    @contextlib.contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """Inside the block, `add` makes nodes that errors and profiles attribute to `node`."""
        self._replaced = node
        with self.graph.inserting_before(node), self.graph.on_device(node.device):
            yield

    def add(self, target: str, type_: TensorType, /, *args: Any, **kwargs: Any) -> Value:
        return self.insert(target, [type_], *args, **kwargs).output

    def insert(self, target: str, types: Sequence[Any], /, *args: Any, **kwargs: Any) -> Node:
        assert self._replaced is not None
        for item in (*args, *kwargs.values()):
            if isinstance(item, np.ndarray):
                item.flags.writeable = False
        arguments = {str(position): item for position, item in enumerate(args)} | kwargs
        name = self._replaced.outputs[0].name if self._replaced.outputs else None
        node = self.graph.insert(target, arguments, types, name)
        node.origin, node.scope = self._replaced.origin, self._replaced.scope
        return node

    def replace(self, node: Node, value: Value) -> None:
        """Let a new value stand for the sole result of `node`, under its name."""
        self.stand_in(value, node.outputs[0])
        self.bypass(node, value)

    def stand_in(self, value: Value, result: Value) -> None:
        """Give a new value the name of `result`, and what is known of its memory."""
        value.name = result.name
        if result in self._exposed:
            self._exposed[value] = None
        if result in self.aliases.written:
            self.aliases.treat_alike(value, result)

    def replace_by(self, node: Node, target: str, /, *args: Any, **kwargs: Any) -> None:
        """Put one new node, with a result of the same type, in the place of `node`."""
        with self.before(node):
            result = self.add(target, tensor_of(node.outputs[0]), *args, **kwargs)
        self.replace(node, result)

    def bypass(self, node: Node, value: Value) -> None:
        node.outputs[0].replace_all_uses_with(value)
        node.erase()
        self.has_changed = True
