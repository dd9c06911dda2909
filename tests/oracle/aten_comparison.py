"""Running one call of an ATen operator here and in PyTorch, and comparing all that it does."""

import contextlib
import functools
import warnings

import numpy as np
import torch

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY
from tests.aten_invariants import invariants
from tests.oracle.aten_cases import BF16, F16, F64, family_of, is_host_only

PREFIX = "torch.ops.aten."
# Their values are random or not initialised.
UNSPECIFIED = ("empty", "new_empty", "rand", "normal", "uniform", "expon", "bernoulli", "multinom")
# Their other results serve only a backward pass.
FIRST_RESULT_ONLY = ("embedding_bag", "bag_forward_only", "_linalg_det", "_linalg_solve_ex")
# PyTorch's are good to only seven digits, in float64 too.
ROUGH = ("special_airy_ai", "special_bessel_")
FORMATS = {
    name: getattr(torch, name) for name in ("contiguous_format", "channels_last", "preserve_format")
}


def torch_op(overload):
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def named(schema, case):
    return (
        dict(zip((argument.name for argument in schema.arguments), case.args, strict=False))
        | case.kwargs
    )


def to_torch(array):
    if array.dtype == BF16:
        return to_torch(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.copy("K"))


def from_torch(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16)
    return tensor.resolve_conj().resolve_neg().numpy()


def torch_arguments(op, case):
    arguments = named(op._schema, case.map(to_torch))
    for name, value in arguments.items():
        if isinstance(value, np.dtype):
            arguments[name] = getattr(torch, value.name)
        elif name in ("memory_format", "device"):
            arguments[name] = FORMATS[value] if value else "cpu"
    return arguments


def run_torch(op, case):
    """Its result, and its arguments by name as they are afterwards."""
    arguments = torch_arguments(op, case)
    with warnings.catch_warnings(action="ignore"):
        return op(**arguments), arguments


@functools.cache
def on(device):
    return contextlib.nullcontext() if device == "cpu" else ab.Stream(device)


def devices_for(overload, devices):
    op = REGISTRY[PREFIX + overload + ".default" * ("." not in overload)]
    return ["cpu"] if op.on_host or is_host_only(overload) else devices


def run_ours(overload, case, device):
    def upload(array):
        if array.flags.c_contiguous:
            return ab.to_device(array.copy(), device)
        order = np.argsort([-stride for stride in array.copy("K").strides], kind="stable")
        return upload(array.transpose(order).copy()).transpose(np.argsort(order).tolist())

    op, xp = REGISTRY[PREFIX + overload + ".default" * ("." not in overload)], ab.Device(device).xp
    arguments = named(torch_op(overload)._schema, case.map(upload))
    args, kwargs = op.arrange(arguments)
    if op.random:
        kwargs["rng"] = xp.random.default_rng(0)
    return op.kernel_for(xp)(*args, **kwargs), arguments


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def tolerance(case, dtype):
    dtypes = {dtype, *(getattr(leaf, "dtype", None) for leaf in leaves(case.args))} - {None}
    if dtypes & {BF16, F16}:
        return 3e-2 if BF16 in dtypes else 4e-3
    return 1e-9 if dtypes & {np.dtype("f4"), np.dtype("c8")} == set() and dtype == F64 else 2e-5


def assert_same(ours, theirs, case, device, values=True, slack=0):
    if not isinstance(theirs, torch.Tensor):
        assert type(ours) is type(theirs)
        assert ours == theirs
        return
    assert isinstance(ours, ab.Device(device).xp.ndarray), f"it gives a {type(ours)}"
    ours, theirs = ab.to_host(ours), from_torch(theirs)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if values:
        assert_close(ours, theirs, max(slack, tolerance(case, theirs.dtype)))


def assert_close(ours, theirs, slack):
    if theirs.dtype.kind in "biu":
        assert ours.tolist() == theirs.tolist()
        return
    wide = complex if theirs.dtype.kind == "c" else float
    ours, theirs = ours.astype(wide), theirs.astype(wide)
    finite = np.abs(theirs[np.isfinite(theirs)])
    typical = max(float(np.median(finite)), 0.1) if finite.size else 0
    if not np.isclose(ours, theirs, slack, slack * typical, equal_nan=True).all():
        np.testing.assert_allclose(ours, theirs, slack, slack * typical)


def assert_same_sharing(op, ours, theirs, our_arguments, their_arguments):
    """A result shares memory only as declared, and a view wherever PyTorch's does."""
    for name, given in our_arguments.items():
        for mine, original in zip(leaves(given), leaves(their_arguments[name]), strict=True):
            if (
                not isinstance(mine, np.ndarray)
                or not isinstance(ours, np.ndarray)
                or not ours.size
            ):
                continue
            shares = np.shares_memory(ours, mine)
            assert not shares or name in op.views, f"it shares memory with {name}"
            if name in op.views and not (
                ours.dtype.kind == "c" and theirs.is_conj()
            ):  # PyTorch conjugates lazily.
                storages = {tensor.untyped_storage().data_ptr() for tensor in (theirs, original)}
                assert shares == (len(storages) == 1), f"sharing with {name} is {shares}"


def assert_same_results(overload, results, expected, case, device, values=True, slack=0):
    """Gives the pairs that it has compared."""
    slack = max(slack, 2e-5 * overload.startswith(ROUGH))
    pairs = list(zip(leaves(results), leaves(expected), strict=True))
    if family_of(overload).endswith(FIRST_RESULT_ONLY):
        del pairs[1:]
    elif overload.startswith("_linalg_slogdet"):
        del pairs[2:]
    wanted = values and invariants(overload, (from_torch(theirs) for _, theirs in pairs))
    for ours, theirs in pairs:
        assert_same(ours, theirs, case, device, values and not wanted, slack)
    if wanted:
        found = invariants(overload, (ab.to_host(ours) for ours, _ in pairs))
        for ours, theirs in zip(found, wanted, strict=True):
            assert_close(ours, theirs, max(slack, tolerance(case, theirs.dtype)))
    return pairs


def is_contiguous(case):
    return all(x.flags.c_contiguous for x in leaves(case.args) if isinstance(x, np.ndarray))


def compare(overload, case, expected, their_arguments, device, values=True, slack=0):
    op = REGISTRY[PREFIX + overload]
    result, arguments = run_ours(overload, case, device)
    values = values and not overload.startswith(UNSPECIFIED)
    for ours, theirs in assert_same_results(
        overload, result, expected, case, device, values, slack
    ):
        if isinstance(ours, np.ndarray) and theirs.is_contiguous() and is_contiguous(case):
            assert ours.flags.c_contiguous, "a view of it would be a copy, and lose writes"
        assert_same_sharing(op, ours, theirs, arguments, their_arguments)
    before = named(torch_op(overload)._schema, case)
    for name, given in arguments.items():
        if name in op.writes:
            assert_same(given, their_arguments[name], case, device, values, slack)
            continue
        for now, then in zip(leaves(given), leaves(before[name]), strict=True):
            if isinstance(then, np.ndarray):
                assert ab.to_host(now).tobytes() == then.tobytes(), f"it changes {name}"
