"""Futures of other libraries' GPU arrays, each of which has a current stream of its own."""

import sys
import threading
import types

import numpy as np
import pytest

import anabranch as ab
from tests.rigs import TIMEOUT, queued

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
    def record_stream(self, stream):
        self.readers = [*getattr(self, "readers", []), stream.cuda_stream]


@pytest.fixture(params=[0, 1])
def library(request, monkeypatch):
    library = Library(request.param)
    cuda = types.SimpleNamespace(
        current_stream=lambda index: types.SimpleNamespace(cuda_stream=library.stream.ptr)
    )
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor, cuda=cuda))
    Array(library).add_one().copy()  # Kernels are built before any stream is held.
    return library


def completed_with(value, **options):
    future = ab.Future()
    future.set_result(value, **options)
    return future


@pytest.mark.parametrize("kind", [WithInterface, WithDlpack, Tensor])
@pytest.mark.parametrize("way", ["itself", "nested", "named", "argument"])
def test_a_future_follows_the_librarys_stream(engine, library, kind, way):
    x = kind(library)
    with cuda_standin.hold(library.stream):
        x.add_one()
        future = {
            "itself": lambda: completed_with(x),
            "nested": lambda: completed_with({"x": [types.SimpleNamespace(x=x)]}),
            "named": lambda: completed_with(None, arrays=[x]),
            "argument": lambda: engine.submit(lambda x: None, x),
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
def test_a_task_covers_what_it_writes_on_the_librarys_stream(library, kind):
    x = kind(library)
    with ab.Engine(1) as engine:
        with cuda_standin.hold(engine.submit(lambda: library.stream).result(TIMEOUT)):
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
