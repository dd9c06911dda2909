"""Every registered ATen operator against PyTorch's, on every kind of device that is present.

On a real GPU most of the time goes into compiling kernels: `ANABRANCH_SHARD=3/8` runs the third
of eight parts, so that several processes can share the work.
"""

import os

import numpy as np
import pytest
import torch

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY, REQUIRED
from tests.oracle.aten_cases import (
    BF16,
    CASES,
    F16,
    I64,
    REFUSED,
    family_of,
    needs_a_card,
    variants,
)
from tests.oracle.aten_comparison import (
    PREFIX,
    compare,
    devices_for,
    leaves,
    named,
    on,
    run_ours,
    run_torch,
    torch_op,
)

PART, PARTS = map(int, os.environ.get("ANABRANCH_SHARD", "1/1").split("/"))
OVERLOADS = sorted(name.removeprefix(PREFIX) for name in REGISTRY if name.startswith(PREFIX))
OVERLOADS = OVERLOADS[len(OVERLOADS) * (PART - 1) // PARTS : len(OVERLOADS) * PART // PARTS]
DEVICES = ["cpu", "sim:0", *(["cuda:0"] if "cuda:0" in map(str, ab.available_devices()) else [])]

# In half precision PyTorch rounds after every step of these. They are held to its float32 result.
ROUNDED_ONCE = (
    "_convolution",
    "convolution",
    "conv_transpose",
    "grid_sampler",
    "rnn_relu",
    "nll_loss",
    "matrix_exp",
    "linalg_matrix_exp",
)
# Variants in which we depart from PyTorch on purpose.
DEPARTURES = {
    ("_weight_norm_interface", "transposed"): "PyTorch's kernel assumes contiguous memory",
    ("complex", "float16"): "NumPy has no complex32",
    ("view_as_complex", "float16"): "NumPy has no complex32",
    ("histogram", "bfloat16"): "PyTorch rounds an edge at every step of computing it",
    ("native_dropout", "empty"): "PyTorch's empty mask is not boolean",
    ("pixel_unshuffle", "empty"): "PyTorch leaves an empty tensor in its old shape",
    ("sym_is_contiguous", "empty"): "NumPy counts an empty array as contiguous in every order",
}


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


def fits_schema(schema, case):
    types = {argument.name: str(argument.real_type) for argument in schema.arguments}
    required = {argument.name for argument in schema.arguments if not argument.has_default_value()}
    given = named(schema, case)
    return (
        len(given) == len(case.args) + len(case.kwargs)
        and required <= given.keys() <= types.keys()
        and all(fits(value, types[name]) for name, value in given.items())
    )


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
            for device in devices_for(overload, DEVICES):
                if needs_a_card(overload, case, device):
                    continue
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
        if device in devices_for(overload, DEVICES) and not needs_a_card(overload, case, device):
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
