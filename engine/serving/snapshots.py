"""Copies of the buffers that a source keeps, and so may refill while stages are reading them.

A plain loop is done with an item before it asks for the next. A pipeline is not, so its stages
get copies. What they write to a copy is passed back, unless the source has refilled the buffer.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

import numpy as np

from anabranch.devices import current_stream, device_of, to_host
from anabranch.devices.structure import ATOMS
from anabranch.devices.threads import guarded
from anabranch.engine.ir.errors import InputError
from anabranch.engine.runtime.regions import Layout, Region

_AMBIGUOUS = (
    "a stage wrote to memory that the source gave again, unchanged, while it was in the pipeline, "
    "so it is unknown whether the later item should see that write. If the source refills one "
    "buffer, yield a copy. If items share it on purpose, pass them as a list"
)


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _references_to_base(view: Any) -> int:
    return sys.getrefcount(view.base)


# Measured, since what the call itself adds differs between versions of Python.
_ONE_REFERENCE = _references([object()], 0)
_ONE_VIEW = _references_to_base(np.empty(1)[:])


class _Loan:
    """A buffer of the source's, and the copy that the items `first` to `last` have in its place."""

    def __init__(self, original: Any, twin: Any, number: int) -> None:
        # If the source drops an array, there is nothing to pass back.
        is_owner = isinstance(original, np.ndarray) and original.base is None
        self.original: Callable[[], Any] = ref(original) if is_owner else lambda: original
        self.twin = twin
        self.first = self.last = number
        self.given = _contents(twin)
        self.found = self.given if _is_memory(original) else _contents(original)
        self.is_refilled = False  # The source has been seen to refill this memory.
        self.is_in_doubt = False  # Whether a later item should see a write to it.

    def is_written(self) -> bool:
        return not _is_same(_contents(self.twin), self.given)

    def is_stale(self) -> bool:
        original = self.original()
        return original is None or not _is_same(_contents(original), self.found)


class Snapshots:
    """The reader calls `begin_read` and `end_read`, and the consumer `finish`."""

    def __init__(
        self, may_write_on_devices: bool, state_in: Callable[[Any], list[Any]] | None
    ) -> None:
        self._state_in = state_in
        self._may_write_on_devices = may_write_on_devices
        self._lock = guarded(threading.Lock())
        self._loans: list[_Loan] = []
        self._is_reading = False
        self._number = self._finished = -1

    def begin_read(self) -> None:
        with self._lock:
            self._is_reading = True

    def end_read(self, box: list[Any]) -> Any:
        """The item as the stages get it. `box` holds the caller's only reference, or nothing."""
        self._number += 1
        if not self._loans and (not box or type(box[0]) in ATOMS):
            self._is_reading = False
            return box.pop() if box else None
        with self._lock:
            self._is_reading = False
            # Runs take turns on memory that they write, which a copy would hide from them.
            state = self._state_in(box[0]) if box and self._state_in else []
            item = self._part(box, 0, False, {id(part): part for part in state}) if box else None
            self._settle()
            return item

    def finish(self, number: int) -> None:
        """No stage has the items up to `number` any more."""
        self._finished = number
        if self._loans:
            with self._lock:
                self._settle()

    def _settle(self) -> None:
        loans, remaining = self._loans, []
        originals = {id(loan.twin): loan.original() for loan in loans}
        for loan in loans:
            if loan.is_in_doubt and loan.first <= self._finished and loan.is_written():
                self._loans = []
                raise InputError(_AMBIGUOUS)
            # During a read, the source may be halfway through refilling it.
            if loan.last > self._finished or self._is_reading:
                if loan.is_in_doubt or loan.original() is not None:
                    remaining.append(loan)
            elif (original := loan.original()) is None or loan.is_refilled:
                continue
            elif loan.is_written() and not loan.is_stale():
                _pass_back(loan.twin, original, originals)
        self._loans = remaining  # Only now, since whoever finds none does not take the lock.

    def _part(self, holder: Any, key: Any, is_kept: bool, made: dict[int, Any]) -> Any:
        """`holder[key]`, or a copy. `is_kept` says that the source can still reach `holder`."""
        is_kept = is_kept or _references(holder, key) > _ONE_REFERENCE
        part = holder[key]
        if type(part) in ATOMS:
            return part
        if id(part) not in made:
            made[id(part)] = part  # Which is what a cycle finds.
            made[id(part)] = self._replacement(part, is_kept, made)
        return made[id(part)]

    def _replacement(self, part: Any, is_kept: bool, made: dict[int, Any]) -> Any:
        if _is_memory(part):
            return self._lend(part) if _may_be_refilled(part, is_kept) else part
        if type(part) in (list, dict):
            keys = range(len(part)) if type(part) is list else list(part)
            changed = self._changed(part, keys, is_kept, made)
            if not (is_kept or changed):
                return part
            twin = part.copy()
            for key, new in changed.items():
                twin[key] = new
            return self._lend(part, twin) if is_kept else twin
        if type(part) is tuple or (isinstance(part, tuple) and hasattr(part, "_make")):
            changed = self._changed(part, range(len(part)), is_kept, made)
            parts = (changed.get(position, old) for position, old in enumerate(part))
            return getattr(part, "_make", tuple)(parts) if changed else part
        if dataclasses.is_dataclass(type(part)):
            fields = _fields(part)
            if changed := self._changed(fields, list(fields), is_kept, made):
                twin = copy.copy(part)
                for name, new in changed.items():
                    object.__setattr__(twin, name, new)  # It may be frozen.
                return self._lend(part, twin) if is_kept else twin
        return part

    def _changed(
        self, holder: Any, keys: Iterable[Any], is_kept: bool, made: dict[int, Any]
    ) -> dict[Any, Any]:
        keys = [key for key in keys if type(holder[key]) not in ATOMS]
        parts = {key: self._part(holder, key, is_kept, made) for key in keys}
        return {key: new for key, new in parts.items() if new is not holder[key]}

    def _lend(self, original: Any, twin: Any = None) -> Any:
        if device_of(original) and not self._may_write_on_devices:
            return _copy(original)  # Looking for writes would make the host wait for the device.
        earlier = [loan for loan in self._loans if _overlap(loan.original(), original)]
        earlier = [loan for loan in earlier if loan.first < self._number]
        is_refilled = any(
            loan.is_refilled
            or loan.is_stale()
            or (twin is not None and not _is_same(_contents(twin), loan.given))
            for loan in earlier
        )
        for loan in earlier:
            loan.is_refilled = is_refilled
            # An unchanged container is taken to be shared, as a log is. Items that have one copy
            # between them are in doubt once it turns out to be refilled.
            loan.is_in_doubt = loan.first < loan.last if is_refilled else twin is None
        for loan in () if is_refilled else earlier:
            if loan.original() is original:  # Such as weights that come with every item.
                loan.last = self._number
                return loan.twin
        loan = _Loan(original, _copy(original) if twin is None else twin, self._number)
        loan.is_refilled = is_refilled
        self._loans.append(loan)
        return loan.twin


def _fields(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return vars(record)  # type: ignore[no-any-return]
    names = (field.name for field in dataclasses.fields(record))
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _is_memory(part: Any) -> bool:
    return isinstance(part, np.ndarray | bytearray | memoryview) or device_of(part) is not None


def _may_be_refilled(buffer: Any, is_kept: bool) -> bool:
    if isinstance(buffer, memoryview):
        return not isinstance(buffer.obj, bytes)
    if getattr(buffer, "base", None) is None:
        return is_kept and (not isinstance(buffer, np.ndarray) or buffer.flags.writeable)
    is_kept = is_kept or _references_to_base(buffer) > _ONE_VIEW
    base = buffer.base
    if _is_memory(base):
        return _may_be_refilled(base, is_kept)
    try:
        return not memoryview(base).readonly  # Bytes, or a mapped file.
    except TypeError:  # Another library's memory.
        return True


def _copy(buffer: Any) -> Any:
    if isinstance(buffer, memoryview):
        return memoryview(_copy(np.asarray(buffer)))
    if device := device_of(buffer):
        with current_stream(device):
            return buffer.copy()
    twin = copy.copy(buffer)
    if isinstance(buffer, np.ndarray):
        twin.flags.writeable = buffer.flags.writeable
    return twin


def _contents(buffer: Any) -> bytes | list[Any]:
    if isinstance(buffer, list):
        return list(buffer)
    if not _is_memory(buffer):
        parts = buffer if isinstance(buffer, dict) else _fields(buffer)
        return [*parts, *parts.values()]
    return np.asarray(to_host(buffer) if device_of(buffer) else buffer).tobytes()


def _is_same(one: bytes | list[Any], other: bytes | list[Any]) -> bool:
    if isinstance(one, bytes):
        return one == other
    return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))


def _overlap(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if not (_is_memory(one) and _is_memory(other)):
        return False
    a, b = (Region(Layout.of(x if device_of(x) else np.asarray(x)), object) for x in (one, other))
    is_near = a.layout.device is b.layout.device and a.low < b.high and b.low < a.high
    return is_near and a.shares_memory(b)


def _pass_back(twin: Any, original: Any, originals: dict[int, Any]) -> None:
    def own(part: Any) -> Any:
        found = originals.get(id(part))
        return part if found is None else found

    if isinstance(original, dict):
        original.clear()
        original.update((key, own(part)) for key, part in twin.items())
    elif isinstance(original, list):
        original[:] = map(own, twin)
    elif not _is_memory(original):
        for name, part in _fields(twin).items():
            object.__setattr__(original, name, own(part))
    elif isinstance(original, bytearray):
        original[:] = twin
    elif device := device_of(original):
        with current_stream(device) as stream:
            original[...] = twin
            stream.synchronize()
    else:
        np.asanyarray(original)[...] = twin
