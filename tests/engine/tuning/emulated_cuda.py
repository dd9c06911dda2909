"""Just enough of CuPy to run generated kernels on the host: a C++ compiler, a thread per lane."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

PRELUDE = """
#include <barrier>
#include <cstring>
#include <math.h>
#include <thread>
#include <vector>
#define __device__
#define __global__
struct Index { unsigned x; };
thread_local Index blockIdx, threadIdx;
Index blockDim;
std::barrier meeting(32);
double lanes[32];
template <typename T> T __shfl_xor_sync(unsigned, T x, int gap) {
  lanes[threadIdx.x % 32] = x;
  meeting.arrive_and_wait();
  T other = lanes[threadIdx.x % 32 ^ gap];
  meeting.arrive_and_wait();
  return other;
}
double __longlong_as_double(long long bits) { double x; std::memcpy(&x, &bits, 8); return x; }
"""
LAUNCHER = """
extern "C" void launch(unsigned blocks, unsigned threads, PARAMETERS) {
  blockDim.x = threads;
  std::vector<std::jthread> warp;
  for (unsigned lane = 0; lane < 32; lane++) warp.emplace_back([=] {
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
      for (threadIdx.x = lane; threadIdx.x < threads; threadIdx.x += 32) fused(NAMES);
  });
}
"""


class EmulatedCuPy:
    ndarray, empty = np.ndarray, staticmethod(np.empty)

    def RawKernel(self, source, name, options):
        parameters = re.search(rf"void {name}\((.*)\)", source)[1]
        names = ", ".join(parameter.split()[-1] for parameter in parameters.split(","))
        text = PRELUDE + source + LAUNCHER.replace("PARAMETERS", parameters).replace("NAMES", names)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.so")
            flags = [
                "-std=c++20",
                "-ffp-contract=off",
                "-shared",
                "-fPIC",
                "-pthread",
                "-xc++",
                "-",
            ]
            subprocess.run(["c++", *flags, "-o", path], input=text, text=True, check=True)
            launch = ctypes.CDLL(str(path)).launch
        return lambda grid, block, args: launch(*grid, *block, *map(_argument, args))


def _argument(item):
    if isinstance(item, np.ndarray):
        return ctypes.c_void_p(item.ctypes.data)
    return np.ctypeslib.as_ctypes_type(item.dtype)(item)
