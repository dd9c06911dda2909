"""Substitutes for the parts of CuPy that ship as compiled GPU code: sorting and `Generator`."""

import ctypes
import functools
import math

import numpy as np
from cuda_standin import _call


def patch_thrust(module):
    def run(dtype, data, indices, rows, length, is_lexical=False):
        import cupy

        dtype = np.dtype(dtype)
        stream = cupy.cuda.get_current_stream().ptr
        words = map(ctypes.c_size_t, (dtype.itemsize, data, indices, rows, length))
        _call("sort", dtype.name.encode(), *words, int(is_lexical), ctypes.c_void_p(stream))

    def sort(dtype, data, keys, shape):
        run(dtype, data, 0, math.prod(shape[:-1]), shape[-1])

    def argsort(dtype, indices, data, keys, shape):
        run(dtype, data, indices, math.prod(shape[:-1]), shape[-1])

    def lexsort(dtype, indices, keys, count, length):
        run(dtype, keys, indices, count, length, is_lexical=True)

    module.sort, module.argsort, module.lexsort = sort, argsort, lexsort


PREAMBLE = """
__device__ unsigned long long mix(unsigned long long x) {
    x += 0x9e3779b97f4a7c15ULL;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
    return x ^ x >> 31;
}
__device__ double unit(unsigned long long bits) { return (bits >> 11) * 0x1p-53; }
"""
DRAWS = {
    "uniform": "sizeof(T) == 8 ? unit(bits) : (bits >> 40) * 0x1p-24",
    "normal": "sqrt(-2 * log(1 - unit(bits))) * cospi(2 * unit(mix(bits)))",
    "exponential": "-log(1 - unit(bits))",
    "integers": "span ? bits % span : bits",
}


@functools.cache
def _kernel(name):
    import cupy

    if name == "seed":
        source = 'extern "C" __global__ void random_seed(long long* p, long long s) { *p = s; }'
        return cupy.RawKernel(source, "random_seed")
    inputs = "raw uint64 seed, uint64 draw, uint64 span"
    body = f"unsigned long long bits = mix(mix(mix(seed[0]) + draw) + i); out = {DRAWS[name]};"
    return cupy.ElementwiseKernel(inputs, "T out", body, f"random_{name}", preamble=PREAMBLE)


def _seed_state(kind, state, seed, size):
    _kernel("seed")((1,), (1,), (np.uint64(state), np.int64(seed)))


class Draws:
    """Methods for CuPy's `Generator`. They draw other numbers, with as many launches."""

    def _draw(self, name, size, dtype, out=None, span=0):
        import cupy

        source = self.bit_generator
        source.state()  # Refuses another device.
        source.draws = getattr(source, "draws", 0) + 1
        result = cupy.empty(() if size is None else size, dtype) if out is None else out
        seed = source._state[:8].view(np.uint64)
        return _kernel(name)(seed, np.uint64(source.draws), np.uint64(span), result)

    def _draw_floats(self, name, size, dtype, out):
        drawn = np.float64 if np.dtype(dtype) == np.float64 else np.float32
        return self._draw(name, size, drawn, out).astype(dtype, copy=False)

    def random(self, size=None, dtype=np.float64, out=None):
        return self._draw_floats("uniform", size, dtype, out)

    def standard_normal(self, size=None, dtype=np.float64, out=None):
        return self._draw_floats("normal", size, dtype, out)

    def standard_exponential(self, size=None, dtype=np.float64, method="inv", out=None):
        return self._draw("exponential", size, np.float64, out).astype(dtype, copy=False)

    def integers(self, low, high=None, size=None, dtype=np.int64, endpoint=False):
        import cupy

        low, high = (0, int(low)) if high is None else (int(low), int(high))
        span = high + bool(endpoint) - low
        if span <= 0:
            raise ValueError("low >= high")
        drawn = np.uint32 if span <= 1 << 32 else np.uint64
        return cupy.add(
            low, self._draw("integers", size, drawn, span=span % (1 << 64)), dtype=dtype
        )


def patch_generator(module):
    def refusing(method):
        @functools.wraps(method)
        def refuse(*args, **kwargs):
            raise NotImplementedError(f"the CUDA stand-in lacks {method.__name__}")

        return refuse

    for name, method in list(vars(module.Generator).items()):
        if not name.startswith("_"):
            setattr(module.Generator, name, refusing(method))
    for name, method in vars(Draws).items():
        if not name.startswith("__"):
            setattr(module.Generator, name, method)
    module.init_curand, module.random_raw = _seed_state, refusing(module.random_raw)
