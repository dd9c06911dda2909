"""The futures among a submission's arguments."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.devices.structure import ATOMS, Leaves
from anabranch.futures import Future

PLAIN = ATOMS | {np.ndarray}


def futures_in(arguments: object) -> Leaves:
    """The futures that `arguments` hold now. Nothing that is put in later is looked at."""
    futures = Leaves(arguments, Future)
    for future in futures.found:  # Its failure goes to this work, which may be slow to listen.
        future.is_heeded = True
    return futures


def with_values(futures: Leaves) -> Any:
    """The arguments, with each of their futures, which has succeeded, replaced by its value."""
    return futures.replaced([future.value() for future in futures.found])
