"""Replays on several streams and threads, and what goes wrong without each safeguard."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import anabranch as ab
from anabranch.devices.capture import Capture
from anabranch.devices.sim.capture import SimCapture, _Branch
from anabranch.engine.compiler.replay.device_graphs import GraphCache
from tests.engine.compiler.replay.helpers import WARM, X, branchy, chain, check, segments
from tests.engine.frontends.tracing.test_numpy_cases import assert_same
from tests.rigs import TIMEOUT, queued


def test_many_runs_in_flight_from_several_threads(rig, compiled, replays):
    program = compiled(branchy, X)
    check(program, branchy, X)
    with rig.stall(), ThreadPoolExecutor(4) as threads:
        futures = list(threads.map(lambda n: program.submit(X + n / 8), range(40)))
        queued(*futures)
    for n, future in enumerate(futures):
        assert_same(ab.to_host(future.result(TIMEOUT)), branchy(X + n / 8))
    assert len({graph._capture.home for graph in replays}) > 1


def test_a_stalled_stream_holds_up_no_replay_on_another(rig, compiled, replays):
    (segment,) = segments(compiled(chain, X))
    stalled, free = ab.Stream(rig.device), ab.Stream(rig.device)
    x = ab.to_device(X, rig.device)
    ab.current_stream(rig.device).synchronize()
    for stream in (stalled, free) * 3:
        stream.submit(segment.run, x)
    replays.clear()
    with rig.stall(stalled):
        stalled.submit(segment.run, x)
        free.submit(segment.run, x)
        free.synchronize(TIMEOUT)
    assert len(replays) == 2


@pytest.mark.parametrize("is_locked", [True, False])
def test_two_threads_on_one_stream_take_turns(rig, compiled, is_locked):
    (segment,) = segments(compiled(chain, X))
    stream, has_tried = ab.Stream(rig.device), threading.Event()

    def run(x):
        with stream:
            return ab.to_host(segment.run(ab.to_device(x, rig.device)))

    run(X), run(X)
    (graph,) = segment.cache.ready.values()
    launch, lock, rivals = graph._capture.launch, graph._lock, []

    class Watched:
        def __enter__(self):
            if not lock.acquire(blocking=False):
                has_tried.set()
                lock.acquire()

        def __exit__(self, *exception):
            lock.release()

    def launch_after_a_rival():
        graph._capture.launch = launch
        rivals.append(threads.submit(run, X + 1))
        rivals[0].add_done_callback(lambda _: has_tried.set())
        assert has_tried.wait(TIMEOUT)
        launch()

    graph._lock = Watched() if is_locked else contextlib.nullcontext()
    graph._capture.launch = launch_after_a_rival
    with ThreadPoolExecutor(1) as threads:
        assert_same(run(X), chain(X if is_locked else X + 1))
    assert_same(rivals[0].result(), chain(X + 1))


class OneForAllStreams(dict):
    def get(self, at):
        return next((kept for (key, _), kept in self.items() if key == at[0]), None)


def share_between_streams(patch):
    ready = OneForAllStreams()
    patch.setattr(GraphCache, "ready", property(lambda _: ready, lambda *_: None), raising=False)


def skip_waits(is_skipped):
    wait = _Branch.wait
    return lambda patch: patch.setattr(
        _Branch, "wait", lambda stream, event: is_skipped(stream, event) or wait(stream, event)
    )


def forget_temporaries(patch):
    retain = Capture._retain
    patch.setattr(SimCapture, "_retain", lambda self, _, nbytes: retain(self, None, nbytes))


SAFEGUARDS = {
    "a branch follows the start": skip_waits(lambda stream, event: event._order == 0),
    "a branch follows its inputs": skip_waits(lambda stream, event: stream.number and event._order),
    "branches rejoin": lambda patch: patch.setattr(Capture, "_rejoin", lambda self: None),
    "temporaries are kept": forget_temporaries,
    "each stream has its own buffers": share_between_streams,
}


@pytest.mark.parametrize("name", SAFEGUARDS)
def test_the_simulator_sees_a_race_without_each_safeguard(engine, monkeypatch, name):
    def function(x):
        shared = chain(x)
        return chain(x + 1), chain(shared + 1), chain(shared + 2)

    def run():
        program = engine.compile(
            ab.trace(function, X), device="sim:4", capture=True, optimize=False
        )
        with ab.testing.hold("sim:4"):
            futures = []
            for _ in range(WARM):
                futures.append(program.submit(X))
                queued(futures[-1])
        errors = [future.exception() for future in futures]
        return {type(error) for error in errors if error}

    # Streams of its own, since the races leave freed memory that is still being written.
    monkeypatch.setattr("anabranch.devices.pool._pools", {})
    assert not run()
    SAFEGUARDS[name](monkeypatch)
    assert run() == {ab.RaceError}
