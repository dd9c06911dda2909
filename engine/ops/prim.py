"""The graph's own operators: literals, containers, sizes, guards, transfers and control flow."""

from __future__ import annotations

import builtins
from typing import Any, NoReturn

from anabranch.devices.structure import map_leaves
from anabranch.engine.errors import GraphError, InputError, StateError
from anabranch.engine.ir import nodes
from anabranch.engine.ir.operators import EVERY_ARGUMENT, REQUIRED, Op, declare, define
from anabranch.futures import Lazy

GUARD = "prim.Guard"
SIZE = "prim.Size"
PROPERTY = "prim.Property"
COPY = "prim.Copy"
COPY_INTO = "prim.CopyInto"
READY = "prim.Ready"
RAISE = "prim.Raise"
OBJECT_PACK = "prim.ObjectPack"
APPEND = "prim.Append"
SET_ITEM = "prim.SetItem"
GET_ATTR = "prim.GetAttr"
SET_ATTR = "prim.SetAttr"
LEN = "prim.Len"
IS = "prim.Is"
USES_WIDTH = "prim.UsesWidth"
COUNT_RUN = "prim.CountRun"


def _no_kernel(xp: Any) -> NoReturn:
    raise GraphError("this operator has no kernel: the interpreter and the scheduler carry it out")


declare(Op(nodes.CONSTANT, _no_kernel, {"name": REQUIRED}, structural=True))
declare(Op(nodes.IF, _no_kernel, {"condition": REQUIRED}, on_host=True))
# Arguments: the greatest number of trips, whether to start, and the carried values. The block
# takes the trip number and the carried values, and gives whether to go on and their next values.
declare(Op(nodes.LOOP, _no_kernel, on_host=True))
# Its block has a parameter for each argument, and a result for each output.
declare(Op(nodes.CALL, _no_kernel, on_host=True))
# Their block has no parameters and one result. A fork starts it; a lazy leaves that to a wait.
declare(Op(nodes.FORK, _no_kernel, {}, on_host=True))
declare(Op(nodes.LAZY, _no_kernel, {}, on_host=True))
_ONE_VALUE: dict[str, Any] = {"parameters": {"value": REQUIRED}, "views": ("value",)}
declare(Op(nodes.WAIT, _no_kernel, **_ONE_VALUE, structural=True, on_host=True, waits=True))
# Moves the arrays in a value to the node's device. Those already there are passed on.
declare(Op(nodes.TRANSFER, _no_kernel, **_ONE_VALUE))


@define(nodes.LITERAL, structural=True)
def _literal(xp: Any, value: Any) -> Any:
    return value


@define(nodes.LIST_PACK, structural=True, views=EVERY_ARGUMENT)
def _pack_list(xp: Any, *items: Any) -> list[Any]:
    return list(items)


@define(nodes.TUPLE_PACK, structural=True, views=EVERY_ARGUMENT)
def _pack_tuple(xp: Any, *items: Any, kind: Any = None) -> Any:
    return items if kind is None else kind._make(items)


@define(nodes.DICT_PACK, structural=True, views=EVERY_ARGUMENT)
def _pack_dict(xp: Any, *items: Any, keys: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(keys, items, strict=True))


@define(OBJECT_PACK, structural=True, views=EVERY_ARGUMENT)
def _pack_object(xp: Any, *items: Any, kind: type, keys: tuple[str, ...]) -> Any:
    # Its `__post_init__` has been traced, and must not run again.
    packed: Any = object.__new__(kind)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(packed, _field(name), item)  # It may be frozen.
    return packed


@define(nodes.SLICE_PACK, structural=True)
def _pack_slice(xp: Any, *bounds: Any) -> slice:
    return slice(*bounds)


@define(nodes.GET_ITEM, structural=True, views=("container",))
def _get_item(xp: Any, container: Any, key: Any) -> Any:
    return container[key]


@define(nodes.UNPACK, structural=True, views=("input",))
def _unpack(xp: Any, input: Any) -> Any:
    return input  # A node with several outputs unpacks its result.


# A structural operator that writes changes only the container, and stores `item` in it.
@define(APPEND, structural=True, writes=("container",))
def _append(xp: Any, container: Any, item: Any) -> None:
    container.append(item)


@define(SET_ITEM, structural=True, writes=("container",))
def _set_item(xp: Any, container: Any, key: Any, item: Any) -> None:
    if isinstance(container, xp.ndarray):
        raise GraphError(f"{SET_ITEM} is for lists and dicts: use numpy.ndarray.__setitem__")
    container[key] = item


def _field(name: str) -> str:
    # Graph text must not reach the interpreter's internals through a chain of attributes.
    if name.startswith("__"):
        raise GraphError(f"a graph cannot use the special attribute {name!r}")
    return name


@define(GET_ATTR, structural=True, views=("object",))
def _get_attribute(xp: Any, object: Any, name: str) -> Any:
    return getattr(object, _field(name))


@define(SET_ATTR, structural=True, writes=("object",))
def _set_attribute(xp: Any, object: Any, name: str, item: Any) -> None:
    setattr(object, _field(name), item)


@define(LEN, structural=True)
def _length(xp: Any, container: Any) -> int:
    return len(container)


@define(IS, structural=True)
def _is(xp: Any, value: Any, other: Any) -> bool:
    return value is other


@define(READY, structural=True, views=("value",))
def _ready(xp: Any, value: Any) -> Lazy[Any]:
    return Lazy.ready(value)


@define(RAISE, structural=True, check=True)
def _raise(xp: Any, message: Any, kind: str = "RuntimeError") -> NoReturn:
    """`kind` names a built-in exception. Any other becomes a RuntimeError that names it."""
    error = getattr(builtins, kind.removeprefix("builtins."), None)
    if isinstance(error, type) and issubclass(error, Exception):
        raise error(message)
    raise RuntimeError(f"{kind}: {message}")


@define(SIZE, structural=True)
def _size(xp: Any, array: Any, axis: int | None = None) -> int:
    return array.size if axis is None else array.shape[axis]  # type: ignore[no-any-return]


@define(PROPERTY, structural=True)
def _property(xp: Any, array: Any, name: str) -> Any:
    if name == "len":
        return len(array)
    if name == "keys":
        return tuple(array)
    if name == "kind":  # The same on every device.
        return "array" if hasattr(array, "dtype") else type(array).__name__
    if name == "callable":
        return callable(array)
    if name.startswith("has "):
        return hasattr(array, name.removeprefix("has "))
    if name not in ("dtype", "ndim"):
        known = "'dtype', 'ndim', 'len', 'keys', 'kind', 'callable' or 'has <attribute>'"
        raise GraphError(f"{PROPERTY} reads {known}, not {name!r}")
    return getattr(array, name)


@define(GUARD, structural=True, check=True)
def _guard(xp: Any, value: Any, expected: Any, message: str) -> None:
    if value != expected:
        raise InputError(f"{message}: expected {expected}, got {value}")


@define(USES_WIDTH, structural=True, check=True)
def _uses_width(xp: Any, *values: Any, later: str | None = None) -> None:
    """Tells the check of the inputs that the width of these integers matters, or may do `later`."""


@define(nodes.KEYWORD_ORDER, structural=True, check=True)
def _keyword_order(xp: Any, names: tuple[str, ...]) -> None:
    """Tells the check of the inputs that a call must give these in this order."""


@define(COUNT_RUN, writes=("counter",), on_host=True, check=True)
def _count_run(xp: Any, counter: Any, earlier: int | None = None) -> int:
    """For a stage of a split graph. `earlier` is this item's number in an earlier stage."""
    if earlier is not None and earlier != counter[0] + 1:
        raise StateError(
            f"the split graph's state is half written: an earlier stage has had {earlier - 1} "
            f"item(s) and this one {counter[0]}, as after an error or a loop that was left early. "
            "Call reset() on every stage's program, or make the pipeline again from the graphs"
        )
    counter += 1
    return int(counter[0])


@define(COPY)
def _copy(xp: Any, value: Any) -> Any:
    return map_leaves(value, lambda item: item.copy() if isinstance(item, xp.ndarray) else item)


@define(COPY_INTO, writes=("destination",))
def _copy_into(xp: Any, destination: Any, source: Any) -> None:
    if isinstance(destination, dict):
        for key, item in destination.items():
            _copy_into(xp, item, source[key])
    elif isinstance(destination, list | tuple):
        for item, written in zip(destination, source, strict=True):
            _copy_into(xp, item, written)
    elif destination is not source and isinstance(destination, xp.ndarray):
        destination[...] = source
