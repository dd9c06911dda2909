"""Collectives over all GPUs, beside the same copies, kernels and events written in bare CuPy.

With one GPU it is used twice, which shows what the host spends and nothing of the links.
"""

import cupy
import numpy as np

import anabranch as ab
from benchmarks.harness import alternate, report_speedup, sized

GPUS = ab.available_devices()[1:]
DEVICES = GPUS if len(GPUS) > 1 else GPUS * 2
COUNT = len(DEVICES)
COLUMNS = 1024
# Parts of 64 KiB show what the host spends, and parts of 64 MiB what the links carry.
ROWS = [16, sized(16384, 96)]


def streams():
    for device in DEVICES:
        with cupy.cuda.Device(device.index):
            yield cupy.cuda.Stream(non_blocking=True)


STREAMS = list(streams())


def on_each(work, after=()):
    """Queue `work(position)` on each stream, behind the events. Returns the values and events."""
    values, events = [], []
    for position, (device, stream) in enumerate(zip(DEVICES, STREAMS, strict=True)):
        with cupy.cuda.Device(device.index), stream:
            for event in after:
                stream.wait_event(event)
            values.append(work(position))
            events.append(stream.record())
    return values, events


def joined(arrays):
    """Copied straight into place, on the current stream."""
    whole, start = cupy.empty((sum(map(len, arrays)), COLUMNS), np.float32), 0
    for array in arrays:
        whole[start:].data.copy_from_device_async(array.data, array.nbytes)
        start += len(array)
    return whole


def finished(values, events):
    for event in events:
        event.synchronize()
    return values


def chunk(part, position):
    return part.reshape(COUNT, -1, COLUMNS)[position]


def scatter(parts):
    return finished(*on_each(lambda n: joined([chunk(parts[0], n)])))


def broadcast(parts):
    return finished(*on_each(lambda n: joined(parts[:1])))


def all_gather(parts):
    return finished(*on_each(lambda n: joined(parts)))


def all_reduce(parts):
    def reduce(n):
        total = joined([chunk(parts[0], n)])
        for other, part in enumerate(parts[1:], 1):
            total += chunk(part, n) if other == n else joined([chunk(part, n)])
        return total

    chunks, events = on_each(reduce)
    return finished(*on_each(lambda n: joined(chunks), after=events))


def exchange_halos(parts):
    def extend(n):
        return joined([parts[n - 1][-1:], parts[n], parts[(n + 1) % COUNT][:1]])

    return finished(*on_each(extend))


OURS = {
    scatter: lambda parts: ab.scatter(parts[0], DEVICES),
    broadcast: lambda parts: ab.broadcast(parts[0], DEVICES),
    all_gather: ab.all_gather,
    all_reduce: ab.all_reduce,
    exchange_halos: lambda parts: ab.exchange_halos(parts, 1, periodic=True),
}


def compare(by_hand, arrays):
    def ours():
        # As in a loop of runs, the parts come after the call.
        parts = [ab.Future() for _ in arrays]
        results = OURS[by_hand](parts)
        for part, array in zip(parts, arrays, strict=True):
            part.set_result(array)
        return ab.gather(results).result()

    np.testing.assert_array_equal(ab.to_host(ours()), ab.to_host(by_hand(arrays)))
    seconds = alternate(ours, lambda: by_hand(arrays))
    work = f"{by_hand.__name__}, {COUNT} x {arrays[0].nbytes >> 10:,} KiB / bare CuPy"
    report_speedup(work, *seconds, at_least=0)


if __name__ == "__main__":
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{len(GPUS)} x {name}; CuPy {cupy.__version__}")
    random = np.random.default_rng(0)
    for rows in ROWS:
        shape = rows // COUNT * COUNT, COLUMNS
        arrays = [ab.to_device(random.random(shape, np.float32), device) for device in DEVICES]
        for device in GPUS:
            cupy.cuda.Device(device.index).synchronize()
        for by_hand in OURS:
            compare(by_hand, arrays)
