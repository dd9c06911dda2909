"""The axes of a norm or a softmax, for a kernel of its own where it cannot join a fused loop."""

from __future__ import annotations

from anabranch.engine.compiler.optimise.editing import arguments_of
from anabranch.engine.ir import Node
from anabranch.engine.ir.matching import atens, tensor_of
from anabranch.engine.kernels.formulas import Axes

NORMS = atens(
    "softmax.int _softmax _safe_softmax log_softmax.int _log_softmax layer_norm native_layer_norm "
    "rms_norm group_norm native_group_norm instance_norm batch_norm native_batch_norm "
    "_native_batch_norm_legit_no_training _native_batch_norm_legit.no_stats"
)


def axes_of(node: Node) -> Axes | None:
    """None if they are known only in a run, or if the node's own kernel has an error to raise."""
    given = arguments_of(node)
    if node.operands[0] is not next(iter(given.values())):
        return None
    x, *others = filter(None, map(tensor_of, node.operands))
    rank = len(x.shape)
    if "dim" in given:
        dim = given["dim"]
        return Axes((dim % rank,)) if type(dim) is int and -rank <= dim < rank else None
    if "normalized_shape" in given:
        shape = given["normalized_shape"]
        fits = isinstance(shape, list) and shape and shape == list(x.shape[-len(shape) :])
        return Axes(tuple(range(rank - len(shape), rank))) if fits else None
    if rank < 2 or any(len(vector.shape) != 1 for vector in others):
        return None
    if "num_groups" in given or "group" in given:
        groups = given["num_groups" if "num_groups" in given else "group"]
        fits = type(groups) is int and groups > 0
        return Axes(tuple(range(2, rank + 1)), True, groups) if fits else None
    is_from_input = given.get("use_input_stats", given.get("training", False))
    if type(is_from_input) is not bool:
        return None
    row = (0,) * ("training" in given) + tuple(range(2, rank))
    return Axes(row if is_from_input else (), True)
