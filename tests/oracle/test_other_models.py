"""Tiny, randomly initialised models of other architectures, exported here and now."""

import io
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import anabranch as ab

# Exporting warns about PyTorch's own internals. Our own calls are made with warnings as errors.
pytestmark = pytest.mark.filterwarnings("ignore", "error:::anabranch")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
ENCODER = SIZES | {"num_attention_heads": 4}
TEXT = ENCODER | {"vocab_size": 50, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 4}
PATCHES = ENCODER | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {
    "vocab_size": 50,
    "d_model": 16,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
}


def tokens():
    mask = torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    return {"input_ids": torch.randint(3, 50, (2, 8)) * mask, "attention_mask": mask}


def prompt():
    return tokens() | {"use_cache": False}


def translation():
    return prompt() | {"decoder_input_ids": torch.randint(3, 50, (2, 5))}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def sound():
    return {"input_values": torch.randn(1, 400)}


TRANSFORMERS = {
    "llama": (DECODER, prompt),
    "qwen3": (DECODER, prompt),
    "gemma2": (DECODER | {"num_hidden_layers": 2, "sliding_window": 4}, prompt),
    "phi": (TEXT | {"hidden_size": 32}, prompt),
    "gpt_neox": (TEXT | {"hidden_size": 32}, prompt),
    "bloom": ({"vocab_size": 50, "hidden_size": 16, "n_layer": 1, "n_head": 4}, prompt),
    "opt": (TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 8}, prompt),
    "roberta": (TEXT, tokens),
    "mpnet": (TEXT, tokens),
    "deberta-v2": (TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, tokens),
    "modernbert": (TEXT | {"num_hidden_layers": 2, "local_attention": 4}, tokens),
    "bart": (SEQ2SEQ, translation),
    "mt5": ({"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1}, translation),
    "clip_vision_model": (PATCHES, image),
    "siglip_vision_model": (PATCHES, image),
    "swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        image,
    ),
    "convnext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, image),
    "mobilenet_v1": ({"depth_multiplier": 0.1, "initializer_range": 0.4}, image),
    "segformer": (
        {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [2] * 4},
        image,
    ),
    "wavlm": (
        ENCODER | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]},
        sound,
    ),
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 6)
        self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(10, 4, batch_first=True)
        self.rnn = nn.RNN(4, 4, batch_first=True)

    def forward(self, ids):
        steps, state = self.lstm(self.embed(ids))
        return *self.rnn(self.gru(steps)[0])[0].log_softmax(-1).topk(2), state


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=2, dilation=2, padding_mode="reflect"),
            nn.InstanceNorm2d(4, affine=True),
            nn.LeakyReLU(0.2, inplace=True),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(4, 8, 3, padding="same", groups=2),
            nn.GroupNorm(2, 8),
            nn.SiLU(inplace=True),
            nn.AvgPool2d(2),
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1),
            nn.PReLU(8),
            nn.PixelShuffle(2),
            nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.Hardswish(),
            nn.AdaptiveAvgPool2d(32),
        )

    def forward(self, x):
        return torch.cat([self.up(self.down(x)), x], 1).softmax(1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(6)
        self.router = nn.Linear(6, 4)
        self.experts = nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, x):
        x = self.norm(x)
        weights, chosen = self.router(x).softmax(-1).topk(2)
        gates = x.new_zeros(x.shape[0], 4).scatter_(1, chosen, weights)
        mixed = torch.einsum("te,td,edh->th", gates, x, self.experts)
        mixed[mixed < -1] = 0
        return mixed, mixed.sort(0, descending=True).values.cumsum(0)


MODULES = {
    "recurrent": lambda: (Recurrent(), {"ids": tokens()["input_ids"]}),
    "unet": lambda: (UNet(), {"x": image()["pixel_values"]}),
    "experts": lambda: (Experts(), {"x": torch.randn(5, 6)}),
    "transformer": lambda: (
        nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        {
            "src": torch.randn(2, 5, 8),
            "tgt": torch.randn(2, 4, 8),
            "tgt_mask": nn.Transformer.generate_square_subsequent_mask(4),
            "tgt_is_causal": True,
        },
    ),
}


def build(name):
    torch.manual_seed(0)
    if name in MODULES:
        return MODULES[name]()
    options, inputs = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **options)
    return transformers.AutoModel.from_config(config), inputs()


def compare(engine, model, exported, calls, tolerance=1e-3):
    with torch.no_grad():
        answers = [tree_leaves(model(**inputs)) for inputs in calls]
    for form in (exported, exported.run_decompositions()):
        torch.export.save(form, file := io.BytesIO())
        graph = ab.load(file)
        for device in ("cpu", "sim:0"):
            program = engine.compile(graph, device=device)
            for inputs, expected in zip(calls, answers, strict=True):
                outputs = program(**tree_map_only(torch.Tensor, torch.Tensor.numpy, inputs))
                for actual, wanted in zip(tree_leaves(ab.to_host(outputs)), expected, strict=True):
                    assert (f"torch.{actual.dtype}", actual.shape) == (
                        str(wanted.dtype),
                        wanted.shape,
                    )
                    error = np.abs(actual.astype(float) - wanted.double().numpy()).max()
                    assert error <= tolerance * wanted.abs().max().item()


@pytest.mark.parametrize("name", [*TRANSFORMERS, *MODULES])
def test_a_model_matches_pytorch_in_both_forms_on_both_devices(engine, name):
    model, inputs = build(name)
    compare(engine, model, torch.export.export(model.eval(), (), inputs), [inputs])


@pytest.mark.parametrize("name", ["llama", "convnext"])
def test_automatic_dynamic_shapes(engine, name):
    model, inputs = build(name)
    shapes = tree_map(
        lambda item: [torch.export.Dim.AUTO] * item.ndim if torch.is_tensor(item) else None, inputs
    )
    exported = torch.export.export(model.eval(), (), inputs, dynamic_shapes=shapes)
    wider = tree_map_only(
        torch.Tensor, lambda x: torch.cat([x, x, x], -1).repeat_interleave(2, 0), inputs
    )
    compare(engine, model, exported, [inputs, wider])


class Autocast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(**inputs).to_tuple()


@pytest.mark.parametrize("name", ["llama", "clip_vision_model"])
@pytest.mark.parametrize(
    ("narrow", "tolerance"), [(nn.Module.half, 1e-2), (nn.Module.bfloat16, 5e-2), (Autocast, 5e-2)]
)
def test_narrow_floats(engine, name, narrow, tolerance):
    model, inputs = build(name)
    model = narrow(model).eval()
    compare(engine, model, torch.export.export(model, (), inputs), [inputs], tolerance)


def save_with_fake_weights(model, file):
    with torch.device("meta"):
        torch.export.save(torch.export.export(model.to("meta"), (torch.ones(2),)), file)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (torch.save, "from torch.save"),
        (partial(torch.save, _use_new_zipfile_serialization=False), "old torch.save"),
        (lambda model, file: torch.jit.save(torch.jit.script(model), file), "TorchScript"),
        (save_with_fake_weights, "fake or meta weights"),
    ],
)
def test_pytorchs_other_files_are_recognised(save, message):
    save(nn.Linear(2, 2), file := io.BytesIO())
    with pytest.raises(ab.ArchiveError, match=message):
        ab.load(file)
