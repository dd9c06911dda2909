"""Telling half precision's rounding from a slight mixing of rows.

Beside a single run, a batch is rounded differently, by several percent. Beside another batch of the
same shape it is not, so there a row's answer must stay the same whatever the other rows hold.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anabranch.devices.fence import merge_fences
from anabranch.devices.pytorch import in_modes
from anabranch.engine.ordering.wait import Steps
from anabranch.engine.runtime.waits import download
from anabranch.engine.serving.batch_inputs import ROWS, Rows, concatenate, on_its_device
from anabranch.engine.serving.batch_outputs import output_label
from anabranch.engine.serving.batch_requests import Queued, streams_after
from anabranch.engine.serving.batch_trees import flatten, foreign_to_host, is_output_array, rebuild
from anabranch.futures import Future
from anabranch.futures.lowlevel import SUCCEEDED


def probe(
    request: Queued, rows: Rows, run: Callable[[Rows], Steps[Future[Any] | None]]
) -> Steps[None]:
    """End the joining if the first or the last of `rows` gets another answer among its copies."""
    checks, everyone = request.runner.checks, range(rows.sizes[ROWS])

    def answer(picks: Sequence[int]) -> Steps[Any]:
        ended = None if request.done() else (yield from run(_picked(request, rows, picks)))
        if ended is None or ended.settle_state != SUCCEEDED:
            return None
        return (yield from download(ended.settled_value, ended.fence))

    def difference(one: Any, other: Any, row: int) -> Any:
        return checks.difference([_row(one, row)], [_row(other, row)], is_strict=True)

    in_company = yield from answer(everyone)
    for row in everyone[0], everyone[-1]:
        copies = [row] * len(everyone)
        by_itself = yield from answer(copies)
        if in_company is None or by_itself is None:
            return
        if (path := difference(in_company, by_itself, row)) is None:
            continue
        # A faster kernel may have arrived in between, or the device may not repeat its sums.
        for earlier, picks in (by_itself, copies), (in_company, everyone):
            if difference(earlier, (yield from answer(picks)), row) is not None:
                return
        checks.stop_joining(f"{output_label(path)} of a row changed with the other rows")
        return


def _picked(request: Queued, rows: Rows, picks: Sequence[int]) -> Rows:
    """New arrays, since a function may write its input. The request's runs come after the copy."""
    joined, after = {}, request.after
    with streams_after(after, rows.joined) as streams, in_modes(request.modes):
        for path, array in rows.joined.items():
            with on_its_device(array):
                joined[path] = concatenate([array[row : row + 1] for row in picks])
    request.note_reading(streams.fence)
    request.after = merge_fences([after, streams.fence and streams.fence.order_only()])
    return rows._replace(values=rebuild(rows.values, joined), joined=joined)


def _row(answer: Any, row: int) -> Any:
    leaves = flatten(answer)[0].items()
    return rebuild(
        answer, {p: foreign_to_host(a)[row : row + 1] for p, a in leaves if is_output_array(a)}
    )
