"""Telling a profile that a task has blocked on a future, so that this does not count as work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from anabranch.engine.inspection.records import current
from anabranch.engine.runtime.workers import Workers


class ObservedWorkers(Workers):
    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        track = current.track
        with contextlib.nullcontext() if track is None else track.blocked(), super().standing_in():
            yield
