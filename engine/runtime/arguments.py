"""What a submission inherits from its caller: futures to wait for, and streams to follow."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.devices.fence import Fence
from anabranch.devices.foreign import foreign_in
from anabranch.devices.reach import held_by
from anabranch.devices.structure import ATOMS, Leaves
from anabranch.futures import Future

PLAIN = ATOMS | {np.ndarray}


def futures_in(arguments: object) -> Leaves:
    """The futures that `arguments` hold now. Nothing that is put in later is looked at."""
    return Leaves(arguments, Future)


def with_values(futures: Leaves) -> Any:
    """The arguments, with each of their futures, which has succeeded, replaced by its value."""
    return futures.replaced([future.value() for future in futures.found])


def arrays_of(arguments: object) -> Fence:
    """The device arrays that `arguments` hold. Their work is on their submitter's streams."""
    if foreign := foreign_in(arguments):  # Its library's streams are not among those.
        return Fence(foreign.library_work(), arrays=[*held_by(arguments), foreign])
    return Fence(arrays=held_by(arguments))
