"""Serve a PyTorch model from asyncio, with NumPy code preparing its input, and no PyTorch."""

import asyncio
import time
from pathlib import Path

import numpy as np

import anabranch as ab

DATA = Path(__file__).parent / "data"


def features(images):
    """Plain NumPy. Its three branches overlap once a batch is large enough to be worth it."""
    pixels = images.astype(np.float32) / 16
    edges = np.hypot(np.diff(pixels, axis=1)[:, :, 1:], np.diff(pixels, axis=2)[:, 1:])
    spectrum = np.log1p(np.abs(np.fft.rfft2(pixels)))
    outline = np.concatenate([pixels.mean(axis=1), pixels.mean(axis=2)], axis=1)
    parts = [part.reshape(part.shape[0], -1) for part in (pixels, edges, spectrum, outline)]
    return np.concatenate(parts, axis=1).astype(np.float32)


async def main():
    with np.load(DATA / "digits.npz") as held_out:
        images, labels, pytorchs_scores = held_out["images"], held_out["labels"], held_out["scores"]
    requests = np.split(images, 100)

    async with ab.Engine() as engine:
        prepare = engine.compile(ab.trace(features, requests[0], dynamic={"images": [0]}))
        classify = engine.compile(ab.load(DATA / "digits.pt2"))

        async def handle(request):
            # A future as input: no thread waits between the two programs.
            return await classify.run(prepare.submit(request))

        start = time.perf_counter()
        scores = np.concatenate(await asyncio.gather(*map(handle, requests)))
        seconds = time.perf_counter() - start

    np.testing.assert_allclose(scores, pytorchs_scores, atol=1e-4)
    print(f"{len(requests)} requests in flight on {engine.threads} workers: {seconds * 1e3:.0f} ms")
    print(f"{len(images)} handwritten digits, {len(images) / seconds:,.0f} a second")
    print(
        f"{np.mean(scores.argmax(axis=1) == labels):.1%} right, with the scores that PyTorch gave"
    )


if __name__ == "__main__":
    asyncio.run(main())
