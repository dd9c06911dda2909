"""Export a decoder of transformers with a static cache, for examples/generation.py.

    python -m tools.export_decoder HuggingFaceTB/SmolLM2-135M-Instruct decoder.pt2

The program takes `input_ids` of shape (1, n) and `cache_position` of shape (n,), and gives logits.
"""

import argparse

import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

PRECISIONS = ("float32", "bfloat16", "float16", "int8")


def load_decoder(repository, precision="float32"):
    dtype = torch.float32 if precision == "int8" else getattr(torch, precision)
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=dtype).eval()
    if precision == "int8":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    return model


def export_decoder(model, cache_length=512):
    model.generation_config.update(use_cache=True, cache_implementation="static")
    stateful = TorchExportableModuleWithStaticCache(model.eval(), 1, cache_length)
    example = {"input_ids": torch.ones(1, 3, dtype=torch.int64), "cache_position": torch.arange(3)}
    length = torch.export.Dim("length", min=1, max=cache_length)
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    return torch.export.export(stateful, (), example, dynamic_shapes=shapes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("repository", help="a name on Hugging Face, or a folder")
    parser.add_argument("archive")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument("--cache-length", type=int, default=512, help="in tokens")
    options = parser.parse_args()
    model = load_decoder(options.repository, options.precision)
    torch.export.save(export_decoder(model, options.cache_length), options.archive)


if __name__ == "__main__":
    main()
