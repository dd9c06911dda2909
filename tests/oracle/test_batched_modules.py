"""Batches of PyTorch's modules, called as they are or exported with `Dim.AUTO`."""

import io

import numpy as np
import pytest
import torch
import transformers

import anabranch as ab
from tests.engine.serving.batching import NEVER, results

AUTO = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
PAD = {"input_ids": 0, "attention_mask": 0}
SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tokens(rows, length):
    ids = torch.randint(1, 50, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def exported(model, example, axes, **fixed):
    shapes, file = dict.fromkeys(example, axes) | dict.fromkeys(fixed), io.BytesIO()
    torch.export.save(torch.export.export(model, (), example | fixed, dynamic_shapes=shapes), file)
    return ab.load(file)


@pytest.fixture
def engine():
    """One worker, so that the requests which it submits all arrive before a batch can run."""
    with ab.Engine(threads=1) as engine:
        yield engine


def check(engine, batcher, model, requests, output):
    futures = engine.submit(lambda: [batcher.submit(**request) for request in requests]).result()
    for request, answer in zip(requests, results(futures), strict=True):
        with torch.no_grad():
            expected = model(**request)[output]
        torch.testing.assert_close(torch.as_tensor(answer[output]), expected)
    return answer


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    return transformers.BertModel(transformers.BertConfig(**SMALL)).eval()


def test_an_encoder_exported_with_automatic_sizes(engine, logged, encoder):
    program = engine.compile(exported(encoder, tokens(2, 5), AUTO))
    batcher = ab.Batcher(program, 8, NEVER, PAD)
    requests = [tokens(1, length) for length in (4, 5, 7, 6, 8)]
    check(engine, batcher, encoder, requests, "last_hidden_state")
    assert batcher.statistics().batches == 2
    spare_rows = [tokens(1, 4) | {"attention_mask": 1 - torch.eye(3, 4).long()} for _ in range(3)]
    futures = engine.submit(lambda: [batcher.submit(**r) for r in spare_rows]).result()
    for request, answer in zip(spare_rows, results(futures), strict=True):
        np.testing.assert_allclose(
            answer["pooler_output"], program(**request)["pooler_output"], atol=1e-6
        )
    assert batcher.statistics().batches == 5
    check(engine, batcher, encoder, [tokens(20, 6)], "last_hidden_state")
    assert batcher.statistics().batches == 5 + 3 + 4
    assert not logged()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, table: x + table.sum(0),
        lambda x, table: (x @ table.T).softmax(1) @ table,
        lambda x, table: table[(x[:, 0] > 0).long()],
    ],
)
def test_a_table_as_long_as_the_examples_batch_is_still_shared(engine, logged, use):
    class Model(torch.nn.Module):
        def forward(self, x, table):
            return {"y": use(x, table)}

    example = {"x": torch.ones(2, 3), "table": torch.ones(2, 3)}
    batcher = ab.Batcher(engine.compile(exported(Model(), example, {0: AUTO[0]})), 8, NEVER)
    table = torch.arange(6.0).reshape(2, 3)
    requests = [{"x": torch.full((2, 3), n - 1.5), "table": table} for n in range(4)]
    check(engine, batcher, Model(), requests, "y")
    assert (batcher.statistics().batches, logged()) == (2, [])


def test_a_decoder_is_padded_on_the_left(engine, logged):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    fixed = {"use_cache": False, "logits_to_keep": 1}
    program = engine.compile(exported(model, tokens(2, 5), AUTO, **fixed))
    batcher = ab.Batcher(program, 8, NEVER, PAD, pad_side="left")
    check(engine, batcher, model, [tokens(1, n) | fixed for n in (3, 9, 6, 7)], "logits")
    assert (batcher.statistics().batches, logged()) == (2, [])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_modules_call_gets_tensors_and_gives_its_own_kind_of_output(
    engine, logged, encoder, mode
):
    batcher = ab.Batcher(encoder, 8, NEVER, PAD, engine=engine)
    with mode():
        requests = [tokens(1, length) for length in (4, 5, 7, 6, 8)]
        padded = check(engine, batcher, encoder, requests, "last_hidden_state")
        assert batcher.statistics().batches == 2
        split = check(engine, batcher, encoder, [tokens(20, 6)], "pooler_output")
    for answer, shape in [(padded, (1, 8, 16)), (split, (20, 6, 16))]:
        assert answer.last_hidden_state.shape == shape
        assert answer.last_hidden_state.requires_grad == (mode is torch.enable_grad)
    assert not logged()


def test_a_module_takes_its_arguments_by_position(engine, logged):
    model = torch.nn.Linear(4, 2).to(torch.bfloat16)
    batcher, rows = ab.Batcher(model, 8, NEVER, engine=engine), torch.randn(5, 1, 4).bfloat16()
    with torch.no_grad():
        answers = results(engine.submit(lambda: list(map(batcher.submit, rows))).result())
        torch.testing.assert_close(torch.stack(answers), model(rows))
    assert (batcher.statistics().batches, logged()) == (2, [])


@pytest.mark.parametrize(
    ("name", "statistic"),
    [
        ("nanmedian", lambda x, dim: x.nanmedian(dim, keepdim=True).values),
        ("nanquantile", lambda x, dim: x.nanquantile(0.5, dim, keepdim=True)),
        ("kthvalue", lambda x, dim: x.kthvalue(1, dim, keepdim=True).values),
        ("mode", lambda x, dim: x.mode(dim, keepdim=True).values),
    ],
)
@pytest.mark.parametrize(("dim", "cure"), [(0, "alone"), (1, "instead of padding")])
def test_the_graph_shows_that_a_statistic_by_rank_feels_other_values(
    engine, logged, name, statistic, dim, cure
):
    class Model(torch.nn.Module):
        def forward(self, x):
            return x - statistic(x, dim)

    program = engine.compile(exported(Model(), {"x": torch.ones(4, 3)}, AUTO))
    batcher = ab.Batcher(program, 8, NEVER, pad={"x": 0})
    request = np.ones((8, 3), np.float32)
    assert not batcher.submit(x=request).result().any()
    (warning,) = logged()
    assert name in warning
    assert cure in warning
