"""Rewrites for speed, made once the devices are known. None changes what a graph computes."""

from __future__ import annotations

from anabranch.engine.compiler.optimise.attention import (
    block_attention,
    fuse_rotary,
    spell_cache_writes,
)
from anabranch.engine.compiler.optimise.convolutions import fold_batch_norms, put_channels_last
from anabranch.engine.compiler.optimise.decomposed import (
    drop_copies,
    group_heads,
    join_attention,
    spell_as_pools,
)
from anabranch.engine.compiler.optimise.editing import Editor, is_large
from anabranch.engine.compiler.optimise.fusion import fuse_loops, fuse_norms, fuse_rows
from anabranch.engine.compiler.optimise.layers import look_up_stored_rows
from anabranch.engine.compiler.optimise.no_ops import drop_no_ops, forward_copies, unflatten_layers
from anabranch.engine.compiler.optimise.products import (
    merge_siblings,
    own_weights,
    spell_as_linear,
    spell_in_floats,
    split_biases,
)
from anabranch.engine.compiler.optimise.spelling import merge_reads, spell_for_loops
from anabranch.engine.compiler.optimise.writes import drop_private_writes
from anabranch.engine.ir import Graph
from anabranch.engine.passes import drop_dead_nodes

_SPELLINGS = (
    drop_no_ops,
    forward_copies,
    unflatten_layers,
    drop_private_writes,
    spell_for_loops,
    merge_reads,
)
_DECOMPOSED = (join_attention, group_heads, spell_as_pools, drop_copies)
_REWRITES = (
    fold_batch_norms,
    look_up_stored_rows,
    spell_as_linear,
    spell_in_floats,
    merge_siblings,
    split_biases,
)
_HOST_KERNELS = (put_channels_last, own_weights, block_attention, fuse_rotary)


def optimise(graph: Graph, use_numba: bool) -> None:
    """Rewrite a placed graph in place."""
    if not any(map(is_large, graph.block.walk())):
        return
    editor = Editor(graph, use_numba)
    for step in _SPELLINGS:
        step(editor)
        if editor.has_changed:  # So have the aliases.
            editor = Editor(graph, use_numba)
    for rewrite in (*_DECOMPOSED, *_REWRITES, *_HOST_KERNELS):
        editor.has_changed, editor.casts = False, {}
        rewrite(editor)
        if editor.has_changed:
            drop_dead_nodes(graph)  # A reader that is left over would keep a value from fusing.
    fuse_loops(editor)
    fuse_norms(editor)
    fuse_rows(editor)
    spell_cache_writes(editor)
