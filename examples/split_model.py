"""Cut an exported model over four GPUs, and keep them all busy with micro-batches.

python examples/split_model.py [MODEL.pt2]
"""

import asyncio
import itertools
import sys
from pathlib import Path

import numpy as np

import anabranch as ab

DEFAULT_MODEL = Path(__file__).parent / "data" / "tiny_transformer.pt2"


def micro_batches(graph, count):
    """Random inputs, by name, of the shapes that the model was exported with."""
    rng = np.random.default_rng(0)

    def random(name, type_):
        shape = type_.example.shape
        if "mask" in name:
            return np.ones(shape, type_.dtype)
        is_integer = type_.dtype.kind in "biu"
        return (rng.integers(0, 10, shape) if is_integer else rng.random(shape)).astype(type_.dtype)

    tensors = [value for value in graph.inputs if isinstance(value.type, ab.ir.TensorType)]
    return [{v.name: random(v.name, v.type) for v in tensors} for _ in range(count)]


def arrays(output):
    if isinstance(output, dict | tuple | list):
        parts = output.values() if isinstance(output, dict) else output
        return [array for part in parts for array in arrays(part)]
    return [output]


async def main(path):
    gpus = [device for device in ab.available_devices() if device.kind == "cuda"]
    devices = list(itertools.islice(itertools.cycle(gpus or [f"sim:{n}" for n in range(4)]), 4))
    print(f"using {len(gpus[:4])} GPU(s)" if gpus else "no GPU found: using simulated devices")

    model = ab.load(path)
    stages = ab.split(model, devices)
    for device, stage in zip(devices, stages, strict=True):
        weights = sum(array.size for array in stage.constants.values())
        print(
            f"{device}: {len(stage.nodes)} nodes, {weights:,} weights, {len(stage.inputs)} inputs"
        )

    batches = micro_batches(model, 16)
    download = ab.task(lambda output: output, device="cpu")
    async with ab.Engine() as engine:
        pipeline = ab.Pipeline(engine, [*stages, download])
        outputs = [output async for output in pipeline.map(batches)]

    for batch, output in zip(batches, outputs, strict=True):
        for found, serial in zip(arrays(output), arrays(ab.interpret(model, **batch)), strict=True):
            np.testing.assert_allclose(found, serial, atol=1e-3 * np.abs(serial).max())
    print(f"{len(outputs)} micro-batches match the whole model, run serially on the CPU")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL))
