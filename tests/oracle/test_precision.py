"""Halves, torchao's int8 and the quantised operators, against PyTorch."""

import copy
import io
import zipfile

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import transformers
from ml_dtypes import bfloat16
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torchao import quantization as ao

import anabranch as ab
from anabranch.engine.frontends.tracing.captures import memory_of
from anabranch.engine.ir.operators import REGISTRY, REQUIRED
from anabranch.engine.ops.aten.quantized import QUANTIZED
from tests.engine.kernels.helpers import steps, warm_up
from tests.engine.kernels.test_narrow import matrices
from tools.export_decoder import export_decoder

# Exporting warns about PyTorch's own internals. Our own calls are made with warnings as errors.
pytestmark = pytest.mark.filterwarnings("ignore", "error:::anabranch")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def saved(exported):
    torch.export.save(exported, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def as_numpy(tensor):
    return (
        tensor.float().numpy().astype(bfloat16)
        if tensor.dtype == torch.bfloat16
        else tensor.numpy()
    )


def error(answer, exact):
    return np.sqrt(np.mean((ab.to_host(answer).astype(float) - exact) ** 2))


def layers():
    return nn.Sequential(nn.Linear(192, 256), nn.GELU(), nn.Linear(256, 128)).eval()


def export_layers(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=[{1: torch.export.Dim("length")}])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_decoder_of_halves_is_as_near_to_float64_as_pytorch_is(engine, rig, dtype):
    sizes = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    ids = torch.randint(300, (1, 24))
    exact = copy.deepcopy(model).double()(ids).logits.numpy()
    theirs = error(as_numpy(model(ids).logits), exact)
    graph, ids = ab.load(saved(export_decoder(model, 32))), ids.numpy()

    def logits(program):
        spans = [(0, 20), *((n, n + 1) for n in range(20, 24))]
        parts = [program(input_ids=ids[:, a:b], cache_position=np.arange(a, b)) for a, b in spans]
        return np.concatenate(ab.to_host(parts), axis=1)

    compiled = engine.compile(graph)
    warm_up(logits, compiled)
    assert {str(matrix.form.dense().dtype) for matrix in matrices(compiled)} == {str(dtype)[6:]}
    for program in (
        compiled,
        engine.compile(graph, jit=False),
        engine.compile(graph, device=rig.device),
    ):
        assert error(logits(program), exact) < 1.1 * theirs


CONFIGS = {
    "weights": ao.Int8WeightOnlyConfig(),
    "weights per tensor": ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()),
    "weights in groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
    "dynamic asymmetric": ao.Int8DynamicActivationInt8WeightConfig(
        act_mapping_type=ao.MappingType.ASYMMETRIC
    ),
}


@pytest.mark.parametrize("decomposed", [False, True], ids=["subclasses", "decomposed"])
@pytest.mark.parametrize("name", CONFIGS)
def test_torchaos_int8_gives_pytorchs_answers(engine, rig, name, decomposed):
    model, x = layers(), torch.randn(2, 5, 192)
    if "dynamic" in name:  # The last bit of a first layer could move a value to the next integer.
        model = model[:1]
    ao.quantize_(model, CONFIGS[name])
    exported = export_layers(model, x)
    graph = ab.load(saved(exported.run_decompositions() if decomposed else exported))
    compiled = engine.compile(graph)
    warm_up(compiled, x.numpy())
    if "groups" not in name:
        assert {matrix.form.dense().dtype for matrix in matrices(compiled)} == {np.dtype("i1")}
    if name == "weights":
        assert sum("product" in step for step in steps(compiled)) == 1
    for program in (
        compiled,
        engine.compile(graph, jit=False),
        engine.compile(graph, device=rig.device),
    ):
        for given in (x, torch.randn(2, 70, 192)):
            np.testing.assert_allclose(ab.to_host(program(given.numpy())), model(given), atol=1e-5)


def test_large_weights_in_groups_stay_int8(engine):
    model, x = nn.Sequential(nn.Linear(576, 500)).eval(), torch.randn(2, 5, 576)
    ao.quantize_(model, CONFIGS["weights in groups"])
    program = engine.compile(ab.load(saved(export_layers(model, x))), jit=False)
    assert [matrix.stored for matrix in matrices(program)] == ["i1"]
    np.testing.assert_allclose(program(x.numpy()), model(x), atol=1e-5)


def test_the_scales_of_a_subclass_do_not_keep_its_weights_alive():
    model = layers()[:1]
    ao.quantize_(model, CONFIGS["weights"])
    constants = ab.load(saved(export_layers(model, torch.randn(2, 5, 192)))).constants
    scales, weights = (constants[f"0.weight.{name}"] for name in ("scale", "qdata"))
    assert memory_of(scales) is not memory_of(weights)


def test_int8_weights_with_bfloat16_are_as_near_to_float64_as_pytorch_is(engine):
    model, x = layers().bfloat16(), torch.randn(2, 40, 192).bfloat16()
    wide = copy.deepcopy(model).double()
    ao.quantize_(model, CONFIGS["weights"])
    for index in (0, 2):
        weight = model[index].weight
        wide[index].weight.copy_(weight.qdata.double() * weight.scale.bfloat16().double())
    exact = wide(x.double()).numpy()
    program = engine.compile(ab.load(saved(export_layers(model, x))))
    assert error(program(as_numpy(x)), exact) <= error(as_numpy(model(x)), exact)


class Dequantizing(nn.Module):
    """A layer as PT2E quantisation leaves it."""

    def __init__(self, zero):
        super().__init__()
        self.register_buffer("weight", torch.randint(-100, 100, (200, 192), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(200) / 500)
        self.register_buffer("zeros", torch.full((200,), zero))
        self.bias = nn.Parameter(torch.randn(200))

    def forward(self, x):
        ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        x = ops.dequantize_per_tensor(
            ops.quantize_per_tensor(x, 0.03, 4, *limits), 0.03, 4, *limits
        )
        by_channel = ops.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, *limits)
        by_tensor = ops.dequantize_per_tensor(self.weight, 0.001, 0, *limits)
        return nn.functional.linear(x, by_channel, self.bias) + (x + 1) @ by_tensor.t()


@pytest.mark.parametrize("zero", [0, 3])
def test_weights_that_the_graph_dequantises_stay_int8(engine, zero):
    model, x = Dequantizing(zero), torch.randn(2, 5, 192)
    program = engine.compile(ab.load(saved(export_layers(model, x))))
    assert [matrix.stored for matrix in matrices(program)] == ["i1"] * 2
    np.testing.assert_allclose(program(x.numpy()), model(x), atol=2e-5)


def with_pickle(change):
    model = layers()[:1]
    ao.quantize_(model, CONFIGS["weights"])

    def rewritten(file, ending, edit):
        with zipfile.ZipFile(file) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
            for name in old.namelist():
                new.writestr(
                    name, edit(old.read(name)) if name.endswith(ending) else old.read(name)
                )
        return result.getvalue()

    file = saved(export_layers(model, torch.randn(2, 5, 192)))
    return io.BytesIO(
        rewritten(file, "weight_0", lambda inner: rewritten(io.BytesIO(inner), "data.pkl", change))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "damaged"),
        (lambda text: text.replace(b"qdata", b"other"), r"0\.weight is a pickled.*run_decomp"),
        (lambda text: text.replace(b"CharStorage", b"ByteStorage"), r"needs 0\.weight\.qdata as"),
        (lambda text: text.replace(b"QK\x00", b"QK\x01"), "leave its storage"),
        # In place of the offset, a tuple of 2**60 elements that share their memory.
        (lambda text: text.replace(b"QK\x00", b"Q)" + b"q\xffh\xff\x86" * 60), "is a pickled"),
        (lambda text: b"cbuiltins\nprint\n(S'called'\ntR.", "nothing is unpickled"),
    ],
)
def test_a_subclass_that_cannot_be_read_is_refused(change, message, capsys):
    with pytest.raises(ab.ArchiveError, match=message):
        ab.load(with_pickle(change))
    assert "called" not in capsys.readouterr().out


def operator_cases(dtype):
    i8, u8, f32 = torch.int8, torch.uint8, torch.float32
    x = (torch.randn(4, 64) * 3).to(dtype)
    x[0], x[1] = 0, x[1].abs()
    q, limits = torch.randint(-128, 128, (4, 64), dtype=i8), (-128, 127, i8)
    one, ends = (torch.tensor([0.04]).double(), torch.tensor([3])), map(torch.tensor, (-100, 99))
    low, high = ends

    def parameters(*shape):
        return torch.rand(shape) / 20 + 0.01, torch.randint(-5, 5, shape)

    for name, given in ("quantize", x), ("dequantize", q):
        out = (dtype,) * (name == "dequantize")
        yield f"{name}_per_tensor.default", (given, 0.04, 3, *limits, *out)
        yield f"{name}_per_tensor.default", (given[2, 0], 0.04, 0, *limits)
        yield f"{name}_per_tensor.tensor", (given, *one, *limits)
        yield f"{name}_per_tensor.tensor2", (given, *one, low, high, i8)
        yield f"{name}_per_channel.default", (given, *parameters(4), 0, *limits, *out)
        scales, zeros = parameters(64)
        yield f"{name}_per_channel.default", (given, scales.double(), zeros, 1, *limits)
        yield f"{name}_per_token.default", (given, *parameters(4, 1), *limits, *out)
        yield f"{name}_per_channel_group.default", (given, *parameters(4, 4), *limits, 16, *out)
        yield f"{name}_affine.default", (given, [2, 16], *parameters(2, 4), i8, -99, 99, *out)
    yield "quantize_per_tensor.default", (x, 0.02, 128, 0, 255, u8)
    yield "dequantize_per_channel.default", (q, parameters(4)[0], None, 0, *limits)
    yield "fake_quant_per_channel.default", (x.float(), *parameters(4), 0, -128, 127)
    yield "convert_element_type.no_fuse", (x, f32)
    for name in ("choose_qparams", "choose_qparams_symmetric"):
        yield f"{name}.tensor", (x, -128, 127, 1e-7, i8)
        yield f"{name}.tensor", (x[0], 0, 255, 1e-4, u8)
    for name in "", "_asymmetric":
        yield f"choose_qparams_per_token{name}.default", (x, i8)
    yield "_choose_qparams_per_token_asymmetric_impl.default", (x, i8)
    for mapping in ("ASYMMETRIC", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR"):
        yield "choose_qparams_affine.default", (x, mapping, [1, 16], i8)
        yield "choose_qparams_affine.default", (x, mapping, [1, 64], i8, -64, 63, 1e-6)
        yield "choose_qparams_affine.default", (x, mapping, [4, 64], i8, -8, 7, 1e-6, f32, i8, True)


def torch_op(target):
    _, _, space, name, overload = target.split(".")
    return getattr(getattr(getattr(torch.ops, space), name), overload)


def as_ours(item):
    is_dtype = isinstance(item, torch.dtype)
    return as_numpy(torch.empty(0, dtype=item)).dtype if is_dtype else as_numpy(item)


TARGETS = {name.split(".", 3)[3]: name for name in REGISTRY if name.startswith(QUANTIZED)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_quantised_operator_gives_pytorchs_bits(engine, rig, dtype):
    cases = list(operator_cases(dtype))
    assert {name for name, _ in cases} == set(TARGETS)
    for name, args in cases:
        op = torch_op(TARGETS[name])
        names = [argument.name for argument in op._schema.arguments]
        expected = tree_leaves(op(**dict(zip(names, args, strict=False))))
        graph, ours = ab.Graph(), tree_map_only((torch.Tensor, torch.dtype), as_ours, args)
        graph.output(graph.call(TARGETS[name], graph.input("x"), *ours[1:]))
        for device in ("cpu", rig.device):
            results = tree_leaves(ab.to_host(engine.compile(graph, device=device)(ours[0])))
            for result, wanted in zip(results, map(as_numpy, expected), strict=True):
                assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), name
                assert np.array_equal(result, wanted), (name, device)


def test_the_quantised_operators_are_complete_and_have_the_schemas_names():
    names = torch._C._dispatch_get_all_op_names()
    theirs = {name.partition("::")[2] for name in names if name.startswith("quantized_decomposed")}
    assert theirs <= {name.removesuffix(".default") for name in TARGETS}
    for target in TARGETS.values():
        parameters = REGISTRY[target].parameters.items()
        assert [(name, default is not REQUIRED) for name, default in parameters] == [
            (given.name, given.has_default_value()) for given in torch_op(target)._schema.arguments
        ]
