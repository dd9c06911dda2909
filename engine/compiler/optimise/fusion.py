"""Finding the nodes that can run as one.

A *fused loop* is elementwise operators, reductions and a store, and becomes one kernel. *Fused
rows* are simple loops and products on the host, whose rows are independent and can go to different
workers. They have one result: a node joins only if all its readers have.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import Editor, is_large, operands_of, sole_result
from anabranch.engine.compiler.optimise.loops import LoopFinder, inputs_of
from anabranch.engine.compiler.optimise.norms import NORMS, axes_of
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import tensor_of
from anabranch.engine.ir.types import ScalarType
from anabranch.engine.kernels.blocks import BLOCK_BYTES
from anabranch.engine.kernels.formulas import Formula
from anabranch.engine.kernels.fused_loops import DeviceLoop, FusedLoop, repays
from anabranch.engine.kernels.fused_rows import FusedRows
from anabranch.engine.kernels.lowering import formula_of, has_halves
from anabranch.engine.kernels.numpy_rules import REDUCERS
from anabranch.engine.kernels.operators import FUSED_LOOP, FUSED_ROWS, ROW_MAP, kernel_of
from anabranch.engine.kernels.rolls import rolled
from anabranch.engine.kernels.routines import Routine
from anabranch.engine.kernels.sites import is_numpys
from anabranch.engine.ops.numpy_ops import SET_ITEM

# Of fused rows.
_MAX_MEMBERS = 48
_MAX_OPERANDS = 16
# A lone node gains only from sharing its blocks, or from a formula that saves NumPy several passes.
_LONE_SIZE = 1 << 20
_LONE_TERMS = 5
_SHORT_ROW = 64  # NumPy takes as long to begin a row as to add up one of this length.
_LITERALS = (bool, int, float, str, type(None), np.generic)


def _shape(value: Value) -> tuple[int, ...]:
    return tensor_of(value).example.shape  # type: ignore[no-any-return]


def _gather(
    editor: Editor, is_eligible: Callable[[Node], bool], fits: Callable[[Node, Node], bool]
) -> Iterator[list[Node]]:
    """Sets of nodes in program order. Only the last one's result is read outside."""
    members_of: dict[Node, list[Node]] = {}
    read: dict[Node, set[Value]] = {}  # By the root, what its set reads from outside.
    for node in reversed(list(editor.graph.block.walk())):
        if not (is_large(node) or members_of) or not _is_known(node):
            continue
        if not (editor.is_pure(node) and is_eligible(node)):
            continue
        result = node.outputs[0]
        first, *others = [members_of.get(user) for user in result.users] or [None]
        if first and all(other is first for other in others) and len(first) < _MAX_MEMBERS:
            root = first[0]
            reads = read[root] - {result} | set(node.operands)
            is_near = root.block is node.block and root.device is node.device
            if is_near and len(reads) <= _MAX_OPERANDS and fits(node, root):
                first.append(node)
                members_of[node], read[root] = first, reads
                continue
        if is_large(node) and fits(node, node):
            members_of[node], read[node] = [node], set(node.operands)
    return (members_of[root][::-1] for root in read)


def _is_known(node: Node) -> bool:
    """Whether it makes one array with axes, from arrays and numbers of known types."""
    type_ = tensor_of(node.outputs[0]) if node.outputs else None
    return bool(
        type_
        and type_.shape
        and sole_result(node)
        and all(tensor_of(value) or isinstance(value.type, ScalarType) for value in node.operands)
    )


def _fits_rows(node: Node, root: Node) -> bool:
    if _shape(node.outputs[0])[:-1] != _shape(root.outputs[0])[:-1]:
        return False
    # Windows reach across rows, so whatever makes them has to finish first.
    users = node.outputs[0].users if node is not root else ()
    return all(user.target != ROW_MAP or kernel_of(user).depth == 1 for user in users)


def _replace(editor: Editor, members: list[Node], target: str, kernel: Any) -> None:
    routine = kernel.routine
    inputs, results = list(routine.inputs), routine.results
    written = {"into": inputs.pop()} if routine.stores else {}
    with editor.before(members[-1]):
        node = editor.insert(target, [value.type for value in results], kernel, *inputs, **written)
    for result, value in zip(results, node.outputs, strict=True):
        editor.stand_in(value, result)
        result.replace_all_uses_with(value)
    for member in reversed(members):
        member.erase()
    editor.has_changed = True


def fuse_loops(editor: Editor) -> None:
    finder = LoopFinder(editor)
    for loop in finder.find():
        members, root = list(reversed(loop.members)), loop.root
        operands = inputs_of(members)
        formula = formula_of(members, operands, results=loop.results)
        assert formula is not None
        if root.device is not CPU:
            is_compound = len(members) > 1 or formula.passes >= _LONE_TERMS
            if is_compound or takes_launches(root, formula) or _is_masked(root):
                routine = Routine(members, operands, loop.results)
                _replace(editor, members, FUSED_LOOP, DeviceLoop(routine, formula))
            continue
        rolls = finder.rolls_of(loop)
        members = sorted([*members, *rolls], key=lambda node: node.order)
        if loop.must_fuse or _gains_on_host(members, formula, math.prod(loop.full)):
            routine = Routine(members, inputs_of(members), loop.results)
            sources = rolled(operands, routine.inputs, rolls) if rolls else []
            kernel = FusedLoop(editor.use_numba, routine, formula, formula.has_rows, sources)
            # A later node could take the buffer of a result that has no views, and hand that out.
            kernel.hides_results = all(
                editor.aliases.is_viewed(value) and not editor.is_exposed(value)
                for value in loop.results
            )
            _replace(editor, members, FUSED_LOOP, kernel)


def _is_masked(node: Node) -> bool:
    return node.target == SET_ITEM and node.arguments["1"] is not ...


def _gains_on_host(members: list[Node], formula: Formula, size: int) -> bool:
    root = members[-1]
    if _feeds_product(root) or any(map(_follows_product, members)):
        return True  # However small, it keeps the fused rows around it in one piece.
    is_static = all(type_.is_static for type_ in map(tensor_of, operands_of(members)) if type_)
    passes = formula.host_passes if is_numpys(root) else formula.passes
    if is_static and not repays(passes, size):
        return False
    if len(members) > 1:
        return True
    if root.target in REDUCERS:
        read = tensor_of(root.operands[0])
        if read.dtype == bool:  # NumPy stops at the first element that decides, or counts bits.
            return False
        return size >= _LONE_SIZE // 8 or read.example.shape[-1] <= _SHORT_ROW
    # An assignment is a copy, or nothing at all as the last step of `x[index] += y`.
    return passes >= _LONE_TERMS or (size >= _LONE_SIZE and root.target != SET_ITEM)


def takes_launches(node: Node, formula: Formula) -> bool:
    """Whether an ATen kernel takes several. It copies halves to float32 and back."""
    is_aten = not node.target.startswith("numpy.")
    return is_aten and formula.passes + has_halves(node) > 1


def fuse_norms(editor: Editor) -> None:
    """On a device, each norm and softmax that no fused loop has taken becomes one kernel."""
    for node in list(editor.candidates(NORMS)):
        if node.device is not CPU and _is_known(node) and (axes := axes_of(node)):
            operands = operands_of([node])
            if formula := formula_of([node], operands, has_axes=True):
                loop = DeviceLoop(Routine([node], operands), formula, axes)
                _replace(editor, [node], FUSED_LOOP, loop)


def _follows_product(node: Node) -> bool:
    return any(value.producer.target == ROW_MAP for value in node.operands)


def _feeds_product(node: Node) -> bool:
    users = (user for value in node.outputs for user in value.users)
    return any(user.target == ROW_MAP and kernel_of(user).depth == 1 for user in users)


def _may_fill_blocks(node: Node) -> bool:
    type_ = tensor_of(node.outputs[0])
    return bool(not type_.is_static or type_.example.size * type_.dtype.itemsize > BLOCK_BYTES)


def _is_huge(node: Node) -> bool:
    return bool(tensor_of(node.outputs[0]).example.size >= _LONE_SIZE)


def _keeps_rows_apart(node: Node) -> bool:
    if node.device is not CPU:
        return False
    if node.target in (FUSED_LOOP, ROW_MAP):
        return node.target == ROW_MAP or kernel_of(node).routine.is_simple
    has_keywords = node.op.parameters is None and not all(map(str.isdecimal, node.arguments))
    is_literal = (isinstance(item, _LITERALS) for item in node.attributes.values())
    return node.op.elementwise and not has_keywords and all(is_literal)


def fuse_rows(editor: Editor) -> None:
    """Without a product it is a fused loop again, one for which there is no formula."""
    for members in _gather(editor, _keeps_rows_apart, _fits_rows):
        root, operands = members[-1], operands_of(members)
        if any(node.target == ROW_MAP for node in members):
            rows = FusedRows(editor.use_numba, Routine(members, operands))
            _replace(editor, members, FUSED_ROWS, rows)
        elif (len(members) > 1 and _may_fill_blocks(root)) or (
            root.target != FUSED_LOOP and _is_huge(root)
        ):
            has_rows = any(n.target == FUSED_LOOP and kernel_of(n).has_rows for n in members)
            loop = FusedLoop(editor.use_numba, Routine(members, operands), None, has_rows)
            _replace(editor, members, FUSED_LOOP, loop)
