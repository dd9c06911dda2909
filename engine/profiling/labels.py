"""How a profile names nodes, strands and submitted functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from anabranch.engine.ir import Node, Task
from anabranch.engine.ir.nodes import TRANSFER
from anabranch.engine.kernels.operators import name_of
from anabranch.engine.profiling.records import Label
from anabranch.engine.profiling.wording import short_name
from anabranch.futures import Future


def node_label(node: Node) -> Label:
    device, task = str(node.device or "cpu"), node.task
    is_transfer = node.target == TRANSFER
    return Label(
        f"transfer to {device}" if is_transfer else str(task.name) if task else name_of(node),
        "transfer" if is_transfer else "node",
        device,
        node.outputs[0].name if node.outputs else "",
        node.scope,
        str(node.origin or ""),
        _turnstile_of(task),
    )


def strand_name(labels: Sequence[Label]) -> str:
    """By its first and last nodes."""
    ends = [labels[0], labels[-1]] if len(labels) > 1 else labels
    return " .. ".join(map(short_name, ends))


def job_label(fn: Any) -> Label:
    task = fn if isinstance(fn, Task) else None
    fn = task.fn if task else fn
    while isinstance(fn, partial):
        fn = fn.func
    if isinstance(link := getattr(fn, "__self__", None), Future):  # `then` with an executor.
        fn = link.running_function() or fn
    code = getattr(fn, "__code__", None)
    return Label(
        str(getattr(fn, "__name__", type(fn).__name__)),
        "job",
        str(task.device or "") if task else "",
        origin=f"{code.co_filename}:{code.co_firstlineno}" if code else "",
        turnstile=_turnstile_of(task),
    )


def _turnstile_of(task: Task | None) -> int:
    return id(task.turnstile) if task and task.turnstile else 0
