"""Running a program on the side until the kernels for some inputs are built and in use."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from anabranch.devices import CPU
from anabranch.devices.fence import Fence, all_arrays
from anabranch.devices.lease import Lease, origin_here
from anabranch.devices.registry import has_streams
from anabranch.engine.errors import GraphError
from anabranch.engine.kernels.numba.kernel_cache import KernelHandle, kernel_cache
from anabranch.engine.ordering.wait import Steps, until
from anabranch.engine.programs.errands import start_errand
from anabranch.engine.programs.local import LocalRunnable
from anabranch.engine.programs.replicas import Replicas
from anabranch.engine.programs.runs import ProgramRun
from anabranch.engine.programs.state import State
from anabranch.engine.runtime.run import Run
from anabranch.engine.runtime.run_counts import RunCounts
from anabranch.engine.runtime.waits import device_done
from anabranch.futures import Future
from anabranch.futures.lowlevel import GuaranteedFuture, callers_loop

# Weights are laid out at their third use, and a device graph is first replayed at its third.
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 8  # Other programs may keep the builder busy for ever.


def warm_up(replicas: Replicas, inputs: list[Any]) -> Future[None]:
    tasks = filter(None, (node.task for node in replicas.first.graph.block.walk()))
    if ordered := [task for task in tasks if task.turnstile]:
        raise GraphError(
            f"cannot warm up a graph with the ordered task {ordered[0].name!r}, since a call "
            "would change what that keeps: run the program, and put the task's state back yourself"
        )
    origin = origin_here() if replicas.uses_streams or has_streams() else None
    new_trial = partial(_Trial, replicas, inputs, origin)
    new_trial(0)  # A wrong input raises here.
    return start_errand(replicas.scheduler, partial(_rounds, replicas, new_trial))


def _rounds(replicas: Replicas, new_trial: partial[_Trial], errand: Run) -> Steps[None]:
    nodes = (node for replica in replicas.compiled for node in replica.graph.block.walk())
    is_on_host = any(node.device is CPU and not node.task for node in nodes)
    for count in range(1, _MOST_ROUNDS + 1):
        arrivals, uses = kernel_cache.arrivals, kernel_cache.uses()
        indices = replicas.runs.working() if replicas.runs else []
        # One after another, so that it takes one place under `max_in_flight`.
        for index in indices or [0]:
            trial = new_trial(index).start()
            yield from until(trial, cancels=trial)
            if errand.stopped:
                return
            trial.value()
            yield from device_done(trial.fence)
        if is_on_host:
            yield from until(_kernels_wanted_since(uses), is_sure=True)
        if count >= _LEAST_ROUNDS and kernel_cache.arrivals == arrivals:
            return


def _kernels_wanted_since(uses: Mapping[KernelHandle, int]) -> Future[None]:
    """Completes when they have come, and the weights that wait for one are laid out."""
    built: Future[None] = GuaranteedFuture()
    for handle, elements in kernel_cache.uses().items():
        if elements > uses.get(handle, 0):
            kernel_cache.request(handle)
    kernel_cache.later(lambda _: built.settle_as_signal(), None)
    return built


class _Trial(ProgramRun):
    """A run over a state of its own, which writes only to copies of its inputs."""

    _is_trial = True

    def __init__(
        self, replicas: Replicas, inputs: list[Any], origin: Fence | None, replica: int
    ) -> None:
        owner = LocalRunnable(replicas, State("program", replicas.has_state), RunCounts())
        super().__init__(owner, list(inputs), callers_loop(), None, origin)
        self._wanted, self.place.may_be_refused = replica, False

    def _choose_replica(self) -> None:
        if self._wanted in self._among:
            self._among = [self._wanted]
        super()._choose_replica()

    def _arrive(self) -> Steps[Fence | None]:
        after = yield from super()._arrive()
        signature = self._compiled.signature
        if not (signature.writes and (accepted := self._accepted)):
            return after
        written = {path[0] for path in signature.written}
        with Lease(after) as lease:
            values = [
                _copied(value) if name in written else value
                for name, value in zip(signature.types, accepted.values, strict=True)
            ]
        self._accepted = accepted._replace(values=values)
        return lease.fence


def _copied(value: Any) -> Any:
    """A device's arrays are copied on its current stream."""
    arrays = {id(array): array.copy(order="K") for array in all_arrays(value)}
    return copy.deepcopy(value, arrays)
