"""k-means with the points shared out among all GPUs, which add up their sums with `all_reduce`."""

import numpy as np

import anabranch as ab

GPUS = ab.available_devices()[1:]
DEVICES = GPUS or [ab.Device(f"sim:{index}") for index in range(4)]
CLUSTERS, STEPS = 5, 8


def centres_of(totals):
    return totals[:, :-1] / totals[:, -1:]


def tally(points, totals):
    """Plain NumPy. A row of totals has the sum of a cluster's points, and then their number."""
    centres = centres_of(totals)
    distances = (centres * centres).sum(axis=1) - 2 * points @ centres.T
    members = (np.arange(CLUSTERS)[:, None] == distances.argmin(axis=1)).astype(points.dtype)
    return np.concatenate([members @ points, members.sum(axis=1, keepdims=True)], axis=1)


def main():
    print(f"Running on {', '.join(map(str, DEVICES))}: {'GPUs' if GPUS else 'simulated GPUs'}")
    random = np.random.default_rng(0)
    truth = 4 * random.normal(size=(CLUSTERS, 16))
    points = truth[np.arange(20_001) % CLUSTERS] + random.normal(size=(20_001, 16))
    start = np.column_stack([points[:CLUSTERS], np.ones(CLUSTERS)])  # One point in each cluster.

    with ab.Engine() as engine:
        graph = ab.trace(tally, points[:100], start, dynamic={"points": [0]})
        programs = [engine.compile(graph, device=device) for device in DEVICES]
        shards, totals = ab.scatter(points, DEVICES), ab.broadcast(start, DEVICES)
        # All steps are queued at once. Only totals travel, and never by way of the host.
        for _ in range(STEPS):
            runs = zip(programs, shards, totals, strict=True)
            totals = ab.all_reduce([program.submit(shard, total) for program, shard, total in runs])
        copies = ab.to_host(ab.wait_all(totals))

    serial = start
    for _ in range(STEPS):
        serial = tally(points, serial)
    found = centres_of(copies[0])
    np.testing.assert_allclose(found, centres_of(serial), atol=1e-9)
    assert all(np.array_equal(copy, copies[0]) for copy in copies)
    print(f"{len(points):,} points, {STEPS} steps: each device has the centres of the serial run")
    print(f"They lie within {np.abs(found - truth).max():.3f} of the true ones")


if __name__ == "__main__":
    main()
