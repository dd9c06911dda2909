"""Every registered ATen operator against PyTorch's, on every kind of device that is present.

On a real GPU most of the time goes into compiling kernels: `ANABRANCH_SHARD=3/8` runs the third
of eight parts, so that several processes can share the work.
"""

import contextlib
import functools
import os
import warnings

import numpy as np
import pytest
import torch

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY, REQUIRED
from tests.oracle.aten_cases import BF16, CASES, F16, F64, I64, REFUSED, family_of, variants

PREFIX = "torch.ops.aten."
PART, PARTS = map(int, os.environ.get("ANABRANCH_SHARD", "1/1").split("/"))
OVERLOADS = sorted(name.removeprefix(PREFIX) for name in REGISTRY if name.startswith(PREFIX))
OVERLOADS = OVERLOADS[len(OVERLOADS) * (PART - 1) // PARTS : len(OVERLOADS) * PART // PARTS]
DEVICES = ["cpu", "sim:0", *(["cuda:0"] if "cuda:0" in map(str, ab.available_devices()) else [])]

# Their values are random or not initialised.
UNSPECIFIED = ("empty", "new_empty", "rand", "normal", "uniform", "expon", "bernoulli", "multinom")
# In half precision PyTorch rounds after every step of these. They are held to its float32 result.
ROUNDED_ONCE = (
    "_convolution",
    "convolution",
    "conv_transpose",
    "grid_sampler",
    "rnn_relu",
    "nll_loss",
)
# Their other results serve only a backward pass.
FIRST_RESULT_ONLY = ("embedding_bag", "bag_forward_only", "_linalg_det", "_linalg_solve_ex")
# Variants in which we depart from PyTorch on purpose.
DEPARTURES = {
    ("_weight_norm_interface", "transposed"): "PyTorch's kernel assumes contiguous memory",
    ("complex", "float16"): "NumPy has no complex32",
    ("view_as_complex", "float16"): "NumPy has no complex32",
    ("native_dropout", "empty"): "PyTorch's empty mask is not boolean",
    ("pixel_unshuffle", "empty"): "PyTorch leaves an empty tensor in its old shape",
    ("sym_is_contiguous", "empty"): "NumPy counts an empty array as contiguous in every order",
}
FORMATS = {
    name: getattr(torch, name) for name in ("contiguous_format", "channels_last", "preserve_format")
}


def torch_op(overload):
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def fits(value, type_):
    """Stricter than PyTorch, which converts arguments in ways that no export records."""
    if type_.startswith("Optional["):
        return value is None or fits(value, type_[9:-1])
    if type_.startswith("List["):
        return isinstance(value, list) and all(fits(item, type_[5:-1]) for item in value)
    if type_ == "Device":
        return value is None
    kinds = {
        "Tensor": (np.ndarray, bool, int, float, complex),
        "number": (bool, int, float, complex),
        "bool": (bool,),
        "int": (int,),
        "float": (float,),
        "str": (str,),
        "MemoryFormat": (str,),
    }
    return (
        isinstance(value, np.dtype)
        if type_ == "ScalarType"
        else type(value) in kinds.get(type_, ())
    )


def named(schema, case):
    return (
        dict(zip((argument.name for argument in schema.arguments), case.args, strict=False))
        | case.kwargs
    )


def fits_schema(schema, case):
    types = {argument.name: str(argument.real_type) for argument in schema.arguments}
    required = {argument.name for argument in schema.arguments if not argument.has_default_value()}
    given = named(schema, case)
    return (
        len(given) == len(case.args) + len(case.kwargs)
        and required <= given.keys() <= types.keys()
        and all(fits(value, types[name]) for name, value in given.items())
    )


def to_torch(array):
    if array.dtype == BF16:
        return to_torch(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.copy("K"))


def from_torch(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16)
    return tensor.resolve_conj().numpy()


def run_torch(op, case):
    """Its result, and its arguments by name as they are afterwards."""
    arguments = named(op._schema, case.map(to_torch))
    for name, value in arguments.items():
        if isinstance(value, np.dtype):
            arguments[name] = getattr(torch, value.name)
        elif name in ("memory_format", "device"):
            arguments[name] = FORMATS[value] if value else "cpu"
    with warnings.catch_warnings(action="ignore"):
        return op(**arguments), arguments


@functools.cache
def on(device):
    return contextlib.nullcontext() if device == "cpu" else ab.Stream(device)


def run_ours(overload, case, device):
    def upload(array):
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return upload(array.T).T
        return ab.to_device(array.copy(), device)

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


def assert_same(ours, theirs, case, device, values=True):
    if not isinstance(theirs, torch.Tensor):
        assert type(ours) is type(theirs)
        assert ours == theirs
        return
    assert isinstance(ours, ab.Device(device).xp.ndarray), f"it gives a {type(ours)}"
    ours, theirs = ab.to_host(ours), from_torch(theirs)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if not values:
        return
    if theirs.dtype.kind in "biu":
        assert ours.tolist() == theirs.tolist()
        return
    slack = tolerance(case, theirs.dtype)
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


def is_contiguous(case):
    return all(x.flags.c_contiguous for x in leaves(case.args) if isinstance(x, np.ndarray))


def compare(overload, case, expected, their_arguments, device):
    op = REGISTRY[PREFIX + overload]
    result, arguments = run_ours(overload, case, device)
    values = not overload.startswith(UNSPECIFIED)
    pairs = list(zip(leaves(result), leaves(expected), strict=True))
    for ours, theirs in pairs[:1] if family_of(overload).endswith(FIRST_RESULT_ONLY) else pairs:
        assert_same(ours, theirs, case, device, values)
        if isinstance(ours, np.ndarray) and theirs.is_contiguous() and is_contiguous(case):
            assert ours.flags.c_contiguous, "a view of it would be a copy, and lose writes"
        assert_same_sharing(op, ours, theirs, arguments, their_arguments)
    before = named(torch_op(overload)._schema, case)
    for name, given in arguments.items():
        if name in op.writes:
            assert_same(given, their_arguments[name], case, device, values)
            continue
        for now, then in zip(leaves(given), leaves(before[name]), strict=True):
            if isinstance(then, np.ndarray):
                assert ab.to_host(now).tobytes() == then.tobytes(), f"it changes {name}"


@pytest.mark.parametrize("overload", OVERLOADS)
def test_it_gives_what_pytorch_gives(overload):
    op, compared, failures = torch_op(overload), 0, []
    for original in CASES.get(family_of(overload), ()):
        if not fits_schema(op._schema, original):
            continue
        for variant, case in variants(original):
            if (family_of(overload), variant) in DEPARTURES:
                continue
            try:
                expected, arguments = run_torch(op, case)
                if variant in ("float16", "bfloat16") and overload.startswith(ROUNDED_ONCE):
                    wide = case.map(lambda x: x.astype("f4") if x.dtype in (F16, BF16) else x)
                    results = leaves(run_torch(op, wide)[0])
                    expected = [result.to(getattr(torch, variant)) for result in results]
            except (RuntimeError, TypeError, ValueError, IndexError):
                if variant == "plain":
                    break
                continue
            compared += 1
            for device in ["cpu"] if REGISTRY[PREFIX + overload].on_host else DEVICES:
                try:
                    with on(device):
                        compare(overload, case, expected, arguments, device)
                except Exception as error:
                    failures.append(f"{device}, {variant}: {case}: {error!r}"[:700])
    assert compared, "no case fits this operator"
    if failures:
        pytest.fail("\n".join([f"{len(failures)} failures", *failures[:6]]), pytrace=False)


@pytest.mark.parametrize("device", DEVICES)
def test_it_refuses_what_pytorch_refuses(device):
    for overload, case, error in REFUSED:
        with pytest.raises((RuntimeError, IndexError)):
            run_torch(torch_op(overload), case)
        with pytest.raises(error), on(device):
            run_ours(overload, case, device)


def default_of(argument):
    if not argument.has_default_value():
        return REQUIRED
    value, type_ = argument.default_value, str(argument.real_type)
    if value is not None and "ScalarType" in type_:
        return {4: I64}[value]
    return "contiguous_format" if value == 0 and "MemoryFormat" in type_ else value


@pytest.mark.parametrize("length", [1, 67])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_zeros_have_pytorchs_signs(length, zero):
    x = np.full(length, zero, np.float32)
    for name, other in ("fmax", -x), ("fmin", -x), ("elu", -1.0):
        graph = ab.Graph()
        graph.output(graph.call(f"torch.ops.aten.{name}.default", x, other))
        theirs = getattr(torch.ops.aten, name)(
            torch.from_numpy(x), other if name == "elu" else torch.from_numpy(other)
        )
        np.testing.assert_array_equal(np.signbit(ab.interpret(graph)), theirs.signbit())


def test_names_defaults_and_effects_are_those_of_the_schema():
    wrong = {}
    for overload in OVERLOADS:
        op, arguments = REGISTRY[PREFIX + overload], torch_op(overload)._schema.arguments
        ours = [(name, list(v) if type(v) is tuple else v) for name, v in op.parameters.items()]
        theirs = [(argument.name, default_of(argument)) for argument in arguments]
        written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        if torch.Tag.inplace_view in torch_op(overload).tags:  # It changes no element.
            written = set()
        if repr(ours) != repr(theirs) or set(op.writes) != written:
            wrong[overload] = ours, theirs, written
        assert not ((op.elementwise or op.cost) and op.views), f"{overload} must give new memory"
    assert not wrong


def test_the_core_set_for_inference_is_complete():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    core = [
        name if "." in name else f"{name}.default"
        for namespace, _, name in names
        if namespace == "aten" and torch.Tag.core in torch_op(name).tags
    ]
    assert len(core) > 150
    needed = [name for name in core if "backward" not in name and not name.endswith(".out")]
    assert [name for name in needed if PREFIX + name not in REGISTRY] == []
