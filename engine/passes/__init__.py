"""Analyses and rewrites. Each pass is a plain function that changes a graph in place."""

from anabranch.engine.passes.placement import place
from anabranch.engine.passes.simplify import (
    drop_dead_nodes,
    drop_identities,
    fold_constants,
    merge_duplicates,
)

__all__ = ["drop_dead_nodes", "drop_identities", "fold_constants", "merge_duplicates", "place"]
