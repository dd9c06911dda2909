"""Halves and int8 beside the same model in float32: SmolLM2-135M, and MiniLM with ONNX Runtime.

The first run exports seven archives, which takes about two minutes.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import anabranch as ab
from benchmarks.harness import alternate, let_threads_go_idle, report_cost, report_speedup, warm_up
from tools.export_models import archive_of, token_batch

MODELS = Path(os.environ["ANABRANCH_MODELS"])
# What each is to gain with one row. With many, each is to keep 0.85 of the speed.
ONE_ROW = {"bfloat16": 1.4, "float16": 1.4, "int8": 2}

# It prints its peak resident memory.
DECODE = """
import sys, anabranch as ab
with ab.Engine() as engine:
    program = engine.compile(ab.load(sys.argv[1]))
    program.warm_up(input_ids=[[1]], cache_position=[0]).result()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def peak_memory(archive):
    return int(subprocess.check_output([sys.executable, "-c", DECODE, archive]))


def decoder(engine):
    archives = [archive_of(f"smollm2{end}", MODELS) for end in ("", *(f"-{n}" for n in ONE_ROW))]
    programs = [engine.compile(ab.load(archive)) for archive in archives]
    for start, rows, calls in (0, 128, 1), (64, 1, 10):
        positions = np.arange(start, start + rows)
        inputs = {"input_ids": 1000 + positions[None], "cache_position": positions}
        steps = [partial(program, **inputs) for program in programs]
        warm_up(*steps)
        base, *times = alternate(*steps, rounds=7, calls=calls)
        for name, seconds in zip(ONE_ROW, times, strict=True):
            target = ONE_ROW[name] if rows == 1 else 0.85
            report_speedup(
                f"SmolLM2 in {name}, {rows} at a time, beside float32", seconds, base, target
            )
    base, *peaks = map(peak_memory, archives)
    for name, peak in zip(ONE_ROW, peaks, strict=True):
        work = f"peak memory of SmolLM2 in {name}, beside float32"
        report_cost(work, peak, base, 0.6, unit=lambda kilobytes: f"{kilobytes >> 10} MiB")


def encoder(engine):
    names = "bfloat16", "float16", "int8", "dynamic-int8"
    archives = [MODELS / "minilm.pt2", *(archive_of(f"minilm-{name}", MODELS) for name in names)]
    programs = [engine.compile(ab.load(archive)) for archive in archives]
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    )
    for batch, length, calls in [(1, 16, 30), (8, 128, 2)]:
        arrays = token_batch(np.random.default_rng(1), batch, length)
        ours = [partial(program, **arrays) for program in programs]
        types = {"token_type_ids": np.zeros_like(arrays["input_ids"])}
        onnx = partial(session.run, None, arrays | types)
        warm_up(*ours)
        exact, *answers = (call()["last_hidden_state"].astype(np.float32) for call in ours)
        for answer in (*answers, onnx()[0]):
            assert np.corrcoef(answer.ravel(), exact.ravel())[0, 1] > 0.95
        base, *times, in_onnx = alternate(*ours, onnx, calls=calls, before=let_threads_go_idle)
        for name, seconds in zip(names, times, strict=True):
            work = f"MiniLM at {batch}x{length} in {name}, beside"
            report_speedup(f"{work} float32", seconds, base, 0 if "int8" in name else 0.85)
            if "int8" in name:
                report_speedup(f"{work} ONNX Runtime's int8", seconds, in_onnx, 0)


if __name__ == "__main__":
    with ab.Engine() as engine:
        decoder(engine)
        encoder(engine)
