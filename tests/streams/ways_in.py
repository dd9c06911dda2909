"""The ways into user code. Each starts `code` on `given`, under the submitter's streams."""

import dataclasses
from collections.abc import Callable

import numpy as np

import anabranch as ab
from tests.streams import work

OUTCOMES = ("value", "error", "late error", "late error in the input", "cancel", "fault")
INPUTS = ("an array", "a done future", "a pending future")


@dataclasses.dataclass(frozen=True)
class Way:
    start: Callable
    is_placed: bool = False  # It names its device, so its input may lie elsewhere.
    is_callback: bool = False  # It is given the future, and not the value.
    is_inline: bool = False  # It may run on the test's own thread.
    is_lazy: bool = False
    is_pipeline: bool = False
    has_state: bool = True  # It may write in place.
    waits_for_input: bool = False  # It starts only once the input's device work has ended.
    late_error: str = "waited for"  # Or "returned" as a future, or raised by a later "node".
    outcomes: tuple = OUTCOMES
    loop: str | None = None  # The loop that it is submitted from.
    helpers: Callable | None = None  # How a coroutine awaits its helpers.


def submit(scene, code, given):
    return scene.engine.submit(code, given)


def task(is_placed=False, **options):
    def start(scene, code, given):
        device = scene.home if is_placed else None
        return scene.engine.submit(ab.task(code, device, **options), given)

    return Way(start, is_placed=is_placed, late_error="returned")


def then_async(scene, code, given):
    def callback(parent):
        value = code(parent)
        if isinstance(value, ab.Future):
            return value
        future = ab.Future()
        future.set_result(value)
        return future

    return given.then_async(callback)


def add_done_callback(scene, code, given):
    """It gives no future, so the callback completes one, and names all that it has touched."""
    reported, touched = ab.Future(), scene.touched

    def callback(parent):
        try:
            value = code(parent)
        except Exception as error:
            reported.set_result(error, arrays=touched)
        else:
            reported.set_result(value, arrays=[*touched, value])

    def unpack(done):
        if isinstance(done.value(), Exception):
            raise done.value()
        return done.value()

    given.add_done_callback(callback)
    return reported.then(unpack)


def run(scene, code, given):
    example, is_late = np.ones(work.SIZE), scene.case.outcome == "late error"
    step = ab.task(code, mutates=[0] if scene.case.writes_input else [], returns=example)
    good = np.arange(work.SIZE)
    graph = ab.trace(lambda x, i: work.look_up(step(x), i) if is_late else step(x), example, good)
    program = scene.engine.compile(graph, device=scene.home, optimize=False, jit=False)
    return program.submit(given, work.BAD_INDEX)


def batched(scene, code, given):
    example = np.ones(work.SIZE)
    step = ab.task(code, returns=example)
    graph = ab.trace(lambda x: step(x), example, dynamic={"x": [0]})
    program = scene.engine.compile(graph, device=scene.home, optimize=False, jit=False)
    return ab.Batcher(program, max_size=work.SIZE, max_delay=0).submit(given)


def pipeline(is_placed, flushes):
    """These give stages, and not a future."""

    def start(scene, code, given):
        kept = []

        def keep(x):
            kept.append(x)

        def drop_kept(value):  # A flush would wait for the device behind its own stage's SKIP.
            return ab.Pipeline.SKIP if value is None else value

        def flush():
            return code(kept.pop()) if kept else ab.Pipeline.SKIP

        stage = keep if flushes else code
        stage = ab.task(stage, scene.home) if is_placed else stage
        return [ab.Pipeline.stage(stage, flush=flush), drop_kept] if flushes else [stage]

    outcomes = tuple(outcome for outcome in OUTCOMES if outcome != "cancel")
    return Way(start, is_placed, is_pipeline=True, late_error="returned", outcomes=outcomes)


def coroutine(loop, helpers, is_placed=False):
    start = task(is_placed).start if is_placed else submit
    return Way(start, is_placed, loop=loop, helpers=helpers)


def coroutine_callback(loop, helpers):
    def start(scene, code, given):
        return given.then_async(code)

    return Way(start, is_callback=True, loop=loop, helpers=helpers)


WAYS_IN = {
    "a function": Way(submit, late_error="returned"),
    "a placed task": task(is_placed=True),
    "an ordered task": task(ordered=True),
    "a blocking task": task(is_placed=True, blocking=True),
    "then": Way(lambda scene, code, given: given.then(code), is_callback=True, is_inline=True),
    "then on the engine": Way(
        lambda scene, code, given: given.then(code, executor=scene.engine), is_callback=True
    ),
    "then on a thread pool": Way(
        lambda scene, code, given: given.then(code, executor=scene.bench.threads), is_callback=True
    ),
    "then_async": Way(then_async, is_callback=True, is_inline=True, late_error="returned"),
    "add_done_callback": Way(
        add_done_callback, is_callback=True, is_inline=True, outcomes=OUTCOMES[:4]
    ),
    "a lazy": Way(lambda scene, code, given: ab.Lazy(code, given), is_inline=True, is_lazy=True),
    "a coroutine on the engine's loop": coroutine(None, work.in_turn),
    "a coroutine with asyncio.gather": coroutine("asyncio", work.under_gather),
    "a placed coroutine with a TaskGroup": coroutine("asyncio", work.in_task_group, True),
    "a placed coroutine on trio": coroutine("trio", work.in_turn, True),
    "a coroutine with a nursery": coroutine("trio", work.in_nursery),
    "a coroutine callback": coroutine_callback("asyncio", work.under_gather),
    "a task in a run": Way(run, is_placed=True, late_error="node"),
    "a batched task": Way(batched, is_placed=True, has_state=False, waits_for_input=True),
    "a stage": pipeline(is_placed=False, flushes=False),
    "a placed stage": pipeline(is_placed=True, flushes=False),
    "a flush": pipeline(is_placed=False, flushes=True),
    "a placed stage's flush": pipeline(is_placed=True, flushes=True),
}
