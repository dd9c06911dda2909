"""Arrays that a traced function has made. Each is a constant until a traced value is stored in it.

A traced copy then takes its place in every variable and container of the function's, and views of
the copy take the place of its views. That is right only if none was missed, so the plain memory
must die at that very instruction. Captured memory never does.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import inspect
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.devices.structure import ATOMS, Opaque
from anabranch.engine.frontends.tracing.bytecode import code_of, index_at, instructions, offset_of
from anabranch.engine.frontends.tracing.captures import WRITES_CAPTURED, OwnReference, memory_of
from anabranch.engine.frontends.tracing.locations import is_users
from anabranch.engine.frontends.tracing.refusals import refusal
from anabranch.engine.frontends.tracing.rewriting import ONLY_CELLS_LET_GO
from anabranch.engine.frontends.tracing.view_spelling import dense_order, view_like
from anabranch.engine.ir.contents import attributes_of, cell_contents
from anabranch.engine.ir.recording import SourceLine, package_of, users_frame, users_line
from anabranch.engine.ops.prim import COPY

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder

_IS_HELD = (
    "this writes to an array that is captured, or held where the tracer cannot replace it. Pass it "
    "as an input, or make it with np.zeros(shape, like=x), or write it in ab.task(...)"
)


class Cursor:
    """An iterator over an array, a list or a tuple, which can be replaced while it goes."""

    __slots__ = ("__weakref__", "_position", "items")

    def __init__(self, items: Any) -> None:
        self.items, self._position = items, 0

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Any:
        if self._position >= len(self.items):
            self.items = ()
            raise StopIteration
        self._position += 1
        return self.items[self._position - 1]


class _Death:
    """Whether some memory dies at the instruction that is running now."""

    def __init__(self, memory: Any) -> None:
        self.line = users_line()
        self.is_on_time = False
        self.memory = OwnReference(memory, self._note)
        self._frame, self._index = _position()

    def _note(self, _: object) -> None:
        frame, index = _position()
        if frame != self._frame:  # As in `reduce(lambda total, x: np.add(total, x, total), ...)`.
            self.is_on_time = users_line() == self.line
        elif frame and index == self._index + 1:  # Where a variable lets go only when it is set.
            self.is_on_time = instructions(frame[1])[index].opname.startswith("STORE_FAST")
        else:
            self.is_on_time = index == self._index


def _position() -> tuple[Any, int]:
    """The frame itself is not kept, since its variables would be too."""
    if (frame := users_frame()) is None:
        return None, 0
    return (id(frame), code_of(frame)), index_at(code_of(frame), offset_of(frame))


class ScratchArrays:
    def __init__(self) -> None:
        self._cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self.tasks: dict[int, Any] = {}  # Their functions and callbacks, which runs will call.
        self._identified: list[weakref.ref[Any]] = []
        self._deaths: list[_Death] = []
        self._latest: dict[int, _Death] = {}  # By the id of the memory.
        # Proxies that were put in a container or an object, which may prove older than the call.
        self._stored: list[tuple[weakref.ref[Any], Any, SourceLine | None]] = []

    def follow(self, cursor: Cursor) -> Cursor:
        self._cursors.add(cursor)
        return cursor

    def note_identity(self, array: Any) -> None:
        """A proxy would have another `id`, so that holds the array as a weak reference does."""
        self._identified.append(weakref.ref(array))

    def make_traced(self, recorder: Recorder, array: Any, operands: Any, keeps_values: bool) -> Any:
        """Replace `array` and all that shares its memory, in `operands` too, which are returned."""
        memory, watcher = memory_of(array), recorder.watcher
        is_own = type(memory) is np.ndarray and memory.flags.owndata and array.flags.writeable
        if not is_own or memory.dtype.hasobject:
            raise refusal(WRITES_CAPTURED)
        if watcher.has_met(array) or watcher.has_met(memory):
            is_captured = watcher.state.has_met(array) or watcher.state.has_met(memory)
            raise refusal(WRITES_CAPTURED if is_captured else _IS_HELD)
        if (earlier := self._latest.get(id(memory))) and earlier.memory() is memory:
            raise refusal(_IS_HELD, earlier.line)
        in_tasks = _Replacing(lambda item: item, watcher.has_met)
        in_tasks.in_holders(list(self.tasks.values()))
        if any(memory_of(item) is memory for item in in_tasks.arrays()):
            raise refusal("a task holds the array that this writes. Pass it to the task instead")
        dense = memory.transpose(dense_order(memory))
        whole = _traced_copy(recorder, dense, keeps_values or array.size < memory.size)
        recorder.captures.forget(memory)

        def change(item: Any) -> Any:
            if type(item) is not np.ndarray or memory_of(item) is not memory:
                return item
            if any(type(each) is not OwnReference for each in weakref.getweakrefs(item)):
                raise refusal(_IS_HELD)
            view = view_like(item, dense, whole)
            if view is whole and item is not memory:  # Two arrays must not become one object.
                return whole[...]
            return item if view is None else view

        search = _Replacing(change, watcher.has_met)
        operands = search.replaced(operands)
        for frame in watcher.frames(sys._getframe(1)):
            search.in_frame(frame)
        search.in_holders([*self._cursors, *watcher.owners.objects()])
        if search.replaced(array) is array:
            raise refusal(_IS_HELD)
        line = users_line()
        self._stored += [(weakref.ref(new), np.array(old), line) for old, new in search.stored()]
        self._latest[id(memory)] = death = _Death(memory)
        self._deaths.append(death)
        return operands

    def refuse_lost_writes(self) -> None:
        for death in self._deaths:
            if not death.is_on_time:
                raise refusal(_IS_HELD, death.line)

    def put_back(self) -> SourceLine | None:
        """Give what has outlived the call its arrays again. If there is any, the write's line."""
        if any(reference() is not None for reference, _, _ in self._stored):
            gc.collect()
        found = None
        for reference, old, line in self._stored:
            if (proxy := reference()) is not None:
                olds = {id(proxy): old}
                search = _Replacing(lambda item: olds.get(id(item), item), lambda item: False)  # noqa: B023
                search.in_holders(gc.get_referrers(proxy))
                found = found or line
        return found


def _traced_copy(recorder: Recorder, dense: Any, keeps_values: bool) -> Any:
    """An array of one value needs no constant of its size."""
    if dense.dtype.kind in "biufc":
        flat, options = dense.reshape(-1), {"dtype": dense.dtype}
        data = flat.view(np.uint8).reshape(flat.size, flat.itemsize)
        if not keeps_values or not data.any():
            return recorder.call("numpy.zeros", [dense.shape], options)
        is_exact = type(first := flat[0].item()) in ATOMS and flat[0] == flat[0]
        if is_exact and (data == data[0]).all():
            return recorder.call("numpy.full", [dense.shape, first], options)
    return recorder.call(COPY, [dense if keeps_values else np.zeros_like(dense)])


class _Replacing:
    """One pass over variables and what they hold. It does not enter what `is_captured`."""

    def __init__(self, change: Callable[[Any], Any], is_captured: Callable[[Any], bool]) -> None:
        self._change = change
        self._is_captured = is_captured
        self._seen: dict[int, tuple[Any, Any]] = {}  # It holds each, so that no id is reused.
        self._pending: list[Any] = []
        self._put: list[tuple[Any, Any]] = []

    def replaced(self, item: Any) -> Any:
        """What is mutable stays itself, and is changed by `in_holders`."""
        kind = type(item)
        if kind in ATOMS:
            return item
        if id(item) not in self._seen:
            if issubclass(kind, np.ndarray | Opaque):
                new = self._change(item)
            elif issubclass(kind, tuple) and not attributes_of(item):
                parts = list(map(self.replaced, tuple.__iter__(item)))
                is_same = all(map(operator.is_, parts, tuple.__iter__(item)))
                new = item if is_same else tuple.__new__(kind, parts)
            else:
                self._pending.append(new := item)
            self._seen[id(item)] = item, new
        return self._seen[id(item)][1]

    def in_frame(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if package_of(frame) == "anabranch" or not code.co_flags & inspect.CO_OPTIMIZED:
            return
        variables, has_changed = frame.f_locals, False
        for name, old in list(variables.items()):
            new = self.replaced(old)
            is_cell = name in (*code.co_cellvars, *code.co_freevars)
            if new is not old and (is_cell or not ONLY_CELLS_LET_GO):
                variables[name], has_changed = new, True
                self._put += [(old, new)] * is_cell  # A closure may outlive the call.
        if has_changed and sys.version_info < (3, 13):  # Until then `f_locals` is a copy.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def in_holders(self, holders: list[Any]) -> None:
        for holder in holders:
            self.replaced(holder)
        while self._pending:
            holder = self._pending.pop()
            if self._is_captured(holder):
                continue
            if type(holder) is types.GeneratorType and holder.gi_frame:
                self.in_frame(holder.gi_frame)
            for put, key, old in _slots_of(holder):
                if (new := self.replaced(old)) is not old and put:
                    put(holder, key, new)
                    self._put.append((old, new))

    def arrays(self) -> list[Any]:
        return [old for old, _ in self._seen.values() if issubclass(type(old), np.ndarray)]

    def stored(self) -> Iterator[tuple[Any, Any]]:
        """Each array that was replaced elsewhere than in a frame's own variable, with its proxy."""
        pairs = list(self._put)
        for old, new in pairs:
            if issubclass(type(old), tuple):
                pairs += (pair for pair in zip(old, new, strict=True) if pair[0] is not pair[1])
        return iter({id(old): (old, new) for old, new in pairs if type(old) is np.ndarray}.values())


def _slots_of(holder: Any) -> Iterator[tuple[Any, Any, Any]]:
    """What it holds: a function that sets the part if there is one, the key, and the part."""
    kind = type(holder)
    for base in (list, collections.deque, dict):
        if issubclass(kind, base):
            parts = dict.items(holder) if base is dict else enumerate(base.__iter__(holder))
            yield from [(base.__setitem__, key, x) for key, x in parts if type(x) not in ATOMS]
    if kind is types.CellType:
        yield from ((setattr, "cell_contents", part) for part in cell_contents(holder))
    elif kind is types.FunctionType:
        yield setattr, "__defaults__", holder.__defaults__
        yield from zip(itertools.repeat(None), itertools.count(), holder.__closure__ or ())
    elif kind is types.MethodType:
        yield None, None, holder.__self__
    elif kind is functools.partial:
        yield from ((None, None, part) for part in (holder.func, holder.args, holder.keywords))
    elif kind in (Cursor, types.SimpleNamespace) or (
        is_users(kind.__module__) and not issubclass(kind, type | types.ModuleType)
    ):
        yield from ((object.__setattr__, *pair) for pair in attributes_of(holder).items())
