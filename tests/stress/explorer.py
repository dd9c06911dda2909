"""Running threads one at a time, and switching between them where the test says.

A thread may be stopped before any instruction of ours that can touch shared state. That is finer
than the GIL ever switches, so code that passes does not lean on it. The locks, queues and threads
that our modules use are replaced by ones that block by handing the turn to another thread. So a
lost wake-up is no timeout: it is the moment when no thread can go on.

A scenario is a function of `race`. It sets things up, calls `race(f, g, ...)`, which returns the
results once no thread has anything left to do, and then makes its assertions.
"""

import contextlib
import dis
import gc
import sys
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path
from queue import Empty

import pytest

import anabranch as ab
from anabranch.engine.compiler import memory
from anabranch.engine.ordering import deadlocks, reentry
from anabranch.engine.pipelines import sources
from anabranch.engine.runtime import run, scheduler
from anabranch.engine.serving import batch_outputs, batch_queue
from anabranch.engine.threads import workers
from anabranch.futures import blocking, future
from tests.stress.harness import PATIENCE, forget_other_accesses

_SHARING = (
    "ATTR",
    "SUBSCR",
    "CALL",
    "JUMP_IF",
    "JUMP_FORWARD_IF",
    "TO_BOOL",
    "EXTEND",
    "BINARY_OP",
)
_STEPS = {code for name, code in dis.opmap.items() if any(part in name for part in _SHARING)}
_STEPS -= {dis.opmap.get("PRECALL")}
_FOLDERS = tuple(str(Path(module.__file__).parent) for module in (future, run, sources))
_MAX_STEPS = 1_000_000


class Stuck(AssertionError):
    """No thread can go on, and one has not finished."""


class _Abandoned(BaseException):
    """Unwinds the threads of a schedule that is over."""


class _Thread(threading.Thread):
    def __init__(self, schedule, target, args=(), name=None, daemon=True):
        super().__init__(name=name, daemon=True)
        self.schedule, self.function = schedule, partial(target, *args)
        self.turn = threading.Lock()
        self.turn.acquire()
        self.can_go = lambda: True
        self.has_ended = False
        self.result = None

    def start(self):
        self.schedule.threads.append(self)
        super().start()

    def run(self):
        self.turn.acquire()
        try:
            if not self.schedule.is_over:
                sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this first.
                sys.settrace(self.schedule.trace)
                self.result = self.function()
        except _Abandoned:
            pass
        except BaseException as error:
            self.schedule.errors.append(error)
        sys.settrace(None)
        self.function, self.has_ended, self.can_go = None, True, lambda: False
        self.schedule.pass_turn()

    def join(self, timeout=None):
        self.schedule.wait_until(lambda: self.has_ended)


class _Lock:
    def __init__(self, schedule, is_reentrant):
        self._schedule, self._is_reentrant = schedule, is_reentrant
        self._holders = []

    def acquire(self, timeout=-1):
        """A wait with a timeout ends at whichever moment the schedule next runs its thread."""
        me = threading.get_ident()
        if timeout < 0 and not (self._is_reentrant and me in self._holders):
            self._schedule.wait_until(lambda: not self._holders)
        elif timeout >= 0 and self._holders:
            return False
        self._holders.append(me)
        return True

    def locked(self):
        return bool(self._holders)

    def release(self, *exception):
        self._holders.pop()

    __enter__, __exit__ = acquire, release


class _Queue:
    def __init__(self, schedule):
        self._schedule, self._items = schedule, deque()
        self.put = self._items.append

    def get(self, timeout=None):
        self._schedule.wait_until(lambda: self._items)
        return self._items.popleft()

    def get_nowait(self):
        if not self._items:
            raise Empty
        return self._items.popleft()


class _Module:
    """A module with some of its names replaced."""

    def __init__(self, module, **names):
        self._module = module
        vars(self).update(names)

    def __getattr__(self, name):
        return getattr(self._module, name)


class Schedule:
    """One interleaving. `choose(step, options, is_forced)` picks a thread by its number.

    The first option is the thread that is running, unless that cannot go on. Before the step
    `open_from`, one that can go on does so unasked, except at the steps in `chosen`.
    """

    def __init__(self, choose, folders, chosen=(), open_from=0):
        self._choose, self._folders = choose, folders
        self._chosen, self._open_from = chosen, open_from
        self._quiet = threading.Semaphore(0)
        self._running = None
        self.threads, self.errors, self.switches = [], [], []
        self.steps = 0
        self.is_over = False

    def trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(self._folders):
            return None
        frame.f_trace = self._trace_step  # Python 3.13 needs this before the next line.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._trace_step

    def _trace_step(self, frame, event, argument):
        if event == "opcode" and frame.f_code.co_code[frame.f_lasti] in _STEPS:
            if (step := self.steps + 1) < self._open_from and step not in self._chosen:
                self.steps = step
            else:
                self._offer_turn(frame)
        return self._trace_step

    def _offer_turn(self, frame, must_yield=False):
        if not self.is_over:
            me = self._running
            if self.pass_turn(frame, must_yield) is not me:
                me.turn.acquire()

    def pass_turn(self, frame=None, must_yield=False):
        if self.is_over:
            return None
        me = self._running
        options = [n for n, other in enumerate(self.threads) if other is not me and other.can_go()]
        can_stay = me is not None and bool(me.can_go()) and not (must_yield and options)
        if can_stay:
            options.insert(0, self.threads.index(me))
        self.steps += 1
        if not options or self.steps > _MAX_STEPS:
            self._running = None
            self._quiet.release()
            return None
        number = self._choose(self.steps, options, not can_stay) if options[1:] else options[0]
        chosen = self._running = self.threads[number]
        if chosen is not me:
            place = f" before {frame.f_code.co_qualname}:{frame.f_lineno}" if frame else ""
            self.switches.append(f"step {self.steps}: to thread {number}{place}")
            chosen.turn.release()
        return chosen

    def wait_until(self, condition):
        if not condition():
            me = threading.current_thread()
            assert isinstance(me, _Thread), "only the functions given to race() may block"
            me.can_go = condition
            self._offer_turn(None)
            if self.is_over:
                raise _Abandoned
            me.can_go = lambda: True

    def let_others_go(self):
        self._offer_turn(None, must_yield=True)

    def _spin(self, seconds):
        """A completer that lost spins until the winner is done. Two could take turns for ever."""
        contested = sys._getframe(1).f_locals["self"]
        self.wait_until(lambda: contested.status)

    def spawn(self, function):
        thread = _Thread(self, function)
        thread.start()
        return thread

    def __call__(self, *functions):
        parties = [self.spawn(function) for function in functions]
        self.pass_turn()
        assert self._quiet.acquire(timeout=PATIENCE), "a thread blocks on something real"
        if self.errors:
            raise self.errors[0]
        if stuck := [n for n, party in enumerate(parties) if not party.has_ended]:
            raise Stuck(f"functions {stuck} of the race never end")
        return [party.result for party in parties]

    def all_threads_have_ended(self):
        return all(thread.has_ended for thread in self.threads)

    def abandon(self):
        self.is_over = True
        for thread in self.threads:
            if not thread.has_ended:
                thread.turn.release()
        for thread in self.threads:
            threading.Thread.join(thread, PATIENCE)

    @contextlib.contextmanager
    def in_control(self):
        threads = _Module(
            threading,
            Lock=lambda: _Lock(self, is_reentrant=False),
            RLock=lambda: _Lock(self, is_reentrant=True),
            Thread=lambda **options: _Thread(self, **options),
        )
        with pytest.MonkeyPatch.context() as patch:
            for module in (batch_outputs, sources, blocking, scheduler, memory, run, workers):
                patch.setattr(module, "threading", threads)
            patch.setattr(future, "time", _Module(time, sleep=self._spin))
            patch.setattr(blocking, "nap", lambda remaining: remaining or -1)
            patch.setattr(workers, "SimpleQueue", lambda: _Queue(self))
            patch.setattr(batch_queue, "SimpleQueue", lambda: _Queue(self))
            patch.setattr(reentry._Section, "lock", threads.RLock())
            patch.setattr(deadlocks, "spawn", lambda watch: None)  # It goes by the clock.
            patch.setattr(deadlocks.Watched, "no_thread", [None])
            forget_other_accesses(patch)  # They would add steps.
            patch.setattr(scheduler, "spawn", self.spawn)
            patch.setattr(batch_queue, "spawn", self.spawn)
            patch.setattr(scheduler, "GRACE_SECONDS", 1e6)
            patch.setattr(scheduler, "_cores", set())  # At exit they would wait on our queues.
            try:
                yield
            finally:
                self.abandon()


def _play(scenario, choose, folders, *limits):
    schedule = Schedule(choose, folders, *limits)
    gc.disable()  # A finalizer of some other test's would add steps.
    try:
        with schedule.in_control():
            scenario(schedule)
    except BaseException as error:
        error.add_note("\n".join(["The schedule was:", *schedule.switches]))
        raise
    finally:
        gc.enable()
    return schedule


def explore(scenario, preemptions, vary_forced=True, folders=_FOLDERS):
    """Play every schedule that stops a thread that could go on at most `preemptions` times.

    Without `vary_forced`, a thread that blocks passes the turn to the oldest that can take it, and
    any other choice counts as a preemption. Returns the number of schedules.
    """
    untried, count = [({}, 0)], 0
    while untried:
        choices, used = untried.pop()

        def choose(step, options, is_forced, choices=choices, used=used):
            if step in choices:
                return choices[step]
            cost = used + (not (is_forced and vary_forced))
            if cost <= preemptions and step > max(choices, default=0):
                untried.extend(({**choices, step: other}, cost) for other in options[1:])
            return options[0]

        open_from = max(choices, default=0) if used < preemptions else _MAX_STEPS
        _play(scenario, choose, folders, choices, open_from)
        count += 1
    return count


def sample(scenario, rng, count):
    """Play `count` random schedules, for a scenario with too many to play them all.

    Threads have random priorities, and the running one drops to the lowest at a few random steps.
    So one can stay stopped, between any two instructions, while the others do all that they can.
    """
    length = 1000
    for _ in range(count):
        priorities = {}
        drops = {rng.randint(1, length) for _ in range(rng.choice([1, 2, 3, 10, 50]))}

        def choose(step, options, is_forced, priorities=priorities, drops=drops):
            if step in drops:
                priorities[options[0]] = -step
            for number in options:
                if number not in priorities:
                    priorities[number] = rng.random()
            return max(options, key=priorities.get)

        length = _play(scenario, choose, _FOLDERS).steps


def controlled_engine(threads):
    """The BLAS limit is the process's, and has a real lock."""
    return ab.Engine(threads, manage_blas=False)
