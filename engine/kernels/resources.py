"""What the tuned kernels of one program share: workers, buffers and the choice to compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from anabranch.engine.kernels.buffers import Buffers, pool
from anabranch.engine.kernels.numba.call_lists import Job

T = TypeVar("T")

_MAX_COPIED_BYTES = 1 << 30


class Team(Protocol):
    """The workers that can help the calling one with a node."""

    def hands(self) -> int:
        """How many threads would share work now, the caller included."""

    def share(self, task: Callable[[T], object], parts: Sequence[T], hands: int) -> None:
        """Call `task` on each part, on up to `hands` threads, and return when all have ended."""

    def perform(self, job: Job, given: Sequence[int], buffers: Buffers) -> None:
        """Run a job whose script is ready, and return when all its parts have ended."""

    def blas_kernels(self) -> set[str | None]:
        """The processors that the loaded BLAS libraries have chosen their code for."""

    def is_warm(self) -> bool:
        """Whether work has been shared so lately that BLAS had better not wake its own threads."""

    def alone(self) -> AbstractContextManager[None]:
        """For calls of BLAS that are not shared. They get its threads unless the team is warm."""


class Resources:
    def __init__(self, team: Team, jit: bool) -> None:
        self.team = team
        self.jit = jit
        self.buffers = pool
        self._copies: list[int] = []

    def may_copy(self, size: int) -> bool:
        """Weights that are laid out anew take memory beside the originals."""
        if sum(self._copies) + size > _MAX_COPIED_BYTES:
            return False
        self._copies.append(size)
        return True
