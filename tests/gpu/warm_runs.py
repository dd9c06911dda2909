"""What a warm run queues on the GPU. Only the stand-in can count that."""

import pytest

import anabranch as ab


def queued_by(program, *inputs, warm_up=1, **named):
    """By name. The inputs are on the device beforehand."""
    standin = pytest.importorskip("cuda_standin")
    inputs, named = ab.to_device((inputs, named), "cuda:0")
    for _ in range(warm_up):
        program(*inputs, **named)
    with standin.counting() as queued:
        program(*inputs, **named)
    return queued


def launches(queued):
    return pytest.importorskip("cuda_standin").count_of(queued)


def downloads(queued):
    return queued["copy device_to_host"]
