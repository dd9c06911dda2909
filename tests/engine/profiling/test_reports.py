"""The summary, the picture and the files. Figures are checked on a clock that tasks advance."""

import errno
import json
import os
import re
import sys
import threading
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.compiler import codegen
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.profiling import perfetto, profiler, records, timeline
from anabranch.engine.profiling.picture import MAX_ROWS, draw
from anabranch.engine.threads.timing import as_parts_of_this_node
from tests.engine.profiling.traces import names, read
from tests.rigs import TIMEOUT, until_quiet
from tools import timeline as readme_picture

X = np.ones(4, np.float32)
ODD_NAMES = ["$x^{$ & $y$", "_[bold]<b>", 'a"b\\', "two\nlines\x1b", "名前 é", "\udc80"]


@pytest.fixture
def serial():
    """One worker, so that only one task at a time advances the clock."""
    with ab.Engine(threads=1) as engine:
        yield engine


@pytest.fixture
def taking(monkeypatch):
    """Makes tasks that take so many milliseconds, on a clock that nothing else moves much."""
    lock, time = threading.Lock(), [1]

    def now(nanoseconds=1):
        with lock:
            time[0] += nanoseconds
            return time[0]

    monkeypatch.setattr(records, "now", now)
    monkeypatch.setattr(profiler, "now", now)
    monkeypatch.setattr(timeline, "perf_counter_ns", now)
    monkeypatch.setitem(codegen._GLOBALS, "now", now)

    def taking(milliseconds, name, **options):
        def spend(*args):
            now(milliseconds * 1_000_000)
            return X.copy()

        spend.__name__ = name
        return ab.task(spend, **options)

    return taking


def section(summary, title):
    """The rows of a table, each as its cells."""
    (table,) = (part for part in summary.split("\n\n") if part.startswith(title))
    return [re.split(" {2,}", line.strip()) for line in table.splitlines()[2:]]


def critical(profile):
    return [row[3].split()[0] for row in section(profile.summary(None), "Critical path")]


def diamond(taking):
    graph = ab.Graph()
    top = graph.call(taking(10, "top"))
    sides = [graph.call(taking(time, name), top) for time, name in [(20, "fast"), (60, "slow")]]
    graph.output(graph.call(taking(10, "bottom"), *sides))
    return graph


@pytest.mark.parametrize("runs", [1, 3])
def test_the_summary_of_a_diamond_run_on_one_worker(serial, taking, runs):
    program = serial.compile(diamond(taking))
    with serial.profile() as profile:
        for _ in range(runs):
            program()
    summary = profile.summary()
    assert f"{100 * runs} ms of work in {100 * runs} ms" in summary
    assert "speed-up 1.00x reached, 1.25x possible" in summary
    assert section(summary, "Costliest nodes")[0][1:3] == ["60%", str(runs)]
    assert section(summary, "Costliest nodes")[0][3].startswith("slow")
    assert critical(profile) == ["top", "slow", "bottom"]
    waits = {row[2].split()[2]: row[3:] for row in section(summary, "Waits") if ":" in row[2]}
    assert waits["slow"] == ["top %v0", f"a worker ({20 * runs}.0 ms)"]
    assert waits["bottom"][0] == "slow %v2"
    assert waits["bottom"][1].startswith(f"slow %v2 ({60 * runs}")


def test_work_side_by_side_counts_as_speed_up(engine, taking):
    meet, spend = threading.Barrier(2, timeout=TIMEOUT), taking(50, "spend")

    def together(is_first):
        meet.wait()
        spend() if is_first else None
        meet.wait()

    with engine.profile() as profile:
        ab.wait_all([engine.submit(together, True), engine.submit(together, False)])
    assert "100 ms of work in 50.0 ms: speed-up 2.00x reached, 2.00x possible" in profile.summary()


@pytest.mark.parametrize(("inside", "beside"), [(50, 20), (20, 50)])
@pytest.mark.parametrize("start", [ab.fork, ab.Lazy])
def test_the_critical_path_goes_through_forks_and_lazies(serial, taking, start, inside, beside):
    def model(x):
        x = taking(10, "first")(x)
        started = start(taking(inside, "inside"), x)
        return taking(10, "last")(taking(beside, "beside")(x), ab.join(started))

    program = serial.compile(ab.trace(model, X), optimize=False)
    with serial.profile() as profile:
        program(X)
    tasks = [name for name in critical(profile) if not name.startswith("prim.")]
    assert tasks == ["first", "inside" if inside > beside else "beside", "last"]


def test_the_trips_of_a_loop_are_all_on_the_critical_path(serial, taking):
    body = taking(10, "body")

    def model(x):
        looped = ab.while_loop(lambda i, x: i < 4, lambda i, x: (i + 1, body(x)), 0, x)[1]
        return looped, taking(30, "beside")(x)

    program = serial.compile(ab.trace(model, X))
    with serial.profile() as profile:
        program(X)
    assert "70.0 ms of work" in profile.summary()
    assert "Critical path, 40.0 ms" in profile.summary()


def test_the_critical_path_follows_futures_between_jobs_and_runs(serial, taking):
    program, go = serial.compile(ab.trace(taking(20, "middle"), X)), ab.Future()
    with serial.profile() as profile:
        first = serial.submit(taking(10, "first"), go).then(lambda parent: parent.value())
        ends = [
            serial.submit(taking(10, "last"), [program.submit(first)]),
            serial.submit(taking(35, "beside"), go),
        ]
        go.set_result(None)
        ab.wait_all(ends)
    assert critical(profile) == ["first", "middle", "last"]


@pytest.mark.parametrize(("ordered", "possible"), [(True, "1.00x"), (False, "3.00x")])
def test_calls_of_an_ordered_task_cannot_overlap(serial, taking, ordered, possible):
    program, go = serial.compile(ab.trace(taking(10, "stage", ordered=ordered), X)), ab.Future()
    with serial.profile() as profile:
        futures = [program.submit(go) for _ in range(3)]
        go.set_result(X)
        ab.wait_all(futures)
    assert f"{possible} possible" in profile.summary()


@pytest.mark.parametrize("is_program", [True, False])
def test_time_blocked_on_a_future_is_a_wait_and_not_work(serial, taking, is_program):
    child = taking(50, "child")
    submit = serial.compile(ab.trace(child)).submit if is_program else partial(serial.submit, child)

    def parent():
        submit().result()
        taking(20, "after")()

    with serial.profile() as profile:
        serial.submit(parent).result()
    summary = profile.summary()
    assert "70.0 ms of work in 70.0 ms: speed-up 1.00x reached, 1.00x possible" in summary
    assert section(summary, "Costliest nodes")[1][:4] == ["20.0 ms", "29%", "1", "parent"]
    assert section(summary, "Waits")[0][4].startswith("a future (50.0 ms)")


def test_a_short_call_inside_a_job_is_not_counted_twice(serial, taking, monkeypatch):
    spend = taking(10, "spend")
    monkeypatch.setitem(REGISTRY, "test_reports.spend", None)  # So that it is forgotten again.
    ab.register_op("test_reports.spend", lambda xp, x: spend(), cost=1e-6, replace=True)
    graph = ab.Graph()
    graph.output(graph.call("test_reports.spend", graph.input("x")))
    program = serial.compile(graph)
    program._fixed_seconds = 0.0  # So short that it runs on the job's thread.
    with serial.profile() as profile:
        serial.submit(lambda: program(X)).result()
    assert "10.0 ms of work in 10.0 ms" in profile.summary()
    assert [row[0] for row in section(profile.summary(), "Costliest nodes")] == ["10.0 ms"] * 2


def test_parts_that_other_threads_do_for_a_node_are_shown_and_counted(serial, taking, tmp_path):
    def shared():
        do_part = as_parts_of_this_node(taking(10, "part"))
        helper = threading.Thread(target=do_part, args=[0], name="helper")
        helper.start()
        helper.join()
        do_part(1)

    with serial.profile() as profile:
        serial.submit(shared).result()
    slices = read(profile, tmp_path).slices
    assert [(s.name, s.lane) for s in slices] == [("shared", "worker 1"), ("shared", "helper")]
    assert section(profile.summary(), "Costliest nodes")[0][:3] == ["30.0 ms", "100%", "1"]
    assert "Critical path, 20.0 ms" in profile.summary()


def test_top_bounds_every_table_and_none_shows_all(serial):
    def sines(x):
        for _ in range(30):
            x = np.sin(x)
        return x

    with serial.profile() as profile:
        serial.compile(ab.trace(sines, X), optimize=False)(X)
    assert section(profile.summary(4), "Costliest nodes")[4:] == [["and 26 more"]]
    assert section(profile.summary(4), "Costliest operators")[0][1:] == ["100%", "30", "numpy.sin"]
    assert len(section(profile.summary(None), "Critical path")) == 30
    with pytest.raises(ValueError, match="top"):
        profile.summary(0)


def texts_of(path):
    return ["".join(item.itertext()) for item in ElementTree.parse(path).findall(".//{*}text")]


def test_names_stay_text_everywhere(serial, taking, tmp_path):
    import matplotlib

    with serial.profile() as profile:
        for name in ODD_NAMES:
            serial.submit(taking(10, name)).result()
    assert names(read(profile, tmp_path).slices) == ODD_NAMES
    assert '\\\\"' not in (tmp_path / "trace.json").read_text()  # Perfetto would misread it.
    summary = profile.summary()
    assert all(line.isprintable() for line in summary.splitlines())
    assert all(name in summary for name in ODD_NAMES if name.isprintable())
    profile.plot(tmp_path / "run.png")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        profile.plot(tmp_path / "run.svg")
    for name in [*ODD_NAMES[:3], "\\u540d\\u524d é"]:
        assert texts_of(tmp_path / "run.svg").count(name) == 2  # On its bar, and in the legend.


def test_simulated_times_say_so_in_the_summary_and_the_picture(engine):
    with engine.profile() as profile:
        engine.compile(ab.trace(np.sin, X), device="sim:1")(X)
    assert "Times on sim:1 are simulated" in profile.summary()
    (axes,) = draw(timeline.Timeline(profile._recording)).axes
    assert "Times on sim:1 are simulated" in axes.get_xlabel()
    assert axes.get_yticklabels()[-1].get_text().endswith("of sim:1 (simulated)")


def test_a_picture_of_very_many_lanes_keeps_the_busiest(engine):
    go = ab.Future()

    async def idle():
        await go

    with engine.profile() as profile:
        futures = [engine.submit(idle) for _ in range(MAX_ROWS + 10)]
        until_quiet(engine)
        go.set_result(None)
        ab.wait_all(futures)
    (axes,) = draw(timeline.Timeline(profile._recording)).axes
    assert len(axes.get_yticks()) == MAX_ROWS
    assert "lanes are left out" in axes.get_xlabel()


@pytest.fixture
def empty(engine):
    with engine.profile() as profile:
        pass
    return profile


def test_an_empty_profile_still_reports(empty, tmp_path):
    assert empty.summary().startswith("Nothing was submitted")
    assert read(empty, tmp_path).slices == []
    for name, signature in [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")]:
        empty.plot(str(tmp_path / name))
        assert (tmp_path / name).read_bytes().startswith(signature)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize(("method", "name"), [("save", "run.json"), ("plot", "run.png")])
def test_a_write_that_fails_leaves_the_old_file(empty, tmp_path, monkeypatch, method, name, error):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(perfetto._Trace, "events", fail)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    (tmp_path / name).write_text("old")
    with pytest.raises(type(error)):
        getattr(empty, method)(tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


def test_a_bad_path_is_named_in_the_error(empty, tmp_path):
    with pytest.raises(OSError, match=r"missing.run\.json: its folder"):
        empty.save(tmp_path / "missing" / "run.json")
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError, match="folder: Is a directory"):
        empty.save(tmp_path / "folder")
    with pytest.raises(ValueError, match=r"must end in \.png"):
        empty.plot(tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_saving_through_a_link_keeps_the_link(empty, tmp_path):
    (tmp_path / "latest.json").symlink_to("run.json")
    empty.save(tmp_path / "latest.json")
    assert json.loads((tmp_path / "run.json").read_bytes())["traceEvents"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(engine, empty, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    text = engine.submit((tmp_path / "pipe").read_bytes)
    empty.save(tmp_path / "pipe")
    assert json.loads(text.result(TIMEOUT))["traceEvents"]
    assert (tmp_path / "pipe").is_fifo()


def test_plotting_without_matplotlib_names_the_extra(empty, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "anabranch.engine.profiling.picture")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="'viz' extra"):
        empty.plot(tmp_path / "run.png")
    assert not list(tmp_path.iterdir())


def test_the_readmes_picture_can_be_made_and_is_small(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(readme_picture, "SAMPLES", 50_000)
    readme_picture.main(tmp_path / "timeline.png")
    assert "numpy.fft.rfft" in capsys.readouterr().out
    for picture in (tmp_path / "timeline.png", readme_picture.PICTURE):
        assert 5_000 < picture.stat().st_size < 100_000
