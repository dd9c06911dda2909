"""Parts in every form, and what NumPy says that each collective gives."""

import contextlib

import numpy as np

import anabranch as ab
from anabranch.devices.device import backend_of
from tests.rigs import TIMEOUT, hold_gpu

SIMS = [ab.Device(f"sim:{index}") for index in range(8)]


def halos(parts, width, axis=0, periodic=False):
    whole, stop, extended = np.concatenate(parts, axis), 0, []
    length = whole.shape[axis]
    for part in parts:
        start, stop = stop, stop + part.shape[axis]
        rows = np.arange(start - width, stop + width)
        rows = rows % length if periodic and length else rows[(rows >= 0) & (rows < length)]
        extended.append(whole.take(rows, axis))
    return extended


# Each takes parts and their devices. Those that take one array get the first part.
CALLS = {
    "scatter": lambda parts, devices: ab.scatter(parts[0], devices),
    "broadcast": lambda parts, devices: ab.broadcast(parts[0], devices),
    "all_reduce": lambda parts, devices: ab.all_reduce(parts),
    "all_gather": lambda parts, devices: ab.all_gather(parts),
    "exchange_halos": lambda parts, devices: ab.exchange_halos(parts, 1, periodic=True),
}
EXPECTED = {
    "scatter": lambda parts: np.array_split(parts[0], len(parts)),
    "broadcast": lambda parts: [parts[0]] * len(parts),
    "all_reduce": lambda parts: [sum(parts)] * len(parts),
    "all_gather": lambda parts: [np.concatenate(parts)] * len(parts),
    "exchange_halos": lambda parts: halos(parts, 1, periodic=True),
}


def numbered(count, rows=6):
    return list(np.arange(1, count * rows * 2 + 1, dtype=np.float32).reshape(count, rows, 2))


def placed(arrays, devices):
    return [ab.to_device(x.copy(), device) for x, device in zip(arrays, devices, strict=True)]


def complete(future, array, device, stream=None):
    """With a copy that is made on a stream of its own, so that only the future orders a reader."""
    if device == "cpu":
        future.set_result(array.copy())
    else:
        with stream or ab.Stream(device):
            future.set_result(ab.to_device(array, device))
    return future


def produced(arrays, devices):
    return [complete(ab.Future(), *pair) for pair in zip(arrays, devices, strict=True)]


def assert_results(futures, expected, devices):
    for future, wanted, device in zip(futures, expected, devices, strict=True):
        array = future.result(TIMEOUT)
        assert isinstance(array, backend_of(ab.Device(device)).array_type)
        assert backend_of(ab.Device(device)).device_of(array) == device
        np.testing.assert_array_equal(ab.to_host(array), wanted, strict=True)


def hold(stream_or_device):
    """`ab.testing.hold`, on the CUDA stand-in too. There a device stands for its pool's streams."""
    device = getattr(stream_or_device, "device", stream_or_device)
    if device.kind == "sim":
        return ab.testing.hold(stream_or_device)
    import cuda_standin

    return hold_gpu(device) if device is stream_or_device else cuda_standin.hold(stream_or_device)


@contextlib.contextmanager
def holding(streams_or_devices):
    with contextlib.ExitStack() as holds:
        for held in dict.fromkeys(streams_or_devices):
            holds.enter_context(hold(held))
        yield


def is_finished(future):
    return future.done() and (future.fence is None or future.fence.has_passed())
