"""Draw the README's timeline from a real run on the CPU: `python -m tools.timeline [PICTURE]`.

The function is plain NumPy. Its branches are independent, so the engine runs them side by side.
"""

import sys
from pathlib import Path

import numpy as np

import anabranch as ab

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "timeline.png"
SAMPLES = 2_000_000


def features(left, right):
    """Three statistics of each of two signals."""
    found = []
    for signal in (left, right):
        spectrum = np.abs(np.fft.rfft(signal))
        found += [spectrum.max(), np.sort(signal)[SAMPLES // 2], np.sin(signal).mean()]
    return np.stack(found)


def main(picture=PICTURE):
    signals = np.random.default_rng(0).standard_normal((2, SAMPLES))
    with ab.Engine() as engine:
        program = engine.compile(ab.trace(features, *signals))
        np.testing.assert_allclose(program(*signals), features(*signals))  # It also warms up.
        with engine.profile() as profile:
            program(*signals)
    Path(picture).parent.mkdir(parents=True, exist_ok=True)
    profile.plot(picture)
    print(profile.summary())


if __name__ == "__main__":
    main(*sys.argv[1:])
