"""The arguments that a task writes, even where the example does not show it."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from anabranch.devices.structure import map_leaves
from anabranch.engine.frontends.tracing.dataflow import OUTPUTS, WRITING, definition, written_by
from anabranch.engine.frontends.tracing.locations import NativeState
from anabranch.engine.frontends.tracing.state import ReachableState, is_installed
from anabranch.engine.ir import Task
from anabranch.engine.ir.warning_filters import IGNORE_ALL, filtered
from anabranch.engine.ops.direct_call import call_directly

_VIEWS = {"T", "flat", "real", "imag", "reshape", "ravel", "view", "transpose"}
_DEEPEST = 4  # Of calls from function to function.


def needed_writable(
    task: Task, examples: Mapping[str, Any], names: list[str], state: ReachableState
) -> list[str]:
    """Those of these arrays that the task fails on if they are read-only. Compiled code shows so.

    The example's own call cannot serve for this, since some code copies a read-only array where
    it would write another. These calls are made only if `state`, from that call, can be put back.
    """
    if any(isinstance(at, NativeState) for at in state.locations):  # Such as a connection.
        return []

    def fails_on(locked: list[str]) -> bool:
        copies = map_leaves(dict(examples), _copy_if_writable)
        for name in locked:
            copies[name] = np.broadcast_to(copies[name], copies[name].shape)
        before = state.copy()
        try:
            if not before.is_partial:
                with filtered(IGNORE_ALL):
                    call_directly(task, None, copies)
        except Exception as error:
            # Cython and ctypes ask for a writable buffer even to read it.
            is_excused = task.pure and "buffer" in str(error)
            return bool(re.search("read-?only|writ(e?)able", str(error).lower())) and not is_excused
        finally:
            for change in before.changes():
                change.undo()
        return False

    return (
        [name for name in names if names == [name] or fails_on([name])] if fails_on(names) else []
    )


def _copy_if_writable(item: Any) -> Any:
    return item.copy("K") if type(item) is np.ndarray and item.flags.writeable else item


def written_arguments(fn: Callable[..., Any], names: Iterable[str]) -> list[str]:
    """Those of these positions and keywords that its source writes."""
    return [name for name in names if _writes(fn, name, _DEEPEST)]


def _writes(fn: Any, argument: str, depth: int) -> bool:
    fn = inspect.unwrap(fn) if type(fn) is not types.MethodType else fn
    if type(fn) is types.MethodType:
        return _writes(
            fn.__func__, str(int(argument) + 1) if argument.isdecimal() else argument, depth
        )
    if type(fn) is not types.FunctionType or is_installed(fn.__code__) or not depth:
        return argument in OUTPUTS or (argument == "0" and getattr(fn, "__name__", "") in WRITING)
    writes, calls = _uses(fn.__code__, argument)
    return writes or any(_writes(fn.__globals__.get(name), key, depth - 1) for name, key in calls)


@functools.lru_cache(maxsize=256)
def _uses(code: types.CodeType, argument: str) -> tuple[bool, list[tuple[str, str]]]:
    """Whether it writes the argument, and the functions that it passes that to, and as what."""
    positions = {str(i): name for i, name in enumerate(code.co_varnames[: code.co_argcount])}
    aliases, calls = {positions.get(argument, argument)}, []

    def is_alias(node: Any) -> bool:
        match node:
            case ast.Name(name):
                return name in aliases
            case ast.Subscript(owner, index):
                parts = getattr(index, "elts", [index])
                kinds = {type(part) for part in parts} - {ast.Constant, ast.UnaryOp}
                return kinds == {ast.Slice} and is_alias(owner)
            case ast.Attribute(owner, name) if name in _VIEWS:
                return is_alias(owner)
            case ast.Call(ast.Attribute(owner, name), _) if name in _VIEWS:
                return is_alias(owner)
            case ast.Call(ast.Attribute(_, "asarray"), [given], []):
                return is_alias(given)
        return False

    def is_in_alias(node: Any) -> bool:
        return is_alias(node) or (isinstance(node, ast.Subscript) and is_in_alias(node.value))

    flags = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - aliases
    for node in _in_order(definition(code), flags):
        if isinstance(node, ast.Call):
            if any(map(is_in_alias, written_by(node))):
                return True, []
            given = [*enumerate(node.args), *((item.arg, item.value) for item in node.keywords)]
            if isinstance(node.func, ast.Name):
                calls += [(node.func.id, str(key)) for key, item in given if is_alias(item)]
        elif isinstance(node, ast.For):
            aliases.difference_update(getattr(part, "id", "") for part in ast.walk(node.target))
        elif isinstance(node, ast.AugAssign) and is_in_alias(node.target):
            return True, []
        elif isinstance(node, ast.Assign):
            if any(isinstance(t, ast.Subscript) and is_in_alias(t) for t in node.targets):
                return True, []
            stays = is_alias(node.value)
            for target in node.targets:
                for name in (
                    p.id for p in getattr(target, "elts", [target]) if type(p) is ast.Name
                ):
                    (aliases.add if stays else aliases.discard)(name)
    return False, calls


def _in_order(node: Any, flags: set[str]) -> Iterator[ast.AST]:
    """What other parameters decide, as in `if in_place:`, is left to the example."""
    for child in ast.iter_child_nodes(node) if node else ():
        test = list(ast.walk(child.test)) if isinstance(child, ast.If | ast.IfExp) else []
        names = {part.id for part in test if isinstance(part, ast.Name)}
        if names and names <= flags and not any(isinstance(part, ast.Call) for part in test):
            yield from filter(_only_rebinds, ast.walk(child))
        elif isinstance(child, ast.For):
            yield from (child, *_in_order(child, flags))
        elif not isinstance(child, ast.FunctionDef | ast.Lambda):
            yield from (*_in_order(child, flags), child)


def _only_rebinds(node: ast.AST) -> bool:
    return isinstance(node, ast.Assign) and all(type(t) is ast.Name for t in node.targets)
