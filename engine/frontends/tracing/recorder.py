"""Recording one call: running it on the examples, and adding its node to the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anabranch.devices import device_of, to_host
from anabranch.devices.structure import find_arrays, map_leaves
from anabranch.engine.frontends.tracing.tracers import (
    Traced,
    TracedArray,
    TracedNumber,
    TracedObject,
    refusal,
)
from anabranch.engine.ir import Graph, Node, Task, Value, nodes
from anabranch.engine.ir.operators import REGISTRY, Op
from anabranch.engine.ir.recording import recording, users_line
from anabranch.engine.ir.types import (
    ANY,
    DictType,
    Example,
    LiteralType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
)
from anabranch.engine.ops.direct_call import call_directly
from anabranch.engine.ops.numpy_ops import GET_ITEM
from anabranch.engine.ops.prim import GUARD

_NUMBERS = (bool, int, float, complex)


class Recorder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._captured: dict[int, tuple[Any, Any]] = {}  # By id: the array and its snapshot.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _recording_by(self):
            yield

    def stand_in(self, value: Value, example: Any) -> Any:
        """What the traced function sees of `value`. Containers are taken apart."""
        type_ = value.type
        if isinstance(type_, LiteralType):
            return example
        if isinstance(type_, TensorType):
            return TracedArray(self, value, example)
        if isinstance(type_, ScalarType) and type_.kind is not str:
            return TracedNumber(self, value, example)
        if isinstance(type_, DictType):
            return {key: self._part(value, key, item, example) for key, item in type_.items}
        if isinstance(type_, SequenceType):
            parts = [self._part(value, key, item, example) for key, item in enumerate(type_.items)]
            return getattr(type_.kind, "_make", type_.kind)(parts)
        return TracedObject(self, value, example)

    def _part(self, container: Value, key: Any, type_: Type, example: Any) -> Any:
        node = self._insert(nodes.GET_ITEM, {"container": container, "key": key}, [type_])
        return self.stand_in(node.output, example[key])

    def _insert(self, target: str | Task, arguments: dict[str, Any], types: list[Type]) -> Node:
        node = self.graph.insert(target, arguments, types)
        node.origin = users_line()
        return node

    def lower(self, item: Any) -> Any:
        """`item` as the graph takes it: stand-ins become values, and arrays snapshots."""
        lowered = _map(item, self._lower_leaf)
        _map(lowered, _refuse_hidden_stand_ins)
        return lowered

    def _lower_leaf(self, item: Any) -> Any:
        if isinstance(item, Traced):
            if item._recorder is not self or recording.recorder is not self:
                raise refusal("a traced value is used outside the trace that made it")
            return item._value
        return self._snapshot(item) if isinstance(item, np.ndarray) or device_of(item) else item

    def _snapshot(self, array: Any) -> Any:
        # Compared at each use, since the function may change a plain array between two uses.
        current = to_host(array)
        known = self._captured.get(id(array))
        if known is None or known[1].shape != current.shape or not _same_bytes(known[1], current):
            known = self._captured[id(array)] = (array, np.array(current))
            known[1].flags.writeable = False
        return known[1]

    def call(
        self, target: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Record an operator, and return stand-ins for its result."""
        op = REGISTRY[target]
        arguments = op.name_arguments(args, kwargs or {})
        lowered = self.lower(arguments)
        self._refuse_writes_to_captured(op, arguments)
        example_args, example_kwargs = op.arrange(_map(arguments, self._example_of))
        result = op.kernel_for(np)(*example_args, **example_kwargs)
        if result is None:
            self._insert(target, lowered, [])
            return None
        operands: list[Traced] = find_arrays(arguments, (Traced,))
        dtype_is_known = all(operand._dtype_is_known for operand in operands)
        shape_is_known = not _shape_depends_on_values(op, arguments) and all(
            operand._shape_is_known for operand in operands if isinstance(operand, TracedArray)
        )
        node = self._insert(target, lowered, [_type_for(result, dtype_is_known, shape_is_known)])
        for name in op.writes:  # Such as `out`, which comes back as the very same array.
            if isinstance(written := arguments.get(name), Traced) and written._example is result:
                return written
        stand_in = self.stand_in(node.output, result)
        if isinstance(stand_in, TracedNumber):
            stand_in._dtype_is_known = dtype_is_known or op.structural
        return stand_in

    def _example_of(self, item: Any) -> Any:
        if isinstance(item, Traced):
            return item._example
        return self._snapshot(item) if isinstance(item, np.ndarray) or device_of(item) else item

    def _refuse_writes_to_captured(self, op: Op, arguments: Mapping[str, Any]) -> None:
        for name in op.writes:
            for array in find_arrays(_map(arguments.get(name), _read_only_or_plain), (np.ndarray,)):
                raise refusal(
                    f"this writes to an array of shape {array.shape} that is captured or "
                    "read-only. Pass it as an input, or make it from one, as with np.zeros_like"
                )

    def call_task(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = task.op.name_arguments(args, kwargs)
        lowered = self.lower(arguments)
        self._refuse_writes_to_captured(task.op, arguments)
        views = None
        if task.returns is None:
            examples = _map(arguments, self._example_of)
            with _recording_by(None):
                result, views = call_directly(task, task.device or self.graph._device, examples)
        else:
            result = _map(task.returns, lambda x: np.array(x) if isinstance(x, np.ndarray) else x)
        # A task is free to return another shape or dtype next time.
        node = self._insert(task, lowered, [_type_for(result, False, False)])
        node._views = views
        stand_in = self.stand_in(node.output, result)
        for number in find_arrays(stand_in, (TracedNumber,)):
            number._dtype_is_known = False
        return stand_in

    def guard(self, traced: Traced, what: str) -> Any:
        """Let Python have the example's value, and make any run with another one fail."""
        message = f"{what} was fixed when the function was traced, at {users_line()}"
        arguments = {"value": self.lower(traced), "expected": traced._example, "message": message}
        self._insert(GUARD, arguments, [])
        return traced._example


@contextlib.contextmanager
def _recording_by(recorder: Recorder | None) -> Iterator[None]:
    outer, recording.recorder = recording.recorder, recorder
    try:
        yield
    finally:
        recording.recorder = outer


def _map(item: Any, change: Any) -> Any:
    """`map_leaves`, which also looks into slices."""

    def leaf(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(*map(change, (part.start, part.stop, part.step)))
        return change(part)

    return map_leaves(item, leaf, in_dataclasses=False)


def _refuse_hidden_stand_ins(item: Any) -> Any:
    if not isinstance(item, Value) and find_arrays(item, (Traced,)):
        raise refusal(f"a {type(item).__name__} holds traced values: use a list, tuple or dict")
    return item


def _read_only_or_plain(item: Any) -> Any:
    if isinstance(item, TracedArray):
        return None if item._example.flags.writeable else np.asarray(item._example)
    return None if isinstance(item, Traced) else item


def _same_bytes(one: Any, other: Any) -> bool:
    return bool(one.dtype == other.dtype and one.tobytes() == other.tobytes())


def _shape_depends_on_values(op: Op, arguments: Mapping[str, Any]) -> bool:
    if op.elementwise:
        return False
    if op.name == "numpy.where":
        return len(arguments) == 1
    operands = find_arrays(arguments, (Traced,))
    has_mask = op.name == GET_ITEM and any(
        index._example.dtype == bool for index in find_arrays(arguments["1"], (TracedArray,))
    )
    # A number, or a 0-d integer, may be a size, an axis or the bound of a slice.
    has_size = any(
        not isinstance(x, TracedArray) or (not x._example.ndim and x._example.dtype.kind in "iu")
        for x in operands
    )
    return op.data_dependent or has_mask or has_size or not _is_given_first(op, arguments)


def _is_given_first(op: Op, arguments: Mapping[str, Any]) -> bool:
    """False where an array in a later place can hold sizes, as in np.tile(x, counts)."""
    later = [item for name, item in arguments.items() if name != "0"]
    has_integers = any(x._example.dtype.kind in "iu" for x in find_arrays(later, (TracedArray,)))
    return op.name == GET_ITEM or not has_integers


def _type_for(example: Any, dtype_is_known: bool, shape_is_known: bool) -> Type:
    if isinstance(example, np.ndarray | np.generic):
        return TensorType(
            example.dtype if dtype_is_known else None,
            example.shape if shape_is_known and dtype_is_known else None,
            Example(example.shape, example.itemsize),
        )
    if type(example) in _NUMBERS:
        return ScalarType(type(example))
    if type(example) is dict:
        return DictType(
            tuple((k, _type_for(x, dtype_is_known, shape_is_known)) for k, x in example.items())
        )
    if type(example) in (list, tuple) or (isinstance(example, tuple) and hasattr(example, "_make")):
        items = tuple(_type_for(item, dtype_is_known, shape_is_known) for item in example)
        return SequenceType(type(example), items)
    return ANY
