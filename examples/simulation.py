"""Speed up a shallow-water simulation from asyncio, and then move it to a device.

The simulation is ordinary NumPy. Nothing in it is written for the engine.
"""

import asyncio
import time

import numpy as np

import anabranch as ab

GPUS = ab.available_devices()[1:]
DEVICE = GPUS[0] if GPUS else ab.Device("sim:0")
GRAVITY, DEPTH, DRAG = 9.81, 10.0, 1e-3  # In metres and seconds. Cells are one metre wide.
DT = 0.03


def advance(height, u, v, steps):
    """Waves in a closed basin, in place. The velocities lie on the cells' faces."""
    for _ in range(steps):
        u[:, 1:-1] -= DT * (GRAVITY * (height[:, 1:] - height[:, :-1]) + DRAG * u[:, 1:-1])
        v[1:-1, :] -= DT * (GRAVITY * (height[1:, :] - height[:-1, :]) + DRAG * v[1:-1, :])
        height -= DT * DEPTH * (u[:, 1:] - u[:, :-1] + v[1:, :] - v[:-1, :])
    return np.abs(height).max()


def after_a_splash(size):
    y, x = np.ogrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    height = np.exp(-400 * ((x - 0.3) ** 2 + y**2))
    return height, np.zeros((size, size + 1)), np.zeros((size + 1, size))


async def simulate(run, size, frames, steps):
    """Returns the last state with its highest wave, and the time of the quickest frame."""
    state, times = after_a_splash(size), []
    for _ in range(frames):
        start = time.perf_counter()
        highest = await run(*state, steps)  # A server would send a picture after each frame.
        times.append(time.perf_counter() - start)
    return [*state, highest], min(times)


async def compare(fast, size, frames, steps):
    """Returns the seconds for a frame, with `ab.jit` and without."""

    async def plainly(*args):
        return await asyncio.to_thread(advance, *args)

    found, seconds = await simulate(fast.run, size, frames, steps)
    expected, plain_seconds = await simulate(plainly, size, frames, steps)
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-12)
    print(f"{frames * steps} steps match plain NumPy. The highest wave is {found[-1]:.3f} m")
    return seconds, plain_seconds


async def warm_up(fast, size):
    """Only for the sake of the timing. No call waits for a kernel, and they are kept on disk."""
    await simulate(fast.run, size, frames=2, steps=10)
    deadline = time.monotonic() + 8
    while "still being compiled" in fast.explain() and time.monotonic() < deadline:
        await asyncio.sleep(0.1)


async def tick(gaps):
    """Stands in for the other work of a server, which must not be held up."""
    while True:
        start = time.perf_counter()
        await asyncio.sleep(0.005)
        gaps.append(time.perf_counter() - start)


async def main():
    gaps = []
    ticking = asyncio.create_task(tick(gaps))
    fast = ab.jit(advance)
    await warm_up(fast, size=512)
    seconds, plain = await compare(fast, size=512, frames=15, steps=10)
    ticking.cancel()
    print(f"A frame takes {seconds * 1e3:.1f} ms, and plainly {plain * 1e3:.1f} ms")
    print(f"The event loop ticked {len(gaps)} times, at most {max(gaps) * 1e3:.0f} ms apart\n")
    print(fast.explain())

    print(f"\nThe same function on {DEVICE}, {'a GPU' if GPUS else 'a simulated GPU'}")
    on_device = ab.jit(advance, device=DEVICE)
    await compare(on_device, size=256, frames=2, steps=10)
    print(on_device.explain())


if __name__ == "__main__":
    asyncio.run(main())
