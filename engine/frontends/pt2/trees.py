"""The nesting of a program's inputs and outputs, as PyTorch's pytrees record it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from anabranch.engine.errors import ArchiveError
from anabranch.engine.frontends.pt2.budget import ITEM, Budget
from anabranch.engine.frontends.pt2.schema import expect
from anabranch.engine.ir.types import DictType, SequenceType, Type

MAX_DEPTH = 32

_LISTS = ("builtins.list", "collections.deque", "torch.fx.immutable_collections.immutable_list")
_DICTS = (
    "builtins.dict",
    "collections.OrderedDict",
    "torch.fx.immutable_collections.immutable_dict",
)


class Tree(NamedTuple):
    """A container, or a leaf if it has no `kind`.

    No class is imported. One whose fields the archive names becomes a dict, and any other a tuple.
    """

    kind: type | None = None
    children: tuple[Tree, ...] = ()
    names: tuple[Any, ...] | None = None  # A dict's keys, or a named tuple's fields.
    is_class: bool = False  # It is a dict only here, and its fields have a fixed order.

    def type(self, leaves: Iterator[Type]) -> Type:
        if self.kind is None:
            return next(leaves)
        items = [child.type(leaves) for child in self.children]
        if self.kind is dict:
            return DictType(tuple(zip(self.names or (), items, strict=True)))
        return SequenceType(self.kind, tuple(items))

    def assemble(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        items = [child.assemble(leaves) for child in self.children]
        return self.kind(items) if self.names is None else dict(zip(self.names, items, strict=True))

    @property
    def leaf_count(self) -> int:
        return 1 if self.kind is None else sum(child.leaf_count for child in self.children)


def read_tree(text: str, named_tuples: Mapping[str, Any], budget: Budget) -> Tree:
    def read(spec: Mapping[str, Any], depth: int) -> Tree:
        if spec["type"] is None:
            return Tree()
        if depth > MAX_DEPTH:
            raise ArchiveError(f"its inputs or outputs nest past the limit of {MAX_DEPTH} levels")
        children = tuple(read(child, depth + 1) for child in spec["children_spec"])
        if spec["type"] == "collections.namedtuple":
            known = named_tuples.get(spec["context"])
            budget.spend(ITEM * len(known["field_names"]) if known else 0)
            return Tree(tuple, children, known and tuple(known["field_names"]))
        names = _names(spec["type"], spec["context"], len(children), budget)
        if names is None:
            return Tree(list if spec["type"] in _LISTS else tuple, children)
        if len(set(names)) != len(children):
            raise ValueError(f"a {spec['type']} has {len(children)} items under the keys {names}")
        return Tree(dict, children, names, spec["type"] not in (*_DICTS, "collections.defaultdict"))

    _, root = budget.parse_json(text)
    return read(root, 0)


def _names(kind: str, context: Any, count: int, budget: Budget) -> tuple[Any, ...] | None:
    if kind == "collections.defaultdict":
        return tuple(map(_key, context["dict_context"]))
    if kind in _DICTS:
        return tuple(map(_key, budget.parse_json(context)))
    try:
        context = budget.parse_json(expect(context, str))
    except ArchiveError:
        raise
    except ValueError:  # A class may record its context in any way that it likes.
        return None
    match context:
        case [list(present), list()]:  # A dataclass: its fields, then those that were None.
            context = present
    is_named = isinstance(context, list) and all(isinstance(name, str) for name in context)
    return tuple(context) if is_named and len(context) == count else None


def _key(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return tuple(map(_key, encoded))
    return encoded["name"] if isinstance(encoded, dict) else encoded  # A member of an enum.
