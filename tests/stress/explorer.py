"""Running threads one at a time, and switching between them where the test says.

A thread may be stopped before any instruction of ours that can touch shared state (`points`). That
is finer than the GIL ever switches, so code that passes does not lean on it. Our locks, queues and
threads are replaced by ones that block by handing the turn to another thread (`primitives`). So a
lost wake-up is no timeout: it is the moment when no thread can go on.

A scenario is a function of `race`. It sets things up, calls `race(f, g, ...)`, which returns the
results once no thread has anything left to do, and then makes its assertions.
"""

import contextlib
import gc
import sys
import threading
from collections import Counter

import pytest

import anabranch as ab
from anabranch.engine import groups
from anabranch.futures import timers
from tests.stress.harness import PATIENCE, forget_other_accesses
from tests.stress.points import our_points, stepped_modules
from tests.stress.primitives import Abandoned, Clock, Thread, here, replace_primitives

_MAX_STEPS = 1_000_000


class Stuck(AssertionError):
    """No thread can go on, and one has not finished."""


class Schedule:
    """One interleaving. In this one each thread goes on until it blocks, and then the oldest does.

    A site is an instruction, as its code's id and its offset, or None for any wait.
    """

    def __init__(self, points):
        self._points = points
        self._quiet = threading.Semaphore(0)
        self._running = None
        self._tracers = {}  # By the id of their code.
        self._conditions = 0  # Being waited for, of the kind that nothing announces.
        self.may_have_woken = False  # Whether more threads can go on than at the last choice.
        self.threads, self.errors, self.switches = [], [], []
        self.entered = set()  # The files that threads were followed into.
        self.steps = 0
        self.is_over = False

    def follows(self, thread, code=None):
        """Whether `thread` may have to be stopped, in `code` or anywhere."""
        return True

    def reach(self, site, frame):
        """The running thread is about to carry out an instruction."""

    def choose(self, site, options, is_forced):
        """The number of the thread to run. The first is the running one's, unless `is_forced`."""
        return options[0]

    def trace(self, frame, event, argument):
        code = frame.f_code
        if code.co_filename not in self._points.files or not self.follows(self._running, code):
            return None
        if (step := self._tracers.get(id(code))) is None:
            self.entered.add(code.co_filename)
            step = self._tracers[id(code)] = self._tracer(id(code), self._points.in_code(code))
        frame.f_trace = step  # Python 3.13 needs this before the next line.
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return step

    def _tracer(self, code_id, offsets):
        def step(frame, event, argument):
            if frame.f_lasti in offsets and event == "opcode" and not self.is_over:
                self.steps += 1
                self.reach((code_id, frame.f_lasti), frame)

        return step

    def offer_turn(self, site=None, frame=None, must_yield=False):
        if not self.is_over:
            me = self._running
            if self.pass_turn(site, frame, must_yield) is not me:
                me.turn.acquire()

    def pass_turn(self, site=None, frame=None, must_yield=False):
        if self.is_over:
            return None
        me = self._running
        options = [other.number for other in self.threads if other is not me and other.can_go()]
        can_stay = me is not None and bool(me.can_go()) and not (must_yield and options)
        if can_stay:
            options.insert(0, me.number)
        self.steps += site is None
        self.may_have_woken = bool(self._conditions)
        if not options or self.steps > _MAX_STEPS:
            self._running = None
            self._quiet.release()
            return None
        chosen = self.threads[self.choose(site, options, not can_stay)]
        self._running = chosen
        if chosen is not me:
            place = f" before {frame.f_code.co_qualname}:{frame.f_lineno}" if frame else ""
            self.switches.append(f"to thread {chosen.number}{place}")
            chosen.turn.release()
        return chosen

    def block_until(self, condition):
        """Whoever makes `condition` true sets `may_have_woken`."""
        if not condition():
            me = threading.current_thread()
            assert isinstance(me, Thread), "only the functions given to race() may block"
            me.can_go = condition
            self.offer_turn()
            if self.is_over:
                raise Abandoned
            me.can_go = lambda: True

    def wait_until(self, condition):
        self._conditions += 1
        self.block_until(condition)
        self._conditions -= 1

    def let_others_go(self):
        self.offer_turn(must_yield=True)

    def __call__(self, *functions):
        parties = [Thread(target=function) for function in functions]
        for party in parties:
            party.start()
        self.pass_turn()
        assert self._quiet.acquire(timeout=PATIENCE), "a thread spins, or blocks on something real"
        if self.errors:
            raise self.errors[0]
        if stuck := [n for n, party in enumerate(parties) if not party.has_ended]:
            raise Stuck(f"functions {stuck} of the race never end")
        return [party.result for party in parties]

    def all_threads_have_ended(self):
        return all(thread.has_ended for thread in self.threads)

    def play(self, scenario):
        gc.disable()  # A finalizer of some other test's would add steps.
        here.schedule, timers.clock = self, Clock()
        try:
            scenario(self)
        except BaseException as error:
            error.add_note("\n".join(["The schedule was:", *self.switches]))
            raise
        finally:
            self.is_over = True
            for thread in self.threads:
                if not thread.has_ended:
                    thread.turn.release()
                threading.Thread.join(thread, PATIENCE)
            here.schedule = None
            self._tracers.clear()
            gc.enable()
        return self


class _Chosen(Schedule):
    """It departs from the plain schedule by `choices`, and lists the further ones that were open.

    A choice is made when a thread comes to a site for the nth time. So only that code is traced,
    on that thread and until then, unless the schedule `may_preempt` once more.
    """

    def __init__(self, points, choices, may_preempt):
        super().__init__(points)
        self._may_preempt = may_preempt
        self._visits = Counter()
        self.unmade = dict(choices)
        self.further = []
        self._followed = {(number, site[0]) for number, site, _ in choices if site}

    def follows(self, thread, code=None):
        if code is None:
            return self._may_preempt or any(number == thread.number for number, _ in self._followed)
        return self._may_preempt or (thread.number, id(code)) in self._followed

    def _visit(self, site):
        number = self._running and self._running.number
        self._visits[number, site] += 1
        self._moment = number, site, self._visits[number, site]

    def reach(self, site, frame):
        self._visit(site)
        is_open = self._may_preempt and not self.unmade and not self._points.is_private(frame)
        if is_open or self._moment in self.unmade:
            self.offer_turn(site, frame)
        if not (self.unmade or self._may_preempt):
            sys.settrace(None)

    def choose(self, site, options, is_forced):
        if site is None:
            self._visit(site)
        if self.unmade.get(self._moment) in options:
            return self.unmade.pop(self._moment)
        if not self.unmade:
            self.further += [(self._moment, other, is_forced) for other in options[1:]]
        return options[0]


class _Random(Schedule):
    """Threads have random priorities, and the running one drops to the lowest at a few steps.

    So one can stay stopped, between any two instructions, while the others do all that they can.
    """

    def __init__(self, points, rng, length):
        super().__init__(points)
        self._rng, self._priorities = rng, {}
        self._drops = {rng.randint(1, length) for _ in range(rng.choice([1, 2, 3, 10, 50]))}

    def reach(self, site, frame):
        if self.may_have_woken or self.steps in self._drops or self.steps > _MAX_STEPS:
            self.offer_turn(site, frame)

    def choose(self, site, options, is_forced):
        priorities = self._priorities
        if self.steps in self._drops:
            priorities[options[0]] = -self.steps
        for number in options:
            if number not in priorities:
                priorities[number] = self._rng.random()
        # One that has yielded takes the turn back at the next step, if it outranks the other.
        self.may_have_woken |= is_forced
        return max(options, key=priorities.get)


def _set_everywhere(patch, name, value):
    owners = [module for module in stepped_modules().values() if name in vars(module)]
    assert owners, f"no module has {name} any more"
    for module in owners:
        patch.setattr(module, name, value)


def hide_devices(patch):
    """Take the paths of a process that has never used a stream."""
    _set_everywhere(patch, "own_streams", [])
    _set_everywhere(patch, "modules", {})


@contextlib.contextmanager
def _in_control(scenario, points):
    """Gives the plain schedule. Playing it fills the caches, so the next ones take equal steps."""
    with pytest.MonkeyPatch.context() as patch:
        forget_other_accesses(patch)  # They would add steps.
        _set_everywhere(patch, "GRACE_SECONDS", 1e6)
        _set_everywhere(patch, "_schedulers", set())  # Exit would wait for an abandoned one.
        patch.setattr(groups, "PATIENCE_SECONDS", 1e6)
        replace_primitives(patch)
        yield Schedule(points).play(scenario)


def explore(scenario, preemptions, vary_forced=True, points=None):
    """Play every schedule that stops a thread that could go on at most `preemptions` times.

    Without `vary_forced`, a thread that blocks passes the turn to the oldest that can take it, and
    any other choice counts as a preemption. Returns the number of schedules.
    """
    points = points or our_points()
    untried, played, missed = [({}, 0)], 0, 0
    with _in_control(scenario, points):
        while untried:
            choices, used = untried.pop()
            schedule = _Chosen(points, choices, used < preemptions).play(scenario)
            played, missed = played + (not schedule.unmade), missed + bool(schedule.unmade)
            for moment, other, is_forced in schedule.further:
                if (cost := used + (not (is_forced and vary_forced))) <= preemptions:
                    untried.append(({**choices, moment: other}, cost))
    # A few steps depend on the clock, or on what the process's other threads have done.
    assert missed <= played / 10, "the scenario does not repeat itself, so points go untried"
    return played


def sample(scenario, rng, count):
    """Play `count` random schedules, for a scenario with too many to play them all."""
    with _in_control(scenario, our_points()) as schedule:
        for _ in range(count):
            schedule = _Random(our_points(), rng, schedule.steps).play(scenario)


def modules_entered(scenario):
    with _in_control(scenario, our_points()) as schedule:
        return {name for name, m in stepped_modules().items() if m.__file__ in schedule.entered}


def controlled_engine(threads, **options):
    """The BLAS limit is the process's, and an abandoned schedule would leave it set."""
    return ab.Engine(threads, manage_blas=False, **options)
