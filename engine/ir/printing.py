"""Writing a graph as text. `frontends/text` reads it back, and holds the grammar."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.engine.ir import spelling
from anabranch.engine.ir.nodes import Block, Node, Value
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.sizes import Expression, Size, Symbol
from anabranch.engine.ir.spelling import FORMAT_VERSION, LiteralWriter, quoted
from anabranch.engine.ir.task import Task
from anabranch.engine.ir.types import (
    DictType,
    EnumType,
    FutureType,
    LazyType,
    ListType,
    LiteralType,
    MappingType,
    ObjectType,
    OptionalType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
)

if TYPE_CHECKING:
    from anabranch.engine.ir.graph import Graph

WRAPPERS: dict[str, Any] = {"Optional": OptionalType, "Future": FutureType, "Lazy": LazyType}
UNSTATED_BOUNDS = (0, None)

_WRAPPER_NAMES = {kind: name for name, kind in WRAPPERS.items()}


class Printer(LiteralWriter):
    """`text` is the graph's text, and `named` holds the Python objects that it names."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.by_keyword = graph.by_keyword
        self._bounds: dict[str, tuple[int | None, int | None]] = {}
        self._dtypes: dict[np.dtype[Any], str] = {}
        self._lines = [f"anabranch format {FORMAT_VERSION}"]
        self._block(graph.block, "graph", "")
        self.text = "\n".join(self._lines) + "\n"

    def _block(self, block: Block, keyword: str, indent: str) -> None:
        lines, inner = self._lines, f"{indent}  "
        lines.append(f"{indent}{keyword}({self._definitions(block.inputs)}):")
        for node in block:
            outputs = f"{self._definitions(node.outputs)} = " if node.outputs else ""
            task = node.task
            target = self.reference(task, task.name) if task else spelling.name(node.target)
            lines.append(f"{inner}{outputs}{target}({self._arguments(node)}){self._notes(node)}")
            if node.blocks:
                lines[-1] += " {"
                for nested in node.blocks:
                    self._block(nested, "block", f"{inner}  ")
                lines.append(f"{inner}}}")
        lines.append(f"{inner}return({', '.join(map(_value, block.outputs))})")

    def _definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self._definition, values))

    def _definition(self, value: Value) -> str:
        type_ = "" if type(value.type) is Type else f": {self._type(value.type)}"
        return f"{_value(value)}{type_}{' @keyword' if value in self.by_keyword else ''}"

    def _arguments(self, node: Node) -> str:
        """By position as far as that keeps the order of the inputs, and of the attributes."""
        inputs = deque(zip(node.operand_names, map(_value, node.operands), strict=True))
        attributes = deque((name, self.literal(item)) for name, item in node.attributes.items())
        op = node.task.op if node.task else REGISTRY.get(node.target)
        written: list[str] = []
        while op is None or op.parameters is None:
            position = str(len(written))
            if inputs and inputs[0][0] == position:
                written.append(inputs.popleft()[1])
            elif attributes and attributes[0][0] == position:
                written.append(attributes.popleft()[1])
            else:
                break
        written += [f"{spelling.name(name)}={text}" for name, text in (*inputs, *attributes)]
        return ", ".join(written)

    def _notes(self, node: Node) -> str:
        notes = ""
        if node.task and (options := self._options(node.task)):
            notes += f" @task({options})"
        if node.task_views is not None:
            notes += f" @views({self.literals(sorted(node.task_views))})"
        if node.errstate:
            modes = (f"{kind}={self.literals([mode])}" for kind, mode in node.errstate.items())
            notes += f" @errstate({', '.join(modes)})"
        if node.device:
            notes += f' @device("{node.device}")'
        if node.scope:
            notes += f" @scope({quoted(node.scope)})"
        if node.origin:
            notes += f" @source({self.literals(node.origin)})"
        return notes

    def _options(self, task: Task) -> str:
        options = {
            "device": task.device and str(task.device),
            "pure": bool(task.pure),
            "ordered": task.turnstile is not None,
            "mutates": sorted(task.op.writes),
            "blocking": bool(task.blocking),
        }
        return ", ".join(f"{key}={self.literal(item)}" for key, item in options.items() if item)

    def _type(self, type_: Type) -> str:
        match type_:
            case TensorType():
                return self._tensor(type_)
            case ScalarType(kind, size) if size is not None:
                return f"{kind.__name__}({self._size(size)})"
            case LiteralType(value) if value is not None:
                return f"Literal({self.literal(value)})"
            case SequenceType(kind, items) if kind in (list, tuple):
                return f"{kind.__name__}[{self._types(items)}]"
            case SequenceType(kind, items):
                return f"Sequence({self.literal(kind)})[{self._types(items)}]"
            case ListType(item):
                return f"list[{self._type(item)}, ...]"
            case MappingType(key, item):
                return f"dict[{self._types((key, item))}]"
            case DictType(fields):
                return self._fields(fields)
            case OptionalType(item) | FutureType(item) | LazyType(item):
                return f"{_WRAPPER_NAMES[type(type_)]}[{self._type(item)}]"
            case EnumType(kind):
                return f"Enum({self.literal(kind)})"
            case ObjectType(kind, fields):
                return f"Object({self.literal(kind)}){self._fields(fields)}"
        return str(type_)

    def _types(self, types: Iterable[Type]) -> str:
        return ", ".join([self._type(type_) for type_ in types])

    def _fields(self, fields: Iterable[tuple[Any, Type]]) -> str:
        return f"{{{', '.join([f'{self.literal(k)}: {self._type(item)}' for k, item in fields])}}}"

    def _tensor(self, type_: TensorType) -> str:
        dtype, shape, example = type_.dtype, type_.shape, type_.example
        text = "Tensor" if dtype is None else self._dtype(dtype)
        if shape is not None:
            text += f"[{', '.join([self._size(size) for size in shape])}]"
        elif dtype is not None or example is not None:
            text += "[...]"
        if example is not None:
            is_implied = dtype is not None and dtype.itemsize == example.itemsize
            if not is_implied or example.shape != shape:
                text += f" like [{', '.join(map(str, example.shape))}]"
                text += "" if is_implied else f" * {example.itemsize}"
        return text

    def _dtype(self, dtype: np.dtype[Any]) -> str:
        if dtype not in self._dtypes:
            is_number = dtype.kind in "biufcV" and spelling.dtype_name(dtype) == dtype.name
            self._dtypes[dtype] = dtype.name if is_number else f"Tensor({self.literal(dtype)})"
        return self._dtypes[dtype]

    def _size(self, size: Size) -> str:
        if isinstance(size, Expression):
            return f"{size.function}({', '.join([self._size(part) for part in size.operands])})"
        if not isinstance(size, Symbol):
            return "?" if size is None else self.literal(size)
        bounds = (size.low, size.high)
        if self._bounds.get(size.name, UNSTATED_BOUNDS) == bounds:
            return spelling.name(size.name)
        self._bounds[size.name] = bounds
        return f"{spelling.name(size.name)}{{{self._size(size.low)}, {self._size(size.high)}}}"


def _value(value: Value) -> str:
    return f"%{spelling.word(value.name)}"
