"""Calling a kernel of `benchmarks.jit`, and the measurements that need a process of their own.

`python -m benchmarks.jit_calls RIVAL KERNEL` prints one, as JSON.
"""

import copy
import json
import signal
import sys
import time

import numpy as np

from benchmarks import jit_kernels
from benchmarks.harness import alternate

PEER_SECONDS = 20  # For a peer's first call, in which it compiles.


class Call:
    """Most kernels write their arguments, so each timed call gets a copy, made by `reset`."""

    def __init__(self, function, args, prepare=copy.deepcopy):
        self.function, self._original, self._prepare = function, args, prepare
        self.reset()

    def reset(self):
        self.args = self._prepare(self._original)

    def __call__(self):
        return self.function(*self.args)

    def outcome(self):
        self.reset()
        return self(), self.args


def args_of(name):
    return jit_kernels.KERNELS[name].make_args(np.random.default_rng(0))


def seconds_of(*calls):
    def reset():
        for call in calls:
            call.reset()

    reset()
    return alternate(*calls, rounds=7, before=reset)


def agree(got, expected):
    """Floats may differ by rounding, relative to the largest. All else must be equal."""
    if isinstance(expected, jit_kernels.Oscillators):
        return agree(list(vars(got).values()), list(vars(expected).values()))
    if isinstance(expected, list | tuple):
        return len(got) == len(expected) and all(map(agree, got, expected))
    got, expected = np.asarray(got), np.asarray(expected)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind not in "fc":
        return np.array_equal(got, expected)
    tolerance = 1000 * np.finfo(expected.dtype).eps * np.abs(expected).max()
    return np.allclose(got, expected, rtol=0, atol=tolerance)


def first_call(is_plain, function, args):
    from anabranch import jit

    start = time.perf_counter()
    (function if is_plain else jit(function))(*args)
    return time.perf_counter() - start


def torch_call(function, args):
    import torch

    torch.compile(lambda x: 2 * x + 1)(np.ones(8))  # Its start-up is not the kernel's cost.
    return Call(torch.compile(function), args)


def jax_call(function, args):
    """Its arrays are made beforehand, and arguments that are not arrays are static."""
    import jax

    jax.config.update("jax_enable_x64", True)
    jit_kernels.np = jax.numpy
    static = [place for place, arg in enumerate(args) if not isinstance(arg, np.ndarray)]
    compiled = jax.jit(function, static_argnums=static)

    def prepare(args):
        args = copy.deepcopy(args)
        arrays = (jax.numpy.array(x) if isinstance(x, np.ndarray) else x for x in args)
        return jax.block_until_ready(tuple(arrays))

    return Call(lambda *args: jax.block_until_ready(compiled(*args)), args, prepare)


PEERS = {"torch": torch_call, "jax": jax_call}


def try_peer(peer, function, args):
    """Its seconds for a call, or why there are none."""
    expected = Call(function, args).outcome()
    call = PEERS[peer](function, args)
    signal.alarm(PEER_SECONDS)  # This ends the process even inside a compiler.
    try:
        is_right = agree(call.outcome(), expected)
    except Exception as error:
        return f"refused ({type(error).__name__})"
    signal.alarm(0)
    return seconds_of(call)[0] if is_right else "another answer"


if __name__ == "__main__":
    rival, name = sys.argv[1:]
    work = jit_kernels.KERNELS[name].function, args_of(name)
    print(
        json.dumps(
            try_peer(rival, *work) if rival in PEERS else first_call(rival == "plain", *work)
        )
    )
