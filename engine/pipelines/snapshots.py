"""Copies of the buffers that a source keeps, and so may refill while stages are reading them.

A plain loop is done with an item before it asks for the next. A pipeline is not, so its stages
get copies. What they write to a copy is passed back, unless the source has refilled the buffer.

What the first stage is known to write may be state, which the next item must see. So there the
source waits for the run instead. An array that the source is shown never to write is not copied.
"""

from __future__ import annotations

import array
import copy
import dataclasses
import itertools
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import AsyncGeneratorType, GeneratorType, SimpleNamespace
from typing import Any
from weakref import ref

import numpy as np

from anabranch.devices import current_stream, device_of, to_host
from anabranch.devices.foreign import memory_of
from anabranch.devices.pytorch import tensor_types
from anabranch.devices.structure import ATOMS, NOT_ENTERED
from anabranch.devices.threads import guarded
from anabranch.engine.errors import InputError
from anabranch.engine.ir.contents import attributes_of, checksum
from anabranch.engine.ordering.regions import Layout, Region
from anabranch.engine.pipelines.source_reach import runs_no_code, spent_references
from anabranch.engine.pipelines.source_writes import owner, writable_memory
from anabranch.engine.pipelines.stages import CallStage

_AMBIGUOUS = (
    "a stage wrote to memory that the source gave again, unchanged, while it was in the pipeline, "
    "so it is unknown whether the later item should see that write. If the source refills one "
    "buffer, yield a copy. If items share it on purpose, pass them as a list, or write it in the "
    "first stage and declare that with ab.task(..., mutates=[0])"
)
_LISTS, _DICTS = (list, deque), (dict, OrderedDict, defaultdict, Counter)
_BUFFERS = (np.ndarray, bytearray, memoryview, array.array)
_MOST_LOOKED_AT = 64  # Parts of an object, in the search for a buffer. It may lead anywhere.


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _references_to_base(view: Any) -> int:
    return sys.getrefcount(view.base)


# Measured, since what the call itself adds differs between versions of Python.
_ONE_REFERENCE = _references([object()], 0)
_ONE_VIEW = _references_to_base(np.empty(1)[:])


class _Snapshot:
    """A buffer of the source's, and the copy that the items `first` to `last` have in its place."""

    def __init__(self, original: Any, copied: Any, number: int, is_refilled: bool) -> None:
        # If the source drops an array, there is nothing to pass back.
        is_owner = isinstance(original, np.ndarray) and original.base is None
        self.original: Callable[[], Any] = ref(original) if is_owner else lambda: original
        self.copied = copied
        self.first = self.last = number
        self.is_refilled = is_refilled  # The source has been seen to refill this memory.
        # Nothing is passed back to such a buffer, so there is no need to know what it held.
        self.given = None if is_refilled and _is_memory(copied) else _contents(copied)
        self.found = self.given if _is_memory(original) else _contents(original)
        self.is_in_doubt = False  # Whether a later item should see a write to it.

    def is_held_by(self, numbers: set[int]) -> bool:
        if self.last in numbers or self.first == self.last:
            return self.last in numbers
        return any(self.first <= number < self.last for number in numbers)

    def is_written(self) -> bool:
        return not _is_same(_contents(self.copied), self.given)

    def is_stale(self) -> bool:
        original = self.original()
        return original is None or not _is_same(_contents(original), self.found)


class Snapshots:
    """The reader calls `begin_read` and `end_read`. Items may finish in any order.

    `first` is the stage that is given the items as they are, if there is one.
    """

    def __init__(self, first: CallStage | None, may_write: bool) -> None:
        self._state_in = first.state_in if first else None
        self._returns_state = bool(first and first.returns_state)
        self._may_write = may_write  # Any stage, to its item.
        self._generator: Callable[[], Any] = lambda: None
        self._may_refill = True
        self._spent: Counter[int] | None = None  # During `end_read`, once it has been asked for.
        self._state: set[int] = set()  # The parts of this item that the first stage writes.
        self.holds_state = False  # The source can reach those, so it must wait for the run.
        self._copied_state: list[tuple[Any, Any]] = []  # Copies of it, each with its original.
        self._is_in_state = False
        self._source: Any = None  # During `end_read`.
        # The item at which the source was searched, and the memory that it could write.
        self._search: tuple[int, set[int] | None] | None = None
        self._handed_on: dict[int, Any] = {}  # The owners of memory that it never writes.
        self._lock = guarded(threading.Lock())
        self._taken: list[_Snapshot] = []
        self._is_reading = False
        self._number = -1
        self._unfinished: set[int] = set()  # Of the items that may hold a copy or state.

    def watch(self, iterator: Any) -> None:
        self._may_refill = not runs_no_code(iterator)
        if isinstance(iterator, GeneratorType | AsyncGeneratorType):
            self._generator = ref(iterator)

    def take_back_state(self) -> None:
        """The first stage has finished with the last item."""
        copies, self._copied_state, self.holds_state = self._copied_state, [], False
        originals = {id(copied): original for copied, original in copies}
        for copied, original in copies:
            _pass_back(copied, original, originals)

    def begin_read(self) -> None:
        with self._lock:
            self._is_reading = True

    def end_read(self, box: list[Any], source: Any) -> Any:
        """The item as the stages get it. `box` holds the caller's only reference, or nothing."""
        self._number += 1
        if not self._taken and (not box or type(box[0]) in ATOMS or not self._may_refill):
            self._is_reading = False
            return box.pop() if box else None
        with self._lock:
            self._is_reading = False
            state_in, self._spent = self._state_in, None
            self._state = set(map(id, state_in(box[0]))) if box and state_in else set()
            self._source = source
            try:
                item = self._part(box, 0, False, {}) if box else None
            finally:
                self._source = None
            if self.holds_state or any(taken.last == self._number for taken in self._taken):
                self._unfinished.add(self._number)
            self._settle()
            return item

    def needs_end_of(self, number: int) -> bool:
        return number in self._unfinished

    def finish(self, number: int | None) -> None:
        """No stage has that item any more, or with None any item. This never waits."""
        if number is None:
            self._unfinished.clear()
        else:
            self._unfinished.discard(number)

    def settle(self) -> None:
        """Pass back what was written to the copies of finished items, or raise `InputError`."""
        if self._taken:
            with self._lock:
                self._settle()

    def _settle(self) -> None:
        taken, remaining = self._taken, []
        originals = {id(snapshot.copied): snapshot.original() for snapshot in taken}
        unfinished = self._unfinished.copy()
        for snapshot in taken:
            if snapshot.is_in_doubt and snapshot.first not in unfinished and snapshot.is_written():
                self._taken = []
                raise InputError(_AMBIGUOUS)
            # During a read, the source may be halfway through refilling it.
            if self._is_reading or snapshot.is_held_by(unfinished):
                if snapshot.is_in_doubt or snapshot.original() is not None:
                    remaining.append(snapshot)
            elif (original := snapshot.original()) is None or snapshot.is_refilled:
                continue
            elif snapshot.is_written() and not snapshot.is_stale():
                _pass_back(snapshot.copied, original, originals)
        self._taken = remaining  # Only now, since whoever finds none does not take the lock.

    def _is_shared(self, identity: int, others: int) -> bool:
        """Whether the source can use any of the `others` references to an object."""
        if others > 0 and self._spent is None:
            self._spent = spent_references(self._generator())
        return others > (self._spent[identity] if self._spent else 0)

    def _part(self, holder: Any, key: Any, is_kept: bool, made: dict[int, Any]) -> Any:
        """`holder[key]`, or a copy. `is_kept` says that the source can still reach `holder`."""
        others = _references(holder, key) - _ONE_REFERENCE
        part = holder[key]
        if type(part) in ATOMS:
            return part
        if id(part) not in made:
            made[id(part)] = part  # Which is what a cycle finds.
            replace = self._state_for if id(part) in self._state else self._replacement
            made[id(part)] = replace(part, is_kept or self._is_shared(id(part), others), made)
        return made[id(part)]

    def _state_for(self, part: Any, is_kept: bool, made: dict[int, Any]) -> Any:
        outer, self._is_in_state = self._is_in_state, True
        try:
            return self._replacement(part, is_kept, made)
        finally:
            self._is_in_state = outer

    def _replacement(self, part: Any, is_kept: bool, made: dict[int, Any]) -> Any:
        if _is_memory(part):
            is_safe = not self._may_be_refilled(part, is_kept) or self._is_only_handed_on(part)
            return part if is_safe else self._take(part)
        if type(part) in (*_LISTS, *_DICTS):
            keys = range(len(part)) if type(part) in _LISTS else list(part)
            changed = self._changed(part, keys, is_kept, made)
            if not (is_kept or changed):
                return part
            copied = part.copy()
            for key, new in changed.items():
                copied[key] = new
            return self._take(part, copied) if is_kept else copied
        if type(part) is tuple or (isinstance(part, tuple) and hasattr(part, "_make")):
            changed = self._changed(part, range(len(part)), is_kept, made)
            parts = (changed.get(position, old) for position, old in enumerate(part))
            return getattr(part, "_make", tuple)(parts) if changed else part
        if dataclasses.is_dataclass(type(part)) or _holds_memory(part):
            return self._object_for(part, is_kept, made)
        return part

    def _object_for(self, part: Any, is_kept: bool, made: dict[int, Any]) -> Any:
        is_record = dataclasses.is_dataclass(type(part))
        names = [n for n, x in attributes_of(part).items() if is_record or _holds_memory(x)]
        changed = self._changed(_Attributes(part), names, is_kept, made)
        if not (changed or (is_kept and self._is_in_state)):
            return part
        copied = _blank_copy(part) if is_kept else part
        for name, new in changed.items():
            object.__setattr__(copied, name, new)  # It may be frozen.
        return self._take(part, copied) if is_kept else part

    def _may_be_refilled(self, buffer: Any, is_kept: bool) -> bool:
        if isinstance(buffer, memoryview):
            return not isinstance(buffer.obj, bytes)
        if _is_host_tensor(buffer):
            storage = buffer.untyped_storage()
            is_borrowed = not (storage.resizable() or storage.is_shared())  # As from NumPy.
            return is_kept or is_borrowed or buffer._base is not None
        if getattr(buffer, "base", None) is None:
            return is_kept and (not isinstance(buffer, np.ndarray) or buffer.flags.writeable)
        others = _references_to_base(buffer) - _ONE_VIEW
        base = buffer.base
        if _is_memory(base):
            return self._may_be_refilled(base, is_kept or self._is_shared(id(base), others))
        try:
            return not memoryview(base).readonly  # Bytes, or a mapped file.
        except TypeError:  # Another library's memory.
            return True

    def _is_only_handed_on(self, buffer: Any) -> bool:
        """The search is slow, so only the first item that would need a copy gets one."""
        memory = owner(buffer)
        is_private = device_of(buffer) or (
            type(buffer) is type(memory) is np.ndarray and memory.flags.owndata
        )
        if self._is_in_state or not (is_private and self._may_write):
            return False
        if self._search is None:
            self._search = self._number, writable_memory(self._source)
        number, writable = self._search
        if number == self._number and writable is not None and id(memory) not in writable:
            self._handed_on[id(memory)] = memory
        return id(memory) in self._handed_on

    def _changed(
        self, holder: Any, keys: Iterable[Any], is_kept: bool, made: dict[int, Any]
    ) -> dict[Any, Any]:
        keys = [key for key in keys if type(holder[key]) not in ATOMS]
        parts = {key: self._part(holder, key, is_kept, made) for key in keys}
        return {key: new for key, new in parts.items() if new is not holder[key]}

    def _take(self, original: Any, copied: Any = None) -> Any:
        if self._is_in_state:
            return self._take_state(original, copied)
        if copied is None and device_of(original) and not self._may_write:
            return _copy(original)  # Looking for writes would make the host wait for the device.
        earlier = [snapshot for snapshot in self._taken if overlap(snapshot.original(), original)]
        earlier = [snapshot for snapshot in earlier if snapshot.first < self._number]
        is_refilled = any(
            snapshot.is_refilled
            or snapshot.is_stale()
            or (copied is not None and not _is_same(_contents(copied), snapshot.given))
            for snapshot in earlier
        )
        for snapshot in earlier:
            snapshot.is_refilled = is_refilled
            # An unchanged container is taken to be shared, as a log is. Items that have one copy
            # between them are in doubt once it turns out to be refilled.
            snapshot.is_in_doubt = snapshot.first < snapshot.last if is_refilled else copied is None
        for snapshot in () if is_refilled else earlier:
            if snapshot.original() is original:  # Such as weights that come with every item.
                snapshot.last = self._number
                return snapshot.copied
        copied = _copy(original) if copied is None else copied
        self._taken.append(_Snapshot(original, copied, self._number, is_refilled))
        return copied

    def _take_state(self, original: Any, copied: Any) -> Any:
        self.holds_state = True
        if not self._returns_state:
            return original
        # Later stages would be reading the result while the source refilled it.
        copied = _copy(original) if copied is None else copied
        self._copied_state.append((copied, original))
        return copied


class _Attributes:
    """An object's attributes by name, with no second reference to any of them."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return object.__getattribute__(self._owner, name)


def _is_plain_object(part: Any) -> bool:
    """Whether its attributes are all there is to it, and it has no resource to give up twice."""
    kind: Any = type(part)
    is_made_plainly = kind.__new__ in (object.__new__, SimpleNamespace.__new__)
    is_active = callable(part) or hasattr(kind, "__del__") or issubclass(kind, NOT_ENTERED)
    return is_made_plainly and not is_active


def _holds_memory(whole: Any) -> bool:
    """The search ends at once for anything but a buffer, a container or a plain object."""
    found = [whole]
    for part in itertools.islice(found, _MOST_LOOKED_AT):
        if _is_memory(part):
            return True
        if type(part) in (*_LISTS, *_DICTS) or isinstance(part, tuple):
            inner = part.values() if type(part) in _DICTS else part
        else:
            inner = attributes_of(part).values() if _is_plain_object(part) else ()
        found += [x for x in list(itertools.islice(inner, _MOST_LOOKED_AT)) if type(x) not in ATOMS]
    return False


def _blank_copy(original: Any) -> Any:
    if not _is_plain_object(original):
        return copy.copy(original)
    kind: Any = type(original)
    copied = kind.__new__(kind)  # Its own way of copying may go deep, or refuse.
    for name, part in attributes_of(original).items():
        object.__setattr__(copied, name, part)
    return copied


def _is_memory(part: Any) -> bool:
    return isinstance(part, _BUFFERS) or device_of(part) is not None or _is_host_tensor(part)


def _is_host_tensor(part: Any) -> bool:
    if type(part) not in tensor_types() or part.requires_grad or not part.is_cpu:
        return False
    return str(part.layout) == "torch.strided" and not (part.is_quantized or part.is_nested)


def _as_array(buffer: Any) -> Any:
    if _is_host_tensor(buffer):
        return memory_of(buffer)
    return buffer if device_of(buffer) else np.asanyarray(buffer)


def _copy(buffer: Any) -> Any:
    if isinstance(buffer, memoryview):
        return memoryview(_copy(np.asarray(buffer)))
    if device := device_of(buffer):
        with current_stream(device):
            return buffer.copy()
    copied = buffer.clone() if _is_host_tensor(buffer) else copy.copy(buffer)
    if isinstance(buffer, np.ndarray):
        copied.flags.writeable = buffer.flags.writeable
    return copied


def _contents(buffer: Any) -> tuple[Any, ...] | list[Any]:
    if isinstance(buffer, _LISTS):
        return list(buffer)
    if not _is_memory(buffer):
        parts = buffer if isinstance(buffer, dict) else attributes_of(buffer)
        return [*parts, *parts.values()]
    return checksum(to_host(_as_array(buffer)))  # type: ignore[no-any-return]


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple):
        return bool(one == other)
    return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))


def overlap(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if not (_is_memory(one) and _is_memory(other)):
        return False
    a, b = (Region(Layout.of(_as_array(x)), object) for x in (one, other))
    is_near = a.layout.device is b.layout.device and a.low < b.high and b.low < a.high
    return is_near and a.shares_memory(b)


def _pass_back(copied: Any, original: Any, originals: dict[int, Any]) -> None:
    def own(part: Any) -> Any:
        found = originals.get(id(part))
        return part if found is None else found

    if isinstance(original, dict):
        original.clear()
        original.update({key: own(part) for key, part in copied.items()})
    elif isinstance(original, list):
        original[:] = map(own, copied)
    elif isinstance(original, deque):
        original.clear()
        original.extend(map(own, copied))
    elif not _is_memory(original):
        for name, part in attributes_of(copied).items():
            object.__setattr__(original, name, own(part))
    elif isinstance(original, bytearray | array.array):
        original[:] = copied
    elif device := device_of(original):
        with current_stream(device) as stream:
            original[...] = copied
            stream.synchronize()
    else:
        _as_array(original)[...] = _as_array(copied)
