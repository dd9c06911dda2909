"""Controls for tests that run CuPy on the stand-in: counters, stalls and errors.

A `stream` is CuPy's, or anything whose `native` is CuPy's. `None` is CuPy's current stream.
This module is imported at every start of Python, so it imports the rest only when called.
"""

import contextlib

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700
_library = None


def _function(name, result=None):
    global _library
    if _library is None:
        from cuda_standin.hook import load_libraries

        _library = load_libraries()
    function = _library[f"standin_{name}"]
    if result:
        function.restype = result
    return function


def _call(name, *arguments):
    from cupy_backends.cuda.api import runtime

    if status := _function(name)(*arguments):
        raise runtime.CUDARuntimeError(status)


def _text(name, *arguments):
    import ctypes

    return _function(name, ctypes.c_char_p)(*arguments).decode()


def _counter(name, *arguments):
    from collections import Counter

    lines = (line.split(" ", 1) for line in _text(name, *arguments).splitlines())
    return Counter({label: int(count) for count, label in lines})


def _index(device):
    if not 0 <= device < _function("device_count")():
        raise ValueError(f"there is no device {device}")
    return device


def _handle(stream):
    import ctypes

    import cupy

    stream = cupy.cuda.get_current_stream() if stream is None else getattr(stream, "native", stream)
    return ctypes.c_void_p(stream.ptr)


def launches(device=0):
    """A `Counter` of all that has been queued on a device, by "kind name".

    The kinds are kernel, library, memset, copy, host and graph. What a graph launch runs is
    counted under the kind "replayed".
    """
    return _counter("launches", _index(device))


def launch_count(device=0):
    """How many kernels, library calls, memsets and graphs the host has launched on a device."""
    return count_of(launches(device))


def count_of(counter, kinds=("kernel", "library", "memset", "graph")):
    return sum(count for label, count in counter.items() if label.split()[0] in kinds)


@contextlib.contextmanager
def counting(device=0):
    """Gives a `Counter` that, after the block, holds what `launches` gained during it."""
    before = launches(device)
    gained = type(before)()
    try:
        yield gained
    finally:
        gained.update(launches(device) - before)


def calls():
    """A `Counter` of the calls of each CUDA function, such as "cudaEventRecord"."""
    return _counter("calls")


def context_made_by(device):
    """The call that first needed the device's context, or None if the device is untouched."""
    return _text("context_made_by", _index(device)) or None


def delay(seconds, stream=None):
    """Queue a pause on the stream, and return at once."""
    import ctypes

    _call("delay", _handle(stream), ctypes.c_double(seconds))


@contextlib.contextmanager
def hold(stream=None, limit=120.0):
    """Keep what is queued on the stream from now on from running, until the block ends.

    It gives way after `limit` seconds, so that a host wait inside the block cannot hang a test.
    The block then ends with an error, since what it has checked was not held.
    """
    import ctypes
    import time

    gate, began = ctypes.c_void_p(), time.monotonic()
    _call("hold", _handle(stream), ctypes.c_double(limit), ctypes.byref(gate))
    try:
        yield
    finally:
        _function("release")(gate)
    if time.monotonic() - began >= limit:
        raise AssertionError("the hold gave way before its block ended")


@contextlib.contextmanager
def jitter(microseconds):
    """Make every stream pause for a random time of up to this before each piece of work."""
    before = _function("jitter")(microseconds)
    try:
        yield
    finally:
        _function("jitter")(before)


def fault(stream=None, status=ILLEGAL_ADDRESS):
    """Queue a sticky error. Once the stream gets there, its device runs and accepts nothing."""
    _call("fault", _handle(stream), status)


def recover(device=0):
    """Forget a sticky error, which CUDA cannot, so that the next test can use the device."""
    _function("recover")(_index(device))


@contextlib.contextmanager
def failing(call, status=OUT_OF_MEMORY, times=1, after=0):
    """Let `after` calls of one CUDA function pass, in any thread, and make the next ones fail.

    The device stays healthy.
    """
    _function("fail")(call.encode(), status, times, after)
    try:
        yield
    finally:
        left = _function("fail")(call.encode(), 0, 0, 0)
    if times and left == times:
        raise AssertionError(f"{call} was not called")
