"""The smallest back end: one device that adds and multiplies, and has neither capture nor timing.

Inside `paused()` work is only queued. Afterwards the streams run in the reverse order of their
first use, so a reader that has not waited for an event gets NaN.
"""

import contextlib
import itertools
import threading
from collections import deque
from functools import cache, partial
from types import ModuleType

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from anabranch.devices.backend import Backend, BackendStream, Event
from anabranch.devices.device import Device

DEVICE = Device("toy:0")
_lock, _orders, _current = threading.RLock(), itertools.count(), threading.local()
_pauses = []  # Each is the streams that were given work during it.


@contextlib.contextmanager
def paused():
    _pauses.append({})
    try:
        yield
    finally:
        with _lock:
            for stream in reversed(_pauses.pop()):
                stream.run()


class ToyEvent(Event):
    def __init__(self, stream):
        super().__init__(stream, next(_orders))
        self._callbacks = []

    def poll(self):
        return self.fired

    def notify(self, callback):
        with _lock:
            if not self.fired:
                self._callbacks.append(callback)
                return
        callback(None)

    def fire(self):
        self.fired = True
        while self._callbacks:
            self._callbacks.pop()(None)


class ToyStream(BackendStream):
    def __init__(self):
        super().__init__(DEVICE)
        self._work = deque()

    def queue(self, work):
        with _lock:
            self._work.append(work)
            if _pauses:
                _pauses[0].setdefault(self)
            else:
                self.run()

    def run(self, until=None):
        while self._work and not (until and until.fired):
            self._work.popleft()()

    def record(self):
        with _lock:
            event = ToyEvent(self)
            self.queue(event.fire)
        return event

    def wait(self, event):
        self.queue(partial(event.source.run, until=event))

    def busy(self):
        with _lock:
            return bool(self._work)

    def enter(self):
        outer, _current.stream = current_stream(), self
        return outer

    def leave(self, token):
        _current.stream = token


default_stream = cache(ToyStream)


def current_stream():
    return getattr(_current, "stream", None) or default_stream()


class ToyArray(NDArrayOperatorsMixin):
    base = None

    def __init__(self, like):
        self.data = np.full(np.shape(like), np.nan, like.dtype)
        for name in ("dtype", "flags", "nbytes", "ndim", "shape", "size", "strides"):
            setattr(self, name, getattr(self.data, name))

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        return launch(ufunc, *operands, **options)

    def copy(self, order="C"):
        return launch(np.positive, self)


def launch(ufunc, *operands, out=None):
    on_host = [item.data if isinstance(item, ToyArray) else item for item in operands]
    result = ToyArray(ufunc(*on_host)) if out is None else out
    current_stream().queue(partial(ufunc, *on_host, out=result.data))
    return result


xp = ModuleType("toy")
xp.ndarray, xp.add, xp.multiply = ToyArray, partial(launch, np.add), partial(launch, np.multiply)


class ToyBackend(Backend):
    array_type = ToyArray

    def count(self):
        return 1

    def namespace(self, device):
        return xp

    def new_stream(self, device):
        return ToyStream()

    def current_backend_stream(self, device):
        return current_stream()

    def default_stream(self, device):
        return default_stream()

    def device_of(self, array):
        return DEVICE

    def memory_of(self, array):
        return array.data

    def address_of(self, array):
        return array.data.ctypes.data

    def upload(self, host, device, blocking):
        staging = host.copy()
        array = launch(np.positive, staging)
        if blocking:
            current_stream().synchronize(None)
        return array, staging

    def download(self, array, blocking):
        host = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes))
        current_stream().queue(partial(np.copyto, host, array.data))
        if blocking:
            current_stream().synchronize(None)
        return host

    def copy_across(self, array, device):
        return array.copy()


BACKEND = ToyBackend()
