"""What a profile records, as read back from its trace."""

import asyncio
import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.profiling.records import ClockReading
from anabranch.engine.profiling.timeline import _align
from anabranch.engine.runtime.jobs import Job
from anabranch.engine.runtime.run import Run
from tests.engine.profiling.traces import names, only, read
from tests.rigs import TIMEOUT, queued, until_quiet
from tests.stress.harness import until

X = np.linspace(0, 1, 64, dtype=np.float32)


def chain(x):
    return np.sort(np.sin(x)).sum()


def graph_of(*functions):
    """Independent calls of no arguments."""
    graph = ab.Graph()
    graph.output(*map(graph.call, functions))
    return graph


class Gate:
    """A task that says when it has begun, and returns when told."""

    __name__ = "gate"

    def __init__(self):
        self.entered, self.open = threading.Event(), threading.Event()

    def __call__(self, *args):
        self.entered.set()
        assert self.open.wait(TIMEOUT)


@pytest.mark.parametrize("is_inline", [True, False])
def test_every_node_of_a_program_compiled_earlier_is_recorded(engine, tmp_path, is_inline):
    program = engine.compile(ab.trace(chain, X), optimize=False)
    run = program if is_inline else lambda x: program.submit(x).result()
    run(X)
    with engine.profile() as profile:
        assert run(X) == chain(X)
    run(X)
    trace = read(profile, tmp_path)
    assert names(trace.slices) == ["numpy.sin", "numpy.sort", "numpy.sum"]
    assert {found.lane for found in trace.slices} == {"MainThread" if is_inline else "worker 1"}
    assert trace.slices[0].args["source"] == f"{__file__}:{chain.__code__.co_firstlineno + 1}"
    assert [(run.name, run.outcome) for run in trace.runs] == [("program 1", "succeeded")]


def test_nodes_that_ran_together_overlap_on_lanes_of_their_own(engine, tmp_path):
    everyone = threading.Barrier(3, timeout=TIMEOUT)
    program = engine.compile(graph_of(*[everyone.wait] * 3))
    with engine.profile() as profile:
        program()
    slices = read(profile, tmp_path).slices
    assert len(slices) == len({found.lane for found in slices}) == 3
    assert max(found.start for found in slices) < min(found.end for found in slices)


def test_runs_from_many_threads_are_told_apart(engine, tmp_path):
    program = engine.compile(ab.trace(chain, X), optimize=False)
    with engine.profile() as profile:
        submits = [engine.submit(program.submit, X) for _ in range(40)]
        assert ab.wait_all(submits) == [chain(X)] * 40
    trace = read(profile, tmp_path)
    assert len(trace.runs) == 40
    for run in trace.runs:
        own = [found for found in trace.slices if found.args.get("run") == run.run]
        assert names(own) == ["numpy.sin", "numpy.sort", "numpy.sum"]


def test_the_nodes_inside_blocks_forks_and_lazies_are_recorded(engine, tmp_path):
    def model(x):
        forked, lazy = ab.fork(np.cos, x), ab.Lazy(np.tan, x)
        x = ab.cond(x.sum() > 0, np.exp, np.log, x)
        _, x = ab.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, np.tanh(x)), 0, x)
        return x + ab.join(forked) + ab.join(lazy)

    program = engine.compile(ab.trace(model, X + 1), optimize=False)
    with engine.profile() as profile:
        np.testing.assert_array_equal(program(X), model(X))
    ran = names(read(profile, tmp_path).host)
    counts = {"cos": 1, "tan": 1, "exp": 1, "log": 0, "tanh": 3}
    assert {name: ran.count(f"numpy.{name}") for name in counts} == counts
    assert ran.count("prim.Loop") == 1


def test_a_run_is_covered_whole_or_not_at_all(engine, tmp_path):
    def model(x):
        return ab.join(ab.fork(np.cos, x))

    program = engine.compile(ab.trace(model, X), optimize=False)
    early_input, late_input = ab.Future(), ab.Future()
    early = program.submit(early_input)
    with engine.profile() as profile:
        late = program.submit(late_input)
        early_input.set_result(X)
        early.result()
    assert [run.outcome for run in read(profile, tmp_path).runs] == ["still running"]
    late_input.set_result(X)
    late.result()
    assert names(read(profile, tmp_path).host).count("numpy.cos") == 1


def test_submitted_functions_of_every_kind_are_recorded_once(engine, tmp_path):
    async def fetch():
        await asyncio.sleep(0)
        return 1

    @ab.task(blocking=True)
    def load():
        return 2

    def after(parent):
        return parent.value()

    with engine.profile() as profile:
        parts = [engine.submit(fetch), engine.submit(load), engine.submit(int, "3")]
        assert engine.submit(sum, parts).then(after, executor=engine).result() == 6
        until_quiet(engine)
    trace = read(profile, tmp_path)
    assert sorted(names(trace.host)) == ["after", "fetch", "int", "load", "sum"]
    assert only(trace.host, "load").lane == "I/O thread 1"


def test_a_coroutine_is_shown_while_it_holds_no_thread(engine, tmp_path):
    go = ab.Future()

    async def fetch():
        await go

    with engine.profile() as profile:
        futures = [engine.submit(fetch), engine.compile(graph_of(fetch)).submit()]
        until_quiet(engine)
        go.set_result(None)
        ab.wait_all(futures)
    lanes = [found.lane for found in read(profile, tmp_path).slices]
    assert lanes.count("coroutines") == lanes.count("coroutines (2)") == 1


def test_a_blocking_node_is_shown_on_its_io_thread(engine, tmp_path):
    program = engine.compile(graph_of(ab.task(dict, blocking=True)))
    with engine.profile() as profile:
        program()
    assert [(s.name, s.lane) for s in read(profile, tmp_path).host] == [("dict", "I/O thread 1")]


def test_a_call_inside_a_job_nests_in_it(engine, tmp_path):
    program = engine.compile(ab.trace(np.sin, X))
    with engine.profile() as profile:
        engine.submit(lambda: program(X)).result()
    outer, inner = read(profile, tmp_path).slices
    assert (outer.name, inner.name, outer.lane) == ("<lambda>", "numpy.sin", inner.lane)
    assert outer.start <= inner.start <= inner.end <= outer.end


@pytest.mark.parametrize("is_inline", [True, False])
def test_a_failing_node_is_marked_and_its_error_is_as_ever(engine, tmp_path, is_inline):
    def model(x, index):
        return np.cos(np.sin(x)[index])

    program = engine.compile(ab.trace(model, X, np.array([0])), optimize=False)
    run = program if is_inline else lambda *args: program.submit(*args).result()
    with pytest.raises(IndexError) as plain:
        run(X, np.array([99]))
    with pytest.raises(IndexError) as profiled, engine.profile() as profile:
        run(X, np.array([99]))
    assert profiled.value.__notes__ == plain.value.__notes__
    trace = read(profile, tmp_path)
    assert [found.args.get("outcome") for found in trace.slices] == [None, "failed with IndexError"]
    assert [run.outcome for run in trace.runs] == ["failed with IndexError"]


def test_a_failing_job_is_marked(engine, tmp_path):
    with engine.profile() as profile, pytest.raises(ValueError, match="invalid literal"):
        engine.submit(int, "x").result()
    assert only(read(profile, tmp_path).slices, "int").args["outcome"] == "failed with ValueError"


def test_a_job_has_the_outcome_of_its_own_future():
    inner, gate = ab.Future(), Gate()
    inner.cancel()
    with ab.Engine(2) as engine, engine.profile() as profile:
        jobs = [engine.submit(lambda: inner), engine.submit(gate)]
        assert gate.entered.wait(TIMEOUT)
        jobs[1].set_exception(TimeoutError())
        gate.open.set()
    assert all(job.exception() and not job.cancelled() for job in jobs)
    assert "; 2 failed\n" in profile.summary()


def test_a_job_that_is_refused_or_cancelled_is_counted(engine):
    with engine.profile() as profile:
        with pytest.raises(ab.InputError):
            engine.submit(ab.task(np.negative, device="sim:0", mutates=[0]), X)
        engine.submit(abs, ab.Future()).cancel()
    assert "; 1 failed with InputError; 1 cancelled\n" in profile.summary()


def test_a_cancelled_run_shows_the_node_that_is_still_running(engine, tmp_path):
    gate, graph = Gate(), ab.Graph()
    graph.output(graph.call(repr, graph.call(gate)))
    with engine.profile() as profile:
        future = engine.compile(graph).submit()
    assert gate.entered.wait(TIMEOUT)
    future.cancel()
    trace = read(profile, tmp_path)
    assert only(trace.slices, "gate").args["outcome"] == "still running"
    assert [run.outcome for run in trace.runs] == ["cancelled"]
    gate.open.set()
    until_quiet(engine)
    (found,) = read(profile, tmp_path).slices
    assert found.name == "gate"
    assert "outcome" not in found.args


def test_what_was_waited_for_is_named(engine, tmp_path):
    gate, graph, source = Gate(), ab.Graph(), ab.Future()
    x = graph.input("x")
    slow = graph.call(ab.task(gate, ordered=True), x)
    quick = graph.call(abs, x)
    graph.output(graph.call(slice, slow, quick))
    program, limited = engine.compile(graph), engine.compile(graph, max_in_flight=1)
    with engine.profile() as profile:
        futures = [limited.submit(source), limited.submit(1), program.submit(1)]
        until_quiet(engine)
        source.set_result(1)
        assert gate.entered.wait(TIMEOUT)
        # The second run has had its turn to be admitted, and has found no room.
        until(lambda: len(engine.work_scheduler.workers._unfinished) == 1)
        gate.open.set()
        ab.wait_all(futures)
    trace = read(profile, tmp_path)
    assert "its inputs" in trace.runs[0].waited_us
    assert "max_in_flight" in trace.runs[1].waited_us
    waits = {(s.name, s.args["run"]): s.args.get("waited_us") for s in trace.host}
    assert "its turn" in waits["gate", 3]
    assert f"gate %{slow.name}" in waits["slice", 3]
    assert trace.host[-1].args["after"] in (f"gate %{slow.name}", f"abs %{quick.name}")
    assert "a worker" in waits["abs", 1]


def test_device_work_and_transfers_are_on_the_lanes_of_their_streams(engine, rig, tmp_path):
    graph = ab.trace(lambda x: np.sin(x).sum(), X)
    program = engine.compile(graph, device=rig.device, output_device="cpu", optimize=False)
    with engine.profile() as profile:
        np.testing.assert_allclose(program(X), np.sin(X).sum(), rtol=1e-5)
    trace = read(profile, tmp_path)
    order = [f"transfer to {rig.device}", "numpy.sin", "numpy.sum", "transfer to cpu"]
    assert names(trace.host) == names(trace.device) == order
    for launch, work in zip(trace.host, trace.device, strict=True):
        assert work.start >= launch.start
    is_simulated = rig.device.kind == "sim"
    assert {s.group for s in trace.device} == {str(rig.device) + " (simulated)" * is_simulated}
    assert any("simulated" in note for note in trace.notes) == is_simulated


def test_device_times_are_the_streams_and_not_the_hosts(engine, rig, tmp_path):
    program = engine.compile(ab.trace(lambda x: x + x, X), device=rig.device)
    x = ab.to_device(X, rig.device)
    program(x)
    with engine.profile() as profile:
        program(x)  # On an idle stream, which sets the device's clock against the host's.
        with rig.stall():
            future = program.submit(x)
            queued(future)
            trace = read(profile, tmp_path)
            assert {found.args["run"] for found in trace.device} == {1}
            assert any("have not finished" in note for note in trace.notes)
            engine.submit(int).result()
        future.result()
    trace = read(profile, tmp_path)
    launch, *_ = (found for found in trace.host if found.args.get("run") == 2)
    work, *_ = (found for found in trace.device if found.args["run"] == 2)
    assert launch.end <= only(trace.host, "int").end <= work.start
    assert launch.args["waited_us"]["its stream"] == (work.start - launch.start) / 1e3


def test_a_device_clock_is_set_against_the_hosts_by_its_promptest_timestamp():
    class Stamp:
        def __init__(self, seconds):
            self.seconds = seconds

        def seconds_since(self, other):
            return None if None in (self.seconds, other.seconds) else self.seconds - other.seconds

    # Asked for and taken at: behind a backlog, at once on another stream, and not yet.
    times = [(1_000, 500.000_009), (2_000, 500.000_002), (3_000, None)]
    readings = [ClockReading(Stamp(taken), asked, "cuda:0", "") for asked, taken in times]
    other_gpu = ClockReading(Stamp(7.0), 5_000, "cuda:1", "")
    aligned = _align([*readings, other_gpu])
    assert aligned == {readings[0]: 9_000, readings[1]: 2_000, other_gpu: 5_000}


def test_the_stages_of_a_pipeline_are_recorded(engine, tmp_path):
    stages = [np.negative, engine.compile(ab.trace(np.sin, X))]
    with engine.profile() as profile:
        assert len(list(ab.Pipeline(engine, stages).map([X] * 5))) == 5
    ran = names(read(profile, tmp_path).host)
    assert ran.count("negative") == ran.count("numpy.sin") == 5


def test_a_strand_held_back_by_the_memory_limit_says_so(engine, tmp_path):
    big = np.ones(1 << 18)
    graph = ab.trace(lambda x: np.sort(x).sum() + np.sin(x).sum(), big)
    program = engine.compile(graph, memory_limit=big.nbytes * 3 // 2, optimize=False)
    with engine.profile() as profile:
        program(big)
    waits = [found.args.get("waited_us", ()) for found in read(profile, tmp_path).host]
    assert any("memory_limit" in reasons for reasons in waits)


def test_a_jobs_transfers_and_device_work_are_recorded(engine, rig, tmp_path):
    def double(x):
        return x + x

    with engine.profile() as profile:
        doubled = engine.submit(ab.task(double, device=rig.device), X)
        engine.submit(ab.task(np.copy, device="cpu"), doubled).result()
    expected = [f"transfer to {rig.device}", "double", "transfer to cpu"]
    assert names(read(profile, tmp_path).device) == expected


def test_a_device_fault_fails_the_run_and_spares_the_profile(engine, tmp_path):
    program = engine.compile(ab.trace(np.sin, X), device="sim:0")
    with engine.profile() as profile, ab.testing.hold("sim:0"):
        future = program.submit(X)
        queued(future)
        with ab.testing.inject_fault("sim:0", ab.DeviceError("lost")):
            with pytest.raises(ab.DeviceError, match="lost"):
                future.result()
            assert "numpy.sin" in names(read(profile, tmp_path).host)


def test_a_profile_hides_no_race(engine):
    stream = ab.Stream("sim:0")

    def careless(x):
        y = x + x
        with stream:
            return y + y

    with engine.profile(), pytest.raises(ab.RaceError):
        engine.submit(ab.task(careless, device="sim:0"), X).result()


def test_recording_stops_at_the_limit_and_the_work_goes_on(engine, tmp_path):
    def count(x):
        return ab.while_loop(lambda i, x: i < 2000, lambda i, x: (i + 1, x + 1), 0, x)[1]

    program = engine.compile(ab.trace(count, X))
    with engine.profile(max_spans=100) as profile:
        np.testing.assert_array_equal(program(X), count(X))
        assert engine.submit(abs, -1).result() == 1
        assert engine.compile(ab.trace(chain, X))(X) == chain(X)
    trace = read(profile, tmp_path)
    assert 50 < len(trace.slices) <= 100
    assert trace.notes == ["Recording stopped at its limit, max_spans=100."]
    for track in profile._recording.tracks:
        assert max(map(len, [track.times, track.pauses, track.follows])) <= 200


def test_a_profile_keeps_no_program_and_no_array_alive(engine):
    with engine.profile() as profile:
        program, x = engine.compile(ab.trace(lambda x: ab.join(ab.fork(np.sin, x)), X)), X.copy()
        results = [program(x), engine.submit(np.cos, x).result()]
    until_quiet(engine)
    references = [weakref.ref(item) for item in (program, program.compiled.graph, x, *results)]
    del program, x, results
    gc.collect()
    assert [reference() for reference in references] == [None] * 5
    assert profile._recording.tracks


def test_no_code_of_the_profiler_runs_when_it_is_off():
    modules = set()
    threading.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        with ab.Engine(threads=2) as engine:
            program = engine.compile(ab.trace(chain, X))
            sys.setprofile(threading.getprofile())
            with engine.profile():
                program(X)
            package = ab.Profile.__module__.rpartition(".")[0]
            assert [module for module in modules if module.startswith(package)]
            modules.clear()
            program(X), program.submit(X).result(), engine.submit(abs, 1).result()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert {Run.__module__, Job.__module__} <= modules
    assert not [module for module in modules if module.startswith(package)]
    assert "mark" not in program.compiled.plan.strands[0].function.__code__.co_varnames


def test_profiled_work_keeps_its_class(engine):
    program, gate = engine.compile(ab.trace(chain, X)), ab.Future()

    def classes():
        return type(engine.submit(abs, gate)), type(program.submit(gate).run)

    plain = classes()
    with engine.profile():
        assert classes() == plain
    gate.set_result(X)


def test_one_profile_at_a_time(engine, tmp_path):
    with engine.profile() as profile:
        with pytest.raises(RuntimeError, match="being profiled already"), engine.profile():
            pass
        engine.submit(int).result()
    with engine.profile() as later:
        pass
    assert names(read(profile, tmp_path).slices) == ["int"]
    assert read(later, tmp_path).slices == []
    with pytest.raises(ValueError, match="max_spans"), engine.profile(0):
        pass
