"""Export real models to .pt2 archives, with PyTorch's answers beside them.

    python -m tools.export_models [--keep] FOLDER [NAME...]

Each of nine models gives NAME.pt2, NAME.core.pt2 (the same program after `run_decompositions()`)
and NAME.npz. The last holds seeded inputs, as `in_<argument>`, and the eager model's outputs, as
`out_<position>`. The decoder with a cache and the models in other precisions give only NAME.pt2.
Without names it exports the nine and smollm2. The models come from Hugging Face.
"""

import argparse
from functools import partial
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


def fixed_shape(loader, repository, inputs, part=lambda model: model):
    """A recipe for a model that is exported at the one shape that `inputs(rng)` gives."""

    def build(rng):
        import transformers

        return part(getattr(transformers, loader).from_pretrained(repository)), inputs(rng), None

    return build


def sentences(batch, **flags):
    return lambda rng: token_batch(rng, batch, 16) | flags


def signal(name, *shape):
    return lambda rng: {name: rng.standard_normal(shape, np.float32)}


IMAGE = signal("pixel_values", 1, 3, 224, 224)
MODELS = {
    "minilm": minilm,
    # Its cache is a class that export cannot return.
    "distilgpt2": fixed_shape(
        "AutoModelForCausalLM", "distilbert/distilgpt2", sentences(1, use_cache=False)
    ),
    "t5": fixed_shape("T5EncoderModel", "google-t5/t5-small", sentences(2)),
    "sst2": fixed_shape(
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        sentences(2),
    ),
    "resnet50": fixed_shape("AutoModelForImageClassification", "microsoft/resnet-50", IMAGE),
    "dinov2": fixed_shape("AutoModel", "facebook/dinov2-small", IMAGE),
    "vit": fixed_shape("AutoModelForImageClassification", "google/vit-base-patch16-224", IMAGE),
    "whisper": fixed_shape(
        "AutoModel",
        "openai/whisper-tiny",
        signal("input_features", 1, 80, 3000),
        part=lambda model: model.get_encoder(),
    ),
    "wav2vec2": fixed_shape(
        "AutoModelForCTC", "facebook/wav2vec2-base-960h", signal("input_values", 1, 16000)
    ),
}


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm2(precision):
    from tools.export_decoder import export_decoder, load_decoder

    return export_decoder(load_decoder(SMOLLM2, precision))


def minilm_in(precision):
    import torch
    from torchao import quantization

    model, inputs, dynamic_shapes = minilm(np.random.default_rng(0))
    if precision == "int8":
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    elif precision == "dynamic-int8":
        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    else:
        model.to(getattr(torch, precision))
    arguments = {key: torch.from_numpy(array) for key, array in inputs.items()}
    return torch.export.export(model.eval(), (), arguments, dynamic_shapes=dynamic_shapes)


PROGRAMS = {
    "smollm2": partial(smollm2, "float32"),
    **{f"smollm2-{name}": partial(smollm2, name) for name in ("bfloat16", "float16", "int8")},
    **{
        f"minilm-{name}": partial(minilm_in, name)
        for name in ("bfloat16", "float16", "int8", "dynamic-int8")
    },
}


def archive_of(name, folder):
    """The path of one of `PROGRAMS`, which is exported unless it is there."""
    if not (path := folder / f"{name}.pt2").exists():
        save(PROGRAMS[name](), path)
    return path


def save(program, path):
    """Replace the file in one step, since a running process may have the old one mapped."""
    import torch

    unfinished = path.with_name(f"unfinished.{path.name}")
    torch.export.save(program, unfinished)
    unfinished.replace(path)


def export(name, folder):
    import torch

    model, inputs, dynamic_shapes = MODELS[name](np.random.default_rng(0))
    arrays = {key: item for key, item in inputs.items() if isinstance(item, np.ndarray)}
    arguments = inputs | {key: torch.from_numpy(array) for key, array in arrays.items()}
    program = torch.export.export(model.eval(), (), arguments, dynamic_shapes=dynamic_shapes)
    save(program, folder / f"{name}.pt2")
    save(program.run_decompositions(), folder / f"{name}.core.pt2")
    with torch.inference_mode():
        outputs = torch.utils._pytree.tree_leaves(model(**arguments))
    # Written last, so that its presence shows that the export was not cut short.
    np.savez(
        folder / f"{name}.npz",
        **{f"in_{key}": array for key, array in arrays.items()},
        **{f"out_{position}": output.numpy() for position, output in enumerate(outputs)},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", action="store_true", help="skip models that are already there")
    parser.add_argument("folder", type=Path)
    known = [*MODELS, *PROGRAMS]
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(known)}")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no model {unknown[0]!r}: choose from {', '.join(known)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names or [*MODELS, "smollm2"]:
        endings = (".pt2", ".core.pt2", ".npz") if name in MODELS else (".pt2",)
        files = [options.folder / f"{name}{ending}" for ending in endings]
        if options.keep and all(file.exists() for file in files):
            continue
        if name in MODELS:
            export(name, options.folder)
        else:
            save(PROGRAMS[name](), files[0])


if __name__ == "__main__":
    main()
