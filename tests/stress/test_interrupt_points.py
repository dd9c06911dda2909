"""Ctrl-C at every point of a call where Python can deliver one, each in turn.

Python runs a signal's handler as a function starts, as a built-in returns, and at a backward jump.
A profile function that raises does the same at the first two, and at a point of the test's choice.
"""

import asyncio
import contextlib
import gc
import itertools
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ordering import access
from anabranch.futures import timers
from tests.stress.harness import PATIENCE, Injected, single, until
from tests.stress.points import OURS

SCENARIOS = []


class Interrupter:
    def __init__(self, point):
        self._points_to_go = point
        self.has_struck = False

    def _profile(self, frame, event, argument):
        # Python drops an exception that is raised in a finalizer.
        is_ours = frame.f_code.co_filename.startswith(OURS) and frame.f_code.co_name != "__del__"
        if is_ours and event in ("call", "c_return"):
            self._points_to_go -= 1
            if self._points_to_go < 0:
                self.has_struck = True
                self.place = f"{event} at {frame.f_code.co_qualname}:{frame.f_lineno}"
                signal.default_int_handler(signal.SIGINT, frame)

    def __call__(self, action):
        """Call `action`, and require that the interrupt, if it came, came out of it."""
        was_raised = False
        gc.disable()  # Or the interrupt may land in the finalizer of an earlier engine.
        try:
            sys.setprofile(self._profile)
            action()
        except KeyboardInterrupt:
            was_raised = True
        finally:
            sys.setprofile(None)
            gc.enable()
        assert was_raised == self.has_struck


def scenario(function):
    SCENARIOS.append(function)
    return function


def ends(*futures):
    assert len(list(ab.as_completed(futures, PATIENCE))) == len(futures)


@contextlib.contextmanager
def engine_that_closes(threads=1):
    """Closing hangs, or leaves a thread, if an interrupt has upset any count."""
    engine = ab.Engine(threads, manage_blas=False)
    yield engine
    engine.work_scheduler.close(cancel=False).wait(PATIENCE)
    assert not engine.work_scheduler.workers.threads


def completing(way, interrupted):
    """Whoever waits for the future, in whatever way, hears of it."""
    future = ab.Future()

    async def awaiting():
        with contextlib.suppress(Exception):
            await future

    def blocking():
        with contextlib.suppress(Exception):
            future.wait()

    with engine_that_closes() as engine:
        children = [future.then(id).then(id), future.then_async(lambda parent: parent)]
        children += [ab.gather([future]), ab.collect_any([future]), future.to_concurrent()]
        children += [engine.submit(id, future), engine.submit(lambda: future)]
        children += [engine.compile(single(lambda x: future)).submit(1)]
        children += [engine.submit(awaiting), engine.submit(ab.task(blocking, blocking=True))]
        until(lambda: len(future.done_listeners) == len(children))
        arrivals, calls = ab.as_completed([future], PATIENCE), []
        future.add_done_callback(calls.append)
        interrupted(partial(way, future))
        if not future.done():
            way(future)
        ends(*children)
        assert (list(arrivals), len(calls) <= 1) == ([future], True)


@scenario
def set_result(interrupted):
    completing(lambda future: future.set_result(1), interrupted)


@scenario
def try_set_result(interrupted):
    completing(lambda future: future.try_set_result(1), interrupted)


@scenario
def set_exception(interrupted):
    completing(lambda future: future.set_exception(Injected()), interrupted)


@scenario
def cancel(interrupted):
    completing(ab.Future.cancel, interrupted)


@scenario
def starting_a_lazy(interrupted):
    lazy = ab.Lazy(int)
    interrupted(lazy.wait)
    ends(lazy)


@scenario
def submitting_an_ordered_task(interrupted):
    step = ab.task(abs, ordered=True)
    with engine_that_closes() as engine:
        interrupted(lambda: engine.submit(step, 1).wait())
        assert engine.submit(step, -2).wait(PATIENCE) == 2


@scenario
def calling_a_program(interrupted):
    with engine_that_closes() as engine:
        graph = single(ab.task(abs, ordered=True))
        program = engine.compile(graph, max_in_flight=1, memory_limit=1000)
        interrupted(partial(program, 1))
        assert program.submit(-2).wait(PATIENCE) == 2


@scenario
def cancelling_a_run_that_waits(interrupted):
    never = ab.Future()
    graph = ab.Graph()
    x = graph.input("x")
    graph.output(*[graph.call(lambda x: x or never, x) for _ in range(2)])
    with engine_that_closes() as engine:
        program = engine.compile(graph, max_in_flight=1, memory_limit=1000)
        run = program.submit(0)
        until(lambda: never.done_listeners)
        interrupted(run.cancel)
        run.cancel()
        assert program.submit(1).wait(PATIENCE) == (1, 1)


def writing(call, interrupted):
    """A writer that kept its place would hold up the next for ever."""

    def add(x):
        x += 1

    x, others = np.zeros(2), set(access._Table.writers)
    with engine_that_closes() as engine:
        program = engine.compile(ab.trace(add, x), jit=False)
        interrupted(partial(call, program, x))
        program.submit(x).wait(PATIENCE)
        assert x.tolist() in ([1, 1], [2, 2])
    assert others.issuperset(access._Table.writers)


@scenario
def calling_a_writer_inline(interrupted):
    writing(ab.Program.__call__, interrupted)


@scenario
def submitting_a_writer(interrupted):
    writing(ab.Program.submit, interrupted)


@scenario
def cancelling_a_queued_run(interrupted):
    release, x = ab.Future(), np.zeros(2)
    with engine_that_closes() as engine:
        graph = single(ab.task(lambda x: release, mutates=[0]))
        program = engine.compile(graph, max_in_flight=1, max_queued=1)
        first, queued = program.submit(x), program.submit(x)
        until(lambda: release.done_listeners and not engine.work_scheduler.workers._unfinished)
        interrupted(queued.cancel)
        queued.cancel()
        last = program.submit(x)
        release.set_result(1)
        assert ab.wait_all([first, last], PATIENCE) == [1, 1]


@scenario
def cancelling_a_coroutine(interrupted):
    started = threading.Event()

    async def for_ever():
        started.set()
        await asyncio.Event().wait()

    with engine_that_closes() as engine:
        job = engine.submit(for_ever)
        assert started.wait(PATIENCE)
        until(lambda: not engine.work_scheduler.workers._unfinished)
        interrupted(job.cancel)
        job.cancel()


DOUBLING = ab.trace(lambda x: x * 2, np.ones(2), dynamic={"x": [0]})


def doubling(engine):
    return ab.Batcher(engine.compile(DOUBLING), max_size=4, max_delay=1000)


@scenario
def asking_a_batcher(interrupted):
    with engine_that_closes() as engine:
        batcher = doubling(engine)
        interrupted(lambda: batcher.submit(np.ones(1)).wait())
        assert batcher.submit(np.ones(1)).wait(PATIENCE).tolist() == [2]


def with_a_busy_batcher(interrupted_use):
    """A batch runs and a request waits, while `interrupted_use` changes the queue."""
    started, release = threading.Event(), ab.Future()

    def double(x):
        started.set()
        return release.then(lambda _: x * 2)

    with engine_that_closes(threads=2) as engine:
        batcher = ab.Batcher(engine.compile(single(double)), max_size=2, max_delay=1000)
        running = batcher.submit(np.ones(1))
        assert started.wait(PATIENCE)
        waiting = batcher.submit(np.ones(1))
        interrupted_use(batcher)
        release.set_result(None)
        for request in (running, waiting, batcher.submit(np.ones(1))):
            assert request.wait(PATIENCE).tolist() == [2]


@scenario
def filling_a_batch_of_other_callers(interrupted):
    with_a_busy_batcher(lambda batcher: interrupted(partial(batcher.submit, np.ones(1))))


@scenario
def withdrawing_a_batched_request(interrupted):
    with_a_busy_batcher(lambda batcher: interrupted(batcher.submit(np.ones((1, 2))).cancel))


@scenario
def completing_the_input_of_a_batched_request(interrupted):
    rows = ab.Future()
    with engine_that_closes() as engine:
        request = doubling(engine).submit(rows)
        until(lambda: rows.done_listeners and not engine.work_scheduler.workers._unfinished)
        interrupted(partial(rows.set_result, np.ones(1)))
        rows.try_set_result(np.ones(1))
        ends(request)


@scenario
def reading_a_pipeline(interrupted):
    with engine_that_closes() as engine:
        pipeline = ab.Pipeline(engine, [ab.task(abs, ordered=True)])
        with contextlib.closing(pipeline.map([-1, -2])) as results:
            interrupted(partial(next, results))
        assert list(pipeline.map([-3])) == [3]
        until(lambda: not engine.work_scheduler.pending)


@scenario
def starting_the_first_timer(interrupted):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timers, "clock", timers.Clock())
        interrupted(lambda: ab.after(3600).cancel())
        ends(ab.after(0).then(id))


@scenario
def completing_what_has_a_limit_and_a_rival(interrupted):
    future = ab.Future()
    children = [future.within(3600).then(id), ab.first_success([ab.Future(), future]).then(id)]
    interrupted(partial(future.set_result, 1))
    future.try_set_result(1)
    ends(*children)


@scenario
def completing_what_has_a_limit_whose_timer_has_a_callback(interrupted):
    future = ab.Future()
    limited = future.within(3600)
    children = [limited.then(id), *(timer.then(id) for timer in limited.awaited())]
    interrupted(partial(future.set_result, 1))
    future.try_set_result(1)
    ends(children[0])


@scenario
def cancelling_a_group(interrupted):
    with engine_that_closes() as engine:
        with engine.group() as group:
            members = [group.add(ab.Future()), group.submit(id, ab.Future())]
            children = [member.then(id) for member in members]
            interrupted(group.cancel)
            group.cancel()
        ends(*children)


@scenario
def the_block_of_a_group(interrupted):
    def block():
        with engine.group() as group:
            group.submit(int)
            group.add(ab.after(0))

    with engine_that_closes() as engine:
        interrupted(block)


@scenario
def calling_through_an_executor(interrupted):
    with engine_that_closes() as engine, engine.as_executor() as executor:
        interrupted(partial(executor.submit, int))


def closing(cancel, interrupted):
    with engine_that_closes() as engine:
        never = ab.Future()
        children = [engine.submit(id, never).then(id) for _ in range(2)]
        until(lambda: len(never.done_listeners) == 2)
        interrupted(partial(engine.close, cancel))
    ends(*children)


@scenario
def closing_an_engine(interrupted):
    closing(False, interrupted)


@scenario
def closing_an_engine_and_cancelling(interrupted):
    closing(True, interrupted)


@pytest.mark.parametrize("play", SCENARIOS, ids=lambda function: function.__name__)
def test_the_interrupt_is_raised_and_nothing_hangs(play):
    for point in itertools.count():
        interrupter = Interrupter(point)
        try:
            play(interrupter)
        except BaseException as error:
            error.add_note(f"interrupted on {getattr(interrupter, 'place', 'nothing')}")
            raise
        if not interrupter.has_struck:
            break
    assert point > 5
