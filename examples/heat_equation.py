"""The heat equation on a torus, cut into a slab for each GPU: `heat_equation.py [PICTURE]`.

Only a slab's first and last rows need its neighbours. So each device updates the interior on one
stream, while another fetches the halos. With a file's name, it draws the last steps' timeline.
"""

import sys

import numpy as np

import anabranch as ab

GPUS = ab.available_devices()[1:]
DEVICES = GPUS or [ab.Device(f"sim:{index}") for index in range(3)]
SIZE, STEPS, STEPS_SHOWN = 768, 12, 2
RATE = 0.2


def interior(u):
    """Plain NumPy: the next values of all rows but the first and the last."""
    rows = u[1:-1]
    sides = np.roll(rows, 1, axis=1) + np.roll(rows, -1, axis=1)
    return rows + RATE * (u[:-2] + u[2:] + sides - 4 * rows)


def edges(extended, inner):
    """The slab's next values: the rows next to its halos, around those of its interior."""
    return np.concatenate([interior(extended[:3]), inner, interior(extended[-3:])])


def advance(engine, slabs, steps):
    """Queues all the steps, and waits for none. A task runs on the device that has its arrays."""
    for _ in range(steps):
        inner = [engine.submit(interior, slab) for slab in slabs]
        extended = ab.exchange_halos(slabs, 1, periodic=True)
        slabs = [engine.submit(edges, *pair) for pair in zip(extended, inner, strict=True)]
    return slabs


def main(picture=None):
    print(f"Running on {', '.join(map(str, DEVICES))}: {'GPUs' if GPUS else 'simulated GPUs'}")
    field = np.random.default_rng(0).random((SIZE, SIZE))

    with ab.Engine(threads=2 * len(DEVICES)) as engine:
        slabs = advance(engine, ab.scatter(field, DEVICES), STEPS - STEPS_SHOWN)
        ab.gather(slabs).result()  # Only so that the profile begins with idle devices.
        with engine.profile() as profile:
            slabs = ab.gather(advance(engine, slabs, STEPS_SHOWN)).result()

    for _ in range(STEPS):
        field = interior(np.pad(field, [(1, 1), (0, 0)], "wrap"))
    np.testing.assert_allclose(np.concatenate(ab.to_host(slabs)), field, atol=1e-12)
    print(f"{STEPS} steps on {SIZE} x {SIZE} cells give the field of the serial run\n")
    print(profile.summary(top=3))
    if picture:
        profile.plot(picture)
        print(f"The timeline is in {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
