"""The oracle's cases of ATen operators, moved to the edges. This module needs only NumPy."""

import numpy as np

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY
from tests.numpy_edges import edges
from tests.oracle.aten_cases import CASES, F32, INF, NAN, Case, family_of, variants

PREFIX = "torch.ops.aten."
OVERLOADS = sorted(name.removeprefix(PREFIX) for name in REGISTRY if name.startswith(PREFIX))
ELEMENTWISE = {family_of(name) for name in OVERLOADS if REGISTRY[PREFIX + name].elementwise}
ELEMENTWISE |= {"abs", "absolute", "angle", "float_power", "nan_to_num", "square", "where"}
# These make an array as long as their largest value, or as the sum.
SIZED_BY_VALUE = ("bincount", "one_hot", "repeat_interleave", "tensor_split.tensor")
# Whether a sum with infinities is NaN depends on its order.
SUMMED_IN_ANY_ORDER = ("fft", "stft", "_trilinear")
# These need values that are sorted, symmetric or in a range, or that an integer can hold.
FINITE_ONLY = ("fft_irfft", "bucketize", "searchsorted", "fractional_max_pool", "to.", "type_as")
FINITE_ONLY += ("fft_hfft", "histogram.bins", "histogramdd.Tensor", "_histogramdd_from_bin_t")
FINITE_ONLY += ("_lu_with_info", "linalg_lu.", "linalg_lu_factor")  # Any row may be a NaN's pivot.
# Given an integer dtype or target, these convert their floats to it.
CONVERTING = ("_to_copy", "binary_cross_entropy_with_logits")


def arrays_of(case):
    arrays = []
    Case(*case).map(arrays.append)
    return arrays


def fits(overload, case):
    """Without PyTorch's schema, a case fits if the simulator, which is strict, takes it."""
    op = REGISTRY[PREFIX + overload]
    device = ab.Device("cpu" if op.on_host else "sim:0")
    given = case.map(lambda array: ab.to_device(array.copy(), device))
    options = {"rng": device.xp.random.default_rng(0)} if op.random else {}
    try:
        op.kernel_for(device.xp)(*op.arrange(op.name_arguments(*given))[0], **options)
    except Exception:
        return False
    return True


def originals(overload):
    return (case for case in CASES.get(family_of(overload), ()) if fits(overload, case))


def packed(case, dtype):
    """Its first three arrays, or those of its dtype, hold every combination of the edges."""
    grids = np.meshgrid(*[edges(dtype)] * 3)
    order, kind = iter(range(9)), arrays_of(case)[-1].dtype
    return case.map(
        lambda x: grids[next(order) % 3].ravel().astype(dtype if x.dtype == kind else x.dtype)
    )


def planted(case, kinds, value):
    def plant(array):
        array = array.copy()
        if array.dtype.kind in kinds and array.size:
            array.reshape(-1)[1 % array.size :: 11] = value(array.dtype)
        return array

    return case.map(plant)


def at_the_edges(overload, original, dtype):
    if family_of(overload) in ELEMENTWISE and arrays_of(original):
        if overload.startswith("softplus") and dtype.kind in "iu":  # PyTorch's takes none.
            return
        yield (case := packed(original, dtype))
        yield case.map(lambda x: x[:0])
        for number in (NAN, -INF, -0.0, -1, 2**63 - 1):
            if float in map(type, case.args):
                yield Case(tuple(number if type(x) is float else x for x in case.args), case.kwargs)
        return
    # Integers are not for every operator, and PyTorch is not here to say for which.
    case = original.map(lambda x: x.astype(dtype) if x.dtype == F32 and dtype.kind in "fV" else x)
    yield dict(variants(case))["empty"]
    if "fft" not in overload:  # Of no points, NumPy's inverse transform is not initialised.
        yield case.map(lambda x: x[..., :0] if x.ndim else x)
    kinds = {array.dtype.kind for array in arrays_of(case)}
    values = [NAN] if any(word in overload for word in SUMMED_IN_ANY_ORDER) else [NAN, INF, -INF]
    asked = {x.kind for x in (*case.args, *case.kwargs.values()) if isinstance(x, np.dtype)}
    converts = overload.startswith(CONVERTING) and (kinds | asked) & set("iu")
    if overload.startswith(FINITE_ONLY) or converts:
        values = []
    for value in [*values, -0.0] if kinds & set("fV") else ():
        yield planted(case, "fV", lambda dtype, value=value: value)
    if kinds & set("iu"):
        yield planted(case, "iu", lambda dtype: np.iinfo(dtype).min)
        if not overload.startswith(SIZED_BY_VALUE):
            yield planted(case, "iu", lambda dtype: np.iinfo(dtype).max)
