"""Control flow, carried out by the scheduler: a block's strands run like any others."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from anabranch.engine.compiler.codegen import Call
from anabranch.engine.compiler.dependencies import nodes_within, turnstiles_of
from anabranch.engine.ir import Node, nodes
from anabranch.engine.ir.nodes import CALL, FORK, WAIT, free_values
from anabranch.engine.ops.evaluation import as_result
from anabranch.engine.runtime import forks
from anabranch.engine.runtime.frames import Frame, StrandRun
from anabranch.engine.runtime.waits import Steps, device_done

if TYPE_CHECKING:
    from anabranch.engine.compiler.planner import Plan, Planner

# Each trip that the device has yet to make holds its values.
MAX_TRIPS_AHEAD = 16


def call_for(node: Node, args: list[Any], planner: Planner) -> Call | None:
    """How to carry out a control-flow node, or None for any other."""
    if node.target == WAIT:
        return Call(forks.wait, args, in_steps=True)
    if not node.blocks:
        return None
    captured = list(dict.fromkeys(value for block in node.blocks for value in free_values(block)))
    plans = [planner.plan(block, captured) for block in node.blocks]
    if node.target == nodes.IF:
        return Call(partial(run_if, plans), [*args, *captured], in_steps=True)
    if node.target == nodes.LOOP:
        steps = partial(run_loop, plans[0], len(node.outputs))
    elif node.target == CALL:
        steps = partial(run_call, plans[0])
    else:
        begin = forks.fork if node.target == FORK else forks.defer
        steps = partial(begin, _branch_of(node, plans[0], planner))
    return Call(steps, [*args, *captured], in_steps=True)


def _branch_of(node: Node, plan: Plan, planner: Planner) -> forks.ForkPlan:
    aliases, turnstiles = planner._aliases, list(dict.fromkeys(turnstiles_of(node)))
    return forks.ForkPlan(
        plan,
        dict(planner.streams),  # Enough for its block, which has just been planned.
        turnstiles,
        is_random=any(inner.op.random for inner in nodes_within(node)),
        conflicts=bool(turnstiles or aliases.reads(node) or planner.footprint),
        may_be_returned=node.output in aliases.returned_unwaited,
        writes=bool(aliases.writes(node)),
        notes_reads=any(v.producer.target in (FORK, nodes.LAZY) for v in aliases.returned_unwaited),
    )


def run_block(strand_run: StrandRun, plan: Plan, inputs: Sequence[Any]) -> Steps[list[Any]]:
    frame = Frame(plan, inputs, strand_run)
    yield frame
    return frame.results()


def run_call(plan: Plan, strand_run: StrandRun, *operands: Any) -> Steps[Any]:
    return as_result((yield from run_block(strand_run, plan, operands)))


def run_if(
    plans: Sequence[Plan], strand_run: StrandRun, condition: Any, *captured: Any
) -> Steps[Any]:
    return as_result((yield from run_block(strand_run, plans[0 if condition else 1], captured)))


def run_loop(
    body: Plan, carried_count: int, strand_run: StrandRun, limit: Any, go_on: Any, *operands: Any
) -> Steps[Any]:
    carried, captured = list(operands[:carried_count]), operands[carried_count:]
    del operands
    trip = 0
    ahead = strand_run.run.trips_ahead
    while go_on and trip < limit:
        go_on, *carried = yield from run_block(strand_run, body, [trip, *carried, *captured])
        trip += 1
        if not trip % MAX_TRIPS_AHEAD:  # A wrong value might keep the loop going for ever.
            strand_run.send_checks()
        if (fence := strand_run.fence) is not None and fence.events:
            ahead.append(fence)
            if len(ahead) >= MAX_TRIPS_AHEAD:
                yield from device_done(ahead.popleft())
    return as_result(carried)
