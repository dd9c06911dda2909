"""Which of our operators a call in TorchScript's text means, going by its arguments' types."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources

from anabranch.engine.ir import nodes
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.type_rules import NONE
from anabranch.engine.ir.types import (
    ANY,
    DeviceType,
    ListType,
    MappingType,
    OptionalType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
)
from anabranch.engine.ops import prim
from anabranch.engine.ops.torchscript import FLOAT_FUNCTIONS, PREFIX, STRING_METHODS


def _own(*names: str) -> dict[str, str]:
    return {name: PREFIX + name for name in names}


def _python(names: str) -> dict[str, str]:
    return {name: f"_operator.{name}" for name in names.split()}


# Each table is by the name after `aten::` or `prim::`.
_FOR_ANYTHING = {
    **{name: PREFIX + name.lower() for name in ("Bool", "Int", "Float", "Complex", "Print")},
    **_own("str", "format"),
    "IntImplicit": f"{PREFIX}int",
    "FloatImplicit": f"{PREFIX}float",
    "ScalarImplicit": f"{PREFIX}item",
    "__is__": f"{PREFIX}is",
    "__isnot__": f"{PREFIX}is_not",
    "_unwrap_optional": f"{PREFIX}unwrap",
    "type": f"{PREFIX}device_kind",
    "percentFormat": "_operator.mod",
    "len": prim.LEN,
    "wait": nodes.WAIT,
    "awaitable_wait": nodes.WAIT,
    "awaitable_nowait": prim.READY,
    "TupleIndex": nodes.GET_ITEM,
}
_FOR_TENSORS = {
    **_own("device", "is_cuda", "is_floating_point", "item"),
    "dtype": f"{PREFIX}dtype_code",
    "shape": f"{PREFIX}shape",
    "numel": prim.SIZE,
}
_FOR_NUMBERS = {
    **_python("add sub mul floordiv neg abs eq ne lt le gt ge"),
    **_own("min", "max", "chr", "divmod", "factorial", "gcd", *FLOAT_FUNCTIONS),
    **{name: f"math.{name}" for name in ("ceil", "floor")},
    **{f"__{name}__": f"_operator.{name}" for name in ("xor", "lshift", "rshift")},
    **{f"__{name}__": f"_operator.{name}_" for name in ("and", "or", "not")},
    "remainder": "_operator.mod",
    "__range_length": f"{PREFIX}range_length",
    "__derive_index": f"{PREFIX}derive_index",
}
_FOR_CONTAINERS = {
    **_python("eq ne lt le gt ge"),
    **_own("index", "count", "keys", "values", "items", "get", "list", "copy", "slice", "sorted"),
    **_own("sum", "any", "all", "min", "max", "extend", "update", "insert", "setdefault", "pop"),
    **_own("remove", "clear", "reverse", "sort", "ord", *STRING_METHODS),
    "__getitem__": nodes.GET_ITEM,
    "__contains__": f"{PREFIX}contains",
    "_set_item": prim.SET_ITEM,
    "append": prim.APPEND,
    "add": f"{PREFIX}concat",
    "add_": f"{PREFIX}extend",
    "mul": f"{PREFIX}repeat",
    "Delete": f"{PREFIX}delete",
}
_STRING = ScalarType(str)


def built_in(name: str, types: Sequence[Type], results: Sequence[Type]) -> str | None:
    """The operator for a call that is Python's business rather than ATen's."""
    if name in _FOR_ANYTHING or not types:
        return _FOR_ANYTHING.get(name)
    first = types[0]
    if isinstance(first, TensorType):
        if name == "size":
            return prim.SIZE if len(types) == 2 else _FOR_TENSORS["shape"]
        return _FOR_TENSORS.get(name)
    if isinstance(first, ListType | MappingType | SequenceType) or first == _STRING:
        return f"{PREFIX}pop_or" if (name, len(types)) == ("pop", 3) else _FOR_CONTAINERS.get(name)
    if any(isinstance(type_, TensorType) for type_ in (*types, *results)):
        return None
    if name == "mul" and isinstance(types[-1], ListType):
        return _FOR_CONTAINERS[name]
    return _FOR_NUMBERS.get(name)


@functools.cache
def _signatures() -> dict[str, dict[str, str]]:
    table = resources.files(__package__) / "overloads.json"
    return json.loads(table.read_text("utf-8"))  # type: ignore[no-any-return]


def _fits(wanted: str, type_: Type) -> bool:
    if wanted.endswith("?"):
        inner = type_.item if isinstance(type_, OptionalType) else type_
        return type_ == NONE or _fits(wanted[:-1], inner)
    if wanted.endswith("[]"):
        return isinstance(type_, ListType) and _fits(wanted[:-2], type_.item)
    if isinstance(type_, ScalarType):
        return wanted == type_.kind.__name__ or (wanted == "number" and type_.kind is not str)
    if type_ == ANY:  # That is how TorchScript's `Scalar` is read.
        return wanted == "number"
    return isinstance(type_, {"Tensor": TensorType, "Device": DeviceType}.get(wanted, ()))


class Overloads:
    """TorchScript spells out every default, so most overloads differ in their count alone."""

    def __init__(self) -> None:
        self._registered: dict[str, list[str]] = defaultdict(list)
        for target in REGISTRY:
            self._registered[target.rpartition(".")[0]].append(target)

    def choose(self, namespace: str, name: str, types: Sequence[Type]) -> str:
        """The target. If it is not registered, compiling says so."""
        family = f"torch.ops.{namespace}.{name}"
        if namespace == "aten" and (rivals := _signatures().get(f"{name}/{len(types)}")):
            # A bool or an int is a number too, so the more exact overloads come first.
            by_exactness = sorted(rivals.items(), key=lambda rival: rival[1].count("number"))
            targets = [
                f"{family}.{overload}"
                for overload, wanted in by_exactness
                if all(map(_fits, wanted.split(), types))
            ]
        else:
            targets = self._registered.get(family, [])
            return next((t for t in targets if _takes(t, len(types))), family)
        registered = (t for t in targets if t in REGISTRY and _takes(t, len(types)))
        return next(registered, targets[0] if targets else family)


def _takes(target: str, count: int) -> bool:
    parameters = REGISTRY[target].parameters
    return parameters is None or len(parameters) == count
