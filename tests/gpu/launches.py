"""Running one operator on CUDA beside the CPU, and counting what it queues."""

import ml_dtypes
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.ir.matching import aten

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("f4"), np.dtype("f2"), BFLOAT16, np.dtype("f8")]
# Of an element, which allows a half to be rounded the other way; and of the largest element.
_TOLERANCES = {"e": (2**-10, 1e-5), "E": (2**-7, 1e-5), "f": (0, 1e-5), "F": (0, 1e-5)}


def normal(*shape, dtype="f4", seed=0):
    return np.random.default_rng([*shape, seed]).standard_normal(shape).astype(dtype)


def spoilt(x):
    """A copy with a NaN and both infinities."""
    x = x.copy()
    x.flat[[1, x.size // 2, -2]] = np.nan, np.inf, -np.inf
    return x


def _on_device(x):
    """With the strides that it has on the host, which an upload would drop."""
    if not isinstance(x, np.ndarray) or x.flags.c_contiguous:
        return ab.to_device(x, "cuda:0")
    whole = x
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    assert whole.flags.c_contiguous
    memory = ab.to_device(whole, "cuda:0").data + (x.ctypes.data - whole.ctypes.data)
    return ab.Device("cuda:0").xp.ndarray(x.shape, x.dtype, memory, x.strides)


def assert_close(actual, expected):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
        return
    actual = ab.to_host(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    own, shared = _TOLERANCES.get(expected.dtype.char, (0, 1e-13))
    with np.errstate(invalid="ignore"):
        actual, expected = (
            x.astype("c16" if x.dtype.kind == "c" else "f8") for x in (actual, expected)
        )
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=own, atol=shared * largest)


def queued_by(program, *inputs, warm_up=1, **named):
    """What a warm run queues, by name. The inputs are on the device beforehand."""
    standin = pytest.importorskip("cuda_standin")
    inputs, named = ab.to_device((inputs, named), "cuda:0")
    for _ in range(warm_up):
        program(*inputs, **named)
    with standin.counting() as queued:
        program(*inputs, **named)
    return queued


def launches(queued):
    return pytest.importorskip("cuda_standin").count_of(queued)


def downloads(queued):
    return queued["copy device_to_host"]


def launches_of(program, *inputs):
    """Of a warm run. It must make no copy, to the host or from it."""
    queued = queued_by(program, *inputs)
    assert not any(name.startswith("copy") for name in queued), queued
    return launches(queued)


class Call:
    """An ATen operator on `cuda:0`, whose array arguments are the program's inputs."""

    def __init__(self, engine, name, *args, **options):
        self._graph, self._arrays = ab.Graph(), []

        def as_input(x):
            if not isinstance(x, np.ndarray):
                return x
            self._arrays.append(x)
            return self._graph.input(f"x{len(self._arrays)}")

        self._graph.output(self._graph.call(aten(name), *map(as_input, args), **options))
        self._program = engine.compile(self._graph, device="cuda:0")
        self._inputs = list(map(_on_device, self._arrays))

    def result(self):
        return ab.to_host(self._program(*self._inputs))

    def check(self, launches=None):
        """It gives the CPU's answer, in so many launches at most."""
        assert_close(self.result(), ab.interpret(self._graph, *self._arrays))
        if launches is not None:
            assert launches_of(self._program, *self._inputs) <= launches

    def check_error(self):
        """It raises what the CPU raises."""
        with pytest.raises((ValueError, TypeError)) as expected:
            ab.interpret(self._graph, *self._arrays)
        with pytest.raises(expected.type):
            self.result()
