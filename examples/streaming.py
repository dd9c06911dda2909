"""Filter a signal in chunks with a custom kernel, while other chunks go up and come down."""

import numpy as np

import anabranch as ab

TAPS = (np.hanning(63) / np.hanning(63).sum()).astype(np.float32)  # A low-pass filter.


def convolution_on(device):
    """`np.convolve(window, taps, "valid")` as a kernel of our own."""
    if device.kind == "sim":
        return ab.testing.kernel(lambda window, taps: np.convolve(window, taps, "valid"))
    kernel = device.xp.ElementwiseKernel(
        "raw float32 window, raw float32 taps, int32 count",
        "float32 y",
        "float sum = 0; for (int k = 0; k < count; k++) sum += taps[k] * window[i + count - 1 - k];"
        "y = sum;",
        "convolve_valid",
    )
    return lambda window, taps: kernel(window, taps, taps.size, size=window.size - taps.size + 1)


class Filter:
    """Keeps the end of each chunk, on the device, for the start of the next."""

    def __init__(self, device):
        self.xp, self.convolve = device.xp, convolution_on(device)
        self.taps = ab.to_device(TAPS, device)
        self.tail = ab.to_device(np.zeros(TAPS.size - 1, np.float32), device)

    def feed(self, chunk):
        window = self.xp.concatenate([self.tail, chunk])
        self.tail = window[-self.tail.size :].copy()
        return self.convolve(window, self.taps)

    def ring_out(self):
        return self.feed(self.xp.zeros_like(self.tail))


def recording():
    """A noisy tone, in chunks of uneven length. Only those in flight are in memory."""
    rng, start = np.random.default_rng(0), 0
    for length in rng.integers(1, 20_000, 64):
        tone = np.sin(np.arange(start, start := start + length) / 100)
        yield (tone + rng.standard_normal(length)).astype(np.float32)


def main():
    gpus = [device for device in ab.available_devices() if device.kind == "cuda"]
    device = gpus[0] if gpus else ab.Device("sim:0")
    print(f"using {device}" if gpus else f"no GPU found: using the simulated {device}")

    low_pass = Filter(device)
    stages = [
        ab.task(lambda chunk: chunk, device),  # A task gets its arrays on its device: an upload.
        ab.Pipeline.stage(ab.task(low_pass.feed, device, ordered=True), flush=low_pass.ring_out),
        ab.task(lambda chunk: chunk, "cpu"),
    ]
    with ab.Engine() as engine:
        chunks = list(ab.Pipeline(engine, stages).map(recording()))

    serial = np.convolve(np.concatenate(list(recording())), TAPS)
    np.testing.assert_allclose(np.concatenate(chunks), serial, atol=1e-5)
    print(f"{len(chunks)} chunks, {serial.size:,} samples: the same as one np.convolve of it all")


if __name__ == "__main__":
    main()
