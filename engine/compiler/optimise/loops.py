"""Finding the nodes that can run as one fused loop.

The search goes backwards. A loop takes the place of its last member, its *root*, so a node can
join only if no other reader needs it before that, and nothing that it reads is written meanwhile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import Editor, is_large, operands_of, sole_result
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import tensor_of
from anabranch.engine.ir.types import ScalarType
from anabranch.engine.kernels.formulas import Formula
from anabranch.engine.kernels.geometry import Shape
from anabranch.engine.kernels.lowering import formula_of, has_rule
from anabranch.engine.kernels.numba.nests import MAX_ROW
from anabranch.engine.kernels.numpy_rules import REDUCERS
from anabranch.engine.kernels.operators import ROW_MAP
from anabranch.engine.kernels.rolls import MAX_BOXES, ROLL, count_boxes, shifts_of
from anabranch.engine.kernels.sites import is_numpys, rank_of, subject_of, target_of
from anabranch.engine.kernels.totals import totals_of
from anabranch.engine.ops.numpy_ops import GET_ITEM, SET_ITEM
from anabranch.engine.passes.aliases import has_effects

# Compilers take more than linear time, and a CUDA kernel's arguments must fit in 4 KB.
_MAX_MEMBERS = 128
_MAX_OPERANDS = 48
_MAX_RESULTS = 8


def _shape(value: Value) -> Shape:
    return tensor_of(value).example.shape  # type: ignore[no-any-return]


def inputs_of(members: Sequence[Node]) -> list[Value]:
    """What they read from outside, with the target of a store last."""
    target = target_of(members[-1])
    others = [value for value in operands_of(members) if value is not target]
    return others if target is None else [*others, target]


class Loop:
    """A loop while it grows. Shapes are those of the examples, and each run checks its own."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.members: dict[Node, None] = {}  # The latest first.
        self.results: list[Value] = []
        self.full = _shape(subject_of(root))
        self.row: tuple[int, ...] = ()
        self.has_rows = True  # Members may go on from a reduction, which is along the last axis.
        self.picks = False  # Some members have only the elements that a mask picks.
        self.reads: dict[Value, bool] = {}  # With whether the reader lacks the reduced axis.
        self.must_fuse = False  # A member comes before the root of a loop whose result it reads.

    def add(self, node: Node, formula: Formula | None, is_result: bool) -> bool:
        """`formula` is the node's own, or None if it makes the elements that a mask picks."""
        own = _shape(subject_of(node)) if formula else self.full
        full, row, has_rows, reads = self.full, self.row, self.has_rows, dict(self.reads)
        readers = [user for value in node.outputs for user in value.users if user in self.members]
        if formula is None and row:
            return False
        if formula and formula.row:
            if self.row not in ((), formula.row) or self.picks:
                return False
            row, read = formula.row, _shape(node.operands[0])
            if is_numpys(node):
                has_rows = row == (-1,) and len(read) > 1 and read[-1] <= MAX_ROW
            # PyTorch's loops keep the full shape, with which they can join fused rows.
            is_first = read != full and not self.row and own == full and is_numpys(node)
            if is_first and (has_rows or not self.members):
                full = read
                reads = dict.fromkeys(reads, len(own) < len(read))
            if read != full:
                return False
            stores = target_of(self.root) is not None
            if not has_rows and (readers or stores or not totals_of(formula)):
                return False
        elif own != full:
            is_column = own == (*full[:-1], 1) and (row or not is_result)
            if not (has_rows and (is_column or (row and own == full[:-1]))):
                return False
        is_short = len(own) < len(full)
        if formula and any(self._reads_short(reader, full) != is_short for reader in readers):
            return False
        for value in node.outputs:
            reads.pop(value, None)
        reads_short = is_short and not (formula and formula.row)
        for value in node.operands:
            if reads.setdefault(value, reads_short) != reads_short and rank_of(value):
                return False
        if len(reads) > _MAX_OPERANDS or len(self.members) >= _MAX_MEMBERS:
            return False
        if is_result and len(self.results) >= _MAX_RESULTS:
            return False
        self.full, self.row, self.has_rows, self.reads = full, row, has_rows, reads
        self.members[node] = None
        self.picks |= formula is None
        self.results[:0] = node.outputs[:is_result]
        return True

    def _reads_short(self, reader: Node, full: Shape) -> bool:
        is_beside = reader.target not in REDUCERS and bool(self.row or full != self.full)
        return is_beside and rank_of(subject_of(reader)) < len(full)


class LoopFinder:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._nodes = list(editor.graph.block.walk())
        self._places = {node: place for place, node in enumerate(self._nodes)}
        # Fused rows take only loops with one result, and gain more than a second result would.
        self._has_products = any(node.target == ROW_MAP for node in self._nodes)
        self._loop_of: dict[Node, Loop] = {}
        self._formulas: dict[Node, Formula | None] = {}
        self._deadlines: dict[Node, float] = {}  # The place of the next write to what each reads.
        aliases, next_write = editor.aliases, dict[Value, int]()
        for node in reversed(self._nodes) if aliases.written else ():
            writes = [next_write[s] for s in aliases.reads(node) if s in next_write]
            self._deadlines[node] = min(writes, default=math.inf)
            next_write |= dict.fromkeys(aliases.writes(node), self._places[node])

    def find(self) -> Iterator[Loop]:
        for node in reversed(self._nodes):
            if node in self._loop_of or not (self._loop_of or self._has_products or is_large(node)):
                continue
            if not (has_rule(node.target) and _is_known(node)) or node.target == GET_ITEM:
                continue
            if target_of(node) is not None:
                self._begin_with_store(node)
            elif not has_effects(node) and (formula := formula_of([node], operands_of([node]))):
                self._formulas[node] = formula
                if not self._join(node) and (is_large(node) or self._has_products):
                    self._adopt(self._loop_of_all([node]))
        loops = dict.fromkeys(self._loop_of.values())
        for loop in loops:
            for user in (user for value in loop.results for user in value.users):
                other = self._loop_of.get(user, loop)
                if other is not loop and self._places[user] < self._places[loop.root]:
                    other.must_fuse = True
        return iter(loops)

    def rolls_of(self, loop: Loop) -> list[Node]:
        """The calls of `np.roll` that only the loop reads. Its kernel can read their operands."""
        root, found = loop.root, dict[Node, None]()
        if loop.row or loop.picks or root.device is not CPU or not self._editor.use_numba:
            return []
        pending = [value.producer for value in inputs_of(list(reversed(loop.members)))]
        while pending:
            node = pending.pop()
            if node in found or node.target != ROLL or node.outputs[0] is target_of(root):
                continue
            is_near = node.block is root.block and node.device is CPU
            if not is_near or self._deadlines.get(node, math.inf) < self._places[root]:
                continue
            if shifts_of(node) and all(u in loop.members or u in found for u in node.output.users):
                found[node] = None
                pending.append(node.operands[0].producer)
        fits = count_boxes(found) <= MAX_BOXES
        return sorted(found, key=self._places.__getitem__) if fits else []

    def _adopt(self, loop: Loop | None) -> bool:
        if loop:
            self._loop_of |= dict.fromkeys(loop.members, loop)
        return loop is not None

    def _begin_with_store(self, store: Node) -> None:
        picked = self._picked_for(store)
        if picked is None or not is_large(store) or any(v.use_set for v in store.outputs):
            return
        members = [*picked, store]
        if formula := formula_of(members, inputs_of(members)):
            self._formulas |= {store: formula} | dict.fromkeys(picked)
            self._adopt(self._loop_of_all(members))

    def _picked_for(self, store: Node) -> list[Node] | None:
        """For `x[mask] = f(y[mask])`, the nodes of the right side. None if it has another form."""
        mask = store.arguments.get("1") if store.target == SET_ITEM else None
        if not isinstance(mask, Value):
            return []
        picked: set[Node] = set()
        pending = [store.arguments["2"]]
        while pending:
            if not rank_of(value := pending.pop()) or (node := value.producer) in picked:
                continue
            is_elementwise = has_rule(node.target) and node.target not in REDUCERS
            if not (is_elementwise and _is_known(node)) or has_effects(node):
                return None
            if node.target != GET_ITEM:
                pending += node.operands
            elif node.arguments["1"] is not mask:
                return None
            picked.add(node)
        users = {user for node in picked for user in node.outputs[0].users}
        whole = [
            store.arguments["0"],
            *(v for n in picked if n.target == GET_ITEM for v in n.operands),
        ]
        is_closed = users <= {*picked, store} and picked.isdisjoint(v.producer for v in whole)
        return sorted(picked, key=self._places.__getitem__) if is_closed else None

    def _join(self, node: Node) -> bool:
        """To the loops of its readers as one, if they can be, or else to the first of them."""
        found = {self._loop_of[user] for user in node.outputs[0].users if user in self._loop_of}
        loops = sorted(found, key=lambda loop: self._places[loop.root])
        if len(loops) > 1 and self._may_have_results(node):
            members = [node, *(member for loop in loops for member in loop.members)]
            if len(members) <= _MAX_MEMBERS and self._adopt(self._loop_of_all(members)):
                return True
        if not loops or not self._add(loops[0], node):
            return False
        self._loop_of[node] = loops[0]
        return True

    def _loop_of_all(self, members: list[Node]) -> Loop | None:
        members = sorted(members, key=self._places.__getitem__, reverse=True)
        loop = Loop(members[0])
        return loop if all(self._add(loop, node) for node in members) else None

    def _add(self, loop: Loop, node: Node) -> bool:
        root, is_store = loop.root, target_of(node) is not None
        if node is root:
            return loop.add(node, self._formulas[node], not is_store)
        place = self._places[root]
        if is_store or root.block is not node.block or root.device is not node.device:
            return False
        if self._deadlines.get(node, math.inf) < place or node.outputs[0] is target_of(root):
            return False
        outside = [user for user in node.outputs[0].users if user not in loop.members]
        if outside and not (self._may_have_results(node) and is_numpys(root)):
            return False
        if any(self._place_of(user, root) <= place for user in outside):
            return False
        return loop.add(node, self._formulas[node], bool(outside))

    def _may_have_results(self, node: Node) -> bool:
        return is_numpys(node) and not self._has_products

    def _place_of(self, user: Node, root: Node) -> float:
        if loop := self._loop_of.get(user):
            return self._places[loop.root]
        if user is root.block.output_node:
            return math.inf
        return self._places[user if user in self._places else user.block.owner]  # type: ignore[index]


def _is_known(node: Node) -> bool:
    """Whether it makes or writes one array, from arrays and numbers of known types."""
    is_store = target_of(node) is not None
    if not (is_store or (node.outputs and sole_result(node))) or not tensor_of(subject_of(node)):
        return False
    if not (rank_of(subject_of(node)) or (node.target in REDUCERS and node.operands)):
        return False
    return all(tensor_of(value) or isinstance(value.type, ScalarType) for value in node.operands)
