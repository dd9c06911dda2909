"""The search for BLAS libraries, and limits on their threads that others set."""

import contextlib
import ctypes
import queue
import shutil
import subprocess
import sys
import time

import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import anabranch as ab
from anabranch.engine.threads import blas, blas_limits, blas_search
from anabranch.engine.threads.blas import budget
from tests.engine.threads.test_parallel import blas_threads
from tests.rigs import TIMEOUT

LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers
pytestmark = pytest.mark.skipif(not LIBRARIES, reason="needs a BLAS that threadpoolctl knows")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="is about Linux's loader")


@pytest.fixture(autouse=True)
def _four_cores(monkeypatch):
    monkeypatch.setattr(blas, "usable_cores", lambda: 4)
    monkeypatch.setattr(blas, "visible_cores", lambda: 4)
    until_busy(0)
    with threadpool_limits(4, "blas"):
        yield
    monkeypatch.undo()
    budget.rescan()


def until_busy(count):
    deadline = time.monotonic() + TIMEOUT
    while True:
        with budget._lock:
            if sum(budget._busy.values()) == count:
                return
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Task:
    """Keeps a worker busy, and makes calls on it."""

    def __init__(self, engine):
        self._calls, self._results = queue.SimpleQueue(), queue.SimpleQueue()
        engine.submit(self._serve)
        self.call(int)

    def _serve(self):
        while call := self._calls.get(timeout=TIMEOUT):
            self._results.put(call[0](*call[1:]))

    def call(self, *call):
        self._calls.put(call)
        return self._results.get(timeout=TIMEOUT)

    def end(self):
        others = sum(budget._busy.values()) - 1
        self._calls.put(None)
        until_busy(others)


@contextlib.contextmanager
def two_tasks():
    with ab.Engine(threads=4) as engine:
        yield Task(engine), Task(engine)


def set_directly(count):
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        library.set_num_threads(count)


def run(script, *args):
    command = [sys.executable, "-W", "ignore", "-c", script, *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@on_linux
def test_the_search_lets_another_thread_load_a_library_at_any_moment():
    run("""
import _ctypes, ctypes, shutil, sys, tempfile, threading
import numpy, threadpoolctl
from anabranch.engine.threads.blas import budget

def load():
    _ctypes.dlclose(ctypes.CDLL(copy.name)._handle)

def at_each_call(frame, event, arg):
    if event == "call" and frame.f_code not in seen:
        seen.add(frame.f_code)
        thread = threading.Thread(target=load)
        thread.start(), thread.join()

with tempfile.NamedTemporaryFile() as copy:
    shutil.copy(numpy.linalg._umath_linalg.__file__, copy.name)
    seen = set()
    sys.setprofile(at_each_call)
    assert budget.kernels()
    seen.clear()
    assert threadpoolctl.threadpool_info()
    sys.setprofile(None)
assert len(seen) > 10
""")


@on_linux
def test_the_search_finds_numpys_blas_with_and_without_proc(monkeypatch):
    def found():
        return {library.filepath for library in blas_search.LoadedLibraries().get()}

    def no_proc():
        raise FileNotFoundError

    everything = found()
    assert everything and all("blas" in path or "mkl" in path for path in everything)
    monkeypatch.setattr(blas_search, "_mapped_files", no_proc)
    assert found() and found() <= everything


def test_the_share_grows_as_workers_finish():
    with two_tasks() as (one, other):
        assert blas_threads() == {2}
        other.end()
        assert blas_threads() == {4}
        one.end()


@pytest.mark.parametrize("limit", [1, 3])
def test_a_limit_around_the_engine_is_never_exceeded_and_comes_back(limit):
    with threadpool_limits(limit, "blas"):
        with two_tasks() as (one, other):
            assert blas_threads() == {min(limit, 2)}
            other.end()
            assert blas_threads() == {limit}
            one.end()
        assert blas_threads() == {limit}
    assert blas_threads() == {4}


@pytest.mark.parametrize("limit", [1, 2, 3])  # Below the share, equal to it, and above.
def test_a_tasks_own_limit_holds_as_workers_come_and_go_and_is_then_undone(limit):
    with ab.Engine(threads=4) as engine:
        one, other = Task(engine), Task(engine)
        block = one.call(threadpool_limits, limit, "blas")
        other.end()
        assert blas_threads() == {limit}
        others = [Task(engine) for _ in range(3)]
        assert blas_threads() == {limit}
        one.call(block.restore_original_limits)
        assert blas_threads() == {1}
        for task in (one, *others):
            task.end()
    assert blas_threads() == {4}


@pytest.mark.parametrize(
    ("setter", "limit"), [(threadpool_limits, 2), (threadpool_limits, 3), (set_directly, 1)]
)
def test_a_limit_that_a_task_sets_for_good_stays(setter, limit):
    with two_tasks() as (one, other):
        one.call(lambda: bool(setter(limit)))
        for task in (other, one):
            task.end()
            assert blas_threads() == {limit}
    with two_tasks() as tasks:
        assert blas_threads() == {min(limit, 2)}
        for task in tasks:
            task.end()
    assert blas_threads() == {limit}


def test_limits_of_tasks_may_end_in_the_order_in_which_they_began():
    with two_tasks() as (one, other):
        first, second = one.call(threadpool_limits, 1), other.call(threadpool_limits, 3)
        one.call(first.restore_original_limits)
        one.end()
        assert blas_threads() == {3}
        other.call(second.restore_original_limits)
        other.end()
    assert blas_threads() == {4}


@pytest.mark.parametrize(("api", "inside"), [("blas", 2), ("openmp", 4)])
def test_a_block_that_outlasts_the_work_does_not_bring_the_share_back(api, inside):
    with two_tasks() as tasks, threadpool_limits(2, api):
        for task in tasks:
            task.end()
        assert blas_threads() == {inside}
    assert blas_threads() == {4}


def test_workers_go_on_while_the_budgets_holder_is_interrupted(monkeypatch):
    monkeypatch.setattr(blas, "_LOCK_SECONDS", 0.001)

    def close_as_a_signal_handler_would(limiter, method):
        with ab.Engine(threads=2) as engine:
            assert engine.submit(int, "3").result(TIMEOUT) == 3

    budget._wrap(int, close_as_a_signal_handler_would)(None)
    budget.adjust(2, 0)
    until_busy(0)
    assert blas_threads() == {4}


@on_linux
def test_a_forked_child_has_the_limit_that_the_user_set():
    run("""
import os, numpy, anabranch as ab
from threadpoolctl import threadpool_info, threadpool_limits
from anabranch.engine.threads.blas import budget

threads = lambda: {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}
threadpool_limits(3)
with ab.Engine(threads=64) as engine:
    budget.adjust(64, 10_000)
    assert threads() == {1}
    if not (child := os.fork()):
        os._exit(threads() != {3})
assert os.waitpid(child, 0)[1] == 0
""")


# As OpenBLAS, where `KIND` is 1 for its own threads and 2 for OpenMP's.
FAKE_BLAS = """
static __thread int of_thread = 4;
static int of_process = 4;
int openblas_get_parallel(void) { return KIND; }
int openblas_get_num_threads(void) { return of_process; }
int omp_get_max_threads(void) { return of_thread; }
void omp_set_num_threads(int count) { of_thread = count; }
#ifdef OVERRIDES
int blas_is_num_threads_set_explicitly;
void openblas_set_num_threads(int n) { of_process = n; blas_is_num_threads_set_explicitly = 1; }
#else
void openblas_set_num_threads(int count) { of_process = of_thread = count; }
#endif
"""


@pytest.fixture
def load_blas(tmp_path, monkeypatch):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    import _ctypes

    loaded = []

    def load(*flags):
        path = tmp_path / "libopenblas_fake.so"
        command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, "-xc", "-", "-o", path]
        subprocess.run(command, input=FAKE_BLAS, text=True, check=True)
        loaded.append(ctypes.CDLL(str(path)))
        monkeypatch.setitem(sys.modules, "as_an_import_would", sys)
        return loaded[0]

    for name in ("_by_path", "_process_limits", "thread_limits"):
        monkeypatch.setattr(budget, name, getattr(budget, name).copy())
    yield load
    # Each controller has opened it again. Left loaded, it would show in later tests.
    blas_limits._openmp_limit.cache_clear()
    monkeypatch.undo()
    budget.rescan()
    while "libopenblas_fake" in "".join(blas_search._mapped_files()):
        _ctypes.dlclose(loaded[0]._handle)


def test_a_library_that_is_loaded_later_gets_its_share(load_blas):
    with ab.Engine(threads=4) as engine:
        one, other = Task(engine), Task(engine)
        other.end()
        library = load_blas("-DKIND=1")
        other = Task(engine)
        assert library.openblas_get_num_threads() == 2
        one.end(), other.end()
    assert library.openblas_get_num_threads() == 4


def test_an_openmp_limit_is_set_by_each_worker_for_itself(load_blas):
    threads = load_blas("-DKIND=2").omp_get_max_threads
    with two_tasks() as (one, other):
        one.call(budget.adjust, 4, 0)
        assert (one.call(threads), other.call(threads), threads()) == (2, 2, 4)
        block = one.call(threadpool_limits, 2)
        other.end()
        one.call(budget.adjust, 4, 0)
        assert one.call(threads) == 2
        one.call(block.restore_original_limits)
        assert one.call(threads) == 4
        one.end()
    assert threads() == 4


def test_a_limit_that_overrides_openmp_is_lowered_to_one_and_then_withdrawn(load_blas):
    library = load_blas("-DKIND=2", "-DOVERRIDES")
    overrides = ctypes.c_int.in_dll(library, "blas_is_num_threads_set_explicitly")
    with two_tasks() as (one, other):
        assert (library.openblas_get_num_threads(), other.call(library.omp_get_max_threads)) == (
            1,
            4,
        )
        one.end(), other.end()
    assert (library.openblas_get_num_threads(), overrides.value) == (4, 0)
