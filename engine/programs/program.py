"""A compiled graph, as its user holds it."""

from __future__ import annotations

import gc
import weakref
from typing import Any

from anabranch.devices.cpu import host_work
from anabranch.devices.registry import own_streams
from anabranch.devices.threads import INTERRUPTS, spawn_or_call
from anabranch.engine.compiler.compiling import Compiled
from anabranch.engine.ordering.access import Access
from anabranch.engine.programs.local import LocalRunnable
from anabranch.engine.programs.replicas import Replicas
from anabranch.engine.programs.runnable import block_on
from anabranch.engine.programs.runs import ProgramRun
from anabranch.engine.programs.sessions import Session
from anabranch.engine.programs.state import State
from anabranch.engine.programs.warming import warm_up
from anabranch.engine.runtime.arguments import PLAIN
from anabranch.engine.runtime.inline import run_inline
from anabranch.engine.runtime.run_counts import RunCounts
from anabranch.futures import Future
from anabranch.futures.lowlevel import FAILED, SUCCEEDED, callers_loop, running_loop

# A blocking call that is this short runs on its caller's thread, and saves two hand-offs.
_INLINE_SECONDS = 2e-3


class Program(LocalRunnable):
    """A graph that `Engine.compile` has made ready. Safe to call from many threads and loops.

    Inputs go by position or by name. They may be futures, host arrays, device arrays or DLPack
    tensors, and are borrowed until the run has ended. Its `statistics`, and its `close`, cover
    its sessions too.
    """

    def __init__(self, replicas: Replicas, weight_bytes: int) -> None:
        super().__init__(replicas, State("program", replicas.has_state), RunCounts())
        self._weight_bytes = weight_bytes
        self._finished = self.counts.ended[SUCCEEDED]
        self._sessions: dict[weakref.ref[Session], None] = {}
        self._plans = list(map(weakref.ref, dict.fromkeys(replicas.compiled)))
        first = replicas.first
        if replicas.runs and (replicas.has_state or first.turnstiles):
            self.refusal = (
                f"a graph with state runs on replicas only through sessions, and this one "
                f"{replicas.interface.state[0]}: call program.session(), and run that"
            )
        strands = first.plan.strands
        self._may_run_inline = (
            not (
                first.streams or replicas.needs_admission or replicas.run_limiter or self.turnstiles
            )
            and not any(strand.suspends for strand in strands)
            and not any(node.op.random for strand in strands for node in strand.nodes)
        )
        self._fixed_seconds = sum(strand.fixed_seconds for strand in strands)
        self._varying_seconds = sum(strand.varying_seconds for strand in strands)

    @property
    def compiled(self) -> Compiled:
        """Of its first replica."""
        return (self._contents or self.contents())[0].first

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run, and block until the outputs are ready. Ctrl-C stops the run.

        If the graph writes an input, this raises only once no node can write it any more.
        """
        replicas = (self._contents or self.contents())[0]
        if replicas.scheduler.closing:
            replicas.scheduler.require_open()
        signature = replicas.first.signature
        inputs = signature.bind(args, kwargs)
        accepted = None
        is_plain = self._may_run_inline and PLAIN.issuperset(map(type, inputs))
        if is_plain and running_loop() is None and not (own_streams and host_work()):
            access = Access(inputs, signature.written_in(inputs))
            try:
                if access.start():
                    accepted = signature.accept(inputs)
                    seconds = self._fixed_seconds + self._varying_seconds * accepted.scale
                    if seconds < _INLINE_SECONDS:
                        plan, observer = replicas.first.plan, replicas.scheduler.observer
                        try:
                            result = run_inline(plan, accepted.with_widened(), observer)
                        except BaseException:
                            next(self.counts.ended[FAILED])
                            raise
                        next(self._finished)
                        return result
            finally:
                try:
                    access.end()
                except INTERRUPTS:  # Or later runs would wait for it for ever.
                    access.end()
                    raise
        # This frame keeps nothing of it, so that the inputs that were converted can go early.
        held = [ProgramRun(self, inputs, callers_loop(), accepted, blocks=True)]
        del inputs, accepted, replicas
        return block_on(held.pop())

    def session(self, *, share_tasks: bool = False) -> Session:
        """This program's calls over a private copy of its initial state, made at the first run.

        What an `ordered` task keeps cannot be copied. So if the graph uses such a task's result,
        only one session may call it, unless the others are made with `share_tasks=True`.
        """
        return Session(self, self._sessions, share_tasks)

    def warm_up(self, /, *args: Any, **kwargs: Any) -> Future[None]:
        """Return a future that completes when the kernels for such inputs are built and in use.

        It runs the graph a few times on each replica, and so calls its tasks. The state, the
        seeds and the arguments stay as they were.
        """
        replicas = self.contents()[0]
        return self.note_warm_up(warm_up(replicas, replicas.first.signature.bind(args, kwargs)))

    def _open_sessions(self) -> list[Session]:
        return [session for entry in list(self._sessions) if (session := entry())]

    def bytes_held(self) -> int:
        states = super().bytes_held() + sum(map(Session.bytes_held, self._open_sessions()))
        return self._weight_bytes + states

    def let_go(self) -> None:
        super().let_go()
        self._weight_bytes = 0
        for session in self._open_sessions():
            session.let_go()

    def after_closing(self) -> None:
        """A graph is full of cycles, and holds the weights. A device may yet be reading those."""
        plans, self._plans = self._plans, []
        if plans:
            gc.collect()
        for compiled in filter(None, [plan() for plan in plans]):
            weakref.finalize(compiled, spawn_or_call, gc.collect).atexit = False

    def __repr__(self) -> str:
        if (contents := self._contents) is None:
            return "<Program, closed>"
        first, count = contents[0].first, len(contents[0].compiled)
        copies = f", on {count} replicas" * (count > 1)
        return f"<Program of {first.graph!r} in {len(first.plan.strands)} strands{copies}>"
