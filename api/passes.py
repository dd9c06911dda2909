"""The compiler's passes. Each is a plain function that changes a graph in place and returns it.

`Engine.compile` applies `OPTIMISATIONS` in order to a copy of the graph, and then `place`.
"""

from anabranch.engine.passes import (
    OPTIMISATIONS,
    drop_dead_nodes,
    drop_identities,
    fold_constants,
    inline_calls,
    merge_duplicates,
    place,
)
from anabranch.engine.passes.aliases import has_effects

__all__ = [
    "OPTIMISATIONS",
    "drop_dead_nodes",
    "drop_identities",
    "fold_constants",
    "has_effects",
    "inline_calls",
    "merge_duplicates",
    "place",
]
