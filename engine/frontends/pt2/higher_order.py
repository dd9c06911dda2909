"""PyTorch's higher-order operators, rewritten as the graph's own control flow.

Each lowering takes the scope, the node's arguments and its result types, and returns its results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from anabranch.engine.frontends.pt2.schema import ATEN, expect
from anabranch.engine.ir import Block, Value, nodes
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.types import ANY, ListType, ScalarType, TensorType, Type
from anabranch.engine.ops.prim import APPEND, COPY, SIZE

if TYPE_CHECKING:
    from anabranch.engine.frontends.pt2.scope import Scope, Subgraph

Arguments = dict[str, Any]


def _finish(block: Block, results: Iterable[Any]) -> None:
    for result in results:
        block.add_output(block.graph.value_of(result))


def _branch(
    scope: Scope, condition: Any, types: list[Type], *sides: Callable[[], Any]
) -> list[Value]:
    node = scope.insert(nodes.IF, {"condition": condition}, types)
    for side in sides:
        with scope.graph.inserting_before(block := node.add_block()):
            _finish(block, side())
    return node.outputs


def _repeat(
    scope: Scope, trips: Any, initial: list[Any], types: list[Type], trip: Callable[..., list[Any]]
) -> list[Value]:
    """`trip(number, *carried)` gives whether to go on, then the next carried values."""
    node = scope.insert(nodes.LOOP, nodes.by_position([trips, True, *initial]), types)
    with scope.graph.inserting_before(block := node.add_block()):
        _finish(block, trip(*map(block.add_input, [ScalarType(int), *types])))
    return node.outputs


def _cond(scope: Scope, arguments: Arguments, types: list[Type]) -> list[Any]:
    condition, if_true, if_false, operands = arguments.values()
    return _branch(
        scope,
        condition,
        types,
        lambda: scope.inline(if_true, operands),
        lambda: scope.inline(if_false, operands),
    )


def _while_loop(scope: Scope, arguments: Arguments, types: list[Type]) -> list[Any]:
    test, body, initial, extra = arguments.values()

    # The test is read once. A second copy before the loop would double at each level of nesting.
    def trip(number: Value, *carried: Value) -> list[Any]:
        operands = [*carried, *extra]
        (holds,) = scope.inline(test, operands)
        following = _branch(
            scope, holds, types, lambda: scope.inline(body, operands), lambda: carried
        )
        return [holds, *following]

    return _repeat(scope, nodes.NO_TRIP_LIMIT, initial, types, trip)


def _over_rows(
    scope: Scope,
    body: Subgraph,
    initial: list[Any],
    sequences: list[Value],
    extra: list[Any],
    types: list[Type],
) -> list[Any]:
    """Run `body` on each row. Its first results are carried on, and the others are stacked."""
    count = len(initial)
    collected = [scope.insert(nodes.LIST_PACK, {}, [ListType()]).output for _ in types[count:]]
    length = scope.insert(SIZE, {"array": sequences[0], "axis": 0}, [ScalarType(int)]).output

    def row_of(sequence: Value, number: Value) -> Value:
        whole = expect(sequence.type, TensorType)
        row = TensorType(whole.dtype, whole.shape and whole.shape[1:])
        arguments = {"self": sequence, "dim": 0, "index": number}
        return scope.insert(f"{ATEN}select.int", arguments, [row]).output

    def trip(number: Value, *carried: Value) -> list[Any]:
        rows = [row_of(sequence, number) for sequence in sequences]
        results = scope.inline(body, [*carried, *rows, *extra])
        for container, item in zip(collected, results[count:], strict=True):
            scope.insert(APPEND, {"container": container, "item": item}, [])
        return [True, *results[:count]]

    final = _repeat(scope, length, initial, types[:count], trip)
    stacked = [
        scope.insert(f"{ATEN}stack.default", {"tensors": rows}, [type_]).output
        for rows, type_ in zip(collected, types[count:], strict=True)
    ]
    return [*final, *stacked]


def _scan(scope: Scope, arguments: Arguments, types: list[Type]) -> list[Any]:
    body, initial, sequences, extra = arguments.values()
    return _over_rows(scope, body, initial, sequences, extra, types)


def _map(scope: Scope, arguments: Arguments, types: list[Type]) -> list[Any]:
    body, sequences, extra = arguments.values()
    return _over_rows(scope, body, [], sequences, extra, types)


def _grad_mode(scope: Scope, arguments: Arguments, types: list[Type]) -> list[Any]:
    _, body, *operands = arguments.values()
    return _or_none(scope.inline(body, operands), types)


def _autocast(scope: Scope, arguments: Arguments, types: list[Type]) -> list[Any]:
    _, _, enabled, _, body, *operands = arguments.values()
    # Turning it off for one kind of device may leave it on for another. Where it is really off,
    # the recorded dtypes call for no conversion.
    return _or_none(scope.inline(body, operands, autocasts=expect(enabled, bool) or None), types)


def _or_none(results: list[Any], types: list[Type]) -> list[Any]:
    """A region that only writes may be recorded as giving None."""
    return results or [None] * len(types)


def _functionalized(scope: Scope, arguments: Arguments, types: list[Type]) -> list[Any]:
    """A custom operator that writes is given copies, and these come after its own results."""
    target = expect(arguments.pop("0"), str)
    copies = [
        scope.insert(COPY, {"value": base}, [base.type]).output
        for base in arguments.pop("_all_bases")
    ]

    def written(prefix: str) -> Any:
        if f"{prefix}_length" in arguments:
            length = arguments.pop(f"{prefix}_length")
            return None if length is None else [written(f"{prefix}_{i}") for i in range(length)]
        if (index := arguments.pop(f"{prefix}_base_index")) is None:
            return None
        arguments.pop(f"{prefix}_alias", None)
        for op, infix, names in [
            ("as_strided.default", "", ("size", "stride", "storage_offset")),
            ("slice.Tensor", "slice_", ("dim", "start", "end")),
        ]:
            if f"{prefix}_{infix}{names[0]}" in arguments:
                view = {name: arguments.pop(f"{prefix}_{infix}{name}") for name in names}
                return scope.insert(ATEN + op, {"self": copies[index], **view}).output
        return copies[index]

    for name in list(arguments):
        for ending in ("_length", "_base_index"):
            if name in arguments and name.startswith("_") and name.endswith(ending):
                arguments[name[1:].removesuffix(ending)] = written(name.removesuffix(ending))
    return [*_call(scope, target, arguments, types[: len(types) - len(copies)]), *copies]


def _with_effects(scope: Scope, arguments: Arguments, types: list[Type]) -> list[Any]:
    """Its token keeps effects in order. Here their operators' declarations do that."""
    _, target, *args = (item for name, item in arguments.items() if name.isdecimal())
    named = {name: item for name, item in arguments.items() if not name.isdecimal()}
    op = REGISTRY.get(expect(target, str))
    named = op.name_arguments(args, named) if op else nodes.by_position(args) | named
    return [None, *_call(scope, target, named, types[1:])]


def _call(scope: Scope, target: str, arguments: Arguments, types: list[Type]) -> list[Any]:
    gives_nothing = types == [ANY]
    return _or_none(scope.insert(target, arguments, [] if gives_nothing else types).outputs, types)


LOWERINGS: dict[str, Callable[[Scope, Arguments, list[Type]], list[Any]]] = {
    f"torch.ops.higher_order.{name}": lowering
    for name, lowering in {
        "auto_functionalized_v2": _functionalized,
        "cond": _cond,
        "map_impl": _map,
        "scan": _scan,
        "while_loop": _while_loop,
        "with_effects": _with_effects,
        "wrap_with_autocast": _autocast,
        "wrap_with_set_grad_enabled": _grad_mode,
    }.items()
}
