"""CUDA graphs, by stream capture."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import runtime

from anabranch.devices.backend import BackendStream
from anabranch.devices.capture import Capture
from anabranch.devices.device import backend_of
from anabranch.devices.errors import DeviceError


class CudaCapture(Capture):
    def __init__(self, home: BackendStream) -> None:
        super().__init__(home)
        self._allocator = cupy.cuda.get_allocator()
        self._graph: Any = None

    def launch(self) -> None:
        self._graph.launch(self.home.native)

    def _new_branch(self) -> BackendStream:
        return backend_of(self.home.device).new_stream(self.home.device)

    def _begin(self, origin: BackendStream) -> None:
        # The stricter modes would forbid the pool to grow.
        origin.native.begin_capture(mode=runtime.streamCaptureModeRelaxed)

    def _record(self, work: Callable[[], object]) -> None:
        # An FFT plan owns memory that the graph would outlive. A branch begins with no plans, so
        # any that the work needs shows up in the cache, provided that there is one.
        cache = cupy.fft.config.get_plan_cache()
        if not (cache.get_size() and cache.get_memsize()):
            raise DeviceError("without CuPy's plan cache, an FFT could be captured unnoticed")
        with cupy.cuda.using_allocator(self._allocate):
            work()
        if cache.get_curr_size():
            raise DeviceError("an FFT is not captured, since its plan may be dropped")

    def _allocate(self, size: int) -> Any:
        with self.home.native:  # The current stream picks the pool.
            pointer = self._allocator(size)
        self._retain(pointer, size)
        return pointer

    def _end(self, origin: BackendStream) -> None:
        self._graph = origin.native.end_capture()
