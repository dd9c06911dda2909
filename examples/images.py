"""Classify a folder of images on every GPU, and take the results as they finish.

python examples/images.py [FOLDER]

The model reads handwritten digits, light on dark. With no folder, 400 of them are written to one.
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
from digits import DATA, features
from PIL import Image

import anabranch as ab


def write_digits(folder):
    with np.load(DATA / "digits.npz") as held_out:
        for number, pixels in enumerate(held_out["images"]):
            Image.fromarray(pixels.astype(np.uint8) * 15).save(folder / f"{number:03}.png")


def read(path):
    return path.name, path.read_bytes()


def decode(file):
    name, content = file
    with Image.open(io.BytesIO(content)) as image:
        return name, np.asarray(image.convert("L").resize((8, 8)), np.float32) / 15


def names(batch):
    return [name for name, _ in batch]


def stack(batch):
    return np.stack([pixels for _, pixels in batch])


def main(folder):
    gpus = [device for device in ab.available_devices() if device.kind == "cuda"]
    devices = gpus or ["sim:0", "sim:1"]
    print("using", *devices)
    suffixes = Image.registered_extensions()
    if not (paths := sorted(path for path in folder.iterdir() if path.suffix.lower() in suffixes)):
        sys.exit(f"{folder} holds no images")

    prepare = ab.trace(features, np.zeros((32, 8, 8), np.float32), dynamic={"images": [0]})
    model = ab.load(DATA / "digits.pt2")
    classify = [
        stack,
        ab.Pipeline.stage(prepare, devices=devices),
        ab.Pipeline.stage(model, devices=devices),  # A batch stays on the device that prepared it.
        ab.task(np.asarray, "cpu"),
    ]
    stages = [
        ab.Pipeline.stage(ab.task(read, blocking=True), depth=8),
        decode,
        ab.Pipeline.batch(32),
        ab.Pipeline.branch(names, classify),
    ]
    scores = {}
    with ab.Engine() as engine:
        pipeline = ab.Pipeline(engine, stages)
        for batch_names, rows in pipeline.map(paths, ordered=False, progress=True):
            scores.update(zip(batch_names, rows, strict=True))

    images = [decode(read(path)) for path in paths]
    serial = ab.interpret(model, features(stack(images)))
    np.testing.assert_allclose([scores[name] for name in names(images)], serial, atol=1e-3)
    print(f"{len(scores)} images, with the scores of a serial run on the CPU")
    print(f"{paths[0].name} is a {scores[paths[0].name].argmax()}")
    print(f"{pipeline.statistics().bottleneck} set the rate")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_digits(Path(scratch))
            main(Path(scratch))
