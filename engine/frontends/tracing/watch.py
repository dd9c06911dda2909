"""Looking at a traced function's frames while it runs, for what its stand-ins are not told."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from anabranch.engine.frontends.tracing import bytecode
from anabranch.engine.frontends.tracing.flow import Site
from anabranch.engine.frontends.tracing.identity import check_test
from anabranch.engine.frontends.tracing.refusals import USE_A_TASK, refusal
from anabranch.engine.frontends.tracing.state import Change, Draws, Position, State, is_users
from anabranch.engine.frontends.tracing.tracers import Traced
from anabranch.engine.ir.errors import GraphError
from anabranch.engine.ir.recording import SourceLine, users_line

CLOCK = "the clock was read"
DRAW = "random numbers were drawn"

_TIMERS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CLOCKS = {name + unit for name in _TIMERS for unit in ("", "_ns")}
_CLOCKS |= {"localtime", "gmtime", "strftime", "ctime", "asctime"}
_DATES = {"now", "utcnow", "today"}
_SOURCE_NAMES = _CLOCKS | _DATES | {"seed", "urandom", "getrandom"}
# What NumPy raises for some values or sizes, and not for others.
DATA_ERRORS = (
    np.linalg.LinAlgError,
    IndexError,
    FloatingPointError,
    ZeroDivisionError,
    OverflowError,
    RuntimeWarning,
)


class Watch:
    def __init__(self, state: State) -> None:
        self.state = state
        self.callers: dict[CodeType, set[Site | None]] = {}
        self.sources: dict[Site, str] = {}  # Where clocks and the system's entropy were read.
        self.type_reads: set[Site] = set()
        self.block_changes: list[Change] = []
        self.task_changes: list[Change] = []
        self.draws: list[Change] = []
        self.refused: GraphError | None = None
        self._states = [state]  # Those that the globals of running code are added to.
        self._root: FrameType | None = None
        self._in_task = False
        self._unwatched: FrameType | None = None
        self._filters = list(warnings.filters)
        self._calls: list[tuple[Any, SourceLine | None, GraphError | None]] = []
        self._entered: dict[int, int] = {}  # For each context manager, the calls before it.
        self._results: dict[FrameType, dict[int, Any]] = {}
        self._tracers: dict[FrameType, Any] = {}

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._root = sys._getframe()
        outer: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            return fn(*args, **kwargs)
        finally:
            sys.setprofile(outer if callable(outer) else None)
            if hasattr(outer, "enable"):  # That of cProfile, which is no function.
                outer.enable()
            self._root = None
            self._note_draws()
            if self.refused is not None:
                raise self.refused

    def pause(self) -> bool:
        """For work that runs nothing of the user's: watching is slow. False if it was not on."""
        is_on = bool(sys.getprofile() == self._on_event)
        if is_on:
            sys.setprofile(None)
        return is_on

    def resume(self) -> None:
        sys.setprofile(self._on_event)

    # Errors

    def before_call(self, errors: tuple[type[BaseException], ...] | None) -> None:
        """Check the surroundings of a traced call. In a run it may raise `errors`: None is any."""
        is_strict = warnings.filters != self._filters and warnings.filters[0][0] == "error"
        if is_strict or not {"ignore", "warn"}.issuperset(np.geterr().values()):
            raise refusal(
                "np.errstate and the filters of warnings are not recorded, so no run would make "
                f"this check. Set them around the call of the program. Or: {USE_A_TASK}"
            )
        self._may_raise(errors, None)

    def note_refusal(self, error: GraphError) -> None:
        """NumPy may catch it and try another way. The user's code may not."""
        if self._unwatched is None:
            self._may_raise((GraphError,), error)

    def _may_raise(self, errors: Any, refused: GraphError | None) -> None:
        call = (errors, users_line(), refused)
        if self._entered:
            self._calls.append(call)
        for frame in self._users_frames(sys._getframe()):
            if frame.f_code.co_exceptiontable:
                self._check_caught(list(bytecode.caught_by(frame)), call)

    def _check_caught(self, caught: Any, call: Any) -> None:
        errors, line, refused = call
        if errors is None:
            errors = [Exception, *(kind for kind in caught if issubclass(kind, Exception))]
        if self.refused is None and any(issubclass(error, tuple(caught)) for error in errors):
            problem = (
                "a handler around this call would catch its error, and no run could take that "
                "handler. Move the whole `try` or `with` into ab.task(...), or use ab.cond(...)"
            )
            self.refused = refused or refusal(problem, line, is_noted=False)

    def _on_exit(self, frame: FrameType, manager: Any) -> None:
        calls = self._calls[self._entered.pop(id(manager), len(self._calls)) :]
        if isinstance(manager, contextlib.suppress):
            caught = list(vars(manager)["_exceptions"])
        elif frame.f_globals is vars(contextlib):
            inner = getattr(getattr(manager, "gen", None), "gi_frame", None)
            caught = list(bytecode.caught_by(inner)) if inner and _is_users(inner) else []
        else:
            swallows = _is_users(frame) and bytecode.may_return_true(frame.f_code)
            caught = [BaseException] if swallows else []
        for call in calls if caught else ():
            self._check_caught(caught, call)

    # State

    @contextlib.contextmanager
    def _changes_in(self, roots: Any, changes: list[Change]) -> Iterator[None]:
        state = State()
        state.add(roots)
        for root in roots:  # An async task runs on another thread, whose frames are not seen.
            if inspect.iscoroutinefunction(root) and hasattr(root, "__code__"):
                state.add_globals(root.__code__, root.__globals__)
        self._states.append(state)
        try:
            yield
        finally:
            self._states.pop()
            changes += state.changes()

    def block(self, *functions: Any) -> contextlib.AbstractContextManager[None]:
        """For tracing code that a run may repeat or skip."""
        return self._changes_in(functions, self.block_changes)

    @contextlib.contextmanager
    def tasks(self, ordered: list[Any]) -> Iterator[None]:
        """For running tasks on examples. Unlike the traced function, they may draw at random."""
        self._note_draws()
        outer, self._states, self._in_task = self._states, [], True
        was_on = not ordered and self.pause()
        try:
            if ordered:
                with self._changes_in(ordered, self.task_changes):
                    yield
            else:
                yield
        finally:
            if was_on:
                self.resume()
            self._states, self._in_task = outer, False
            for place in self._generators():
                place.before = place.read()
        for change in self.task_changes if ordered else ():
            if type(change.place) is Position:
                raise refusal(
                    f"an ordered task advanced {change} for the example, which cannot be undone. "
                    "Give the task an example of its result, with ab.task(..., returns=...)"
                )

    def _generators(self) -> list[Draws]:
        return [place for place in self.state.places if type(place) is Draws]

    def _note_draws(self) -> None:
        self.draws += self.state.changes(self._generators())

    # Events

    def _users_frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while self._root and frame is not None and frame is not self._root:
            if _is_users(frame):
                yield frame
            frame = frame.f_back

    def _site(self, frame: FrameType | None) -> Site | None:
        caller = next(self._users_frames(frame), None)
        return caller and Site(caller.f_code, caller.f_lasti)

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._unwatched is not None:
            if frame is self._unwatched and event == "return":
                self._unwatched = None
        elif event == "call":
            module = frame.f_globals.get("__name__")
            if is_users(module):
                self._on_call(frame)
            elif module in ("logging", "importlib._bootstrap", "_frozen_importlib"):
                self._unwatched = frame
            if frame.f_code.co_name in ("__enter__", "__exit__") and not self._in_task:
                self._on_with(frame)
        elif event == "c_call":
            if arg.__name__ in _SOURCE_NAMES and not self._in_task:
                self._on_source(frame, arg)
        elif event == "return" and self._results:
            self._on_return(frame, arg)

    def _on_with(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_argcount and frame.f_back and _is_users(frame.f_back):
            manager = frame.f_locals[code.co_varnames[0]]
            if code.co_name == "__enter__":
                self._entered[id(manager)] = len(self._calls)
            else:
                self._on_exit(frame, manager)

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        for state in self._states:
            state.add_globals(code, frame.f_globals)
        if self._in_task or not code.co_flags & inspect.CO_OPTIMIZED:
            return
        self.callers.setdefault(code, set()).add(self._site(frame.f_back))
        if bytecode.tests_in(code):
            self._follow(frame)

    def _follow(self, frame: FrameType) -> None:
        """Stop before each of the frame's instructions. A debugger goes on getting its events."""
        tests, results = bytecode.tests_in(frame.f_code), self._results.setdefault(frame, {})
        outer = self._tracers[frame] = sys.gettrace()
        is_debugged = inspect.isroutine(outer)
        theirs = frame.f_trace if is_debugged else None

        def step(frame: FrameType, event: str, arg: Any) -> Any:
            if event != "opcode":
                if theirs:
                    theirs(frame, event, arg)
            elif (index := tests.get(frame.f_lasti)) is not None:
                try:
                    if check_test(frame, index, results):
                        self.type_reads.add(Site(frame.f_code, frame.f_lasti))
                except GraphError as error:  # Raised from here, it would end the watching.
                    self.refused = self.refused or error
            return step

        # Only this order brings the events in both Python 3.12 and 3.13.
        frame.f_trace_opcodes = True
        sys.settrace(outer if is_debugged else lambda *event: None)
        frame.f_trace = step

    def _on_return(self, frame: FrameType, value: Any) -> None:
        if frame in self._results:
            del self._results[frame]
            frame.f_trace = None
            sys.settrace(self._tracers.pop(frame))
        if (caller := frame.f_back) in self._results and caller is not None:
            results, index = self._results[caller], bytecode.index_at(caller.f_code, caller.f_lasti)
            # Any other value is let go, since it may be an array that must die on its line.
            results[index] = value if issubclass(type(value), Traced) else bytecode.UNKNOWN

    def _on_source(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        what = None
        if name in _DATES:
            what = CLOCK if isinstance(owner, type) and issubclass(owner, datetime.date) else None
        elif name in _CLOCKS:
            what = CLOCK if owner is time else None
        elif name == "seed":
            is_unseeded = frame.f_globals is vars(random) and frame.f_locals.get("a", 0) is None
            what = DRAW if is_unseeded else None
        else:
            what = DRAW
        is_ours = str(frame.f_globals.get("__name__")).startswith("anabranch.")
        if what and not is_ours and (site := self._site(frame)):
            self.sources[site] = what


def _is_users(frame: FrameType) -> bool:
    return is_users(frame.f_globals.get("__name__"))
