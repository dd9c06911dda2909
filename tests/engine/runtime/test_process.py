"""Importing, Ctrl-C, exit and fork, each in a process of its own."""

import os
import pickle
import subprocess
import sys
import textwrap

import pytest

import anabranch as ab

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import anabranch as ab

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.

def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)

def ctrl_c_once_asleep():
    main = threading.main_thread().ident
    def watch():
        while sys._current_frames()[main].f_code.co_name not in ("block", "_sleep"):
            time.sleep(0.001)
        time.sleep(0.01)
        ctrl_c()
    threading.Thread(target=watch, daemon=True).start()
"""


def run(script):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def output_of(script):
    done = run(script)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_futures_need_no_more_than_numpy():
    script = """
        ab.Future().then(print)
        heavy = {"anyio", "asyncio", "cupy", "lark", "ml_dtypes", "rich", "threadpoolctl", "typer"}
        ours = ("anabranch.engine", "anabranch.devices.sim")
        print(*[name for name in sys.modules if name in heavy or name.startswith(ours)])
    """
    assert output_of(script) == []


def test_a_plain_submit_loads_only_the_scheduler():
    script = """
        with ab.Engine() as engine:
            assert engine.submit(abs, -1).result() == 1
        print(*[name[17:] for name in sys.modules if name.startswith("anabranch.engine.")])
    """
    loaded = output_of(script)
    parts = {name.partition(".")[0] for name in loaded}
    assert parts == {
        "engine",
        "errors",
        "late_imports",
        "ir",
        "ordering",
        "runtime",
        "statistics",
        "threads",
    }
    of_graphs = {name for name in loaded if name.startswith("ir.")}
    assert of_graphs == {"ir.operators", "ir.recording", "ir.task"}


def test_a_plan_that_is_made_by_hand_runs_with_no_operator_loaded():
    script = """
        from contextvars import Context
        from anabranch.devices import CPU
        from anabranch.engine.runtime.inline import run_inline
        from anabranch.engine.runtime.plan import Plan, Strand
        from anabranch.engine.runtime.run import Run
        from anabranch.engine.runtime.scheduler import Scheduler

        def strand(target, compute, *after):
            made = Strand(CPU, list(after))
            made.function = lambda slots, strand_run: slots.__setitem__(target, compute(slots))
            made.suspends, made.is_opaque = False, True
            for earlier in after:
                earlier.successors.append(made)
            return made

        def meeting(result):
            both.wait(30)
            return result

        left = strand(1, lambda slots: meeting(slots[0] + 1))
        right = strand(2, lambda slots: meeting(slots[0] * 2))
        last = strand(3, lambda slots: slots[1] * slots[2], left, right)
        last.join = 0
        plan = Plan([left, right, last], [right, left], [last], [None] * 4, [3], [[0, 1]], None)

        both, scheduler = threading.Barrier(2), Scheduler(2, manage_blas=False)
        run = Run(scheduler, None, Context())
        future = run.future
        run.begin(lambda root: run.run_plan(plan, {}, [3], root), ())
        print(future.result(30))
        both = threading.Barrier(1)
        print(run_inline(plan, [4], None))
        above = ("ops", "compiler", "kernels", "profiling", "programs")
        print(*[part for part in above if f"anabranch.engine.{part}" in sys.modules])
    """
    assert output_of(script) == ["24", "40"]


@pytest.mark.parametrize(
    "look_up",
    [
        "REGISTRY['numpy.add']",
        "REGISTRY.get('numpy.add')",
        "'numpy.add' in REGISTRY",
        "'numpy.add' in dict(REGISTRY)",
        "(g := ab.Graph()).call(np.add, g.input('x'), 1).producer.target == 'numpy.add'",
    ],
)
def test_the_first_look_up_finds_the_built_in_operators(look_up):
    script = f"""
        from anabranch.engine.ir.operators import REGISTRY
        ab.Graph
        print("anabranch.engine.ops" in sys.modules, bool({look_up}))
    """
    assert output_of(script) == ["False", "True"]


def test_a_graph_is_unpickled_before_any_operator_has_been_loaded():
    sent = pickle.dumps(ab.trace(lambda x: x * 3, 1.0))
    script = f"""
        import pickle
        graph = pickle.loads({sent!r})
        graph.verify()
        print(ab.Engine().compile(graph)(2.0))
    """
    assert output_of(script) == ["6.0"]


def test_no_built_in_operator_is_declared_twice():
    script = """
        from anabranch.engine.ir.operators import REGISTRY
        names = []
        def note(registry, name, op):
            names.append(name)
            dict.__setitem__(registry, name, op)
        type(REGISTRY).__setitem__ = note
        print(len(REGISTRY) == len(names) > 500)
    """
    assert output_of(script) == ["True"]


def test_threads_may_race_to_the_first_use():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        engine, start = ab.Engine(), threading.Barrier(4)

        def by_hand():
            graph = ab.Graph()
            graph.output(graph.call(np.negative, graph.input("x")))
            return engine.compile(graph)(np.int64(1))

        def traced():
            return ab.interpret(ab.trace(lambda x: x.sum(), np.ones(2)), np.ones(2))

        def displace():
            try:
                ab.register_op("numpy.add", lambda xp, x: x)
            except ValueError:
                return "refused"

        def profiled():
            with engine.profile():
                return engine.submit(abs, -3).result()

        with ThreadPoolExecutor(4) as pool:
            uses = [by_hand, traced, displace, profiled]
            print(*pool.map(lambda use: (start.wait(), use())[1], uses))
    """
    assert output_of(script) == ["-1", "2.0", "refused", "3"]


@pytest.mark.parametrize(
    "use", ["ab.Graph", "__import__('anabranch.ir')", "__import__('anabranch.engine.ir.graph')"]
)
def test_a_child_that_is_forked_during_the_first_use_of_graphs_can_make_one(use):
    script = f"""
        engine, inside, forking = ab.Engine(), threading.Event(), threading.Event()

        def pause(frame, event, argument):
            if frame.f_globals.get("__name__") == "anabranch.engine.ir.nodes":
                sys.setprofile(None)
                inside.set()
                forking.wait()

        os.register_at_fork(before=forking.set)
        threading.Thread(target=lambda: (sys.setprofile(pause), {use})).start()
        inside.wait()
        if (pid := os.fork()) == 0:
            signal.alarm(20)
            print(len(ab.Graph().inputs), flush=True)
            os._exit(0)
        print(os.waitpid(pid, 0)[1])
    """
    assert output_of(script) == ["0", "0"]


def test_a_child_that_is_forked_during_the_first_compile_can_compile():
    script = """
        engine, graph = ab.Engine(), ab.Graph()
        graph.output(graph.input("x"))
        inside, forking = threading.Event(), threading.Event()

        class Finder:
            def find_spec(name, *rest):
                if name == "anabranch.engine.compiler.planner":
                    inside.set()
                    forking.wait()

        sys.meta_path.insert(0, Finder)
        os.register_at_fork(before=forking.set)
        threading.Thread(target=engine.compile, args=[graph]).start()
        inside.wait()
        if (pid := os.fork()) == 0:
            signal.alarm(20)
            print(engine.compile(graph)(7), flush=True)
            os._exit(0)
        print(os.waitpid(pid, 0)[1])
    """
    assert output_of(script) == ["7", "0"]


def test_ctrl_c_interrupts_every_wait():
    script = """
        stream, inside = ab.Stream("sim:0"), ab.Future()
        child = inside.then(lambda parent: ab.Future().wait())
        with stream:
            array = ab.Device("sim:0").xp.ones(1)
        with ab.testing.hold(stream), stream:
            queued = ab.Future()
            queued.set_result(array)
            waits = [
                ab.Future().wait, ab.Future().result, lambda: ab.wait_all([ab.Future()]),
                lambda: list(ab.as_completed([ab.Future()])), lambda: inside.set_result(1),
                stream.synchronize, queued.result, lambda: ab.to_host(array),
            ]
            for wait in waits:
                ctrl_c_once_asleep()
                try:
                    wait()
                except KeyboardInterrupt:
                    print("interrupted")
        print(type(child.exception()).__name__)
    """
    assert output_of(script) == ["interrupted"] * 8 + ["KeyboardInterrupt"]


def test_ctrl_c_stops_a_run_and_the_next_one_works():
    script = """
        started = []
        def node(n):
            started.append(n)
            if len(started) == 10:
                ctrl_c_once_asleep()
                while not ab.stop_requested():
                    time.sleep(0.001)
            return n + 1
        graph = ab.Graph()
        value = graph.input("n")
        for _ in range(1000):
            value = graph.call(node, value)
        graph.output(value)
        with ab.Engine(threads=1) as engine:
            program = engine.compile(graph)
            try:
                program(0)
            except KeyboardInterrupt:
                print(engine.submit(len, started).wait(), program(0))
    """
    assert output_of(script) == ["10", "1000"]


@pytest.mark.parametrize("opening", ["with ab.Engine() as engine:", "if engine := ab.Engine():"])
def test_ctrl_c_with_a_stuck_node_exits_and_names_it(opening):
    script = f"""
        def stuck_on_purpose():
            ctrl_c_once_asleep()
            threading.Event().wait()
        graph = ab.Graph()
        graph.output(graph.call(stuck_on_purpose))
        {opening}
            engine.compile(graph)()
    """
    stderr = run(script).stderr
    assert "KeyboardInterrupt" in stderr
    assert stderr.count("gave up waiting after 2 s for node %v0 (task stuck_on_purpose)") == 1


def test_exit_does_not_wait_for_pending_work():
    script = """
        import asyncio
        engine = ab.Engine(threads=1)
        engine.submit(asyncio.sleep, 1000)
        engine.submit(print, ab.Future())
        engine.submit(lambda: engine.submit(print, ab.Future()).wait()).then(ab.Future.exception)
        ab.Stream("cpu").submit(time.sleep, 1000)
        engine.submit(print, "bye").wait()
    """
    assert output_of(script) == ["bye"]


def test_a_forked_child_can_use_the_engine_and_never_waits_for_the_parents_work():
    script = """
        engine, stream, release = ab.Engine(threads=2), ab.Stream("cpu"), threading.Event()
        step = ab.task(lambda x: (x or release.wait()) + 0, ordered=True)
        graph = ab.Graph()
        graph.output(graph.call(step, graph.input("x")))
        program = engine.compile(graph, max_in_flight=1)
        program(1), stream.submit(int), stream.synchronize()
        inherited = [program.submit(0), engine.submit(release.wait)]
        if (pid := os.fork()) == 0:
            errors = [type(future.exception()).__name__ for future in inherited]
            stream.submit(print, *errors, program(5), engine.submit(abs, -6).wait())
            stream.synchronize()
            engine.close()
            sys.exit()
        os.waitpid(pid, 0)
        release.set()
        print(*ab.wait_all(inherited))
    """
    assert output_of(script) == ["EngineClosed", "EngineClosed", "5", "6", "1", "True"]


def test_a_fork_runs_no_callback_twice():
    script = """
        engine, gate = ab.Engine(), ab.Future()
        future = engine.submit(int, gate)
        child = future.then(lambda parent: print("callback", flush=True))
        if (pid := os.fork()) == 0:
            print(type(child.exception()).__name__, flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        gate.set_result(1)
        child.wait()
    """
    assert output_of(script) == ["EngineClosed", "callback"]


def test_ctrl_c_at_any_moment_leaves_nothing_taken_and_no_chain_pending():
    script = """
        import logging, random
        logging.disable()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # An interrupt in a finalizer is lost, and retried.
        rng, engine, step = random.Random(0), ab.Engine(), ab.task(abs, ordered=True)
        graph = ab.Graph()
        graph.output(graph.call(step, graph.input("x")))
        program = engine.compile(graph, max_in_flight=1)
        program(1), engine.submit(int).wait()

        def interrupted(work):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3), 0.5)
                while True:
                    work()
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)

        for _ in range(150):
            interrupted(lambda: (program(1), engine.submit(step, 1).wait()))
            assert program.submit(-2).wait(10) == engine.submit(step, -2).wait(10) == 2
            tail = head = ab.Future()
            for _ in range(2000):
                tail = tail.then(ab.Future.value)
            interrupted(lambda: head.done() or head.set_result(1))
            assert tail.done() or not head.done()
        engine.close()
        print("closed")
    """
    assert output_of(script) == ["closed"]
