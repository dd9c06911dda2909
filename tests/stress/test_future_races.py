"""Threads and event loops race over shared futures, switching as often as Python allows."""

import contextlib
import importlib.util
import random
import threading
from collections import Counter
from functools import partial

import anyio
import pytest

import anabranch as ab
from tests.stress.harness import PATIENCE, Injected, amount, in_threads

pytestmark = pytest.mark.usefixtures("fast_switching")

LOOPS = [("asyncio", {}), ("trio", {})]
if importlib.util.find_spec("uvloop"):
    LOOPS.append(("asyncio", {"use_uvloop": True}))


def outcome(future):
    return future.exception() or future.value()


def errors_or_values(futures):
    return [error for f in futures if (error := f.exception())] or [[f.value() for f in futures]]


class Arena:
    """Shared futures, and a record of all that was done to them, to be checked at the end."""

    def __init__(self, size, engine):
        self.engine = engine
        self.futures = [ab.Future() for _ in range(size)]
        self.wins = []  # Each future, with what its completer gave it.
        self.registered, self.called = [], []
        self.derived = []  # Each with a function that lists the outcomes that it may have.
        self.sightings = []

    def nearby(self, rng, index, count):
        """All parties walk the futures in one order, so that they meet."""
        return rng.choices(self.futures[index : index + 3], k=count)

    def complete(self, rng, future):
        value, error = object(), Injected()
        match rng.randrange(4):
            case 0 if future.cancel():
                self.wins.append((future, future.exception()))
            case 1 if future.try_set_exception(error):
                self.wins.append((future, error))
            case _ if future.try_set_result(value):
                self.wins.append((future, value))
        assert future.done()

    def counted(self, function):
        token = object()
        self.registered.append(token)
        return lambda parent: self.called.append(token) or function(parent)

    def derive(self, rng, index):
        one, other = both = self.nearby(rng, index, 2)
        match rng.randrange(7):
            case 0:
                made = one.then(self.counted(ab.Future.value)), lambda: [outcome(one)]
            case 1:
                made = one.then_async(self.counted(lambda _: other)), lambda: [outcome(other)]
            case 2:
                child = one.then(self.counted(ab.Future.value), executor=self.engine)
                made = child, lambda: [outcome(one)]
            case 3:
                made = ab.gather(both), partial(errors_or_values, both)
            case 4:
                made = ab.collect_any(both), lambda: list(map(outcome, both))
            case 5:
                made = self.engine.submit(list, both), partial(errors_or_values, both)
            case _:
                child = one.then(ab.Future.value).then_async(lambda _: other)
                was_cancelled = child.cancel()
                made = child, lambda: [child.exception() if was_cancelled else outcome(other)]
        made[0].add_done_callback(self.counted(id))
        self.derived.append(made)
        return made[0]

    def completer(self, rng):
        for index, future in enumerate(self.futures):
            self.derive(rng, index)
            self.complete(rng, future)

    def waiter(self, rng):
        for index, future in enumerate(self.futures):
            derived = self.derive(rng, index)
            with contextlib.suppress(Injected, ab.FutureCancelled, TimeoutError):
                future.wait(rng.choice([0, 1e-5]))
            assert len(list(ab.as_completed([future, derived], PATIENCE))) == 2
            self.sightings.append((future, outcome(future)))

    async def awaiter(self, rng):
        async def walk(rng):
            for index, future in enumerate(self.futures):
                derived = self.derive(rng, index)
                for timeout, awaited in ((1e-5, future), (None, derived), (None, future)):
                    quiet = contextlib.suppress(Injected, ab.FutureCancelled)
                    with quiet, anyio.move_on_after(timeout):
                        await awaited
                self.sightings.append((future, outcome(future)))
                self.complete(rng, *self.nearby(rng, index, 1))

        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as tasks:
                for _ in range(2):
                    tasks.start_soon(walk, random.Random(rng.random()))

    def check(self):
        assert Counter(future for future, _ in self.wins) == Counter(self.futures)
        for future, given in [*self.wins, *self.sightings]:
            assert outcome(future) is given
        assert Counter(self.called) == Counter(self.registered)
        for future, allowed in self.derived:
            assert outcome(future) in allowed()
            assert not future.done_listeners
        assert not any(future.done_listeners for future in self.futures)


def test_every_future_ends_once_every_callback_runs_once_and_no_waiter_is_lost(rng):
    for _ in range(amount(8, 300)):
        with ab.Engine(threads=2) as engine:
            arena = Arena(150, engine)
            parties = [arena.completer, arena.completer, arena.waiter, arena.waiter]
            parties += [
                partial(anyio.run, arena.awaiter, backend=name, backend_options=options)
                for name, options in LOOPS
            ]
            in_threads(*[partial(party, random.Random(rng.random())) for party in parties])
        arena.check()


def test_threads_that_spin_on_one_future_never_both_complete_it():
    """Without a GIL they meet inside a single instruction, where no other test can put them."""
    futures, wins, count = [ab.Future()], [], amount(30_000, 1_000_000)

    def spin():
        while len(wins) < count:
            future = futures[-1]
            if future.try_set_result(None):
                wins.append(future)
                futures.append(ab.Future())

    in_threads(spin, spin)
    assert len(set(wins)) == len(wins)


@pytest.mark.parametrize(("backend", "options"), LOOPS)
def test_a_loop_and_a_thread_that_wake_each_other_never_both_sleep(backend, options):
    rounds = [(ab.Future(), ab.Future()) for _ in range(amount(500, 30_000))]

    async def on_the_loop():
        with anyio.fail_after(amount(1, 10) * PATIENCE):
            for ping, pong in rounds:
                ping.set_result(threading.get_ident())
                assert await pong != threading.get_ident()

    def on_a_thread():
        for ping, pong in rounds:
            assert ping.wait(PATIENCE) != threading.get_ident()
            pong.set_result(threading.get_ident())

    in_threads(
        partial(anyio.run, on_the_loop, backend=backend, backend_options=options), on_a_thread
    )
