"""Weights that are tensor subclasses, such as torchao's, read without unpickling.

The program has their arithmetic spelled out, and asks only for the plain tensors inside. So their
pickle is read as a description: a name in it stays a string, and a call stays a record.
"""

from __future__ import annotations

import io
import pickletools
import zipfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.errors import ArchiveError
from anabranch.engine.frontends.pt2.archive import data_offset
from anabranch.engine.frontends.pt2.budget import ITEM, Budget
from anabranch.engine.frontends.pt2.schema import natural
from anabranch.engine.ir.spelling import dtype_named

_STORAGES = {
    "torch BFloat16Storage": "bfloat16",
    "torch BoolStorage": "bool",
    "torch ByteStorage": "uint8",
    "torch CharStorage": "int8",
    "torch DoubleStorage": "float64",
    "torch FloatStorage": "float32",
    "torch HalfStorage": "float16",
    "torch IntStorage": "int32",
    "torch LongStorage": "int64",
    "torch ShortStorage": "int16",
}
_LITERALS = {"BINFLOAT", "BININT", "BININT1", "BININT2", "BINUNICODE", "GLOBAL", "LONG1", "NONE"}
# How many items these take from the stack. None is all since the last mark.
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}
_ADDITIONS = {"APPEND": 1, "APPENDS": None, "BUILD": 1, "SETITEM": 2, "SETITEMS": None}


@dataclass(slots=True, eq=False)
class _Object:
    """A list, a dict or the result of a call, and what was then added to it."""

    maker: Any
    arguments: Any
    items: list[Any]


class InnerTensor(NamedTuple):
    storage: np.ndarray[Any, Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def refusal(name: str) -> ArchiveError:
    return ArchiveError(
        f"{name} is a pickled object, such as a tensor subclass, and nothing is unpickled: save "
        "`exported.run_decompositions()`, which has plain tensors in its place"
    )


class Pickled:
    """The zip file that `torch.save` has made of one weight."""

    def __init__(self, name: str, payload: np.ndarray[Any, Any], budget: Budget) -> None:
        self._name, self._payload, self._budget = name, payload, budget
        try:
            entries = zipfile.ZipFile(io.BytesIO(payload.data)).infolist()
        except zipfile.BadZipFile:
            raise refusal(name) from None
        self._entries = {info.filename.partition("/")[2]: info for info in entries}
        text = self._entry("data.pkl")
        budget.spend(ITEM * len(text))
        self._root = self._describe(text.tobytes())

    def _entry(self, name: str) -> np.ndarray[Any, Any]:
        info = self._entries.get(name)
        if info is None or info.compress_type != zipfile.ZIP_STORED:
            raise refusal(self._name)
        start = data_offset(self._payload.data, info)
        return self._payload[start : start + info.file_size]

    def _describe(self, text: bytes) -> Any:
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[Any, Any] = {}

        def take(count: int | None) -> list[Any]:
            start = marks.pop() if count is None else len(stack) - count
            taken, stack[start:] = stack[start:], []
            return taken

        for opcode, argument, _ in pickletools.genops(text):
            name = opcode.name.removeprefix("LONG_")
            if name in _LITERALS or name in ("NEWTRUE", "NEWFALSE"):
                stack.append(argument if name in _LITERALS else name == "NEWTRUE")
            elif name in _TUPLES:
                stack.append(tuple(take(_TUPLES[name])))
            elif name in _ADDITIONS:
                items = take(_ADDITIONS[name])
                stack[-1].items += items
            elif name in ("EMPTY_DICT", "EMPTY_LIST", "NEWOBJ", "REDUCE"):
                maker, arguments = (name, ()) if name.startswith("EMPTY") else take(2)
                stack.append(_Object(maker, arguments, []))
            elif name == "MARK":
                marks.append(len(stack))
            elif name == "BINPUT":
                memo[argument] = stack[-1]
            elif name == "BINGET":
                stack.append(memo[argument])
            elif name not in ("BINPERSID", "PROTO", "STOP"):
                raise refusal(self._name)
        return stack.pop()

    def find(self, path: tuple[str, ...]) -> InnerTensor | None:
        """What these attributes lead to. None if that is a subclass again."""
        found = self._root
        for attribute in path:
            match found:
                case _Object("torch._tensor _rebuild_from_type_v2", (_, _, _, _Object() as state)):
                    pairs = zip(state.items[::2], state.items[1::2], strict=True)
                    found = next((item for key, item in pairs if key == attribute), None)
                case _:
                    raise refusal(self._name)
        if isinstance(found, _Object) and found.maker == "torch._utils _rebuild_parameter":
            found = found.arguments[0]
        match found:
            case _Object("torch._tensor _rebuild_from_type_v2"):
                return None
            case _Object(
                "torch._utils _rebuild_tensor_v2",
                (("storage", str(kind), str(key), *_), offset, shape, strides, _, _),
            ) if kind in _STORAGES:
                dtype = dtype_named(_STORAGES[kind])
            case _Object(
                "torch._utils _rebuild_tensor_v3",
                (("storage", _, str(key), *_), offset, shape, strides, _, _, str(kind)),
            ):
                dtype = dtype_named(kind.removeprefix("torch "))
            case _:
                raise refusal(self._name)
        data = self._entry(f"data/{key}")
        storage = data[: len(data) - len(data) % dtype.itemsize].view(dtype)
        # A view of the scales would keep the weights beside them, once those have been packed.
        if 2 * len(data) < len(self._payload) or not storage.flags.aligned:
            self._budget.spend(len(data))
            storage = storage.copy()
            storage.flags.writeable = False
        return InnerTensor(storage, self._sizes((offset,))[0], *map(self._sizes, (shape, strides)))

    def _sizes(self, items: Any) -> tuple[int, ...]:
        # No message may show them: a tuple that repeats its parts can take for ever to print.
        if type(items) is not tuple or any(type(item) is not int for item in items):
            raise refusal(self._name)
        return tuple(map(natural, items))
