"""Finding, before anything runs, every operator that a graph cannot use."""

from __future__ import annotations

from collections import Counter, defaultdict

from anabranch.engine.errors import GraphError
from anabranch.engine.ir import Graph, Node, nodes
from anabranch.engine.ir.operators import REGISTRY

_PLACES_SHOWN = 3
_DECOMPOSABLE = ("torch.ops.aten.", "torch._functorch.")


def require_runnable(graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"expected a Graph, got {type(graph).__name__}: make one with trace() or load()"
        )
    unknown: dict[str, list[Node]] = defaultdict(list)
    for node in graph.block.walk():
        if not node.task and node.target not in REGISTRY:
            unknown[node.target].append(node)
        elif "0" in node.operand_names or "0" in node.attributes:
            _name_by_position(node)
    graph.verify()
    if missing := unknown.get(nodes.MISSING):
        reasons = "".join(f"\n  {node.attributes.get('reason')}" for node in missing)
        raise GraphError(f"these nodes cannot run:{reasons}")
    if unknown:
        listing = "".join(f"\n  {target}{_places(users)}" for target, users in unknown.items())
        is_pytorchs = any(target.startswith(_DECOMPOSABLE) for target in unknown)
        hint = "Calling run_decompositions() before saving may remove PyTorch's own.\n"
        raise GraphError(
            f"these operators are not supported:{listing}\n{hint if is_pytorchs else ''}"
            "Add each with ab.register_op. Its kernel takes the device's array namespace, then "
            f"the arguments by name:\n{_outline(*next(iter(unknown.items())))}"
        )


def _name_by_position(node: Node) -> None:
    """A node that was added before its operator was registered has numbers for names."""
    if parameters := node.op.parameters:
        # A name that is passed as well stays a number, which verifying then refuses.
        names = {str(n): name for n, name in enumerate(parameters) if name not in node.arguments}
        node.operand_names = [names.get(name, name) for name in node.operand_names]
        node.attributes = {names.get(name, name): item for name, item in node.attributes.items()}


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
