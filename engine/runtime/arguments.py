"""What a submission inherits from its caller: futures to wait for, and streams to follow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from anabranch.devices import CPU, Device
from anabranch.devices.fence import Fence, capture, device_arrays, join
from anabranch.devices.stream import current_lane
from anabranch.devices.structure import ATOMS, Leaves
from anabranch.futures import Future

PLAIN = ATOMS | {np.ndarray}


def futures_in(arguments: object) -> Leaves:
    """The futures that `arguments` hold now. Nothing that is put in later is looked at."""
    return Leaves(arguments, Future)


def with_values(futures: Leaves) -> Any:
    """The arguments, with each of their futures, which has succeeded, replaced by its value."""
    return futures.replaced([future.value() for future in futures.found])


def callers_work(arguments: object, task_devices: Iterable[Device]) -> Fence | None:
    """The work on this thread's current streams that a submission must follow.

    That is the streams of its arrays, and those of its tasks' devices, because a task may read
    arrays that it has captured.
    """
    fence = capture(device_arrays(arguments))
    covered = fence.devices() if fence else []
    lanes = [current_lane(d) for d in task_devices if d is not CPU and d not in covered]
    events = [event for lane in lanes if (event := lane.unfinished_work())]
    return join([fence, Fence(events)]) if events else fence
