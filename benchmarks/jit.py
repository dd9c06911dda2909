"""`ab.jit` on unchanged NumPy code: `python -m benchmarks.jit [--peers] [--warm] [KERNEL...]`."""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial

import numpy as np

import anabranch as ab
from anabranch.engine.kernels.buffers import pool
from benchmarks.harness import (
    alternate,
    duration,
    let_threads_go_idle,
    report,
    report_speedup,
    warm_up,
)
from benchmarks.jit_calls import PEER_SECONDS, PEERS, Call, agree, args_of, seconds_of
from benchmarks.jit_kernels import KERNELS

PASSES_TARGET, ANY_TARGET = 3, 0.9
BUFFER_BYTES = 4e6  # What a call may use beyond the plain one's peak, for blocks of fused loops.


def peak_bytes(call):
    call.reset()
    pool.forget()  # Blocks that earlier calls have left there would not be counted.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def in_new_process(rival, name):
    with tempfile.TemporaryDirectory() as empty:
        child = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.jit_calls", rival, name],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if rival in PEERS else None,
            env=os.environ | {"ANABRANCH_CACHE": empty},
            start_new_session=True,
        )
        with child:
            try:
                child.wait(6 * PEER_SECONDS)
            except subprocess.TimeoutExpired:
                return "too slow to time"
            finally:  # A compiler that it has started would slow the next measurement.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            if child.returncode == -signal.SIGALRM:
                return f"no result in {PEER_SECONDS} s"
            if child.returncode:
                return f"failed with status {child.returncode}"
            return json.loads(child.stdout.readlines()[-1])


def measure(name, wants_memory):
    """Seconds and peak bytes, each for `ab.jit` and then for the plain call."""
    function, args = KERNELS[name].function, args_of(name)
    ours, plain = Call(ab.jit(function), args), Call(function, args)
    expected = plain.outcome()

    def check():
        assert agree(ours.outcome(), expected), f"{name} gave another answer"

    # Twice, since a region that is cut in the first round wants new kernels in the second.
    warm_up(check)
    warm_up(ours.outcome)
    let_threads_go_idle()
    seconds = seconds_of(ours, plain)
    check()
    return seconds, wants_memory and (peak_bytes(ours), peak_bytes(plain))


def report_mean(work, ratios, at_least):
    if ratios:
        mean = statistics.geometric_mean(ratios)
        target = f">= {at_least}x" if at_least else "none"
        report(work, f"{mean:.2f}x", mean >= at_least, target, f"of {len(ratios)} kernels")


def report_ratios(seconds):
    ratios = {name: plain / ours for name, (ours, plain) in seconds.items()}
    passes = [ratio for name, ratio in ratios.items() if KERNELS[name].kind == "passes"]
    report_mean("bound by passes, geometric mean", passes, PASSES_TARGET)
    worst = min(ratios, key=ratios.get)
    report_speedup(f"the worst of all: {worst}", *seconds[worst], ANY_TARGET)


def report_tiny_calls():
    def scale_and_add(a, x, y):
        return a * x + y

    x = np.linspace(1, 2, 8)
    for function, args in (
        (scale_and_add, (2.0, x, x)),
        (KERNELS["softmax"].function, (x,)),
        (KERNELS["heat_1d"].function, (x.copy(), 0.2, 1)),
    ):
        calls = partial(ab.jit(function), *args), partial(function, *args)
        ours, plain = alternate(*calls, rounds=21, calls=1000)
        work, extra = f"extra time with 8 elements, {function.__name__}", ours - plain
        report(work, duration(extra), extra <= 2e-6, "<= 2 us", f"on {duration(plain)}")


def report_first_call(name):
    """The plain call is a process's first too, and so pays for fresh memory as well."""
    first, plain = in_new_process("first", name), in_new_process("plain", name)
    assert type(first) is type(plain) is float, f"the first call of {name}: {first}, {plain}"
    limit = 2 * plain + 0.1
    target = f"<= {duration(limit)}"
    report(f"first call, {name}", duration(first), first <= limit, target)


def report_memory(name, ours, plain):
    limit = plain + BUFFER_BYTES
    target, detail = f"<= {limit / 1e6:.1f} MB", f"plainly {plain / 1e6:.1f} MB"
    report(f"peak memory, {name}", f"{ours / 1e6:.1f} MB", ours <= limit, target, detail)


def report_peer(peer, seconds):
    label = {"torch": "torch.compile", "jax": "jax.jit"}[peer]
    if importlib.util.find_spec(peer) is None:
        print(f"{label} is left out, since {peer} is not installed")
        return
    ratios = []  # The peer's and ours, for the kernels of the first class that it takes.
    for name, (ours, plain) in seconds.items():
        theirs, work = in_new_process(peer, name), f"{label}, {name}, beside NumPy"
        if isinstance(theirs, str):
            print(f"{work:<58} {theirs}", flush=True)
            continue
        report_speedup(work, theirs, plain, 0)
        ratios += [(plain / theirs, plain / ours)] * (KERNELS[name].kind == "passes")
    report_mean(f"{label}, bound by passes, geometric mean", [pair[0] for pair in ratios], 0)
    report_mean("ab.jit on the same kernels", [pair[1] for pair in ratios], 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="KERNEL", help=", ".join(KERNELS))
    parser.add_argument("--peers", action="store_true", help="also torch.compile and jax.jit")
    parser.add_argument("--warm", action="store_true", help="only the warm calls")
    options = parser.parse_args()
    if unknown := set(options.names) - set(KERNELS):
        parser.error(f"no such kernel: {', '.join(sorted(unknown))}")
    seconds, peaks = {}, {}
    for name in options.names or KERNELS:
        seconds[name], peaks[name] = measure(name, not options.warm)
        report_speedup(f"{name} ({KERNELS[name].kind})", *seconds[name], ANY_TARGET)
    report_ratios(seconds)
    if not options.warm:
        report_tiny_calls()
        for name in seconds:
            report_first_call(name)
        for name, peak in peaks.items():
            report_memory(name, *peak)
    for peer in PEERS if options.peers else ():
        report_peer(peer, seconds)


if __name__ == "__main__":
    main()
