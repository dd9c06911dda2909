"""A model exported without `eval()` draws as PyTorch does, and loading it warns."""

import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import anabranch as ab

DRAWS = 3000


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        dropout = 0.4 if self.training else 0.0
        keys = x[:, :1] if "enable_gqa" in self.options else x
        return functional.scaled_dot_product_attention(
            x, keys, keys + 1, dropout_p=dropout, **self.options
        )


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layers = kind(4, 4, 2, dropout=0.5, batch_first=True, **options)

    def forward(self, x):
        output, state = self.layers(x[:, 0])
        last = state[1] if isinstance(state, tuple) else state
        return torch.cat([output.flatten(1), last.transpose(0, 1).flatten(1)], 1)


MASK = torch.tensor([[True, False, True], [False, False, False], [True, True, True]])
MODELS = {
    "dropout": lambda: nn.Dropout(0.3),
    "by channel": lambda: nn.Dropout2d(0.3),
    "alpha": lambda: nn.AlphaDropout(0.3),
    "rrelu": lambda: nn.RReLU(0.1, 0.9),
    "masked attention": lambda: Attention(attn_mask=MASK, scale=0.3),
    "causal attention": lambda: Attention(is_causal=True, enable_gqa=True),
    "lstm": lambda: Recurrent(nn.LSTM, bidirectional=True),
    "gru": lambda: Recurrent(nn.GRU, bias=False),
}
DECOMPOSED = ["dropout", "by channel", "alpha", "rrelu", "masked attention"]


def exported(model, x, decomposes=False):
    program, file = torch.export.export(model, (x,)), io.BytesIO()
    torch.export.save(program.run_decompositions() if decomposes else program, file)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        graph = ab.load(file)
    told = [
        (w.filename, "model.eval()" in str(w.message)) for w in caught if w.category is UserWarning
    ]
    assert told == [(__file__, True)] * model.training
    return graph


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*_flat_weights:UserWarning")
@pytest.mark.parametrize(
    ("name", "decomposes"), [*((n, False) for n in MODELS), *((n, True) for n in DECOMPOSED)]
)
def test_draws_have_pytorchs_mean_and_spread(engine, name, decomposes):
    torch.manual_seed(0)
    model, x = MODELS[name](), torch.randn(1, 2, 3, 4).repeat(DRAWS, 1, 1, 1)
    graph = exported(model, x, decomposes)
    expected = model(x).detach().numpy()
    reopened = ab.parse(str(graph), graph.constants)
    for source, device in [(graph, "cpu"), (reopened, "sim:0")]:
        program = engine.compile(source, seed=0, device=device, output_device="cpu")
        actual, error = program(x.numpy()), 6 * expected.std(0) * (2 / DRAWS) ** 0.5 + 1e-4
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (abs(actual.mean(0) - expected.mean(0)) <= error).all()
        assert (abs(actual.std(0) - expected.std(0)) <= 2 * error).all()
        assert not np.array_equal(actual, program(x.numpy()))


@pytest.mark.filterwarnings("ignore:.*_flat_weights:UserWarning")
def test_the_same_layers_in_eval_mode_load_without_a_word():
    layers = [make() for name, make in MODELS.items() if name != "gru"]
    norms = nn.BatchNorm2d(2), nn.BatchNorm2d(2, track_running_stats=False), nn.InstanceNorm2d(2)
    assert isinstance(
        exported(nn.Sequential(*norms, *layers).eval(), torch.ones(2, 2, 3, 4)), ab.Graph
    )


class Normed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm = kind(2, affine=True, track_running_stats=True, momentum=0.3)

    def forward(self, x):
        before = self.norm.running_mean * 1
        return before, self.norm(x), self.norm.running_mean * 1, self.norm.running_var * 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("decomposes", [False, True])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_norm_in_training_mode_updates_its_statistics(engine, kind, decomposes):
    torch.manual_seed(0)
    model, inputs = Normed(kind), torch.randn(3, 5, 2, 3, 4) + 3
    graph = exported(model, inputs[0], decomposes)
    reopened = ab.parse(str(graph), graph.constants)
    programs = engine.compile(graph), engine.compile(reopened, device="sim:0", output_device="cpu")
    for x in inputs:
        expected = [tensor.detach().numpy() for tensor in model(x)]
        for program in programs:
            for pair in zip(program(x.numpy()), expected, strict=True):
                np.testing.assert_allclose(*pair, atol=1e-5)
