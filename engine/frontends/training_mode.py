"""What a model that was exported without `eval()` needs, and the warning that it gets."""

from __future__ import annotations

import warnings

from anabranch.engine.ir import Graph, Node, Value
from anabranch.engine.ir.verify import where
from anabranch.engine.ops.aten.training import IN_TRAINING, WITH_DROPOUT

_ATEN = "torch.ops.aten."


def adopt_training_mode(graph: Graph, name: object) -> None:
    found = [node for node in graph.block.walk() if _is_training(node)]
    if found:
        warnings.warn(
            f"{name} was exported in training mode, as {where(found[0])} shows, so its answers may "
            "be random or depend on the batch. Call model.eval() before the export, unless that is "
            "meant",
            stacklevel=3,  # The line that calls `load`.
        )
    for node in found:
        if node.target in IN_TRAINING:
            node.target = IN_TRAINING[node.target].name


def _is_training(node: Node) -> bool:
    """Whether `eval()` would have given another node."""
    if not node.target.startswith(_ATEN):
        return False
    name, given = node.target.split(".")[3], node.arguments
    if name == "scaled_dot_product_attention":
        return bool(given.get("dropout_p"))
    if node.target in WITH_DROPOUT:
        return bool(given["train"] and given["dropout"] and given["num_layers"] > 1)
    if "dropout" in name:
        return given.get("train") is not False and given.get("p") != 0
    if "norm" in name:  # Without running statistics it uses the batch's in either mode.
        is_training = given.get("training", given.get("use_input_stats"))
        return is_training is True and given.get("running_mean") is not None
    if name == "bernoulli":  # Decomposed, most kinds of dropout draw their mask into a new tensor.
        mask = given.get("self")
        return "p" in given and isinstance(mask, Value) and "empty" in mask.producer.target
    return name.startswith("rrelu") and given.get("training") is True
