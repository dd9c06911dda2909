"""Futures of other libraries' GPU arrays, each of which has a current stream of its own."""

import sys
import threading
import types

import numpy as np
import pytest

import anabranch as ab
from tests.rigs import TIMEOUT, fault_gpu, queued, recover_gpu
from tests.stress.harness import single

cuda_standin = pytest.importorskip("cuda_standin")
cupy = pytest.importorskip("cupy")


class Library(threading.local):
    """Its streams are unknown to CuPy, except while it launches a kernel."""

    def __init__(self, device):
        self.device = cupy.cuda.Device(device)
        with self.device:
            self.stream = cupy.cuda.Stream(non_blocking=True)
        STREAMS.append(self.stream)

    def call(self, function, *args, **kwargs):
        with self.device, self.stream:
            return function(*args, **kwargs)


STREAMS = []


class Array:
    __slots__ = ("_memory", "library")

    def __init__(self, library):
        memory = library.call(cupy.zeros, 4)
        library.stream.synchronize()
        self.library, self._memory = library, lambda: memory  # Where no search finds it.

    def add_one(self):
        self.library.call(cupy.add, self._memory(), 1, out=self._memory())
        return self

    def copy(self):
        return self.library.call(self._memory().copy)


class WithInterface(Array):
    @property
    def __cuda_array_interface__(self):
        return self.library.call(getattr, self._memory(), "__cuda_array_interface__")


class WithDlpack(Array):
    def __dlpack_device__(self):
        return self._memory().__dlpack_device__()

    def __dlpack__(self, **options):
        return self.library.call(self._memory().__dlpack__, **options)


class Tensor(WithDlpack):
    requires_grad, dtype = False, "torch.float64"
    detach = resolve_neg = resolve_conj = lambda self: self
    is_conj = _is_zerotensor = lambda self: False

    def record_stream(self, stream):
        self.readers = [*getattr(self, "readers", []), stream.cuda_stream]


@pytest.fixture(params=[0, 1])
def library(request, monkeypatch):
    library = Library(request.param)

    def current_stream(index):
        pointer = library.stream.ptr if index == request.param else 0
        return types.SimpleNamespace(cuda_stream=pointer)

    cuda = types.SimpleNamespace(current_stream=current_stream, is_initialized=lambda: True)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor, cuda=cuda))
    Array(library).add_one().copy()  # Kernels are built before any stream is held.
    return library


def completed_with(value, **options):
    future = ab.Future()
    future.set_result(value, **options)
    return future


@pytest.mark.parametrize("kind", [WithInterface, WithDlpack, Tensor])
@pytest.mark.parametrize("way", ["itself", "nested", "named", "argument", "lazy", "node"])
def test_a_future_follows_the_librarys_stream(engine, library, kind, way):
    x = kind(library)
    with cuda_standin.hold(library.stream):
        x.add_one()
        future = {
            "itself": lambda: completed_with(x),
            "nested": lambda: completed_with({"x": [types.SimpleNamespace(x=x)]}),
            "named": lambda: completed_with(None, arrays=[x]),
            "argument": lambda: engine.submit(lambda x: None, x),
            "lazy": lambda: ab.Lazy(lambda x: None, x).then(id),
            "node": lambda: engine.compile(single(ab.task(lambda _: [x]))).submit(0),
        }[way]()
        queued(future)
        with pytest.raises(TimeoutError):
            future.result(0.01)
    future.result(TIMEOUT)
    assert x._memory().get().tolist() == [1] * 4


def test_an_interface_may_be_an_attribute_of_the_object():
    x = cupy.zeros(4) + 0
    cupy.cuda.Device().synchronize()
    with ab.Stream("cuda:0") as stream, cuda_standin.hold(stream):
        x += 1
        interface = x.__cuda_array_interface__
        future = completed_with(types.SimpleNamespace(__cuda_array_interface__=interface))
        with pytest.raises(TimeoutError):
            future.result(0.01)
    future.result(TIMEOUT)
    assert x.get().tolist() == [1] * 4


@pytest.mark.parametrize("kind", [WithInterface, Tensor])
@pytest.mark.parametrize("reader", ["task", "wait"])
def test_a_reader_is_ordered_on_the_librarys_stream(engine, library, kind, reader):
    x = kind(library)

    def read(x):
        copy = x.copy()
        return lambda: copy, library.call(library.stream.record)

    with cuda_standin.hold(library.stream):
        future = completed_with(x.add_one())
        if reader == "task":
            reading = engine.submit(read, future)
        else:
            reading = engine.submit(lambda: read(future.wait()))
        queued(reading)
        copy, has_read = reading.value()
        assert not has_read.done
    has_read.synchronize()
    assert copy().get().tolist() == [1] * 4
    assert kind is not Tensor or reader != "wait" or x.readers


@pytest.mark.parametrize("kind", [WithInterface, Tensor])
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_task_covers_what_it_writes_on_the_librarys_stream(library, kind, is_captured):
    x = kind(library)
    with ab.Engine(1) as engine:
        with cuda_standin.hold(engine.submit(lambda: library.stream).result(TIMEOUT)):
            if is_captured:
                future = engine.submit(lambda: x.add_one() and None)
            else:
                future = engine.submit(lambda x: x.add_one() and None, x)
            queued(future)
            with pytest.raises(TimeoutError):
                future.result(0.01)
        future.result(TIMEOUT)
        assert x._memory().get().tolist() == [1] * 4


@pytest.mark.parametrize("kind", [WithInterface, WithDlpack])
def test_a_program_takes_such_an_array(engine, library, kind):
    program = engine.compile(ab.trace(np.negative, np.ones(4)), device=library.device.id)
    x = kind(library)
    cuda_standin.delay(0.05, library.stream)
    assert ab.to_host(program(completed_with(x.add_one()))).tolist() == [-1] * 4


def test_the_bound_on_devices_counts_such_arrays(library):
    future = ab.Future(devices=[1 - library.device.id])
    future.set_result(WithDlpack(library))
    with pytest.raises(ValueError, match="allows only"):
        future.result(TIMEOUT)


def add_one(x):
    x += 1


@pytest.mark.parametrize("kind", [WithInterface, WithDlpack, Tensor])
def test_a_program_writes_such_an_array_in_place_and_holds_no_thread(engine, library, kind):
    program = engine.compile(ab.trace(add_one, np.ones(4)), device=library.device.id)
    program.submit(kind(library)).result(TIMEOUT)
    x = kind(library)
    with cuda_standin.hold(library.stream):
        future = program.submit(x.add_one())
        queued(future)
        assert not library.stream.done
    future.result(TIMEOUT)
    assert x._memory().get().tolist() == [2] * 4


@pytest.mark.parametrize("kind", [WithInterface, Tensor])
def test_wait_orders_the_librarys_stream_after_a_write_to_an_input(engine, library, kind):
    def write_late(x):
        cuda_standin.delay(0.05)
        x += 1

    graph = ab.Graph()
    graph.output(graph.call(ab.task(write_late, mutates=[0]), graph.input("x")))
    x = kind(library)
    engine.compile(graph, device=library.device.id).submit(x).wait(TIMEOUT)
    assert library.call(x.copy().get).tolist() == [1] * 4


def test_work_follows_pytorchs_current_stream_in_its_submitter(engine, library):
    x = Tensor(library)
    with cuda_standin.hold(library.stream):
        x.add_one()
        future = engine.submit(ab.task(lambda: x._memory() + 0, device=library.device.id))
        queued(future)
    assert future.result(TIMEOUT).get().tolist() == [1] * 4


@pytest.mark.parametrize("kind", [WithInterface, WithDlpack, Tensor])
@pytest.mark.parametrize("way", ["to_host", "to_device", "stage", "request"])
def test_such_arrays_are_read_after_their_librarys_work(engine, library, kind, way):
    graph = ab.trace(np.copy, np.ones(4), dynamic={"a": [0]})
    program, x = engine.compile(graph, device=library.device.id), kind(library)
    cuda_standin.delay(0.05, library.stream)
    x.add_one()
    found = {
        "to_host": lambda: [x],
        "to_device": lambda: ab.to_device([x], 0),
        "stage": lambda: list(ab.Pipeline(engine, [program]).map([x])),
        "request": lambda: [ab.Batcher(program, 8, 0).submit(x).result(TIMEOUT)],
    }[way]()
    assert ab.to_host(found)[0].tolist() == [1] * 4


class Sparse(Tensor):
    def record_stream(self, stream):
        raise NotImplementedError


class Deleted(WithDlpack):
    def __dlpack__(self, **options):
        raise BufferError


@pytest.mark.parametrize("kind", [Sparse, Deleted])
def test_an_array_that_cannot_be_exported_is_still_a_value(engine, library, kind):
    x = kind(library)
    assert engine.submit(lambda x: x, x).result(TIMEOUT) is x


def test_many_futures_of_dlpack_arrays_share_a_few_streams(library):
    x = WithDlpack(library)
    with cuda_standin.hold(library.stream):
        futures = [completed_with(x.add_one()) for _ in range(50)]
        assert len({event.source for f in futures for event in f.fence.events}) <= 9
    ab.wait_all(futures, TIMEOUT)
    assert x._memory().get().tolist() == [50] * 4


@pytest.mark.parametrize("kind", [WithInterface, WithDlpack, Tensor])
def test_a_fault_fails_what_takes_such_an_array_and_spares_what_only_names_it(library, kind):
    x = kind(library)
    with ab.Engine(1) as engine:
        engine.submit(lambda: library.stream).result(TIMEOUT)  # None can be made after the fault.
        fault_gpu(library.device.id)
        try:
            with pytest.raises(ab.DeviceError):
                engine.submit(id, x).result(TIMEOUT)
            assert engine.submit(lambda: id(x)).result(TIMEOUT) == id(x)
        finally:
            recover_gpu(library.device.id)
