"""Which values may share memory, and which nodes therefore conflict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from anabranch.engine.ir import Graph, Node, Value
from anabranch.engine.ir.nodes import CONSTANT, LOOP, reads_of

NOTHING: frozenset[Value] = frozenset()


def has_effects(node: Node) -> bool:
    """Whether running `node` matters even if nothing reads its outputs."""
    if node.blocks:
        return any(has_effects(inner) for block in node.blocks for inner in block)
    op = node.op
    return bool((node.task and not node.task.pure) or op.check or op.random or node._written())


def _closure(start: Iterable[Value], edges: dict[Value, list[Value]]) -> dict[Value, None]:
    reached = dict.fromkeys(start)
    pending = list(reached)
    while pending:
        for value in edges.get(pending.pop(), ()):
            if value not in reached:
                reached[value] = None
                pending.append(value)
    return reached


class Aliases:
    """A snapshot of a graph's aliasing. It errs towards sharing.

    Memory that some node writes is a *storage*, named by one of its values. Memory that nobody
    writes needs no ordering, so a graph without writes costs only one walk.
    """

    def __init__(self, graph: Graph) -> None:
        self._sources: dict[Value, list[Value]] = {}
        self._views: dict[Value, list[Value]] = defaultdict(list)
        self._guessed: set[Value] = set()  # Outputs of tasks that tracing has not seen run.
        self._targets: list[Value] = []
        self._constants: dict[str, list[Value]] = defaultdict(list)
        for node in graph.block.walk():
            self._note(node)
        self._storages: dict[Value, frozenset[Value]] = {}
        self.written = _closure(self._targets, self._sources)
        self._link_written_constants()
        self._find_storages()

    def _note(self, node: Node) -> None:
        self._targets += node._written()
        if viewed := [value for value in node._viewed() if value.type.may_hold_arrays()]:
            for output in node.outputs:
                self._link(output, viewed)
            if node.task and node._views is None:
                self._guessed.update(node.outputs)
        if node.target == CONSTANT:
            self._constants[node.attributes["name"]].append(node.output)
        elif node.target == LOOP:
            (body,) = node.blocks
            initial = node.op.arrange(node.arguments)[0][2:]
            carried = zip(initial, body.inputs[1:], body.outputs[1:], node.outputs, strict=True)
            for first, inside, following, final in carried:
                self._link(inside, [following, *([first] if isinstance(first, Value) else [])])
                self._link(final, [inside])
        else:
            for block in node.blocks:
                for output, result in zip(node.outputs, block.outputs, strict=True):
                    self._link(output, [result])

    def _link(self, view: Value, sources: list[Value]) -> None:
        self._sources.setdefault(view, []).extend(sources)
        for source in sources:
            self._views[source].append(view)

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
        pending = list(self.written)
        while pending:
            value = pending.pop()
            for view in self._views.get(value, ()):
                if view not in self.written and view not in self._storages:
                    self._storages[view] = NOTHING
                    pending.append(view)
        self._spread()

    def _spread(self) -> None:
        # Links were made in program order, so one sweep settles all but loops.
        changed = True
        while changed:
            changed = False
            for view, sources in self._sources.items():
                if view in self._storages and view not in self.written:
                    behind = NOTHING.union(*map(self.storages, sources))
                    changed |= behind != self._storages[view]
                    self._storages[view] = behind

    def storages(self, value: Value) -> frozenset[Value]:
        return self._storages.get(value, NOTHING)

    def reads(self, node: Node) -> frozenset[Value]:
        """The storages that a node or its blocks may read or write."""
        if not self._storages:
            return NOTHING
        return NOTHING.union(*map(self.storages, reads_of(node)))

    def writes(self, node: Node) -> frozenset[Value]:
        if not self._storages:
            return NOTHING
        nested = (self.writes(inner) for block in node.blocks for inner in block)
        return NOTHING.union(*map(self.storages, node._written()), *nested)

    def surely_written(self) -> dict[Value, None]:
        """The written values, without guessing that a task returns what it was given."""
        known = {view: s for view, s in self._sources.items() if view not in self._guessed}
        return _closure(self._targets, known)

    def sources_of(self, values: Iterable[Value]) -> dict[Value, None]:
        """`values`, and all whose memory they may be views of."""
        return _closure(values, self._sources)

    def views_of(self, values: Iterable[Value]) -> dict[Value, None]:
        """`values`, and all that may be views of their memory."""
        return _closure(values, self._views)

    def is_viewed(self, value: Value) -> bool:
        return bool(self._views.get(value))

    def is_view(self, value: Value) -> bool:
        return value in self._sources

    def stand_in(self, newcomer: Value, value: Value) -> None:
        """Treat `newcomer`, which a pass has put in the place of the written `value`, like it."""
        self._storages[newcomer] = self._storages[value]
        self.written[newcomer] = None
