"""Analyses and rewrites. Each pass is a plain function that changes a graph in place."""

from anabranch.engine.passes.inlining import inline_calls
from anabranch.engine.passes.placement import place
from anabranch.engine.passes.simplify import (
    drop_dead_nodes,
    drop_identities,
    fold_constants,
    merge_duplicates,
)

OPTIMISATIONS = (inline_calls, drop_identities, fold_constants, merge_duplicates, drop_dead_nodes)

__all__ = [
    "OPTIMISATIONS",
    "drop_dead_nodes",
    "drop_identities",
    "fold_constants",
    "inline_calls",
    "merge_duplicates",
    "place",
]
