"""Views, which can be taken wherever their array lies, since they read no data."""

from __future__ import annotations

from typing import Any

from anabranch.devices import CPU, device_of, to_device
from anabranch.devices.stream import entered_device
from anabranch.engine.errors import GraphError
from anabranch.engine.ir.operators import REGISTRY, define
from anabranch.engine.ops.numpy_ops import GET_ITEM

VIEW = "prim.View"


def _targets(numpy: str, aten: str) -> frozenset[str]:
    return frozenset(
        [f"numpy.{name}" for name in numpy.split()]
        + [f"torch.ops.aten.{name}" for name in aten.split()]
    )


# These copy an array that is not contiguous.
RESHAPES = _targets(
    "ndarray.reshape ravel reshape",
    "_unsafe_view.default flatten.using_ints reshape.default unflatten.int view.default",
)
VIEWS = {GET_ITEM, *RESHAPES} | _targets(
    """diagonal expand_dims flip fliplr flipud matrix_transpose moveaxis ndarray.transpose rollaxis
    squeeze swapaxes transpose""",
    """diagonal.default mT.default narrow.default numpy_T.default permute.default select.int
    slice.Tensor squeeze.dim squeeze.dims t.default transpose.int unsqueeze.default""",
)


@define(VIEW, structural=True, views=("0",))
def _view(xp: Any, array: Any, /, *args: Any, by: str, **kwargs: Any) -> Any:
    """What the operator `by` gives, on the array's own device."""
    if by not in VIEWS:
        raise GraphError(f"{VIEW} takes an operator that gives a view, not {by!r}")
    if by == GET_ITEM:
        return array[args[0]]  # On a device, the operator itself would copy a single element.
    if by in RESHAPES and device_of(array) and not array.flags.c_contiguous:
        array = to_device(array, entered_device())  # Only there may a kernel run.
    return REGISTRY[by].kernel_for((device_of(array) or CPU).xp)(array, *args, **kwargs)
