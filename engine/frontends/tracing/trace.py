"""The entry points of tracing."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from anabranch.devices import Device, DeviceLike, device_of, to_host
from anabranch.engine.frontends.tracing.recorder import Recorder
from anabranch.engine.ir import Graph
from anabranch.engine.ir.errors import GraphError
from anabranch.engine.ir.recording import recording
from anabranch.engine.ir.sizes import Symbol
from anabranch.engine.ir.types import (
    DictType,
    Example,
    LiteralType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
)


def trace(
    fn: Callable[..., Any],
    /,
    *examples: Any,
    dynamic: Mapping[str, Iterable[int] | int] | None = None,
    **named_examples: Any,
) -> Graph:
    """Record what `fn` does to arrays like `examples`, as a graph.

    Inputs are named after `fn`'s parameters. They may be arrays, numbers, and lists, tuples and
    dicts of these. Flags, strings and None are fixed at the example's value. `dynamic` maps an
    input's name to the axes whose size may vary; the other sizes are fixed.

    The examples, and the arrays that `fn` captures, are copied and never written. Each task is
    called once, to learn what it returns.
    """
    given = dict(zip(_parameter_names(fn, len(examples)), examples, strict=True)) | named_examples
    varying = {
        name: [axes] if isinstance(axes, int) else list(axes)
        for name, axes in (dynamic or {}).items()
    }
    if unknown := varying.keys() - given.keys():
        raise GraphError(f"dynamic names {unknown.pop()!r}, but the inputs are {list(given)}")
    graph = Graph()
    recorder = Recorder(graph)
    copies = {name: _copy(example) for name, example in given.items()}
    inputs = [
        graph.input(name, _input_type(example, name, varying.get(name, [])))
        for name, example in copies.items()
    ]
    stand_ins = {value.name: recorder.stand_in(value, copies[value.name]) for value in inputs}
    args = [stand_ins.pop(value.name) for value in inputs[: len(examples)]]
    with recorder.active():
        result = fn(*args, **stand_ins)
        graph.output(recorder.lower(result))
    return graph


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # Some built-ins have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "arg")
    return names + [f"{rest}_{index}" for index in range(count - len(names))]


def _copy(example: Any) -> Any:
    if isinstance(example, np.ndarray):
        return np.array(example)
    if device_of(example):
        return to_host(example)
    if isinstance(example, dict):
        return {key: _copy(item) for key, item in example.items()}
    if isinstance(example, list | tuple):
        return getattr(example, "_make", type(example))(map(_copy, example))
    return np.from_dlpack(example).copy() if hasattr(example, "__dlpack__") else example


def _input_type(example: Any, path: str, axes: list[int]) -> Type:
    if isinstance(example, np.ndarray | np.generic):
        shape: list[Any] = list(example.shape)
        for axis in axes:
            if not -example.ndim <= axis < example.ndim:
                raise GraphError(f"dynamic gives {path} the axis {axis}, but it has {example.ndim}")
            shape[axis] = Symbol(f"{path}.shape[{axis % example.ndim}]", 0)
        return TensorType(example.dtype, tuple(shape), Example(example.shape, example.itemsize))
    if isinstance(example, dict):
        return DictType(
            tuple((key, _input_type(x, f"{path}[{key!r}]", axes)) for key, x in example.items())
        )
    if isinstance(example, list | tuple):
        items = (_input_type(x, f"{path}[{index}]", axes) for index, x in enumerate(example))
        return SequenceType(type(example), tuple(items))
    if type(example) in (int, float, complex):
        return ScalarType(type(example))
    return LiteralType(example)


@contextlib.contextmanager
def on_device(device: DeviceLike) -> Iterator[None]:
    """Place what is traced inside the block on `device`. Outside a trace it does nothing."""
    target, recorder = Device(device), recording.recorder
    with recorder.graph.on_device(target) if recorder else contextlib.nullcontext():
        yield
