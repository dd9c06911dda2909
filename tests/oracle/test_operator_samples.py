"""The samples of PyTorch's `op_db`: call by call, and as archives before and after decomposing.

The usual form takes a fixed choice of them, and ANABRANCH_STRESS=long all.
"""

import io
import itertools
import re
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ops.aten.training import WITH_DROPOUT
from tests.oracle.aten_cases import is_host_only
from tests.oracle.aten_comparison import (
    UNSPECIFIED,
    assert_same_results,
    compare,
    devices_for,
    from_torch,
    leaves,
    run_ours,
    run_torch,
    torch_arguments,
    torch_op,
)
from tests.oracle.operator_samples import calls_of, families, refused_calls_of
from tests.stress.harness import FORM

pytestmark = pytest.mark.timeout(3600 if FORM == "long" else 900)

DEVICES = ["cpu", "sim:0"]
PARTS = 12
CALLS_IN_AN_ARCHIVE = 100
SLACK = 2e-4  # The samples are larger than our own cases, and their matrices nearer to singular.
# No export holds a call that PyTorch refuses for its shapes or settings. These check all the same.
CHECKING = (
    "linalg_(?!cross)|fft_|special_|cov|gradient|histogram|kaiser|narrow|nan|ormqr|polygamma|put"
    "|tensor_split|trap|triangular|.*(cholesky|lu_)"
)
# PyTorch cannot export or decompose these, mostly since it would need their arguments' values.
UNEXPORTABLE = ("allclose", "corrcoef", "cov.", "equal", "is_nonzero", "linalg_lstsq")
UNEXPORTABLE += ("narrow.Tensor", "tensor_split.tensor", "item.", "_local_scalar_dense", "resize_")
BEYOND_ITS_TENSOR = "as_strided.partial_views"  # It reads storage that a copy does not have.
LOSSES = """cosine_embedding_loss ctc_loss hinge_embedding_loss linear_cross_entropy.chunked
linear_cross_entropy.chunked_none margin_ranking_loss multi_margin_loss multilabel_margin_loss
poisson_nll_loss soft_margin_loss triplet_margin_loss"""
OTHERS = """_softmax_backward_data max_pool2d_with_indices_backward native_dropout_backward
sparse.mm.reduce sparse.sampled_addmm to_sparse cauchy geometric log_normal
jiterator_2inputs_2outputs jiterator_4inputs_with_extra_args jiterator_binary
jiterator_binary_return_by_ref jiterator_unary _batch_norm_with_update _chunk_cat
_segment_reduce.lengths _segment_reduce.offsets _unsafe_masked_index_put_accumulate chalf
combinations hash_tensor nextafter resize_as_"""
MISSING = [*(f"nn.functional.{name}" for name in LOSSES.split()), *OTHERS.split()]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """PyTorch's idle threads would spin for longer than these small calls take."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


def is_supported(call):
    return call.case is not None and call.target in REGISTRY


def all_calls(part=0, parts=1):
    return [call for index in range(part, len(families()), parts) for call in calls_of(index)]


def outcome_in_pytorch(call):
    """Its result, its arguments afterwards, and whether the values are to be compared."""
    state = torch.get_rng_state()
    expected, arguments = run_torch(torch_op(call.overload), call.case)
    is_random = not torch.equal(state, torch.get_rng_state())
    return expected, arguments, not is_random and not call.overload.startswith(UNSPECIFIED)


def report(failures):
    if failures:
        lines = [failure[:600] for failure in failures[:200]]
        pytest.fail("\n".join([f"{len(failures)} failures", *lines]), pytrace=False)


def test_at_most_sixty_families_are_missing():
    lacking = {call.family for call in all_calls() if not is_supported(call)}
    assert len(families()) > 650
    assert sorted(lacking) == sorted(MISSING)
    assert len(MISSING) <= 60


@pytest.mark.parametrize("part", range(PARTS))
def test_each_call_gives_what_pytorch_gives(part):
    failures, calls = [], list(filter(is_supported, all_calls(part, PARTS)))
    assert len(calls) > 200
    for at, call in enumerate(calls):
        if call.family == BEYOND_ITS_TENSOR:
            continue
        expected, arguments, values = outcome_in_pytorch(call)
        if call.target in WITH_DROPOUT and not values:
            continue  # Loading an archive gives such a call an operator of its own.
        is_simulated = FORM == "long" or at % 7 == 0  # That takes several times as long.
        for device in devices_for(call.overload, DEVICES[: 1 + is_simulated]):
            try:
                compare(call.overload, call.case, expected, arguments, device, values, SLACK)
            except Exception as error:
                failures.append(f"{device}, {call}: {error!r}")
                break
    report(failures)


def test_what_pytorch_refuses_is_refused():
    calls = [call for index in range(len(families())) for call in refused_calls_of(index)]
    calls = [call for call in calls if is_supported(call) and re.match(CHECKING, call.overload)]
    failures = []
    assert len(calls) > 60
    for call in calls:
        for device in devices_for(call.overload, DEVICES):
            try:
                run_ours(call.overload, call.case, device)
            except Exception:
                continue
            failures.append(f"{device}, {call}")
            break
    report(failures)


class Calls(torch.nn.Module):
    """Each call's tensors are inputs, so that no pass can work out a result beforehand."""

    def __init__(self, calls):
        super().__init__()
        self.ops = [torch_op(call.overload) for call in calls]
        self.arguments = [
            torch_arguments(op, call.case) for op, call in zip(self.ops, calls, strict=True)
        ]
        self.inputs = []
        tree_map_only(torch.Tensor, self.inputs.append, self.arguments)

    def forward(self, *tensors):
        tensors = iter(tensors)
        arguments = tree_map_only(torch.Tensor, lambda _: next(tensors), self.arguments)
        return [op(**given) for op, given in zip(self.ops, arguments, strict=True)]


def archives_of(calls):
    """Groups of the calls that PyTorch can export, with their inputs and both archives."""
    module, files = Calls(calls), [io.BytesIO(), io.BytesIO()]
    inputs = [from_torch(tensor).copy("K") for tensor in module.inputs]
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(module, tuple(module.inputs))
            torch.export.save(program, files[0])
            torch.export.save(program.run_decompositions(), files[1])
    except Exception:
        if len(calls) > 1:
            yield from archives_of(calls[: len(calls) // 2])
            yield from archives_of(calls[len(calls) // 2 :])
    else:
        yield calls, inputs, [file.getvalue() for file in files]


def failures_of(engine, calls, inputs, archive, device):
    try:
        program = engine.compile(ab.load(io.BytesIO(archive)), device=device)
        results = program(*(ab.to_device(array.copy("K"), device) for array in inputs))
    except Exception as error:
        yield f"{device}: {error!r} {getattr(error, '__notes__', '')}"
        return
    for call, result in zip(calls, results, strict=True):
        expected, _, values = outcome_in_pytorch(call)
        try:
            assert_same_results(
                call.overload, ab.to_host(result), expected, call.case, "cpu", values, SLACK
            )
        except AssertionError as error:
            yield f"{device}, {call}: {error!r}"


def size_of(call):
    return sum(getattr(item, "size", 0) for item in leaves(call.case.args))


def is_exportable(call):
    if call.overload == "masked_select.default":  # Its own check forgets that `self` is broadcast.
        return call.case.args[0].shape == call.case.args[1].shape
    return call.family != BEYOND_ITS_TENSOR and not call.overload.startswith(UNEXPORTABLE)


def to_export():
    """In the usual form, of each overload the call of middling size."""
    by_overload = defaultdict(list)
    for call in filter(is_supported, all_calls()):
        if is_exportable(call):
            by_overload[call.overload].append(call)
    groups = [sorted(calls, key=size_of) for _, calls in sorted(by_overload.items())]
    if FORM == "long":
        return list(itertools.chain(*groups))
    return [calls[len(calls) * 2 // 3] for calls in groups]


@pytest.mark.parametrize("part", range(PARTS))
def test_archives_give_what_pytorch_gives(engine, part):
    calls = sorted(to_export(), key=lambda call: is_host_only(call.overload))
    calls = calls[len(calls) * part // PARTS : len(calls) * (part + 1) // PARTS]
    failures, compared = [], 0
    for host_only, alike in itertools.groupby(calls, lambda call: is_host_only(call.overload)):
        alike = list(alike)
        for start in range(0, len(alike), CALLS_IN_AN_ARCHIVE):
            for group, inputs, archives in archives_of(alike[start : start + CALLS_IN_AN_ARCHIVE]):
                compared += len(group)
                for (form, archive), device in itertools.product(
                    zip(("exported", "decomposed"), archives, strict=True),
                    ["cpu"] if host_only else DEVICES,
                ):
                    found = failures_of(engine, group, inputs, archive, device)
                    failures += [f"{form}, {failure}" for failure in found]
    report(failures)
    assert compared > 0.9 * len(calls)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def programs_of(engine, function, example):
    """With a batch of any size: as exported and decomposed, on each device."""
    with warnings.catch_warnings(action="ignore"):
        batch = [{0: torch.export.Dim.DYNAMIC}]
        exported = torch.export.export(Function(function), (example,), dynamic_shapes=batch)
        forms = exported, exported.run_decompositions()
    for form, device in itertools.product(forms, DEVICES):
        torch.export.save(form, file := io.BytesIO())
        yield engine.compile(ab.load(io.BytesIO(file.getvalue())), device=device)


def test_a_model_that_fits_rotations(engine):
    def fit(points):
        U, S, Vh = torch.linalg.svd(points.mT @ points.flip(1).exp())
        spread = torch.linalg.eigvalsh(points.mT @ points)
        return U @ Vh, torch.special.i0e(S), torch.trapezoid(spread), torch.linalg.pinv(points)

    points = torch.rand(7, 9, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for program in programs_of(engine, fit, points[:4].clone()):
        for batch in (points, points[:2]):
            for ours, theirs in zip(ab.to_host(program(batch.numpy())), fit(batch), strict=True):
                torch.testing.assert_close(torch.from_numpy(ours), theirs)


def test_a_number_as_the_operand_of_a_special_function(engine):
    def entropies(x):
        return torch.xlogy(2, x) + torch.special.xlog1py(x, 0.5) + x.clone().xlogy_(3)

    x = torch.linspace(0.1, 2, 5)
    for program in programs_of(engine, entropies, x):
        torch.testing.assert_close(torch.from_numpy(ab.to_host(program(x.numpy()))), entropies(x))


@pytest.mark.parametrize(
    "function",
    [
        torch.linalg.inv,
        torch.linalg.cholesky,
        lambda x: torch.linalg.lu_factor(x).LU,
        lambda x: torch.linalg.solve(x, x),
    ],
)
def test_a_singular_matrix_fails_a_decomposed_model_too(engine, function):
    """Decomposing puts a form that gives a status, and a check of that, in the operator's place."""
    for program in programs_of(engine, function, torch.eye(3).repeat(2, 1, 1)):
        with pytest.raises(np.linalg.LinAlgError):
            ab.to_host(program(np.ones((2, 3, 3), np.float32)))
