"""A close, an exit or a fork, whatever is going on at the time."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import anyio
import distributed
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ordering.limiter import Limiter
from tests.engine.cluster.sites import PATIENCE, graph_of, until


@pytest.mark.parametrize("limit", [None, 1])
def test_a_close_ends_a_run_whose_dask_input_never_comes(site, cluster, limit):
    never = site.client.submit(abs, 1, workers="absent", pure=False)
    program = cluster.compile(graph_of(abs), max_in_flight=limit)
    futures = [program.submit(never)]
    futures.append(program.submit(futures[0]))
    cluster.close()
    assert [type(future.exception()) for future in futures] == [ab.EngineClosed] * 2


def test_a_pending_dask_input_is_waited_for(site, cluster):
    with site.connect() as other:
        for client in (site.client, other):
            gate = distributed.Event(client=client)
            given = client.submit(lambda gate: gate.wait() and -1, gate)
            future = cluster.compile(graph_of(abs)).submit(given)
            gate.set()
            assert future.result(PATIENCE) == 1


def test_a_close_ends_a_run_that_a_callback_waits_for(cluster):
    program, given, entered = cluster.compile(graph_of(abs)), ab.Future(), threading.Event()

    def wait(_):
        orphan = program.submit(ab.Future())
        entered.set()
        return ab.wait_all([orphan])

    child = program.submit(given).then(wait)
    given.set_result(0)
    assert entered.wait(PATIENCE)
    cluster.close()
    with pytest.raises(ab.EngineClosed):
        child.result(PATIENCE)


@pytest.mark.parametrize("cancel", [False, True])
def test_a_close_treats_batched_requests_as_runs(cluster, door, cancel):
    x = np.ones((2, 1))
    held = ab.task(door.pass_through, returns=x)
    program = cluster.compile(
        ab.trace(lambda x: x + held(np.ones((2, 1))).max(), x, dynamic={"x": [0]})
    )
    batcher = ab.Batcher(program, max_size=4, max_delay=PATIENCE)
    requests = [batcher.submit(x) for _ in range(6)]
    orphan = batcher.submit(ab.Future())
    child = requests[-1].then(lambda done: batcher.submit(done.value()).result())
    blocked = requests[0].then(lambda _: orphan.result())
    closed = cluster._connection.close(cancel)
    with pytest.raises(ab.EngineClosed):
        batcher.submit(x)
    door.open()
    closed.result(PATIENCE)
    if cancel:
        assert all(request.cancelled() for request in [*requests, orphan])
    else:
        assert [future.value()[0, 0] for future in [*requests, child]] == [2] * 6 + [3]
        assert isinstance(orphan.exception(), ab.EngineClosed)
    for future in (child, blocked) if cancel else (blocked,):
        with pytest.raises((ab.EngineClosed, ab.FutureCancelled)):
            future.result(PATIENCE)


@pytest.fixture
def interrupt(monkeypatch):
    """Arranges that the next call of a method is first interrupted by a signal handler."""
    previous = signal.getsignal(signal.SIGUSR1)

    def arrange(owner, name, handler):
        method, signals = getattr(owner, name), [signal.SIGUSR1]

        def interrupted(*args, **kwargs):
            if signals and threading.current_thread() is threading.main_thread():
                signal.raise_signal(signals.pop())
            return method(*args, **kwargs)

        signal.signal(signal.SIGUSR1, lambda *_: handler())
        monkeypatch.setattr(owner, name, interrupted)

    yield arrange
    signal.signal(signal.SIGUSR1, previous)


def test_a_signal_handler_may_submit_and_cancel_inside_a_submit(cluster, interrupt):
    program = cluster.compile(graph_of(abs, ordered=True), max_in_flight=1)
    doomed, inner = program.submit(ab.Future()), []
    interrupt(Limiter, "expect", lambda: inner.append(doomed.cancel() and program.submit(-2)))
    assert ab.wait_all([program.submit(-1), *inner], PATIENCE) == [1, 2]


@pytest.mark.parametrize("call", ["submit", "compile"])
def test_a_signal_handler_may_close_inside_a_call(cluster, interrupt, call):
    program = cluster.compile(graph_of(abs, ordered=True))
    earlier = program.submit(-1)
    closes = []
    interrupt(cluster._connection, "post", lambda: closes.append(cluster.close()))
    with contextlib.suppress(ab.EngineClosed):  # It races with the close, which cannot wait for it.
        program(0) if call == "submit" else cluster.compile(graph_of(abs))
    closes[0].result(PATIENCE)
    assert earlier.value() == 1
    with pytest.raises(ab.EngineClosed):
        program.submit(0)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("is_cancelled_inside", [True, False])
def test_a_block_that_is_left_in_a_cancelled_scope_cleans_up(
    site, door, backend, is_cancelled_inside
):
    async def main():
        with anyio.CancelScope() as scope:
            async with ab.Cluster(site.client) as cluster:
                future = cluster.compile(graph_of(door.pass_through)).submit(0)
                door.wait_for(1)
                scope.cancel()
                if is_cancelled_inside:
                    await future
        assert scope.cancelled_caught and future.cancelled()
        assert cluster._connection.closed.done()

    anyio.run(main, backend=backend)
    assert door.wait_for(2)[1] == "stopped"


EXITING = """
import atexit, pathlib, sys, threading, time
from distributed import Client
import anabranch as ab

address, folder, ending = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3]

def save(name):
    while not (folder / "exiting").exists() and not ab.stop_requested():
        time.sleep(0.005)
    if not ab.stop_requested():
        (folder / str(name)).touch()
    return name

def load():
    while not (folder / "4").exists():
        time.sleep(0.005)
    return "loaded"

graph = ab.Graph()
graph.output(graph.call(ab.task(save, ordered=True), graph.input("x")))
client = Client(address)
atexit.register(lambda: print(type(orphan.exception()).__name__))
program = ab.Cluster(client).compile(graph)
orphan = program.submit(ab.Future())
for n in range(5):
    last = program.submit(n)
if ending == "error":
    raise KeyError
engine = ab.Engine()
program.submit(engine.submit(load))
program.submit(client.submit(lambda: load() and "dask"))
last.then(lambda _: program.submit("chained"))
threading._register_atexit((folder / "exiting").touch)
"""


@pytest.mark.parametrize(
    ("ending", "status", "saved", "orphan"),
    [
        ("normal", 0, [*"01234", "chained", "dask", "exiting", "loaded"], "EngineClosed"),
        ("error", 1, [], "FutureCancelled"),
    ],
)
def test_accepted_runs_finish_at_a_normal_exit(site, tmp_path, ending, status, saved, orphan):
    command = [sys.executable, "-c", EXITING, site.client.scheduler.address, tmp_path, ending]
    process = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (process.returncode, process.stdout.strip()) == (status, orphan), process.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == saved


FEEDING = """
import asyncio, sys, time
import dask
from distributed import Client, LocalCluster
import anabranch as ab

address, path = sys.argv[1:]

def save(name):
    with open(path, "a") as file:
        print(name, file=file)

def read(name):
    while not ab.stop_requested():
        time.sleep(0.005)
    return name

def graph_of(task):
    graph = ab.Graph()
    graph.output(graph.call(task, graph.input("x")))
    return graph

options = dict(processes=False, host="127.0.0.1", protocol="tcp://", dashboard_address=None)
options["scheduler_kwargs"] = dict(dashboard=False, dashboard_address="127.0.0.1:0")
client = Client(address or LocalCluster(n_workers=1, **options))
cluster, engine = ab.Cluster(client), ab.Engine(4)
program = cluster.compile(graph_of(ab.task(save, ordered=True)))
nowhere = cluster.compile(graph_of(abs), workers="absent")
first = program.submit(engine.submit(read, "first"))
program.submit(engine.submit(asyncio.sleep, 1000))
second = program.submit(engine.submit(lambda _: read("second"), first))
program.submit(ab.Future())
program.submit("third")
engine.submit(lambda: nowhere(0))
dask.config.set({"distributed.comm.timeouts.connect": "0.5s"})
"""


@pytest.mark.parametrize("has_own_workers", [False, True])
def test_an_exit_stops_the_engine_work_that_feeds_runs(site, tmp_path, has_own_workers):
    address = "" if has_own_workers else site.client.scheduler.address
    command = [sys.executable, "-c", FEEDING, address, tmp_path / "saved"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "saved").read_text().split() == ["first", "second", "third"], process.stderr


OUTLIVING = """
import sys, threading
import dask
from distributed import Client
import anabranch as ab

def serve():
    threading.main_thread().join()
    engine.submit(lambda: nowhere(0)).add_done_callback(lambda f: print(repr(f.exception())))

graph = ab.Graph()
graph.output(graph.call(ab.task(abs), graph.input("x")))
engine, nowhere = ab.Engine(1), ab.Cluster(Client(sys.argv[1])).compile(graph, workers="absent")
dask.config.set({"distributed.comm.timeouts.connect": "0.5s"})
threading.Thread(target=serve).start()
"""


def test_an_exit_gives_up_on_a_run_that_was_started_after_the_main_thread_ended(site):
    command = [sys.executable, "-c", OUTLIVING, site.client.scheduler.address]
    process = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert process.returncode == 0, process.stderr
    assert "EngineClosed('the interpreter exited" in process.stdout, process.stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_never_waits_for_the_parents_cluster(cluster):
    program, given = cluster.compile(graph_of(abs)), ab.Future()
    future = program.submit(given)
    if not (child := os.fork()):
        status = 1
        try:
            cluster.close()
            status = int(not isinstance(future.exception(), ab.EngineClosed))
        finally:
            os._exit(status)
    assert until(lambda: (ended := os.waitpid(child, os.WNOHANG))[0] and ended)[1] == 0
    given.set_result(-1)
    assert future.result(PATIENCE) == 1
