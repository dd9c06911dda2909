"""A run that ends early leaves the state whole, or says that it has not."""

import os
import threading

import numpy as np
import pytest

import anabranch as ab
from tests.engine.runtime.test_process import output_of
from tests.rigs import TIMEOUT, until_quiet

SMALL, LARGE = 4, 100_000


class Pause:
    """A task that passes a number on. It fails on a negative one, and holds 2 until released."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self, x, *earlier):
        if x < 0:
            raise KeyError("negative")
        if x == 2:
            self.reached.set()
            assert self.released.wait(TIMEOUT)
        return float(x)

    def end_early(self, program, how):
        if how == "failed":
            with pytest.raises(KeyError):
                program(-1.0)
        else:
            run = program.submit(2.0)
            assert self.reached.wait(TIMEOUT)
            run.cancel()
            self.released.set()


def counters(size, pause_before=1):
    """A graph that adds its input to two buffers, and returns their first elements."""
    graph, pause, totals = ab.Graph(), Pause(), []
    x = graph.input("x", float)
    for index in range(3):
        if index == pause_before:
            x = graph.call(ab.task(pause, device="cpu"), x, *totals)
            x.type = ab.ir.ScalarType(float)
        if index < 2:
            buffer = graph.value_of(np.zeros(size))
            totals.append(graph.call(np.max, graph.call(np.add, buffer, x, out=buffer)))
    graph.output(*totals)
    return graph, pause


def totals(program):
    return [float(total) for total in ab.to_host(program(1.0))]


@pytest.mark.parametrize("how", ["failed", "was cancelled"])
def test_writes_to_small_state_are_undone(engine, how):
    graph, pause = counters(SMALL)
    program = engine.compile(graph)
    assert totals(program) == [1, 1]
    pause.end_early(program, how)
    assert totals(program) == [2, 2]


@pytest.mark.parametrize("how", ["failed", "was cancelled"])
@pytest.mark.parametrize(("device", "size"), [("cpu", LARGE), ("sim:0", SMALL)])
def test_other_state_is_refused_until_it_is_reset(engine, device, size, how):
    graph, pause = counters(size)
    program = engine.compile(graph, device=device)
    assert totals(program) == [1, 1]
    pause.end_early(program, how)
    for _ in range(2):
        with pytest.raises(ab.StateError, match=rf"{how} .*test_state.py:\d+.*program.reset\(\)"):
            program(1.0)
    program.reset()
    assert [totals(program), totals(program)] == [[1, 1], [2, 2]]


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize(("pause_before", "expected"), [(0, [1, 1]), (2, [0, 0])])
def test_a_failure_before_or_after_all_writes_does_no_harm(engine, size, pause_before, expected):
    graph, pause = counters(size, pause_before)
    program = engine.compile(graph)
    pause.end_early(program, "failed")
    assert totals(program) == expected


def test_a_write_that_refuses_its_index_does_no_harm(engine):
    graph = ab.Graph()
    buffer = graph.value_of(np.zeros(LARGE))
    graph.call("numpy.ndarray.__setitem__", buffer, graph.input("index", int), 1.0)
    graph.output(graph.call(np.sum, buffer))
    program = engine.compile(graph)
    with pytest.raises(IndexError):
        program(LARGE)
    assert program(0) == 1


def test_a_device_fault_counts_only_while_writes_are_queued(engine):
    program = engine.compile(counters(SMALL, pause_before=0)[0], device="sim:0")
    assert totals(program) == [1, 1]
    until_quiet(engine)
    with ab.testing.inject_fault("sim:0", OSError("fell off the bus")):
        pass
    assert totals(program) == [2, 2]
    with ab.testing.hold("sim:0"):
        program.submit(1.0).wait(TIMEOUT)
        until_quiet(engine)
        with ab.testing.inject_fault("sim:0", OSError("fell off the bus")):
            pass
    with pytest.raises(ab.StateError, match="lost its device"):
        program(1.0)
    program.reset()
    assert totals(program) == [1, 1]


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_a_reset_takes_its_place_among_the_runs(engine, device):
    graph, pause = counters(SMALL)
    program = engine.compile(graph, device=device)
    runs = [program.submit(2.0), program.submit(1.0)]
    assert pause.reached.wait(TIMEOUT)
    program.reset()
    runs.append(program.submit(1.0))
    pause.released.set()
    assert ab.to_host(ab.wait_all(runs)) == [(2, 2), (3, 3), (1, 1)]


@pytest.mark.parametrize("how", ["failed", "was cancelled"])
def test_ordered_tasks_that_are_out_of_step_are_refused(engine, how):
    graph, pause, first, second = ab.Graph(), Pause(), [], []
    x = graph.input("x")
    called = graph.call(ab.task(first.append, ordered=True), x)
    graph.call(ab.task(second.append, ordered=True), graph.call(pause, x, called))
    program = engine.compile(graph)
    pause.end_early(program, how)
    with pytest.raises(ab.StateError, match=how):
        program(1.0)
    first.clear()
    program.reset()
    program(1.0)
    assert first == second == [1.0]


@pytest.mark.parametrize("how", ["failed", "was cancelled"])
def test_a_run_that_ends_between_two_calls_of_one_ordered_task_is_refused(engine, how):
    graph, pause, calls = ab.Graph(), Pause(), []
    x, note = graph.input("x"), ab.task(calls.append, ordered=True)
    graph.call(note, graph.call(pause, x, graph.call(note, x)))
    program = engine.compile(graph)
    pause.end_early(program, how)
    with pytest.raises(ab.StateError, match=how):
        program(1.0)
    assert len(calls) == 1


def test_a_write_that_finds_a_bad_index_halfway_is_refused(engine):
    graph = ab.Graph()
    buffer = graph.value_of(np.zeros(LARGE))
    graph.call(np.put, buffer, graph.input("indices"), 1.0)
    graph.output(graph.call(np.sum, buffer))
    program = engine.compile(graph)
    with pytest.raises(IndexError):
        program([0, LARGE])
    with pytest.raises(ab.StateError):
        program([1])


@pytest.mark.parametrize("devices", [["cpu", "cpu", "cpu"], ["sim:0", "cpu", "sim:1"]])
def test_the_stages_of_a_split_graph_stay_in_step(engine, devices):
    graph, pause = ab.Graph(), Pause()
    x = graph.input("x", float)
    first, second = (graph.constant(np.zeros(SMALL)) for _ in range(2))
    total = graph.call(np.max, graph.call(np.add, first, x, out=first))
    with graph.in_scope("check"):
        x = graph.call(pause, x, total)
    with graph.in_scope("second"):
        graph.output(total, graph.call(np.max, graph.call(np.add, second, x, out=second)))
    programs = [engine.compile(stage) for stage in ab.split(graph, devices, ["check", "second"])]
    pipeline = ab.Pipeline(engine, programs)
    assert ab.to_host(list(pipeline.map([1.0, 3.0]))) == [(1, 1), (4, 4)]
    assert list(map(type, pipeline.map([-1.0, 1.0], True))) == [KeyError, ab.StateError]
    for program in programs:
        program.reset()
    assert ab.to_host(list(pipeline.map([1.0]))) == [(1, 1)]


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_forked_child_never_reads_what_a_run_in_the_parent_has_half_written():
    script = f"""
        engine, gate, programs = ab.Engine(), ab.Future(), []
        reached = threading.Semaphore(0)
        pause = lambda waits, half: reached.release() or (gate if waits else 0.5)
        for size in ({SMALL}, {LARGE}):
            graph = ab.Graph()
            total, waits = graph.value_of(np.zeros(size)), graph.input("waits")
            half = graph.call(np.max, graph.call(np.add, total, 0.5, out=total))
            rest = graph.call(pause, waits, half)
            graph.output(graph.call(np.max, graph.call(np.add, total, rest, out=total)))
            programs.append(engine.compile(graph, jit=False))
            programs[-1].submit(True)
            reached.acquire()
        if (pid := os.fork()) == 0:
            signal.alarm(40)
            for program in programs:
                try:
                    print(program(False), flush=True)
                except ab.StateError:
                    print("refused", flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        gate.set_result(0.5)
    """
    assert output_of(script) == ["1.0", "refused"]
