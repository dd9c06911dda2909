"""A real scheduler and real workers, as processes on loopback that can be killed.

They run in an empty folder and cannot import the tests, so whatever they need has to be sent.
"""

import subprocess
import sys
import time

import cloudpickle
from distributed import Client

import anabranch as ab

PATIENCE = 60  # Starting a process takes long on a loaded machine.
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def until(condition):
    """Other processes can only be watched."""
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


class Site:
    def __init__(self, folder, workers):
        self._folder = folder
        self._file = str(folder / "scheduler.json")
        self.processes = {}
        try:
            self._start("scheduler", "dask_scheduler", "--port", "0")
            for name, options in workers.items():
                self._start_worker(name, *options)
            self.client = self.connect()
            self.client.wait_for_workers(len(workers), PATIENCE) if workers else None
        except BaseException:
            self._kill_all()
            raise

    def connect(self, **options):
        return Client(scheduler_file=self._file, set_as_default=False, timeout=PATIENCE, **options)

    def _start(self, name, module, *options):
        command = [sys.executable, "-m", f"distributed.cli.{module}", *LOOPBACK, *options]
        with (self._folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [*command, "--scheduler-file", self._file], cwd=self._folder, stderr=log
            )

    def _start_worker(self, name, *options):
        options = ("--nthreads", "2", "--memory-limit", "0", *options)
        folder = ("--local-directory", str(self._folder))
        self._start(name, "dask_worker", "--no-nanny", "--name", name, *folder, *options)

    def add_worker(self, name, *options):
        self._start_worker(name, *options)
        until(lambda: name in self.names())

    def names(self):
        return self.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.aliases))

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def _kill_all(self):
        for name in list(self.processes):
            self.kill(name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.client.close()
        finally:
            self._kill_all()


def worker_name():
    from distributed import get_worker

    return get_worker().name


def graph_of(fn, inputs="x", **options):
    graph = ab.Graph()
    graph.output(graph.call(ab.task(fn, **options), *map(graph.input, inputs.split())))
    return graph


class Door:
    """Holds tasks in other processes until it is opened, and lists who has come to it."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder = folder
        (folder / "visits").touch()

    def sign(self, text):
        with (self._folder / "visits").open("a") as visits:
            visits.write(f"{text}\n")

    def visits(self):
        return (self._folder / "visits").read_text().split()

    def pass_through(self, value=None):
        self.sign(worker_name())
        until(lambda: (self._folder / "open").exists() or ab.stop_requested())
        if ab.stop_requested():
            self.sign("stopped")
        return value

    def wait_for(self, count):
        until(lambda: len(self.visits()) >= count)
        return self.visits()

    def open(self):
        (self._folder / "open").touch()


class Stamped:
    """Signs a door's list with the id of each process in which it is rebuilt."""

    def __init__(self, door):
        self.door = door

    def __setstate__(self, state):
        import os

        vars(self).update(state)
        self.door.sign(os.getpid())
