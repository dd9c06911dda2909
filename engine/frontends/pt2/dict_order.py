"""Guarding the order of the dicts among a model's inputs.

An archive has unrolled any loop over a dict, and does not say that there was one. Its only hint is
the source line of each operator. So the order is free only where those lines name the keys.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from anabranch.engine.ir import Graph, Value, nodes
from anabranch.engine.ir.types import ANY
from anabranch.engine.ops.prim import GUARD, PROPERTY

_LOOK_UP = re.compile(r"""(?:\[|\.get\()(?:"([^"\n]*)"|'([^'\n]*)'|(\d+)\])""")
_ITERATION = re.compile(r"\.(?:items|keys|values)\(")


def guard_dict_order(
    graph: Graph, dicts: Mapping[Value, tuple[Any, ...]], source: Iterable[Mapping[str, Any]]
) -> None:
    """`dicts` has the keys of each, and `source` the archive's nodes."""
    if not dicts:
        return
    lines = "\n".join({node.get("metadata", {}).get("stack_trace", "") for node in source})
    named = set() if _ITERATION.search(lines) else set(map("".join, _LOOK_UP.findall(lines)))
    for whole, keys in dicts.items():
        parts = [user for user in whole.users if user.target == nodes.GET_ITEM]
        if all(str(part.attributes["key"]) in named for part in parts if part.output.users):
            continue
        with graph.inserting_before(parts[0]):
            found = graph.insert(PROPERTY, {"array": whole, "name": "keys"}, [ANY]).output
            message = "the model may loop over a dict, so pass its keys in the exported order"
            graph.insert(GUARD, {"value": found, "expected": keys, "message": message}, [])
