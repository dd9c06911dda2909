"""Launch-bound stretches, replayed as CUDA graphs."""

from anabranch.engine.ir import Graph


def replay_stretches(graph: Graph) -> None:
    raise NotImplementedError
