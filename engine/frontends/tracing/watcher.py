"""Looking at a traced function's frames while it runs, for what its proxies are not told."""

from __future__ import annotations

import contextlib
import datetime
import functools
import gc
import inspect
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from anabranch.engine.errors import GraphError
from anabranch.engine.frontends.tracing import bytecode, interception, numpy_calls, proxies, scratch
from anabranch.engine.frontends.tracing.dataflow import Site, is_dataclass_init
from anabranch.engine.frontends.tracing.failures import ON_REQUEST, Errors
from anabranch.engine.frontends.tracing.identity import check_test
from anabranch.engine.frontends.tracing.keyword_order import KeywordOrder
from anabranch.engine.frontends.tracing.locations import Change, is_users
from anabranch.engine.frontends.tracing.owners import Owners
from anabranch.engine.frontends.tracing.proxies import Traced
from anabranch.engine.frontends.tracing.refusals import USE_A_TASK, refusal
from anabranch.engine.frontends.tracing.state import CLOCKS, ReachableState
from anabranch.engine.frontends.tracing.task_state import TaskState
from anabranch.engine.ir import Task
from anabranch.engine.ir.recording import SourceLine, package_of, users_line
from anabranch.engine.ir.warning_filters import IGNORE_ALL, Conditional, Filters

CLOCK = "the clock was read"
DRAW = "random numbers were drawn"

_DATES = {"now", "utcnow", "today"}
_SOURCE_NAMES = CLOCKS | _DATES | {"times", "seed", "urandom", "getrandom", "random", "getrandbits"}
_SOURCE_NAMES |= {"print", "input"}
# Their built-in functions only compute. The standard library's others may reach out of Python.
_WITHOUT_IO = """abc array binascii bisect builtins cmath collections contextvars datetime decimal
functools heapq itertools json math operator pickle random re sre statistics string struct sys time
typing unicodedata weakref""".split()  # noqa: SIM905
_UNSET = dict.fromkeys(("divide", "over", "under", "invalid"), "call")
# The modules that each traced call passes through. Nothing in them is of interest.
_RECORDING = {id(vars(m)) for m in (proxies, numpy_calls, interception, scratch, np.lib.mixins)}
_RECORDING.add(id(globals()))
_CATCH_ALL = {Exception, BaseException}
_THREADS = ("threading", "concurrent", "multiprocessing", "asyncio")
_UNWATCHED = ("logging", "importlib._bootstrap", "_frozen_importlib")


def _ignore(problem: str, flags: int) -> None:
    """The examples may be placeholders, so a division by zero in them means nothing.

    A handler is used in place of "ignore", so that the function's own "ignore" shows.
    """


class FrameWatcher:
    def __init__(self, state: ReachableState, undoes_blocks: bool = False) -> None:
        self.state = state
        self.callers: dict[CodeType, set[Site | None]] = {}
        self.owners = Owners()
        self.sources: dict[Site, str] = {}  # Where clocks and the system's entropy were read.
        self.io_sites: set[Site] = set()  # Where files, threads and the like were used.
        self.has_logged = False
        self.handed_over_at: SourceLine | None = None
        self.type_reads: set[Site] = set()
        self.warning_logs: set[Site] = set()  # Where the warnings of traced calls were recorded.
        self.task_had_effects = False  # Whether the latest task that was watched logged or did I/O.
        self.block_changes: list[Change] = []
        self.task_state = TaskState()
        self.draws: list[Change] = []
        self.draw_sites: dict[int, set[Site]] = {}  # By the id of one of Python's generators.
        self.errstate: Any = None  # What the function has set around the latest traced call.
        self.refused: GraphError | None = None
        self.keywords: KeywordOrder | None = None
        self._undoes_blocks = undoes_blocks
        self._states = [state]  # Those that the names in running code are added to.
        self._hook = self._on_event
        self._root: FrameType | None = None
        self._in_task = False
        self._unwatched: FrameType | None = None
        self._filter_list = warnings.filters  # `catch_warnings` puts a copy in its place.
        self._filters = {id(entry): entry for entry in warnings.filters}
        self._recording_warnings: dict[int, Site] = {}  # By the id of the context manager.
        self._caller_asks_for_errors = "raise" in np.geterr().values()
        self._calls: list[tuple[Any, SourceLine | None, GraphError | None]] = []
        self._entered: dict[int, int] = {}  # For each context manager, the calls before it.
        self._results: dict[FrameType, dict[int, Any]] = {}
        self._tracers: dict[FrameType, Any] = {}

    def run(self, call: Callable[[], None]) -> None:
        self._root = sys._getframe()
        outer: Any = sys.getprofile()
        try:
            with np.errstate(all="call", call=_ignore):
                sys.setprofile(self._hook)
                call()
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
        is_on = sys.getprofile() is self._hook
        if is_on:
            sys.setprofile(None)
        return is_on

    def resume(self) -> None:
        sys.setprofile(self._hook)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self.pause()
        try:
            yield
        finally:
            if was_on:
                self.resume()

    # Errors

    def before_call(self, errors: Errors | None) -> None:
        """Check the surroundings of a traced call. In a run it may raise `errors`: None is any."""
        filters = self._added_filters()
        is_strict = any(action == "error" for action, _, _ in filters)
        modes: Any = np.geterr()
        self.errstate = None
        if modes != _UNSET or np.geterrcall() is not _ignore:
            if np.geterrcall() is _ignore:
                modes = {kind: mode for kind, mode in modes.items() if mode != "call"}
            self.errstate = modes
            is_strict = is_strict or not {"ignore", "warn"}.issuperset(modes.values())
        if is_strict:
            raise refusal(
                "np.errstate or a filter of warnings makes a check here, and no run would make it. "
                f"Set that around the call of the program. Or: {USE_A_TASK}"
            )
        if logs := [site for key, site in self._recording_warnings.items() if key in self._entered]:
            self.warning_logs.update(logs)
            filters = IGNORE_ALL
        if filters:
            self.errstate = (self.errstate or {}) | {"warnings": filters}
        self._may_raise(errors, None)

    def _added_filters(self) -> Filters:
        added: list[tuple[str, str, str]] = []
        for entry in warnings.filters:
            action, message, category = entry[:3]
            if type(category) is not Conditional:
                is_lasting = warnings.filters is self._filter_list  # Then runs find it there too.
                if id(entry) in self._filters or (is_lasting and action != "error"):
                    break
                kinds: Any = category if type(category) is tuple else [category]
                added += [(action, getattr(message, "pattern", ""), k.__name__) for k in kinds]
                if category is Warning and not message:  # It leaves nothing to those after it.
                    break
        return tuple(added)

    def note_refusal(self, error: GraphError) -> None:
        """NumPy's C code may catch it and try another way. No Python code may."""
        if self._unwatched is None:
            self._may_raise((GraphError,), error)

    def refuse(self, error: GraphError) -> None:
        self.refused = self.refused or error

    def note_type_read(self, frame: FrameType) -> None:
        """The class or the text of a proxy may be logged, but is not that of the value."""
        if self._root and _is_users(frame):
            self.type_reads.add(Site.of(frame))

    def _may_raise(self, errors: Any, refused: GraphError | None) -> None:
        if self._entered:
            self._calls.append((errors, users_line(), refused))
        for frame in self.frames(sys._getframe(2)):
            if frame.f_code.co_exceptiontable and (
                _is_users(frame) or (refused and package_of(frame) == "numpy")
            ):
                self._check_caught(list(bytecode.caught_by(frame)), (errors, users_line(), refused))

    def _check_caught(self, caught: Any, call: Any) -> None:
        errors, line, refused = call
        if errors is None:
            errors = [Exception, *(kind for kind in caught if issubclass(kind, Exception))]
        elif not refused and (self._caller_asks_for_errors or not {*caught} <= _CATCH_ALL):
            errors = (*errors, *ON_REQUEST)
        if self.refused is None and any(issubclass(error, tuple(caught)) for error in errors):
            problem = (
                "a handler around this call would catch its error, and no run could take that "
                "handler. Move the whole `try` or `with` into ab.task(...), or use ab.cond(...)"
            )
            self.refused = refused or refusal(problem, line, is_noted=False)

    def _on_exit(self, frame: FrameType, manager: Any) -> None:
        calls = self._calls[self._entered.pop(id(manager), len(self._calls)) :]
        self._recording_warnings.pop(id(manager), None)
        if isinstance(manager, contextlib.suppress):
            caught = list(vars(manager)["_exceptions"])
        elif frame.f_globals is vars(contextlib):
            inner = getattr(getattr(manager, "gen", None), "gi_frame", None)
            caught = list(bytecode.caught_by(inner)) if inner and _is_users(inner) else []
        else:
            swallows = _is_users(frame) and bytecode.may_return_true(bytecode.code_of(frame))
            caught = [BaseException] if swallows else []
        for call in calls if caught else ():
            self._check_caught(caught, call)

    # State

    @contextlib.contextmanager
    def block(self, *roots: Any) -> Iterator[None]:
        """For tracing code that a run may repeat or skip."""
        with self.paused():
            state = ReachableState()
            if self.state.has_named("seed"):  # Otherwise such a draw is refused wherever it is.
                state.add_generators()
            state.add(roots)
            self._states.append(state)
            self.resume()  # Even if it was off: a lazy is traced by the call that it is given to.
            try:
                yield
            finally:
                self.pause()
                self._states.pop()
                changes = state.changes()
                self.block_changes += changes
                for change in changes if self._undoes_blocks else ():
                    change.undo()

    @contextlib.contextmanager
    def tasks(
        self, tasks: Sequence[Task], given: Sequence[Any], note_effects: bool
    ) -> Iterator[ReachableState]:
        """For running tasks on examples. Unlike the traced function, they may draw at random."""
        with self.paused():
            self._note_draws()
            outer, self._in_task = self._states, True
            try:
                with self.task_state.observe(tasks, given) as state:
                    # An ordered task may keep state in a library.
                    self._states = [state] if any(task.turnstile for task in tasks) else []
                    self.task_had_effects = False
                    if self._states or note_effects:
                        self.resume()
                    try:
                        yield state
                    finally:
                        self.pause()
            finally:
                self._states, self._in_task = outer, False
                for location in self.state.generators:
                    location.before = location.read()

    def has_met(self, item: Any) -> bool:
        """Whether it is older than the call, or than a block that is being traced."""
        return any(state.has_met(item) for state in self._states)

    def _note_draws(self) -> None:
        self.draws += self.state.changes(self.state.generators)

    # Events

    def frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while self._root and frame is not None and frame is not self._root:
            yield frame
            frame = frame.f_back

    def _site(self, frame: FrameType | None) -> Site | None:
        for caller in self.frames(frame):
            if _is_users(caller) and not is_dataclass_init(caller.f_code):
                return Site.of(caller)
        return None

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "c_return" or id(frame.f_globals) in _RECORDING:
            if self._results and event == "return":
                self._on_return(frame, arg)
        elif self._unwatched is not None:
            if frame is self._unwatched and event == "return":
                self._unwatched = None
        elif event == "c_call":
            owner = arg.__self__
            home = owner.__name__ if type(owner) is ModuleType else type(owner).__module__
            if self._in_task:
                self.task_had_effects |= _is_an_effect(frame, arg.__name__, home)
            elif arg.__name__ in _SOURCE_NAMES or _may_do_io(home):
                self._on_built_in(frame, arg, home)
        elif event == "call":
            if self.keywords:
                self.keywords.on_call(frame)
            module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
            if gc.callbacks and _is_the_collectors(frame):
                self._unwatched = frame
            elif is_users(module):
                self._on_call(frame)
            elif module in _UNWATCHED:
                self._unwatched = frame
                self.has_logged |= module == "logging" and not self._in_task
                self.task_had_effects |= module == "logging"
            elif name == "__init__" and module in ("warnings", "_py_warnings"):
                if frame.f_locals.get("record") and (site := self._site(frame)):
                    self._recording_warnings[id(frame.f_locals["self"])] = site
            elif name == "submit" or _runs_threads(module):
                self._on_hand_over(frame)
            if name in ("__enter__", "__exit__") and not self._in_task:
                self._on_with(frame)
        elif event == "return" and not self._in_task:
            if is_users(frame.f_globals.get("__name__")):
                self.owners.note(frame)
            if self._results:
                self._on_return(frame, arg)

    def _note(self, sites: set[Site], frame: FrameType) -> None:
        if not self._in_task and (site := self._site(frame)):
            sites.add(site)

    def _on_with(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        # An ExitStack, or a manager that is used as a decorator, is entered by contextlib.
        if (
            code.co_argcount
            and caller
            and (_is_users(caller) or package_of(caller) == "contextlib")
        ):
            manager = frame.f_locals[code.co_varnames[0]]
            if code.co_name == "__enter__":
                self._entered[id(manager)] = len(self._calls)
            else:
                self._on_exit(frame, manager)

    def _on_call(self, frame: FrameType) -> None:
        code = bytecode.code_of(frame)
        for state in self._states:
            state.add_code(code, frame.f_globals)
        if self._in_task or not code.co_flags & inspect.CO_OPTIMIZED:
            return
        if code not in self.callers:
            self._add_callee(code)
        self.callers[code].add(self._site(frame.f_back))
        if bytecode.tests_in(code):
            self._follow(frame)

    def _add_callee(self, code: CodeType) -> None:
        self.callers[code] = set()
        self.sources |= {Site(code, offset): CLOCK for offset in bytecode.clock_reads_in(code)}

    def _on_hand_over(self, frame: FrameType) -> None:
        """Other threads' frames cannot be watched, so what is given to them is read instead."""
        caller = frame.f_back
        if self._in_task or caller is None or not _is_users(caller):
            return
        site = Site.of(caller)
        self.io_sites.add(site)
        self.handed_over_at = site.line
        for item in list(frame.f_locals.values()):
            if type(item) in (FunctionType, MethodType, functools.partial):
                code = getattr(getattr(item, "func", item), "__code__", None)
                if site not in self.callers.get(code, ()):  # type: ignore[arg-type]
                    self._read_unwatched(item)
                if code in self.callers:
                    self.callers[code].add(site)

    def _read_unwatched(self, fn: Any) -> None:
        found = ReachableState()
        found.add_unwatched(fn)
        for code, namespace in found.unwatched.items():
            if code not in self.callers:
                self._add_callee(code)
            self.owners.forget(code)
            for state in self._states:
                state.add_code(code, namespace)

    def _follow(self, frame: FrameType) -> None:
        """Stop before each of the frame's instructions. A debugger goes on getting its events."""
        code = bytecode.code_of(frame)
        tests, results = bytecode.tests_in(code), self._results.setdefault(frame, {})
        lines, ends = bytecode.lines_with_tests(code), bytecode.branch_ends_in(code)
        outer = self._tracers[frame] = sys.gettrace()
        is_debugged = inspect.isroutine(outer)
        theirs = frame.f_trace if is_debugged else None

        def step(frame: FrameType, event: str, arg: Any) -> Any:
            if event != "opcode":
                frame.f_trace_opcodes = frame.f_lineno in lines  # Stopping at each is slow.
                if theirs:
                    theirs(frame, event, arg)
                return step
            if bytecode.is_in_added_code(frame):
                return step
            results.update(ends.get(offset := bytecode.offset_of(frame), ()))
            if (index := tests.get(offset)) is not None:
                try:
                    if check_test(frame, index, results):
                        self.type_reads.add(Site.of(frame))
                except GraphError as error:  # Raised from here, it would end the watching.
                    self.refuse(error)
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
            results, index = self._results[caller], bytecode.index_at(*Site.of(caller))
            # Any other value is let go, since it may be an array that must die when written.
            results[index] = value if issubclass(type(value), Traced) else bytecode.UNKNOWN

    def _on_built_in(self, frame: FrameType, function: Any, home: str) -> None:
        name, owner = function.__name__, function.__self__
        if package_of(frame) == "anabranch" or name.startswith("__"):
            return
        if name in _DATES:
            is_clock = isinstance(owner, type) and issubclass(owner, datetime.date)
        else:
            is_clock = (owner is time and _reads_the_clock(name, frame)) or (
                name == "times" and home != "builtins"
            )
        is_seeding = name == "seed" and frame.f_globals is vars(random)
        if name in ("urandom", "getrandom") or (is_seeding and frame.f_locals.get("a", 0) is None):
            what = DRAW
        elif is_clock and not _times_a_wait(frame):
            what = CLOCK
        else:
            if isinstance(owner, random.Random) and self.state.has_met(owner):
                self._note(self.draw_sites.setdefault(id(owner), set()), frame)
            elif name == "print":
                self.has_logged = True
            elif name in ("input", "random", "getrandbits") or _may_do_io(home):
                self._note(self.io_sites, frame)
            return
        if site := self._site(frame):
            self.sources[site] = what


def _is_an_effect(frame: FrameType, name: str, home: str) -> bool:
    does_io = name in ("print", "input") or _may_do_io(home)
    is_ours = package_of(frame) in ("anabranch", "contextlib")
    return does_io and not (is_ours or name.startswith("__"))


def _is_the_collectors(frame: FrameType) -> bool:
    """Libraries such as JAX have it call them back, which may be at any point of the function."""
    return any(getattr(callback, "__code__", None) is frame.f_code for callback in gc.callbacks)


def _times_a_wait(frame: FrameType) -> bool:
    """The standard library reads the clock for its timeouts. A loop's `time` hands it on."""
    is_handed_on = frame.f_code.co_name == "time" and frame.f_back and _is_users(frame.f_back)
    return package_of(frame) in (*_THREADS, "queue", "subprocess") and not is_handed_on


def _reads_the_clock(name: str, frame: FrameType) -> bool:
    """Some of `time`'s functions do so only when they are given no time."""
    most = {"strftime": 1, "localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0}.get(name)
    call = bytecode.instruction_at(*Site.of(frame))
    is_given = most is not None and call.opname == "CALL" and call.argval > most
    return name in CLOCKS and not is_given


def _is_users(frame: FrameType) -> bool:
    return is_users(frame.f_globals.get("__name__"))


@functools.cache
def _runs_threads(module: Any) -> bool:
    return str(module).partition(".")[0] in _THREADS


@functools.cache
def _may_do_io(module: str) -> bool:
    return module in sys.stdlib_module_names and module.lstrip("_") not in _WITHOUT_IO
