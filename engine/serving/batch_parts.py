"""Answering a request that is too large for one batch in parts.

That is right only if rows are independent. Unless the graph proves it, early requests run a second
time: in parts that straddle the first cuts, or whole, if the program may go by the number of rows.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from anabranch.devices import device_of, to_device
from anabranch.devices.fence import Fence, merge_fences
from anabranch.devices.pytorch import in_modes
from anabranch.engine.compiler.task_paths import Instructions
from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.ordering.wait import Steps, until
from anabranch.engine.runtime.waits import download
from anabranch.engine.serving.batch_inputs import ROWS, Rows, concatenate, on_its_device
from anabranch.engine.serving.batch_outputs import output_label
from anabranch.engine.serving.batch_probes import probe
from anabranch.engine.serving.batch_requests import Part, Request, streams_after
from anabranch.engine.serving.batch_runs import extremes_in
from anabranch.engine.serving.batch_trees import flatten, is_joinable, is_output_array, rebuild
from anabranch.futures.lowlevel import SUCCEEDED, priorities_in_use


class _Answer(NamedTuple):
    value: Any
    fence: Fence | None


def answer_in_parts(request: Request, rows: Rows) -> Steps[bool]:
    """Returns False if it has to run whole after all, which also shows it its own error."""
    runner, total = request.runner, rows.sizes[ROWS]
    count = math.ceil(total / runner.most_rows)
    cuts = [total * index // count for index in range(count + 1)]
    executed: Instructions = set()
    parts = yield from _run(request, rows, cuts, executed)
    if request.done():
        return True
    settle = None
    with contextlib.suppress(Exception):  # Outputs that cannot be compared are no error of its own.
        if answer := _joined(request, parts):
            settle = yield from _checked(request, rows, cuts, answer, executed.copy())
    if parts[-1].has_failed() and not all(s.allows(total) for s in runner.joiner.batch_symbols):
        settle = partial(request.settle_as, parts[-1])  # Whole, it would only be too large.
    if settle is None:
        return False
    exclusively(partial(runner.withdraw, request))  # Before its caller can send the next.
    request.finish(settle())
    return True


def _run(
    request: Request, rows: Rows, cuts: Sequence[int], executed: Instructions | None
) -> Steps[list[Part]]:
    """The parts in order, up to the first that did not succeed.

    Few are queued at a time, so that other requests get their turns in between.
    """
    ended: list[Part] = []
    spans, ahead = itertools.pairwise(cuts), request.runner.replicas + 1
    try:
        while not request.done():
            for start, end in itertools.islice(spans, ahead - len(request.parts)):
                request.parts.append(part := Part(request, _cut(rows, start, end), executed))
                if request.done():  # Read second: a cancel settles it, and then reads its parts.
                    return ended
                exclusively(partial(request.runner.queue.add_part, part))
                if priorities_in_use:
                    part.pass_priority_on()
            if not request.parts:
                break
            yield from until(request.parts[0])
            ended.append(request.parts[0])
            if ended[-1].settle_state != SUCCEEDED:
                break
            request.note_reading(ended[-1].fence)
            del request.parts[0]
    finally:
        for part in reversed(request.parts):
            if not part.cancel() and part.settle_state:
                part.exception()  # It has been seen to, and is not to be logged as unread.
                request.note_reading(part.all_work())
        request.parts = []
    return ended


def _cut(rows: Rows, start: int, end: int) -> Rows:
    joined = {path: array[start:end] for path, array in rows.joined.items()}
    sizes = rows.sizes | {ROWS: end - start}
    return rows._replace(values=rebuild(rows.values, joined), joined=joined, sizes=sizes)


def _joined(request: Request, parts: list[Part]) -> _Answer | None:
    """None unless they have all succeeded, with outputs that fit together."""
    if not parts or parts[-1].settle_state != SUCCEEDED:
        return None
    values = [part.settled_value for part in parts]
    outputs = [
        {path: leaf for path, leaf in flatten(value)[0].items() if is_output_array(leaf)}
        for value in values
    ]
    kinds = {tuple((p, a.dtype, a.shape[1:]) for p, a in arrays.items()) for arrays in outputs}
    if len(kinds) > 1 or not all(map(is_joinable, outputs[0].values())):
        return None
    whole = {}
    after = merge_fences(part.fence for part in parts)
    with streams_after(after, values) as streams, in_modes(request.modes):
        for path, first in outputs[0].items():
            with on_its_device(first):
                pieces = [arrays[path] for arrays in outputs]
                if device := device_of(first):  # Replicas have answered on several.
                    pieces = [to_device(piece, device) for piece in pieces]
                whole[path] = concatenate(pieces)
    return _Answer(rebuild(values[0], whole), streams.fence)


def _checked(
    request: Request, rows: Rows, cuts: list[int], answer: _Answer, executed: Instructions
) -> Steps[Callable[[], bool] | None]:
    """The call that settles it, or None if it has yet to run whole."""
    checks, needs_whole = request.runner.checks, request.runner.needs_whole
    settle = partial(request.settle_value, *answer)
    if checks.trusts([rows]) or not checks.joins:
        return settle if checks.joins else None
    extremes = yield from extremes_in(rows, request.after, request)
    is_due = checks.is_split_due(rows, needs_whole) or checks.is_unusual(extremes, executed)
    if not (is_due or checks.sample(len(cuts))):
        return settle
    middles = [] if needs_whole else [(a + b) // 2 for a, b in itertools.pairwise(cuts)]
    again = yield from _run(request, rows, sorted({0, *middles, cuts[-1]}), None)
    if other := _joined(request, again):
        both = [answer.value], [other.value]
        ours, theirs = yield from download(both, merge_fences([answer.fence, other.fence]))
        if (path := checks.difference(ours, theirs)) is not None:
            output = output_label(path)
            checks.stop_joining(f"{output} of a request changed with where it was split")
        elif checks.difference(ours, theirs, is_strict=True) is not None:
            yield from probe(request, _cut(rows, 0, max(cuts[1], 2)), partial(_run_one, request))
        if checks.joins and checks.note_split(rows, ours[0]):
            checks.note_usual(extremes, executed)
    if needs_whole and again and not request.done():  # It has just run whole: not a third time.
        return partial(request.settle_as, again[0])
    return settle if other and checks.joins else None


def _run_one(request: Request, rows: Rows) -> Steps[Part | None]:
    return next(iter((yield from _run(request, rows, [0, rows.sizes[ROWS]], None))), None)
