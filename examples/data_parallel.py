"""k-means with the points shared out among several GPUs, joined with `collect_all`."""

import numpy as np

import anabranch as ab

GPUS = ab.available_devices()[1:]
DEVICES = GPUS or [ab.Device(f"sim:{index}") for index in range(4)]
CLUSTERS, STEPS = 5, 8


def tally(points, centres):
    """Plain NumPy: for each centre, the sum and the number of the points nearest to it."""
    distances = (centres * centres).sum(axis=1) - 2 * points @ centres.T
    is_nearest = (distances.argmin(axis=1)[:, None] == np.arange(CLUSTERS)).astype(points.dtype)
    return is_nearest.T @ points, is_nearest.sum(axis=0)


def new_centres(joined):
    sums, counts = zip(*(future.value() for future in joined.value()), strict=True)
    return sum(sums) / sum(counts)[:, None]


def main():
    print(f"Running on {', '.join(map(str, DEVICES))}: {'GPUs' if GPUS else 'simulated GPUs'}")
    random = np.random.default_rng(0)
    truth = 4 * random.normal(size=(CLUSTERS, 16))
    points = truth[np.arange(20_001) % CLUSTERS] + random.normal(size=(20_001, 16))
    start = points[:CLUSTERS]

    with ab.Engine() as engine:
        graph = ab.trace(tally, points[:100], start, dynamic={"points": [0]})
        programs = [engine.compile(graph, device=device, output_device="cpu") for device in DEVICES]
        # Each share is uploaded once. After that only centres and sums travel.
        shares = list(map(ab.to_device, np.array_split(points, len(DEVICES)), DEVICES))
        centres = start
        for _ in range(STEPS):  # All steps are queued at once: each takes the last one's future.
            pairs = zip(programs, shares, strict=True)
            tallies = [program.submit(share, centres) for program, share in pairs]
            centres = ab.collect_all(tallies).then(new_centres)
        found = centres.result()

    serial = start
    for _ in range(STEPS):
        sums, counts = tally(points, serial)
        serial = sums / counts[:, None]
    np.testing.assert_allclose(found, serial, atol=1e-9)
    print(f"{len(points):,} points, {STEPS} steps: the centres are those of the serial run")
    print(f"They lie within {np.abs(found - truth).max():.3f} of the true ones")


if __name__ == "__main__":
    main()
