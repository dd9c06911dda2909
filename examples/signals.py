"""Merge two signals, and send each chunk through two analyses at once, on different GPUs."""

import asyncio

import numpy as np

import anabranch as ab

RATE, LENGTH, CHUNKS = 8192, 2048, 12
TONES = {"microphone": 440, "network": 1000}


def chunks(name):
    """A noisy tone that grows louder."""
    rng = np.random.default_rng(TONES[name])
    for number in range(CHUNKS):
        seconds = (number * LENGTH + np.arange(LENGTH)) / RATE
        tone = (1 + seconds) * np.sin(2 * np.pi * TONES[name] * seconds)
        yield {"name": name, "samples": (tone + rng.normal(0, 0.1, LENGTH)).astype(np.float32)}


async def from_the_network():
    for chunk in chunks("network"):
        await asyncio.sleep(0.001)
        yield chunk


def pitch(samples):
    return np.argmax(np.abs(np.fft.rfft(samples))) * (RATE // LENGTH)


def loudness(samples):
    return np.sqrt(np.mean(samples * samples))


def analysis(fn, devices):
    graph = ab.trace(fn, np.zeros(LENGTH, np.float32))
    return [lambda chunk: chunk["samples"], ab.Pipeline.stage(graph, devices=devices)]


async def main():
    gpus = [device for device in ab.available_devices() if device.kind == "cuda"]
    devices = gpus or ["sim:0", "sim:1"]
    print("using", *devices)

    both = ab.Pipeline.branch(
        name=lambda chunk: chunk["name"],
        pitch=analysis(pitch, devices[::2]),
        loudness=analysis(loudness, devices[1::2] or devices),
    )
    # A plain generator may block, as a sound card's does, without holding up the other source.
    signals = ab.Pipeline.merge(chunks("microphone"), from_the_network())
    found = {name: [] for name in TONES}
    async with ab.Engine() as engine:
        pipeline = ab.Pipeline(engine, [both, ab.task(dict, "cpu")])
        async with pipeline.map(signals) as results:
            async for result in results:
                found[result["name"]].append((result["pitch"], result["loudness"]))

    for name, figures in found.items():
        serial = [(pitch(chunk["samples"]), loudness(chunk["samples"])) for chunk in chunks(name)]
        np.testing.assert_allclose(figures, serial, rtol=1e-4)
        (hertz, first), (_, last) = figures[0], figures[-1]
        print(f"{name}: {hertz} Hz, from {first:.2f} to {last:.2f} RMS, as NumPy has it")


if __name__ == "__main__":
    asyncio.run(main())
