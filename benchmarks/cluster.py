"""Programs on a Dask cluster: what a run costs beside a bare task, and two workers beside one."""

import logging
import os
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster

import anabranch as ab
from benchmarks.harness import alternate, report_cost, report_speedup

ARCHIVE = Path(os.environ["ANABRANCH_MODELS"]) / "minilm.pt2"
BURST = 300


def work(x):
    return np.tanh(x) + 1


def cost_of_a_run(client, cluster):
    x = np.linspace(0, 1, 1000)
    pure = cluster.compile(ab.trace(work, x))
    with_effects = cluster.compile(ab.trace(lambda x: ab.task(work)(x), x))
    assert np.array_equal(pure(x), work(x)) and np.array_equal(with_effects(x), work(x))

    def bare():
        return client.submit(work, x, pure=False)

    *ours, base = alternate(
        lambda: pure(x), lambda: with_effects(x), lambda: bare().result(), calls=20
    )
    report_cost("one run at a time, beside client.submit", ours[0], base, 1.3)
    report_cost("  with effects", ours[1], base, 1.3)

    *ours, base = alternate(
        lambda: ab.wait_all([pure.submit(x) for _ in range(BURST)]),
        lambda: ab.wait_all([with_effects.submit(x) for _ in range(BURST)]),
        lambda: client.gather([bare() for _ in range(BURST)]),
        rounds=7,
    )
    report_cost(
        f"a run in a burst of {BURST}, beside client.submit", ours[0] / BURST, base / BURST, 1.3
    )
    report_cost("  with effects", ours[1] / BURST, base / BURST, 1.3)

    large = np.ones(1 << 20)
    program = cluster.compile(ab.trace(work, large))
    times = alternate(
        lambda: program(large), lambda: client.submit(work, large, pure=False).result(), calls=3
    )
    report_cost("a run with 8 MB in and out, beside client.submit", *times, 1.3)


def two_workers(cluster):
    graph, batches = ab.load(ARCHIVE), 12
    ids = np.random.default_rng(1).integers(1000, 30000, (8, 128))

    def serving(program):
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        return lambda: ab.wait_all([program.submit(**inputs) for _ in range(batches)])

    on_both, on_one = cluster.compile(graph), cluster.compile(graph, workers=0)
    both, one = alternate(serving(on_both), serving(on_one), rounds=3)
    report_speedup("MiniLM at 8x128 on two workers, beside one", both / batches, one / batches, 1.7)


if __name__ == "__main__":
    # Dask gives each worker process one BLAS thread.
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.ERROR,
        ) as local,
        Client(local) as client,
        ab.Cluster(client) as cluster,
    ):
        cost_of_a_run(client, cluster)
        two_workers(cluster)
