"""Workers that come and go, and a scheduler that goes."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY
from tests.engine.cluster.sites import PATIENCE, Door, Site, Stamped, graph_of, until, worker_name


def counting(door):
    graph = ab.Graph()
    total = graph.constant(np.zeros(1))
    step = graph.call(
        ab.task(lambda x: door.pass_through(x) if x > 1 else x, pure=True), graph.input("x")
    )
    graph.output(graph.call(np.add, total, step, out=total))
    return graph


def assert_lost(future, words):
    with pytest.raises(ab.Error, match=words) as caught:
        future.result(PATIENCE)
    assert isinstance(caught.value, ConnectionError)


def test_when_the_only_worker_is_killed_and_others_join(tmp_path):
    doors = {
        name: Door(tmp_path / name) for name in ("pure", "named", "task", "op", "state", "reset")
    }
    stamps, once = Door(tmp_path / "stamps"), Door(tmp_path / "once")
    stamp = Stamped(stamps)
    with Site(tmp_path, {"a": ["--nthreads", "8"]}) as site, ab.Cluster(site.client) as cluster:
        ab.register_op("tests.effect", lambda xp, x: doors["op"].pass_through(x), effects=True)
        try:
            graph = ab.Graph()
            graph.output(graph.call("tests.effect", graph.input("x")))
            operator = cluster.compile(graph)
        finally:
            del REGISTRY["tests.effect"]
        pure = cluster.compile(
            graph_of(lambda x, _=stamp: doors["pure"].pass_through(x), pure=True)
        )
        named = cluster.compile(graph_of(doors["named"].pass_through, pure=True), workers="a")
        effect = cluster.compile(graph_of(doors["task"].pass_through))
        signing = cluster.compile(graph_of(lambda x: once.sign(x) or x))
        echo = cluster.compile(graph_of(lambda x: x, pure=True))
        counter = cluster.compile(counting(doors["state"]))

        assert [counter(1)[0], counter(1)[0]] == [1, 2]
        fetched = signing.submit("fetched")
        assert fetched.result(PATIENCE) == "fetched"
        unfetched = signing.submit(echo.submit(ab.Lazy.ready("unfetched")))
        end = echo.submit(unfetched)
        assert end.result(PATIENCE) == "unfetched"
        # Its input has to be made again, by a program that nobody holds any more.
        survivor = pure.submit(cluster.compile(graph_of(abs, pure=True)).submit(-1))
        returning = named.submit(2)
        with_effects = [effect.submit(0), operator.submit(0)]
        follower = echo.submit(with_effects[0])
        with_state = [counter.submit(2), counter.submit(1)]
        early_reset = cluster.compile(counting(doors["reset"]))
        with_state.append(early_reset.submit(2))
        early_reset.reset()
        after_reset = early_reset.submit(1)
        for door in doors.values():
            door.wait_for(1)
        site.kill("a")

        for future in (*with_effects, follower, unfetched):  # With no worker left to try them on.
            assert_lost(future, "never repeated")
        for future in with_state:
            assert_lost(future, "state|never repeated")
        assert_lost(counter.submit(1), "compile the graph again")
        late = cluster.compile(graph_of(lambda x: worker_name(), ordered=True)).submit(0)

        for door in doors.values():
            door.open()
        site.add_worker("b")
        assert survivor.result(PATIENCE) == 1
        assert late.result(PATIENCE) == "b"
        assert after_reset.result(PATIENCE)[0] == 1
        assert_lost(counter.submit(1), "reset")
        counter.reset()
        assert [counter(1)[0], counter(1)[0]] == [1, 2]
        assert (effect(3), pure(4), echo(fetched)) == (3, 4, "fetched")
        assert len(stamps.visits()) == 2  # Once on each worker.
        early = cluster.compile(graph_of(lambda x: worker_name()), workers="a")
        waiting = [early.submit(n) for n in range(6)]
        site.add_worker("a")
        assert set(ab.wait_all(waiting, PATIENCE)) == {"a"}
        assert returning.result(PATIENCE) == 2
    assert doors["task"].visits() == ["a", "b"]  # The second was a new run.
    assert doors["op"].visits() == doors["state"].visits() == ["a"]
    assert doors["named"].visits() == ["a", "a"]
    assert once.visits() == ["fetched", "unfetched"]


def test_when_one_of_two_workers_and_then_the_scheduler_are_killed(tmp_path, door):
    workers = {"a": ["--nthreads", "1"], "b": ["--nthreads", "1"]}
    with Site(tmp_path, workers) as site, ab.Cluster(site.client) as cluster:
        program = cluster.compile(graph_of(door.pass_through))
        futures = [program.submit(n) for n in range(6)]
        assert sorted(door.wait_for(2)) == ["a", "b"]
        site.kill("a")
        door.open()
        outcomes = ab.gather(futures, return_exceptions=True).result(PATIENCE)
        # Only the run that had begun there is lost. The others that it had been given move.
        assert sum(outcome == n for n, outcome in enumerate(outcomes)) == 5
        assert sorted(door.visits()) == ["a", *"bbbbb"]

        last = Door(tmp_path / "last")
        held = cluster.compile(graph_of(last.pass_through, pure=True), max_in_flight=1)
        unfetched = program.submit(0)
        pending = [held.submit(unfetched), held.submit(ab.Future())]
        last.wait_for(1)
        pending += [held.submit(1), program.submit(pending[0])]
        site.kill("scheduler")
        for future in pending:
            assert_lost(future, "scheduler")
        until(unfetched.done)
        with pytest.raises(ConnectionError, match="scheduler"):
            program.submit(0)
