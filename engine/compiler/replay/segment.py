"""The kernel of a replay node: it learns which of its steps can be captured, and replays those."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from anabranch.devices import Device
from anabranch.devices.backend import Array
from anabranch.devices.device import backend_of
from anabranch.devices.structure import Opaque
from anabranch.devices.threads import guarded, log
from anabranch.engine.compiler.replay.device_graphs import (
    DeviceGraph,
    GraphCache,
    Refused,
    Undescribable,
    describe,
    is_weight,
)
from anabranch.engine.compiler.replay.steps import Step, StepList, inputs_of, with_views
from anabranch.engine.ir import Value
from anabranch.engine.ir.verify import where
from anabranch.engine.ops.calls import Call


class ReplaySegment(Opaque):
    """Pure steps on one device, cut into pieces round those that have refused to be captured.

    Only trying tells: whether a kernel waits, uploads or calls cuBLAS is nowhere declared.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[Value],
        device: Device,
        cache: GraphCache,
    ) -> None:
        self.inputs = inputs_of(steps)
        self.device, self.cache = device, cache
        self._steps, self._outputs = steps, outputs
        self._refused: set[Step] = set()
        self._pieces: dict[tuple[object, ...], _Piece] = {}
        self._lock = guarded(threading.Lock())
        self.run = self._arrange()

    def refuse(self, culprit: Step) -> None:
        """Run it plainly from now on, and its operator's other steps, to save a try for each."""
        with self._lock:
            self._refused.update(s for s in self._steps if _target(s) == _target(culprit))
            self.run = self._arrange()

    def _arrange(self) -> Callable[..., Any]:
        refused = self._refused
        views = {v: s for s in self._steps if s.is_view and s not in refused for v in s.outputs}
        others = (step for step in self._steps if not step.is_view or step in refused)
        groups = [
            (key, list(group)) for key, group in itertools.groupby(others, refused.__contains__)
        ]
        wanted = set(self._outputs)
        known, self._pieces = self._pieces, {}
        calls: list[Step] = []
        for is_refused, members in reversed(groups):
            steps = with_views(members, views)
            inputs = inputs_of(steps)
            outputs = [value for step in members for value in step.outputs if value in wanted]
            wanted.update(inputs)
            routine = StepList(steps, inputs, outputs)
            function: Callable[..., Any] = routine
            if not is_refused:  # One that is as it was keeps its device graphs.
                identity = (*steps, *outputs)
                piece = known.get(identity) or _Piece(self, routine)
                function = self._pieces[identity] = piece
            calls.append(Step(Call(function, list(inputs)), outputs))
        if len(calls) == 1 and (inputs, outputs) == (self.inputs, self._outputs):
            return function
        return StepList(calls[::-1], self.inputs, self._outputs)

    def __repr__(self) -> str:
        return f"<segment of {len(self._steps)} nodes>"


def _target(step: Step) -> str:
    assert step.node is not None
    return step.node.target


class _Piece:
    """Steps that run plainly until the same inputs have come twice, and as one graph after that."""

    def __init__(self, segment: ReplaySegment, routine: StepList) -> None:
        self._segment, self._routine = segment, routine
        self._backend = backend_of(segment.device)
        self._varying = [n for n, value in enumerate(routine.inputs) if not is_weight(value)]

    def __call__(self, *args: Any) -> Any:
        backend, cache = self._backend, self._segment.cache
        arrays: list[Array] = []
        try:
            key = (self, *[describe(args[n], backend.array_type, arrays) for n in self._varying])
        except Undescribable:
            key = None
        stream = backend.current_backend_stream(self._segment.device)
        if graph := cache.ready.get((key, stream)):
            return graph.replay(arrays)
        # First, so that kernels are compiled, and whatever fails afterwards is the capture's doing.
        result = self._routine(*args)
        if key is not None:
            try:
                cache.offer(key, stream, partial(DeviceGraph, self._routine, args, stream))
            except Refused as refusal:
                _explain("%s cannot be captured: %s", refusal.step, refusal.__cause__)
                self._segment.refuse(refusal.step)
            except Exception as error:
                _explain("the segment up to %s is not replayed: %s", self._routine.steps[-1], error)
        return result


def _explain(message: str, step: Step, reason: object) -> None:
    assert step.node is not None
    log.debug(message, where(step.node), str(reason))
