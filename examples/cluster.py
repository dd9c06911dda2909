"""The two stages of examples/digits.py, each on a Dask worker of its own.

This starts a cluster on this machine. For several machines, see docs/cluster.md. Dask runs any code
that reaches its ports, so keep it on a network that you trust, or turn on TLS:

    Client("tls://scheduler:8786", security=Security(
        tls_ca_file="ca.pem", tls_client_cert="client.pem", require_encryption=True))
"""

import logging
import time
from pathlib import Path

import numpy as np
from dask.distributed import Client, LocalCluster
from digits import features

import anabranch as ab

DATA = Path(__file__).parent / "data"


def main():
    with np.load(DATA / "digits.npz") as held_out:
        images, labels, pytorchs_scores = held_out["images"], held_out["labels"], held_out["scores"]
    requests = np.split(images, 100)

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
        # LocalCluster names its workers 0, 1 and so on. Each gets only its own graph and weights.
        graph = ab.trace(features, requests[0], dynamic={"images": [0]})
        prepare = cluster.compile(graph, workers=0)
        classify = cluster.compile(ab.load(DATA / "digits.pt2"), workers=1)

        start = time.perf_counter()
        # The features go from worker 0 to worker 1. Only the scores come back here.
        futures = [classify.submit(prepare.submit(request)) for request in requests]
        scores = np.concatenate(ab.wait_all(futures))
        seconds = time.perf_counter() - start

    np.testing.assert_allclose(scores, pytorchs_scores, atol=1e-4)
    print(f"{len(requests)} requests through two worker processes: {seconds * 1e3:.0f} ms")
    print(f"{np.mean(scores.argmax(axis=1) == labels):.1%} of {len(images)} digits right")


if __name__ == "__main__":
    main()
