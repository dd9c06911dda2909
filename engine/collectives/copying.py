"""The collectives that only copy: `scatter`, `broadcast` and `all_gather`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from anabranch.devices import Device, DeviceLike, device_of, faults
from anabranch.devices.backend import Array
from anabranch.devices.device import backend_of
from anabranch.devices.fence import Fence
from anabranch.engine.collectives.collective import Collective, along, integer, joined, listed
from anabranch.engine.collectives.steps import Body, Piece, Step
from anabranch.engine.ordering.access import has_writers
from anabranch.futures import Future


def scatter(x: Any, devices: Iterable[DeviceLike], axis: int = 0) -> list[Future[Any]]:
    """Cut `x` as `np.array_split` does, and return a future of each part, on its device.

    `x` is an array or a future of one. An array may be changed as soon as the call returns, and
    a future's value once any result has come.
    """
    targets, axis = _targets(devices, "scatter"), integer(axis, "axis")
    collective = Collective("scatter")

    def cut(array: Array) -> list[Array]:
        cut_axis = collective.axis_of(array, axis)
        size, longer = divmod(array.shape[cut_axis], len(targets))
        starts = [n * size + min(n, longer) for n in range(len(targets) + 1)]
        return [array[along(cut_axis, *bounds)] for bounds in itertools.pairwise(starts)]

    return _distribute(collective, x, targets, cut)


def broadcast(x: Any, devices: Iterable[DeviceLike]) -> list[Future[Any]]:
    """Return a future of a copy of `x` for each device. `x` is taken as by `scatter`."""
    targets = _targets(devices, "broadcast")
    return _distribute(Collective("broadcast"), x, targets, lambda array: [array])


def _targets(devices: Iterable[DeviceLike], name: str) -> list[Device]:
    targets = [Device(device) for device in listed(devices, "devices", name)]
    for target in targets:
        backend_of(target)  # An absent one is refused before anything is queued.
    return targets


def _distribute(
    collective: Collective, x: Any, targets: list[Device], cut: Callable[[Array], list[Array]]
) -> list[Future[Any]]:
    """`cut` gives an array for each target, or one for all."""

    def copy(array: Array, is_in_call: bool) -> list[Array]:
        # All its uploads are staged within the call, unless a writer may start between two.
        if is_in_call and not (device_of(array) or has_writers()):
            return cut(array)
        return [part.copy(order="C") for part in cut(array)]

    def deliver(index: int, step: Step) -> Body[Array]:
        target = targets[index]
        faults.raise_if_failed(target)
        faults.watch(target, step)
        yield [taken]
        parts = taken.value()
        return (yield from step.fetch(Piece(parts[index % len(parts)], taken.fence), target))

    reads: list[Fence] = []
    taken = collective.take(x, "the input", copy, reads)
    return collective.results(deliver, [reads] * len(targets))


def all_gather(parts: Iterable[Any], axis: int = 0) -> list[Future[Any]]:
    """Return a future of `np.concatenate(parts, axis)` for each part, on that part's device.

    Parts are arrays or futures of them. An array may be changed as soon as the call returns, and
    a future's value once the result in its position has come.
    """
    parts, axis = listed(parts, "parts", "all_gather"), integer(axis, "axis")
    collective = Collective("all_gather")
    reads: list[Fence] = []
    taken = collective.take_all(parts, reads)

    def check(step: Step) -> Body[None]:
        yield taken
        collective.require_alike(dict(enumerate(part.value() for part in taken)), axis)

    def join(index: int, step: Step) -> Body[Array]:
        yield [checked]
        pieces = [Piece.of(part) for part in taken]
        device, join_axis = pieces[index].device, collective.axis_of(pieces[index].array, axis)
        return (yield from step.combine(pieces, device, partial(joined, device, join_axis)))

    checked = collective.step(check, reads)  # One step, so that all results share one error.
    return collective.results(join, [reads] * len(parts))
