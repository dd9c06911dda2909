"""What all the fast paths under one `ab.jit` function share.

Rewritten code holds them as constants, where the collector cannot see them. So neither they nor
this may hold that code, or the user's function.
"""

from __future__ import annotations

from time import perf_counter
from typing import Any

from anabranch.devices import Device
from anabranch.devices.threads import after_fork
from anabranch.engine.engine import Engine
from anabranch.engine.ir import Graph
from anabranch.engine.kernels.operators import request_kernels

# Rewriting and planning may take so many seconds, and then this share of the time that passes.
# Idle time earns no more than the last.
_FREE_SECONDS, _SHARE, _MOST_SAVED = 0.03, 0.3, 0.3
# Starting the workers and the kernels' loader takes about half of this. A first call that is
# shorter leaves it until it has ended.
_START_AFTER_SECONDS = 0.6

_shared: dict[None, Engine] = {}
after_fork(_shared.clear)


class Context:
    def __init__(self, engine: Engine | None, device: Device | None) -> None:
        self._engine = engine
        self.device = device
        self.changes = 0  # It goes up when a fast path has learnt what calls for new code.
        self.worthy_runs = 0  # Of regions whose arrays were large enough to be deferred.
        self.spent = self._forgone = 0.0
        self.sleepers: set[Any] = set()  # Worthy paths and sites, for the next call to wake.
        self._first_use: float | None = None
        self._has_started = False
        self.unrequested: list[Graph] = []  # Compiled graphs whose kernels are to be asked for.

    @property
    def engine(self) -> Engine:
        # Of two that are made at once, the other is dropped before it has started a thread.
        return self._engine or _shared.get(None) or _shared.setdefault(None, Engine())

    def may_spend(self, seconds: float = 0.0) -> bool:
        """Whether there is time for more preparation. A device's work cannot be left undone."""
        now = perf_counter()
        self._first_use = self._first_use or now
        left = _FREE_SECONDS + _SHARE * (now - self._first_use) - self.spent
        self._forgone = max(self._forgone, left - _MOST_SAVED)
        needed = min(seconds - _FREE_SECONDS, _MOST_SAVED / 2)
        if self.device or left - self._forgone > max(needed, 0):
            return True
        self.changes += 1  # So that the next call probes again.
        return False

    def may_start(self) -> bool:
        """Whether programs may run by now."""
        if self.unrequested and (
            self._has_started or perf_counter() >= (self._first_use or 0) + _START_AFTER_SECONDS
        ):
            self.start()
        return self._has_started

    def start(self) -> None:
        self._has_started = True
        waiting, self.unrequested = self.unrequested, []
        for graph in waiting:
            request_kernels(graph)
