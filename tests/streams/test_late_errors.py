"""An error that the device finds late is an error like any other."""

import numpy as np
import pytest

import anabranch as ab
from anabranch.testing import hold
from tests.rigs import TIMEOUT, queued, until_quiet

TABLE = np.arange(10.0, 14.0)
GOOD, BAD = np.array([1]), np.array([6])  # The bad one wraps round to a wrong value of 12.

devices = pytest.mark.parametrize("device", ["cpu", "sim:0"])


@pytest.fixture
def engine():
    engine = ab.Engine(1)
    yield engine
    engine.close(cancel=True)


def drain(engine):
    """With one worker, an empty task ends after those before it, and then those that they start."""
    for _ in range(4):
        queued(engine.submit(int))


def look_up(index):
    return np.take(np.asarray(TABLE, like=index), index)


def compiled(engine, function, *examples, device="sim:0", **options):
    return engine.compile(ab.trace(function, *examples or [GOOD]), device=device, **options)


def listed(array):
    return ab.to_host(array).tolist()


@pytest.mark.parametrize("output_device", [None, "cpu", "sim:1"])
def test_wait_never_drops_it(engine, output_device):
    program = compiled(engine, look_up, output_device=output_device)
    with hold("sim:0"):
        run = program.submit(BAD)
        drain(engine)
        with pytest.raises(TimeoutError):
            run.wait(0)
    with pytest.raises(IndexError):
        run.wait(TIMEOUT)
    assert isinstance(run.exception(), IndexError)


@devices
def test_a_callback_catches_it(engine, device):
    def fall_back(parent):
        try:
            return parent.value()
        except IndexError:
            return "unknown"

    with hold("sim:0"):
        child = compiled(engine, look_up, device=device).submit(BAD).then(fall_back)
    assert child.result(TIMEOUT) == "unknown"


@devices
def test_a_callback_retries_it(engine, device):
    program = compiled(engine, look_up, device=device)
    with hold("sim:0"):
        run = program.submit(BAD)
        child = run.then_async(lambda done: program.submit(GOOD) if done.exception() else done)
    assert listed(child.result(TIMEOUT)) == [11]


@devices
def test_a_coroutine_retries_it(engine, device):
    program = compiled(engine, look_up, device=device)

    async def retry():
        try:
            return await program.run(BAD)
        except IndexError:
            return await program.run(GOOD)

    assert listed(engine.submit(ab.task(retry, device)).result(TIMEOUT)) == [11]


@devices
def test_gather_lists_it_beside_the_good_results(engine, device):
    program = compiled(engine, look_up, device=device)
    with hold("sim:0"):
        outcomes = ab.gather(map(program.submit, (GOOD, BAD, GOOD)), return_exceptions=True)
        drain(engine)
    first, error, last = outcomes.result(TIMEOUT)
    assert (listed(first), type(error), listed(last)) == ([11], IndexError, [11])


@pytest.mark.parametrize("second", ["sim:0", "sim:1"])
@pytest.mark.parametrize("index", [GOOD, BAD], ids=["good", "bad"])
def test_a_later_run_queues_its_kernels_before_the_verdict_and_shares_it(engine, second, index):
    launched = []
    name = "streams.noted_double"
    ab.register_op(name, lambda xp, x: launched.append(1) or x * 2, replace=True)
    graph = ab.Graph()
    graph.output(graph.call(name, graph.input("x")))
    program, double = compiled(engine, look_up), engine.compile(graph, device=second)
    with hold("sim:0"):
        first = program.submit(index)
        later = double.submit(first)
        drain(engine)
        assert launched
        assert not later.done()
    queued(first, later)
    assert later.exception() is first.exception()
    assert isinstance(later.exception(), IndexError) or listed(later.result()) == [22]


@pytest.mark.parametrize("place", ["cpu", "sim:0", "sim:1"])
@pytest.mark.parametrize("where", ["submitted", "in the run", "in a later run"])
def test_its_wrong_value_reaches_no_task(engine, where, place):
    seen = []
    note = ab.task(lambda x: seen.append(listed(x)) or x, place, returns=np.ones(1))
    program = compiled(engine, (lambda i: note(look_up(i))) if where == "in the run" else look_up)
    later = compiled(engine, lambda x: note(x + 0), np.ones(1))
    follow = {
        "submitted": lambda run: engine.submit(note, run),
        "in the run": lambda run: run,
        "in a later run": later.submit,
    }[where]
    with hold("sim:0"):
        bad, good = follow(program.submit(BAD)), follow(program.submit(GOOD))
        drain(engine)
    with pytest.raises(IndexError):
        bad.result(TIMEOUT)
    good.result(TIMEOUT)
    assert seen == [[11]]


def add_looked_up(total, index):
    total += look_up(index)


def assign_at(total, index):
    total[index] = 11


def add_at(total, index):
    np.add.at(total, index, 11)


@devices
@pytest.mark.parametrize("write", [add_looked_up, assign_at, add_at])
def test_its_wrong_value_does_not_reach_the_callers_array(engine, write, device):
    program = compiled(engine, write, np.zeros(4), GOOD, device=device)
    total, expected = ab.to_device(np.zeros(4), device), np.zeros(4)
    write(expected, GOOD)
    with hold("sim:0"):
        bad, good = program.submit(total, BAD), program.submit(total, GOOD)
        drain(engine)
    with pytest.raises(IndexError):
        bad.result(TIMEOUT)
    good.result(TIMEOUT)
    assert listed(total) == expected.tolist()


@devices
def test_a_later_run_does_not_write_its_wrong_value_to_the_callers_array(engine, device):
    def add(total, x):
        total += x

    program = compiled(engine, look_up, device=device)
    adding = compiled(engine, add, np.zeros(1), np.zeros(1), device=device)
    total = ab.to_device(np.zeros(1), device)
    with hold("sim:0"):
        bad, good = (adding.submit(total, program.submit(index)) for index in (BAD, GOOD))
        drain(engine)
    with pytest.raises(IndexError):
        bad.result(TIMEOUT)
    good.result(TIMEOUT)
    assert listed(total) == [11]


@devices
@pytest.mark.parametrize("runs_between", [0, 1])
def test_its_item_skips_a_stage_that_keeps_state(engine, device, runs_between):
    rows = []
    keep = ab.Pipeline.stage(
        lambda row: rows.extend(listed(row)) or ab.Pipeline.SKIP, flush=lambda: rows
    )
    between = [compiled(engine, np.copy, np.ones(1), device=device)] * runs_between
    pipeline = ab.Pipeline(engine, [compiled(engine, look_up, device=device), *between, keep], 4)

    def items():
        with hold("sim:0"):
            yield from (GOOD, BAD, GOOD)
            drain(engine)

    error, batch = pipeline.map(items(), return_exceptions=True)
    assert (type(error), batch) == (IndexError, [11, 11])


@devices
def test_it_fails_only_its_own_request_of_a_batch(engine, device):
    graph = ab.trace(look_up, np.array([0, 1]), dynamic={"index": [0]})
    program = engine.compile(graph, device=device, max_in_flight=1)
    batcher = ab.Batcher(program, max_size=8, max_delay=0)
    with hold("sim:0"):
        requests = [batcher.submit(index) for index in (GOOD, GOOD, BAD, GOOD)]
    outcomes = ab.gather(requests, return_exceptions=True).result(TIMEOUT)
    assert isinstance(outcomes.pop(2), IndexError)
    assert [listed(row) for row in outcomes] == [[11]] * 3


def wrong_row(graph):
    table = np.arange(4.0)[:, None]
    return graph.call("torch.ops.aten.embedding.default", table, graph.input("ids"))


def test_a_forks_wrong_row_does_not_reach_memory_that_its_run_returns(engine):
    graph = ab.Graph()
    total = graph.call("torch.ops.aten.mul.Tensor", graph.input("x"), 0.0)
    ids, table = graph.input("ids"), np.arange(4.0)[:, None]

    def add_row():
        row = graph.call("torch.ops.aten.embedding.default", table, ids)
        return graph.call("torch.ops.aten.add_.Tensor", total, row)

    graph.fork(add_row)
    graph.output(graph.call("torch.ops.aten.add.Tensor", total, 0.0))
    result = engine.compile(graph, device="sim:0")(np.ones((1, 1)), np.array([-1]))
    assert ab.to_host(result).item() == 0


def test_a_wrong_row_does_not_reach_state_that_a_task_returned(engine):
    total, graph = ab.to_device(np.zeros((1, 1)), "sim:0"), ab.Graph()
    row = wrong_row(graph)
    graph.output(graph.call("torch.ops.aten.add_.Tensor", graph.call(ab.task(lambda: total)), row))
    with pytest.raises(IndexError):
        engine.compile(graph, device="sim:0")(np.array([-1]))
    assert ab.to_host(total).item() == 0


def test_cancelling_a_run_before_its_verdict_fails_the_run_that_went_ahead(engine):
    graph = ab.Graph()
    graph.output(wrong_row(graph))
    first = engine.compile(graph, device="sim:0")
    second = engine.compile(ab.trace(lambda x: x + 1, np.ones((1, 1))), device="sim:0")
    with hold("sim:0"):
        checked = first.submit(np.array([1]))
        ahead = second.submit(checked)
        until_quiet(engine)
        assert checked.cancel()
    with pytest.raises(ab.FutureCancelled):
        ahead.result(TIMEOUT)
