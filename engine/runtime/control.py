"""Control flow, carried out by the scheduler: a block's strands run like any others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.engine.ir.operators import as_result
from anabranch.engine.ordering.wait import Steps
from anabranch.engine.runtime.frames import Frame, StrandRun
from anabranch.engine.runtime.plan import Plan
from anabranch.engine.runtime.waits import device_done

# Each trip that the device has yet to make holds its values.
MAX_TRIPS_AHEAD = 16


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
