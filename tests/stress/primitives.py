"""Locks, queues and threads that block by handing the turn to another thread of a schedule.

On any other thread they are the real thing. So they can take the place of those that the whole
process shares, and an object that outlives its schedule still works.
"""

import queue
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import anabranch as ab
from anabranch.devices import threads
from anabranch.engine.ordering import deadlocks
from anabranch.futures import timers
from tests.stress.points import stepped_modules

# One of these serves the process for good, so it must not end with a schedule.
_LASTING_THREADS = {"anabranch-helper", "anabranch-reaper"}
_REAL_HOLD_SECONDS = 0.05
_LOCK_TYPES = tuple({type(threads.guarded(make())) for make in (threading.Lock, threading.RLock)})
_LOCK_TYPES += (type(threading.Lock()), type(threading.RLock()))
_real_spawn, _real_nap = threads.spawn, threads.nap


class _Here(threading.local):
    schedule = None  # Set on its threads, and on the one that plays it.


here = _Here()


class Abandoned(BaseException):
    """Unwinds the threads of a schedule that is over."""


class Thread(threading.Thread):
    def __new__(cls, **options):
        is_real = here.schedule is None or options.get("name") in _LASTING_THREADS
        return threading.Thread(**options) if is_real else super().__new__(cls)

    def __init__(self, *, target, args=(), name=None, daemon=True):
        super().__init__(name=name, daemon=True)
        self.schedule, self.function = here.schedule, partial(target, *args)
        self.turn = threading.Lock()
        self.turn.acquire()
        self.can_go = lambda: True
        self.has_ended = False
        self.number = self.result = None

    def start(self):
        self.number = len(self.schedule.threads)
        self.schedule.threads.append(self)
        self.schedule.may_have_woken = True
        super().start()

    def run(self):
        here.schedule = self.schedule
        self.turn.acquire()
        try:
            if not self.schedule.is_over:
                sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this first.
                sys.settrace(self.schedule.trace if self.schedule.follows(self) else None)
                self.result = self.function()
        except Abandoned:
            pass
        except BaseException as error:
            self.schedule.errors.append(error)
        sys.settrace(None)
        self.function, self.has_ended, self.can_go = None, True, lambda: False
        self.schedule.pass_turn()

    def join(self, timeout=None):
        self.schedule.block_until(lambda: self.has_ended)


class _Lock:
    def __init__(self, real):
        self._real = real
        self._holds = 0  # By the threads of a schedule.

    def acquire(self, blocking=True, timeout=-1):
        """A wait with a timeout ends at whichever moment the schedule next runs its thread."""
        if (schedule := here.schedule) is None:
            return self._real.acquire(blocking, timeout)
        # A real thread may have it, and be waiting for a lock that a stopped thread has.
        while not self._real.acquire(timeout=0 if self._holds else _REAL_HOLD_SECONDS):
            if not blocking or timeout >= 0:
                return False
            if self._holds:
                schedule.block_until(lambda: not self._holds)
            elif schedule.is_over:
                raise Abandoned
            elif isinstance(threading.current_thread(), Thread):
                schedule.let_others_go()
        self._holds += 1
        return True

    def locked(self):
        return self._real.locked()

    def release(self, *exception):
        if schedule := here.schedule:
            self._holds -= 1
            schedule.may_have_woken = True
        self._real.release()

    __enter__, __exit__ = acquire, release


class _Queue(queue.SimpleQueue):
    def put(self, item):
        super().put(item)
        if schedule := here.schedule:
            schedule.may_have_woken = True

    def get(self, timeout=None):
        if schedule := here.schedule:
            schedule.block_until(self.qsize)
        return super().get(timeout=timeout)


def _spawn(job):
    if here.schedule is None:
        _real_spawn(job)
    elif getattr(job, "__module__", None) != deadlocks.__name__:  # That one goes by the clock.
        Thread(target=job).start()


def _nap(remaining):
    return (remaining or -1) if here.schedule else _real_nap(remaining)


def _sleep(seconds):
    if (schedule := here.schedule) is None:
        time.sleep(seconds)
    elif isinstance(contested := sys._getframe(1).f_locals.get("self"), ab.Future):
        # A completer that lost spins until the winner is done. Two could take turns for ever.
        schedule.wait_until(lambda: contested.settle_state)
    else:
        schedule.let_others_go()


class Clock(timers.Clock):
    """A timer that is at most a second off comes when the schedule says. No other ever does."""

    now = 0.0

    def _sleep(self, seconds):
        if (schedule := here.schedule) is None:
            return super()._sleep(seconds)

        def is_over():
            if self._due:
                return not self._callers
            deadlines = [entry[0] for entry in self._heap if entry[2] is not None]
            return min(deadlines, default=0) <= self.now + 1

        schedule.wait_until(lambda: self._wakes.qsize() or is_over())
        if self._wakes.qsize():
            return self._wakes.get()
        self.now += seconds
        return None


def _monotonic():
    return timers.clock.now if here.schedule else time.monotonic()


def _replacements():
    """By the id of what each stands for, however a module has imported that."""
    new = {
        threading.Lock: lambda: _Lock(threading.Lock()),
        threading.RLock: lambda: _Lock(threading.RLock()),
        threading.Thread: Thread,
        queue.SimpleQueue: _Queue,
        time.sleep: _sleep,
        _real_spawn: _spawn,
        _real_nap: _nap,
    }
    by_id = {id(real): replacement for real, replacement in new.items()}
    for module in (threading, queue, time, threads):
        names = {name: by_id.get(id(value), value) for name, value in vars(module).items()}
        by_id[id(module)] = SimpleNamespace(**names)
    return by_id


def _is_ours(thing):
    kind = thing if isinstance(thing, type) else type(thing)
    return kind.__module__.startswith("anabranch.") and hasattr(thing, "__dict__")


def replace_primitives(patch):
    """In the modules that are stepped through, and in the objects that those hold."""
    replacements, owners = _replacements(), list(stepped_modules().values())
    seen = set(map(id, owners))
    patch.setattr(timers, "clock", Clock())
    patch.setattr(timers, "monotonic", _monotonic)
    for owner in owners:
        for name, value in list(vars(owner).items()):
            if id(value) in replacements:
                patch.setattr(owner, name, replacements[id(value)])
            elif type(value) in _LOCK_TYPES:
                patch.setattr(owner, name, _Lock(value))
            else:
                for part in list(value.values()) if type(value) is dict else [value]:
                    if id(part) not in seen and _is_ours(part):
                        seen.add(id(part))
                        owners.append(part)
