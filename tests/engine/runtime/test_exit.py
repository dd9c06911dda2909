"""What becomes of accepted work when the interpreter exits, each case in a process of its own."""

import os
import textwrap

import pytest

from tests.engine.runtime import test_process

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")

PRELUDE = """
import asyncio, atexit

engine = ab.Engine(threads=2, manage_blas=False)

def say(word, *others):
    os.write(1, f"{word}\\n".encode())
    return word

def until_exit():
    while not ab.stop_requested():
        time.sleep(0.001)

def single(function):
    graph = ab.Graph()
    graph.output(graph.call(function, graph.input("x")))
    return graph
"""
ACCEPTED = """
    late = engine.submit(until_exit)
    engine.submit(say, "task", late)
    engine.submit(ab.task(say, blocking=True), "blocking", late)
    engine.submit(ab.task(say, ordered=True), "ordered", late)
    engine.submit(lambda own, _: own.submit(say, "nested").wait(), engine, late)
    engine.compile(single(lambda _: say("run")), max_in_flight=1).submit(late)
    batcher = ab.Batcher(engine.compile(single(lambda x: (say("batch"), x)[1])), 4, 1000)
    batcher.submit(engine.submit(lambda _: np.ones(1), late))
"""
EVERYTHING = ["batch", "blocking", "nested", "ordered", "run", "task"]


def run(*parts):
    return test_process.run(PRELUDE + "".join(map(textwrap.dedent, parts)))


def output_of(*parts):
    done = run(*parts)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_accepted_work_finishes_at_a_normal_exit():
    assert sorted(output_of(ACCEPTED, "sys.exit()")) == EVERYTHING


@pytest.mark.parametrize("ending", ["raise ValueError", "ctrl_c(); time.sleep(60)"])
def test_an_exit_by_an_error_or_ctrl_c_cancels(ending):
    done = run(ACCEPTED, ending)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert "gave up waiting" not in done.stderr


def test_ctrl_c_while_the_exit_waits_cancels_the_rest():
    script = """
        def slow():
            until_exit()
            ctrl_c()
            while not last.done():
                time.sleep(0.001)
        last = engine.submit(say, "ran", engine.submit(slow))
    """
    done = run(script)
    assert ("KeyboardInterrupt" in done.stderr, done.stdout) == (True, "")


def test_work_finishes_before_exit_handlers_and_theirs_finishes_too():
    script = """
        atexit.register(lambda: engine.submit(say, "submitted", engine.submit(until_exit)))
        atexit.register(lambda: say(engine.submit(str, "handler").wait()))
        engine.submit(say, "task", engine.submit(until_exit))
    """
    assert output_of(script) == ["task", "handler", "submitted"]


def test_work_may_pass_between_two_engines_during_the_exit():
    script = """
        other = ab.Engine(threads=1, manage_blas=False)
        def relay(count):
            until_exit()
            (engine, other)[count % 2].submit(relay, count - 1) if count else say("arrived")
        engine.submit(relay, 20)
    """
    assert output_of(script) == ["arrived"]


def test_a_thread_that_keeps_the_program_alive_can_go_on_using_the_engine():
    script = """
        def serve():
            threading.main_thread().join()
            say(engine.submit(ab.stop_requested).wait())
            engine.submit(say, "last", engine.submit(until_exit))
        threading.Thread(target=serve).start()
    """
    assert output_of(script) == ["False", "last"]


def test_a_child_of_multiprocessing_finishes_its_work():
    """A forked one ends by `os._exit`, and runs no exit handler."""
    child = test_process.PRELUDE + PRELUDE + textwrap.dedent(ACCEPTED)
    script = f"""
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=exec, args=({child!r}, {{}}))
        child.start()
        child.join()
        sys.exit(child.exitcode)
    """
    assert sorted(output_of(script)) == EVERYTHING


def test_the_exit_cancels_coroutines_closes_pipelines_and_leaves_what_cannot_start():
    script = """
        started = threading.Event()
        async def for_ever():
            try:
                started.set()
                await asyncio.Event().wait()
            finally:
                say("coroutine")
        def source():
            try:
                yield from range(10**9)
            finally:
                say("source")
        async def async_source():
            try:
                for number in range(10**9):
                    yield number
            finally:
                await asyncio.sleep(0)
                say("async_source")
        engine.submit(for_ever)
        started.wait()
        unread = [ab.Pipeline(engine, [abs]).map(items) for items in (source(), async_source())]
        [*map(next, unread)]
        engine.submit(say, ab.Future()).add_done_callback(lambda _: say("callback"))
    """
    assert sorted(output_of(script)) == ["async_source", "coroutine", "source"]


READERS = {
    "a pool's thread": "ThreadPoolExecutor().submit(read, engine)",
    "a thread": "threading.Thread(target=read, args=[engine]).start()",
    "another engine": "engine.submit(lambda other: until_exit() or read(other), ab.Engine(1))",
    "a task's thread": "engine.submit(lambda: until_exit() or in_thread(lambda: read(engine)))",
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_what_the_exit_waits_for_may_go_on_using_engines(reader):
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        def in_thread(function):
            (thread := threading.Thread(target=function)).start()
            thread.join()
        def read(engine):
            while not threading._SHUTTING_DOWN:
                time.sleep(0.001)
            say(sum(ab.Pipeline(engine, [abs]).map(engine.submit(abs, n) for n in range(20))))
        engine.submit(ab.task(say, ordered=True), ab.Future())
        {reader}
    """
    done = run(script)
    assert (done.stdout.split(), done.stderr) == (["190"], "")


def test_the_exit_finishes_the_work_behind_one_whose_input_never_comes():
    script = """
        step = ab.task(say, ordered=True)
        engine.submit(step, ab.Future())
        engine.submit(step, "saved")
    """
    assert run(script).stdout.split() == ["saved"]


def test_a_child_that_a_task_forks_has_no_loop_of_its_parents():
    script = """
        def fork():
            if (pid := os.fork()) == 0:
                say(ab.Engine(1).submit(asyncio.sleep, 0, "slept").result(10))
                os._exit(0)
            os.waitpid(pid, 0)
        async def main():
            await engine.submit(fork)
        asyncio.run(main())
    """
    assert run(script).stdout.split() == ["slept"]
