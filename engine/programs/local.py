"""What programs and their sessions have in common: calls over one state, and closing."""

from __future__ import annotations

from typing import Any

from anabranch.devices.fence import Fence
from anabranch.engine.errors import EngineClosed
from anabranch.engine.programs.interface import Interface
from anabranch.engine.programs.replicas import Replicas
from anabranch.engine.programs.runnable import Resettable
from anabranch.engine.programs.runs import ProgramRun
from anabranch.engine.programs.state import State
from anabranch.engine.runtime.run_counts import RunCounts
from anabranch.futures import Future
from anabranch.futures.lowlevel import Loop, callers_loop


class LocalRunnable(Resettable):
    """`seed_words` set its random draws apart from those of others with the same `replicas`."""

    refusal: str | None = None  # Why it takes no runs, though it is open.

    def __init__(
        self, replicas: Replicas, state: State, counts: RunCounts, seed_words: tuple[int, ...] = ()
    ) -> None:
        super().__init__([*replicas.turnstiles, *filter(None, [state.turnstile])], counts)
        self._contents: tuple[Replicas, State] | None = replicas, state  # Until it is closed.
        self._kind = state.owner
        self.seed_words = seed_words

    def contents(self) -> tuple[Replicas, State]:
        """Raises unless it may take a run."""
        if (contents := self._contents) is None:
            raise EngineClosed(f"the {self._kind} is closed")
        if contents[0].scheduler.closing:
            contents[0].scheduler.require_open()
        return contents

    def interface(self) -> Interface:
        return (self._contents or self.contents())[0].interface

    def new_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ProgramRun:
        inputs = (self._contents or self.contents())[0].first.signature.bind(args, kwargs)
        return ProgramRun(self, inputs, callers_loop())

    def submit_bound(
        self, inputs: list[Any], loop: Loop | None, origin: Fence | None
    ) -> Future[Any]:
        return ProgramRun(self, inputs, loop, None, origin).start()

    def bytes_held(self) -> int:
        return contents[1].nbytes if (contents := self._contents) else 0

    def let_go(self) -> None:
        self._contents = None
