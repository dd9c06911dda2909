"""What a program on a cluster makes of priorities, statistics, warming up and closing."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ordering.limiter import Ticket
from anabranch.engine.ordering.reentry import exclusively
from tests.engine.cluster.sites import PATIENCE, until
from tests.engine.programs.test_sessions import accumulator, add, error_of

X = np.ones(1)


def programs_on_workers(site):
    def count(dask_worker):
        return len(getattr(dask_worker.plugins.get("anabranch"), "_programs", ()))

    return sum(site.client.run(count).values())


def test_runs_are_counted_and_admitted_by_priority(cluster):
    graph = ab.Graph()
    graph.output(
        graph.call(lambda x, seen=[]: (seen.append(1 / x), len(seen))[1], graph.input("x"))
    )
    program = cluster.compile(graph, workers="a", max_in_flight=1, max_queued=4)
    limiter, ticket = program._limiter, Ticket(program._limiter, holder := ab.Future())
    exclusively(lambda: (limiter.expect(ticket), limiter.enter(ticket, 1)))
    plain, bad, doomed = map(program.submit, [1, 0, 1])
    with ab.priority(1):
        urgent = program.submit(1)
    assert isinstance(program.submit(1).exception(), ab.Overloaded)
    doomed.cancel()
    assert program.statistics().queued == 3
    exclusively(lambda: limiter.leave(ticket))
    assert (urgent.result(PATIENCE), plain.result(PATIENCE)) == (1, 2)
    assert isinstance(error_of(bad), ZeroDivisionError)
    assert program.statistics() == ab.Statistics(
        queued=0, running=0, finished=2, failed=1, cancelled=1, refused=1, bytes_held=0
    )
    del holder


def test_a_warm_up_leaves_the_state_and_a_close_frees_the_workers(site, cluster):
    until(lambda: programs_on_workers(site) == 0)
    with cluster.compile(accumulator()) as program:
        assert add(program, 1) == 1
        assert program.warm_up(X).result(PATIENCE) is None
        with pytest.raises(ab.InputError):
            program.warm_up(np.ones(2))
        runs = [program.submit(X) for _ in range(3)]
        assert programs_on_workers(site) == 1
    assert [run.result(PATIENCE)[0] for run in runs] == [4, 6, 8]
    with pytest.raises(ab.EngineClosed, match="the program is closed"):
        program(X)
    del runs
    until(lambda: programs_on_workers(site) == 0)


def test_a_warm_up_reports_a_workers_error(cluster):
    program = cluster.compile(ab.trace(lambda x, i: x[i], X, np.zeros(1, int)))
    assert isinstance(error_of(program.warm_up(X, [3])), IndexError)


def test_sessions_are_refused_with_the_cure(cluster):
    with pytest.raises(ab.Error, match=r"cluster\.compile\(graph\) again"):
        cluster.compile(accumulator()).session()
