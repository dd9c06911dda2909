"""Finding, before anything runs, every operator that a graph cannot use."""

from __future__ import annotations

from collections import Counter, defaultdict

from anabranch.engine.ir import Graph, Node
from anabranch.engine.ir.errors import GraphError
from anabranch.engine.ir.operators import REGISTRY

_PLACES_SHOWN = 3


def require_runnable(graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"expected a Graph, got {type(graph).__name__}: make one with trace() or load()"
        )
    graph.verify()
    unknown: dict[str, list[Node]] = defaultdict(list)
    for node in graph.block.walk():
        if not node.task and node.target not in REGISTRY:
            unknown[node.target].append(node)
    if unknown:
        listing = "".join(f"\n  {target}{_places(users)}" for target, users in unknown.items())
        raise GraphError(
            f"these operators are not supported:{listing}\n"
            "Add each with ab.register_op. Its kernel takes the device's array namespace, then "
            f"the arguments by name:\n{_outline(*next(iter(unknown.items())))}"
        )


def _outline(target: str, users: list[Node]) -> str:
    """The start of a kernel for `target`, with the arguments that its nodes pass."""
    passed = Counter(name for node in users for name in node.arguments)
    required = [f"arg{n}" if n.isdecimal() else n for n in passed if passed[n] == len(users)]
    optional = [f"{name}=..." for name in passed if passed[name] < len(users)]
    # One that gives nothing would be dropped as dead, unless it declares what it is for.
    options = "" if users[0].outputs else ", writes=[...]"
    return (
        f'  @ab.register_op("{target}"{options})\n'
        f"  def kernel({', '.join(['xp', *required, *optional])}): ..."
    )


def _places(users: list[Node]) -> str:
    places = list(dict.fromkeys(filter(None, (node.scope or node.origin for node in users))))
    more = f" and {len(places) - _PLACES_SHOWN} more" if len(places) > _PLACES_SHOWN else ""
    return f", in {', '.join(map(str, places[:_PLACES_SHOWN]))}{more}" if places else ""
