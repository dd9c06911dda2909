"""Showing that a source only hands an array on, as in `yield x, total`, and so never refills it.

Everything else that the source's code mentions is searched for the array. The search gives up at
whatever could reach memory unseen: another thread's lock or queue, or an unknown extension.
"""

from __future__ import annotations

import dataclasses
import dis
import gc
import itertools
import logging
import mmap
import sys
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import (
    AsyncGeneratorType,
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from anabranch.devices import Device, device_of
from anabranch.devices.structure import ATOMS
from anabranch.engine.ir.contents import attributes_of
from anabranch.engine.pipelines.source_reach import LOOKS_AT_VARIABLES

_MOST_LOOKED_AT = 20_000
_LIBRARIES = frozenset(["anabranch", "numpy", *sys.stdlib_module_names])
# Their objects show the collector all that they hold, and signal no other thread or task.
_TRANSPARENT = """_abc _collections _csv _io _random abc array builtins collections dataclasses
datetime enum functools gzip io itertools numpy operator pathlib posix random re types typing"""
_PACKS = ("BUILD_CONST_KEY_MAP", "BUILD_LIST", "BUILD_MAP", "BUILD_TUPLE")
_FILLERS = ("ASYNC_GEN_WRAP", "EXTENDED_ARG", "KW_NAMES", "NOP", "PRECALL")
_LOADS = ("LOAD_CLOSURE", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME")
_INERT = (Device, logging.Logger, np.random.Generator, np.random.RandomState)
_IMMUTABLE_TYPE = 1 << 8  # Which no class that is written in Python is.


class _Unknown(Exception):
    pass


def writable_memory(source: Any) -> set[int] | None:
    """The identities of the `owner`s of what the source could write. None if that is unknown."""
    owners: set[int] = set()
    try:
        names: set[str] = set()
        pending, seen = list(_used_by(source, names)), dict[int, Any]()
        modules: list[ModuleType] = []
        while pending:
            part = pending.pop()
            if type(part) not in ATOMS and id(part) not in seen:
                seen[id(part)] = part
                if isinstance(part, np.ndarray) or device_of(part):
                    owners.add(id(owner(part)))
                if isinstance(part, ModuleType):
                    modules += [] if _package(part.__name__) in _LIBRARIES else [part]
                else:
                    pending += _parts(part, names)
                if len(seen) + len(pending) > _MOST_LOOKED_AT:
                    return None
            if not pending:  # Last, since any code may name a module's attribute.
                found = (vars(module)[n] for module in modules for n in names & vars(module).keys())
                pending = [x for x in found if type(x) not in ATOMS and id(x) not in seen]
    except Exception:  # A proxy, say, may raise anything when it is looked at.
        return None
    return owners


def owner(array: Any) -> Any:
    while (base := getattr(array, "base", None)) is not None:
        array = base.obj if isinstance(base, memoryview) else base
    return array


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _used_by(source: Any, names: set[str]) -> Iterator[Any]:
    """What it may do more with than give it out."""
    kind = type(source)
    if kind in (zip, enumerate):
        parts = source.__reduce__()[1]
        for part in parts[:1] if kind is enumerate else parts:
            yield from _used_by(part, names)
    elif kind in (GeneratorType, AsyncGeneratorType):
        frame = source.gi_frame if kind is GeneratorType else source.ag_frame
        if frame is None:
            return
        local = dict(frame.f_locals)
        variables = ChainMap(local, frame.f_globals, frame.f_builtins)
        if sys.version_info < (3, 13):  # It is a copy, which would hold them all once more.
            frame.f_locals.clear()
        yield from _on_the_stack(source, frame, local)
        yield from _Uses(frame.f_code, variables).values()
        yield from _globals_of(frame.f_code, frame.f_globals, names, only_nested=True)
    elif kind is not itertools.repeat:
        yield source


def _on_the_stack(generator: Any, frame: FrameType, local: Mapping[str, Any]) -> Iterator[Any]:
    """Such as the iterator of a `for`, which no variable holds."""
    code = frame.f_code
    cells = (*code.co_cellvars, *code.co_freevars)
    named = Counter(id(value) for name, value in local.items() if name not in cells)
    for part in gc.get_referents(generator):
        is_own_function = isinstance(part, FunctionType) and part.__code__ is code
        is_hook = part is sys.get_asyncgen_hooks().finalizer  # Its event loop's.
        if not (is_own_function or is_hook or part is frame or isinstance(part, CellType)):
            named[id(part)] -= 1
            if named[id(part)] < 0:
                yield part


def _globals_of(
    code: CodeType, space: Mapping[str, Any], names: set[str], only_nested: bool = False
) -> Iterator[Any]:
    imports = dis.opmap["IMPORT_NAME"] in code.co_code[::2]
    if imports or not LOOKS_AT_VARIABLES.isdisjoint(code.co_names) or "globals" in code.co_names:
        raise _Unknown
    names.update(code.co_names)
    if not only_nested:
        yield from (space[name] for name in code.co_names if name in space)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_of(inner, space, names)


def _parts(part: Any, names: set[str]) -> Sequence[Any]:
    if isinstance(part, FunctionType):
        held = [part.__closure__, part.__defaults__, part.__kwdefaults__, vars(part)]
        is_library = _package(part.__module__) in _LIBRARIES
        return held if is_library else [*held, *_globals_of(part.__code__, part.__globals__, names)]
    if isinstance(part, type):
        if _package(part.__module__) in _LIBRARIES:
            return []
        has_c_methods = WrapperDescriptorType in map(type, vars(part).values())
        if has_c_methods or part.__flags__ & _IMMUTABLE_TYPE:
            raise _Unknown
        return [*part.__bases__, *vars(part).values()]
    if isinstance(part, BuiltinFunctionType):
        if _package(part.__module__ or "builtins") not in _LIBRARIES:
            raise _Unknown
        return [part.__self__]
    if isinstance(part, np.ndarray):
        memory = owner(part)
        is_own = isinstance(memory, np.ndarray) and memory.flags.owndata
        if part.dtype.hasobject or not (
            is_own or isinstance(memory, bytes | bytearray | mmap.mmap)
        ):
            raise _Unknown
        return [] if type(part) is np.ndarray else [type(part), *attributes_of(part).values()]
    if device_of(part) or isinstance(part, _INERT):
        return []
    packages = {_package(kind.__module__) for kind in type(part).__mro__} & _LIBRARIES
    if not packages.issubset(_TRANSPARENT.split()) or isinstance(part, np.nditer):
        raise _Unknown
    held = [x for x in gc.get_referents(part) if type(x) not in ATOMS]
    return [type(part), *held, *([part.base] if isinstance(part, np.flatiter) else [])]


class _Uses:
    """The values of the variables that a generator's code does more with than yield them."""

    def __init__(self, code: CodeType, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._steps = [
            step
            for whole in dis.get_instructions(code)
            if whole.opname not in _FILLERS and whole.argrepr != "INTRINSIC_ASYNC_GEN_WRAP"
            for step in _singly(whole)
        ]

    def values(self) -> Iterator[Any]:
        for position, step in enumerate(self._steps):
            if step.opname.startswith(_LOADS) and step.argval in self._variables:
                value = self._variables[step.argval]
                while (name := self._attribute_at(position + 1)) and _stores(value, name):
                    value, position = attributes_of(value)[name], position + 1
                if not self._is_only_yielded(position, set()):
                    yield value

    def _attribute_at(self, position: int) -> str | None:
        step = self._steps[position]
        return step.argval if step.opname == "LOAD_ATTR" and not _effect(step) else None

    def _is_only_yielded(self, load: int, followed: set[str]) -> bool:
        depth = 1  # On the stack, of the value or of the container that it has been put in.
        for position in range(load + 1, len(self._steps)):
            step = self._steps[position]
            if depth == 1 and step.opname == "YIELD_VALUE":
                return True
            if depth == 1 and step.opname == "STORE_FAST":
                return step.argval in followed or all(
                    self._is_only_yielded(at, followed | {step.argval})
                    for at, later in enumerate(self._steps)
                    if later.opname.startswith(_LOADS) and later.argval == step.argval
                )
            if step.opcode in dis.hasjrel or step.opname in ("COPY", "SWAP"):
                return False
            depth += _effect(step)
            if depth <= 1:
                if step.opname not in _PACKS and not self._makes_a_record(position):
                    return False
                depth = 1
        return False

    def _makes_a_record(self, position: int) -> bool:
        """A call and the name that it calls begin at one place in the source."""
        call = self._steps[position]
        start = _start(call)
        earlier = (s for s in self._steps[:position] if s.opname not in ("LOAD_CONST", "PUSH_NULL"))
        ones = [step for step in earlier if _start(step) == start]
        if not call.opname.startswith("CALL") or len(ones) != 1:
            return False
        kind = self._variables.get(ones[0].argval) if ones[0].opname.startswith(_LOADS) else None
        if not isinstance(kind, type) or hasattr(kind, "__post_init__"):
            return False
        maker: Callable[..., Any] = kind.__new__ if issubclass(kind, tuple) else kind.__init__
        is_generated = isinstance(maker, FunctionType) and maker.__code__.co_filename == "<string>"
        is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_make")
        return kind in (dict, SimpleNamespace) or (is_record and is_generated)


def _stores(value: Any, name: str) -> bool:
    is_plain = not isinstance(value, np.ndarray | type) and not device_of(value)
    return is_plain and name in attributes_of(value)


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _singly(step: dis.Instruction) -> list[dis.Instruction]:
    """Python 3.13 joins two uses of variables into one instruction."""
    if "FAST" not in step.opname or type(step.argval) is not tuple:
        return [step]
    first = "LOAD_FAST" if step.opname.startswith("LOAD") else "STORE_FAST"
    second = "STORE_FAST" if step.opname.endswith("STORE_FAST") else "LOAD_FAST"
    return [
        step._replace(opname=name, opcode=dis.opmap[name], argval=variable)
        for name, variable in zip((first, second), step.argval, strict=True)
    ]


def _effect(step: dis.Instruction) -> int:
    if step.opname == "CALL":  # Python 3.11 books a part of it to the PRECALL.
        return -1 - (step.arg or 0)
    return dis.stack_effect(step.opcode, step.arg)
