"""Which values may share memory, and which nodes therefore conflict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from anabranch.engine.errors import GraphError
from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.nodes import nodes_within, reads_of
from anabranch.engine.ir.operators import EVERY_ARGUMENT
from anabranch.engine.ir.types import DictType, SequenceType, TensorType
from anabranch.engine.ops.prim import GET_ATTR, LEN, OBJECT_PACK, PROPERTY, READY

# An input's name, then the keys and indices that lead to a part of it. An attribute is `(name,)`.
Path: TypeAlias = tuple[Any, ...]

NOTHING: frozenset[Value] = frozenset()

# Their result holds its sources, and is none of them.
_WRAPPERS = (*nodes.PACKS, OBJECT_PACK, nodes.FORK, nodes.LAZY, READY)
_LOOKS = (LEN, PROPERTY)  # They give no part of what they read.
_NO_PART = object()


def has_effects(node: Node) -> bool:
    """Whether running `node` matters even if nothing reads its outputs."""
    if node.blocks:
        inner = (inner for block in node.blocks for inner in block)
        return node.target != nodes.LAZY and any(map(has_effects, inner))
    op = node.op
    is_opaque = node.task and not node.task.pure
    return bool(is_opaque or op.check or op.random or node.target == nodes.WAIT or node.written())


def _closure(start: Iterable[Value], edges: Mapping[Value, list[Value]]) -> dict[Value, None]:
    reached = dict.fromkeys(start)
    pending = list(reached)
    while pending:
        for value in edges.get(pending.pop(), ()):
            if value not in reached:
                reached[value] = None
                pending.append(value)
    return reached


def input_parts(graph: Graph) -> dict[Value, Path]:
    """The inputs, and the parts of those that nodes do nothing with but take apart."""
    paths: dict[Value, Path] = {}
    level: dict[Path, list[Value]] = {(value.name,): [value] for value in graph.inputs}
    while level:
        outer, level = level, defaultdict(list)
        for path, values in outer.items():
            paths.update(dict.fromkeys(values, path))
            users = [user for value in values for user in value.users if user.target not in _LOOKS]
            if all(_fixed_part(user) is not _NO_PART for user in users):
                for user in users:
                    level[(*path, _fixed_part(user))].append(user.output)
    return paths


def _fixed_part(node: Node) -> Any:
    """The key or the attribute that `node` reads, if that is all it does and it never varies."""
    if node.target == GET_ATTR and "name" in node.attributes:
        return (node.attributes["name"],)
    if node.target != nodes.GET_ITEM or isinstance(node.operands[0].type, TensorType):
        return _NO_PART
    key = node.attributes.get("key", _NO_PART)
    items = getattr(node.operands[0].type, "items", ())
    if type(key) is int and key < 0 and not isinstance(node.operands[0].type, DictType):
        return key + len(items) if items else _NO_PART  # One part must have one path.
    return key if isinstance(key, Hashable) and not isinstance(key, slice) else _NO_PART


def may_change(value: Value) -> bool:
    """Whether it is, or may hold, an array or a container."""
    type_ = value.type
    return type_.may_hold_arrays() or isinstance(type_, SequenceType | DictType)


class Aliases:
    """A snapshot of a graph's aliasing. It errs towards sharing.

    Memory that some node writes is a *storage*, named by one of its values. Memory that nobody
    writes needs no ordering, so a graph without writes costs only one walk. Updating a list, dict
    or object writes that container alone, and not the arrays in it.

    With `parts_apart`, the parts of an input that is only taken apart count as inputs of their own.
    """

    def __init__(self, graph: Graph, *, parts_apart: bool = False) -> None:
        self._parts = input_parts(graph) if parts_apart else {}
        self._first_reads: dict[Path, Value] = {}
        self._sources: dict[Value, list[Value]] = {}
        self._views: dict[Value, list[Value]] = defaultdict(list)
        self._guessed: set[Value] = set()  # Outputs of tasks that tracing has not seen run.
        self._targets: list[Value] = []
        self._updated: list[Value] = []
        self._stored: dict[Value, set[Value]] = defaultdict(set)  # By the container given it.
        self._constants: dict[object, list[Value]] = defaultdict(list)
        self._deferred: list[Node] = []  # Forks and lazies.
        self._ordered_tasks: list[Node] = []
        self._returned = graph.outputs
        self._unwaited: dict[Value, None] | None = None
        self._note_all(graph)
        self._mutual: set[tuple[Value, Value]] = set()  # Links that were added in reverse too.
        self.containers = self._find_containers()  # Those whose contents may change.
        self.written = _closure(self._targets, self._sources) | self.containers
        self._link_written_constants()
        if self.containers:  # A container is one storage with the written memory that it holds.
            touched = self.views_of(self.written)
            self.written |= {v: None for v in self.sources_of(self.containers) if v in touched}
        self._storages: dict[Value, frozenset[Value]] = {}
        self._find_storages()
        self._read_later = {value for node in self._deferred for value in reads_of(node)}
        self._note_lazies([node for node in self._deferred if node.target == nodes.LAZY])

    def _note_all(self, graph: Graph) -> None:
        # Most nodes only read. Per target: the arguments without which there is nothing to note.
        notable: dict[str, frozenset[str] | None] = {}
        for node in graph.block.walk():
            if node.target not in notable:
                op = node.op
                is_plain = not (node.task or node.blocks or op.structural)
                is_listed = is_plain and EVERY_ARGUMENT not in (op.views, op.writes)
                notable[node.target] = frozenset((*op.views, *op.writes)) if is_listed else None
            names = notable[node.target]
            if names is None or not names.isdisjoint(node.operand_names):
                self._note(node)

    def _note(self, node: Node) -> None:
        if node.outputs and (path := self._parts.get(node.outputs[0])):
            first = self._first_reads.setdefault(path, node.output)
            self._link(node.output, [] if first is node.output else [first])
            return
        written = node.written()
        if node.op.structural and node.op.writes and not written:
            raise GraphError(f"{node} changes a literal: make it a value, with graph.value_of()")
        if written:
            (self._updated if node.op.structural else self._targets).extend(written)
            for item in node.operands_named(("item",)) if node.op.structural else ():
                self._link(written[0], [item])
                self._stored[written[0]].add(item)
        if (viewed := node.viewed()) and not (node.op.is_copy and node.op.is_copy(node)):
            for output in node.outputs:
                self._link(output, viewed)
            if node.task and node.task_views is None:
                self._guessed.update(node.outputs)
        if node.task:
            self._ordered_tasks += [node] if node.task.turnstile else []
        elif node.target == nodes.CONSTANT:
            self._constants[node.attributes["name"]].append(node.output)
        elif node.target == nodes.LITERAL and node.output.type.may_hold_arrays():
            self._constants[id(node.attributes.get("value"))].append(node.output)
        elif node.blocks:
            self._note_blocks(node)

    def _note_blocks(self, node: Node) -> None:
        args = node.op.arrange(node.arguments)[0]
        if node.target == nodes.LOOP:
            (body,) = node.blocks
            carried = zip(args[2:], body.inputs[1:], body.outputs[1:], node.outputs, strict=True)
            for first, inside, following, final in carried:
                self._link(inside, [following, first])
                self._link(final, [inside])
            return
        if node.target == nodes.CALL:
            for given, inside in zip(args, node.blocks[0].inputs, strict=True):
                self._link(inside, [given])
        elif node.target in (nodes.FORK, nodes.LAZY):
            self._deferred.append(node)
        for block in node.blocks:
            for output, result in zip(node.outputs, block.outputs, strict=True):
                self._link(output, [result])

    def _link(self, view: Value, sources: Iterable[object]) -> None:
        for source in sources:
            if isinstance(source, Value) and may_change(source):
                self._sources.setdefault(view, []).append(source)
                self._views[source].append(view)

    def _find_containers(self) -> dict[Value, None]:
        """Follow each update back to the containers that it may change.

        What is stored under one name of a container can be read under any other, so those names
        are linked both ways. That may uncover containers one level further in, and so on.
        """
        mutual = self._mutual
        while True:
            reached = dict.fromkeys((value, False) for value in self._updated)
            pending, links = list(reached), []
            while pending:
                value, is_inside = pending.pop()
                for step in self._containers_behind(value, is_inside):
                    links.append((value, step[0]))
                    if step not in reached:
                        reached[step] = None
                        pending.append(step)
            known = len(mutual)
            for view, source in links:
                is_held = view.producer.target in _WRAPPERS or source in self._stored.get(view, ())
                if not is_held and mutual.isdisjoint([(view, source), (source, view)]):
                    mutual.add((view, source))
                    self._link(source, [view])
            if len(mutual) == known:
                return {value: None for value, _ in reached}

    def _containers_behind(self, value: Value, is_inside: bool) -> Iterator[tuple[Value, bool]]:
        """`is_inside` says that the update may have been to something that `value` holds."""
        producer, stored = value.producer, self._stored.get(value, ())
        is_same = producer.blocks or producer.target in (nodes.INPUT, nodes.TRANSFER)
        is_wrapper = producer.target in _WRAPPERS
        for source in self._sources.get(value, ()):
            if isinstance(source.type, TensorType):
                continue
            if is_inside:
                yield source, True
            elif source not in stored and (source, value) not in self._mutual and not is_wrapper:
                yield source, not is_same

    def _link_written_constants(self) -> None:
        for first, *others in self._constants.values():
            if any(value in self.written for value in (first, *others)):
                self.written.update(dict.fromkeys((first, *others)))
                for other in others:
                    self._link(other, [first])

    def _find_storages(self) -> None:
        for name in self.written:
            if name not in self._storages:
                storage = self._storages[name] = frozenset([name])
                pending = [name]
                while pending:
                    value = pending.pop()
                    for other in (*self._sources.get(value, ()), *self._views.get(value, ())):
                        if other in self.written and other not in self._storages:
                            self._storages[other] = storage
                            pending.append(other)
        # A value that is only read, such as a tuple of buffers, touches each storage behind it
        # without joining them into one.
        readers = self.views_of(self.written)
        order = [view for view in self._sources if view in readers and view not in self.written]
        # Links were made in program order, except that a block's results are linked before its
        # nodes. So few values are visited twice.
        queued, pending = set(order), order[::-1]
        while pending:
            view = pending.pop()
            queued.remove(view)
            behind = NOTHING.union(*map(self.storages, self._sources[view]))
            if behind != self.storages(view):
                self._storages[view] = behind
                for later in self._views.get(view, ()):
                    if later not in queued and later not in self.written:
                        queued.add(later)
                        pending.append(later)

    def _note_lazies(self, lazies: list[Node]) -> None:
        """A lazy's reads and writes happen at whichever node first waits for it."""
        self._lazies: dict[Value, None] = {}
        self._lazily_read = self._lazily_written = NOTHING
        read = NOTHING.union(*map(self.reads, lazies))
        written = read & NOTHING.union(*map(self.writes, lazies))
        self._lazily_read, self._lazily_written = read, written
        if read:
            self._lazies = self.views_of(node.output for node in lazies if self.reads(node))

    def _may_force(self, node: Node) -> bool:
        is_waiter = node.target == nodes.WAIT or node.task is not None
        return is_waiter and any(value in self._lazies for value in node.operands)

    def storages(self, value: Value) -> frozenset[Value]:
        return self._storages.get(value, NOTHING)

    def touches_written(self, node: Node) -> bool:
        return any(map(self.storages, (*node.operands, *node.outputs)))

    def reads(self, node: Node) -> frozenset[Value]:
        """The storages from outside a node that it or its blocks may read or write."""
        if not self._storages:
            return NOTHING
        found = [self.storages(value) for value in reads_of(node)]
        if not (node.blocks or self._lazies):
            return NOTHING.union(*found)
        for inner in nodes_within(node):
            if inner.target == nodes.CONSTANT and inner is not node:
                found.append(self.storages(inner.output))
            elif self._lazies and self._may_force(inner):
                found.append(self._lazily_read)
        return NOTHING.union(*found)

    def writes(self, node: Node) -> frozenset[Value]:
        if not self._storages:
            return NOTHING
        found = [self.writes(inner) for block in node.blocks for inner in block]
        if self._lazies and node.target == nodes.LAZY:
            # So that no copy made before it stands in for what it will read later.
            found.append(self.reads(node))
        elif self._lazies and self._may_force(node):
            found.append(self._lazily_written)
        return NOTHING.union(*map(self.storages, node.written()), *found)

    def surely_written(self) -> dict[Value, None]:
        """The written values, without guessing that a task returns what it was given."""
        known = {view: s for view, s in self._sources.items() if view not in self._guessed}
        return _closure(self._targets, known) | self.containers

    def sources_of(self, values: Iterable[Value]) -> dict[Value, None]:
        """`values`, and all whose memory they may be views of."""
        return _closure(values, self._sources)

    def views_of(self, values: Iterable[Value]) -> dict[Value, None]:
        """`values`, and all that may be views of their memory."""
        return _closure(values, self._views)

    def handed_out(self) -> dict[Value, None]:
        """What others may keep and write, outputs aside: containers, futures, ordered tasks."""
        given = (value for node in self._ordered_tasks for value in node.operands)
        return self.sources_of([*self.containers, *given, *(n.output for n in self._deferred)])

    @property
    def returned_unwaited(self) -> dict[Value, None]:
        """What the outputs may hold, leaving out the futures whose values alone they hold."""
        if self._unwaited is None:
            edges = {
                view: s for view, s in self._sources.items() if view.producer.target != nodes.WAIT
            }
            self._unwaited = _closure(self._returned, edges)
        return self._unwaited

    def is_viewed(self, value: Value) -> bool:
        """Whether its memory may still be read after the last node that names it."""
        return bool(self._views.get(value)) or value in self._read_later

    def is_view(self, value: Value) -> bool:
        return value in self._sources

    def treat_alike(self, newcomer: Value, value: Value) -> None:
        """Treat `newcomer`, which a pass has put in the place of the written `value`, like it."""
        self._storages[newcomer] = self._storages[value]
        self.written[newcomer] = None
