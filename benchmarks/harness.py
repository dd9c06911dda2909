"""Timing rivals in alternation, so that drift in the machine's speed hits them alike."""

import platform
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import threadpoolctl

# With this option a GPU benchmark only shows that it runs, and reports no figure.
IS_TINY = "--tiny" in sys.argv


def sized(full, tiny):
    return tiny if IS_TINY else full


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    blas = [
        f"{found['internal_api']} {found['version']} ({found.get('architecture')} kernel, "
        f"{found['num_threads']} threads)"
        for found in threadpoolctl.threadpool_info()
        if found["user_api"] == "blas"
    ]
    processor = model[1] if model else platform.processor()
    return f"{processor}; Python {platform.python_version()}; NumPy {np.__version__}; {blas[0]}"


def alternate(*rivals, rounds=9, calls=1, before=None):
    """The median seconds per call of each rival, after one warm-up call.

    `before` is called, untimed, ahead of each sample.
    """
    samples = [[] for _ in rivals]
    rounds, calls = sized((rounds, calls), (1, 1))
    for rival in rivals:
        rival()
    for _ in range(rounds):
        for rival, times in zip(rivals, samples, strict=True):
            if before:
                before()
            start = time.perf_counter()
            for _ in range(calls):
                rival()
            times.append((time.perf_counter() - start) / calls)
    return [statistics.median(times) for times in samples]


def let_threads_go_idle():
    """BLAS and OpenMP threads spin for a while after their work, and would slow the next rival."""
    time.sleep(0.2)


def warm_up(*calls):
    """Wait for what a busy program gets in the background: kernels, and weights laid out."""
    from anabranch.engine.kernels.numba.kernel_cache import kernel_cache

    for _ in range(2):
        for call in calls * 3:
            call()
        kernel_cache.finish()


def duration(seconds):
    if IS_TINY:
        return "untimed"
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def report(work, figure, is_met, target, detail=""):
    if IS_TINY:
        print(f"{work:<58} ran", flush=True)
        return
    verdict = "met" if is_met else "MISSED"
    print(f"{work:<58} {figure:>9}  target {target:<8} {verdict:<6}  {detail}", flush=True)


def report_speedup(work, ours, peer, at_least):
    detail = f"{duration(ours)} against {duration(peer)}"
    target = f">= {at_least}x" if at_least else "none"
    report(work, f"{peer / ours:.2f}x", peer / ours >= at_least, target, detail)


def report_cost(work, ours, base, at_most, unit=duration):
    detail = f"{unit(ours)} against {unit(base)}"
    report(work, f"{ours / base:.2f}x", ours / base <= at_most, f"<= {at_most}x", detail)
