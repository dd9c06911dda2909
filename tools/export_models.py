"""Export real models to .pt2 archives, with PyTorch's answers beside them.

    python -m tools.export_models [--keep] FOLDER NAME...

Each name gives NAME.pt2 and NAME.npz. The latter holds seeded inputs, as `in_<argument>`, and the
eager model's outputs, as `out_<position>`. The models come from Hugging Face.
"""

import argparse
from pathlib import Path

import numpy as np


def token_batch(rng, batch, length):
    """Random ids. Rows after the first are padded, so that the mask matters."""
    lengths = np.maximum(1, length - 3 * np.arange(batch))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": rng.integers(1000, 20000, (batch, length)) * mask, "attention_mask": mask}


def minilm(rng):
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    inputs = token_batch(rng, 2, 16)
    axes = {
        0: torch.export.Dim("batch", min=1, max=1024),
        1: torch.export.Dim("length", min=1, max=512),
    }
    return model, inputs, dict.fromkeys(inputs, axes)


MODELS = {"minilm": minilm}


def export(name, folder):
    import torch

    model, inputs, dynamic_shapes = MODELS[name](np.random.default_rng(0))
    tensors = {key: torch.from_numpy(array) for key, array in inputs.items()}
    program = torch.export.export(model.eval(), (), tensors, dynamic_shapes=dynamic_shapes)
    torch.export.save(program, folder / f"{name}.pt2")
    with torch.inference_mode():
        outputs = torch.utils._pytree.tree_leaves(model(**tensors))
    # Written last, so that its presence shows that the export was not cut short.
    np.savez(
        folder / f"{name}.npz",
        **{f"in_{key}": array for key, array in inputs.items()},
        **{f"out_{position}": output.numpy() for position, output in enumerate(outputs)},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", action="store_true", help="skip models that are already there")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=MODELS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        if not (options.keep and (options.folder / f"{name}.npz").exists()):
            export(name, options.folder)


if __name__ == "__main__":
    main()
