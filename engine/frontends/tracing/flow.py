"""Whether a value can reach a traced function's result, by the source of the code that ran.

Values are followed by name: `name` is a global or a nonlocal, `.name` an attribute of any object,
and `=name` a parameter. The order of statements is ignored, so an untaken branch counts too.
"""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from anabranch.engine.frontends.tracing.bytecode import instruction_at
from anabranch.engine.ir.recording import SourceLine

# These return nothing, whatever they are given.
_LOGS = {"print", "debug", "info", "warning", "warn", "error", "exception", "critical"}
_STORES = {"append", "appendleft", "extend", "insert", "add", "update", "put", "write"}
_READ_ANY_ATTRIBUTE = {"vars", "getattr", "asdict", "astuple", "__dict__"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Site(NamedTuple):
    """An instruction of the user's code."""

    code: CodeType
    offset: int

    @property
    def end(self) -> tuple[Any, ...]:
        """Where its expression ends in the source."""
        span: Any = instruction_at(self.code, self.offset).positions
        return self.code.co_filename, span.end_lineno, span.end_col_offset

    @property
    def line(self) -> SourceLine:
        span: Any = instruction_at(self.code, self.offset).positions
        return SourceLine(self.code.co_filename, span.lineno or self.code.co_firstlineno)


@functools.lru_cache(maxsize=32)
def _functions_in(source: str) -> dict[tuple[str, int], list[Any]]:
    found: dict[tuple[str, int], list[Any]] = {}
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTIONS):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    return found


def _functions_of(code: CodeType) -> dict[tuple[str, int], list[Any]]:
    """Those of its file, by name and first line."""
    return _functions_in("".join(linecache.getlines(code.co_filename)))


def _definition(code: CodeType) -> Any:
    candidates = _functions_of(code).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:  # Lambdas on one line.
        ends = {(line, column) for _, line, _, column in code.co_positions() if column}
        for node in sorted(candidates, key=lambda node: -node.col_offset):
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            if all(start <= position <= end for position in ends):
                return node
    return candidates[0] if candidates else None


def _is_made(code: CodeType) -> bool:
    """Whether it is the `__init__` that a dataclass was given, which only stores its arguments."""
    return code.co_name == "__init__" and code.co_filename == "<string>"


class Flow:
    def __init__(
        self, callers: Mapping[CodeType, set[Site | None]], effects: set[SourceLine | None]
    ) -> None:
        """`callers` has None for the traced function. `effects` are lines of tasks and writes."""
        self.callers = callers
        self.effects = effects
        inline = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
        found = {code: _definition(code) for code in callers if code.co_name not in inline}
        self.definitions = {code: node for code, node in found.items() if node}
        self._sourceless = [code for code, node in found.items() if not (node or _is_made(code))]
        self.callees: dict[Any, list[CodeType]] = {}
        for code in self.definitions:
            for site in filter(None, callers[code]):
                self.callees.setdefault(site.end, []).append(code)

    def lacks_source(self, site: Site | None = None) -> bool:
        return site.code in self._sourceless if site else bool(self._sourceless)

    def may_miss(self, names: set[str]) -> bool:
        """Whether they may be read in a way that cannot be followed."""
        used = {
            name
            for code in self.callers
            for name in (*code.co_names, *code.co_freevars, *code.co_varnames)
        }
        if self._sourceless and any(name.lstrip(".=") in used for name in names):
            return True
        return any(name[0] == "." for name in names) and bool(_READ_ANY_ATTRIBUTE & used)

    def from_site(self, site: Site) -> SourceLine | None:
        return site.line if _Search(self, {site.end}).run() else None

    def from_names(self, names: Iterable[str], key: str | None = None) -> SourceLine | None:
        """A line that reads them, if they reach the result. `key` narrows a dict to one item."""
        marked: set[Any] = set(names)
        if key is not None:
            marked = {(name, part) for name in marked for part in (key, ...)}
        return _Search(self, marked).run()


class _Search:
    """Marks all that depends on what is marked, until that includes the result or stops growing."""

    def __init__(self, flow: Flow, marked: set[Any]) -> None:
        self._flow = flow
        self._marked = marked
        self._lines: list[SourceLine] = []
        self._reaches = False

    def run(self) -> SourceLine | None:
        count = -1
        while count != len(self._marked) and not self._reaches:
            count = len(self._marked)
            for code, node in self._flow.definitions.items():
                self._code = code
                if isinstance(node, ast.Lambda):
                    self._statement(ast.copy_location(ast.Return(node.body), node.body), False)
                else:
                    self._block(node.body, False)
        if not (self._reaches and self._lines):
            return None
        return min(self._lines, key=lambda line: "site-packages" in line.file)

    def _names(self, node: ast.AST) -> list[Any]:
        if isinstance(node, ast.Attribute):
            return [f".{node.attr}"]
        if not isinstance(node, ast.Name):
            return []
        code = self._code
        if node.id in code.co_cellvars:
            return [node.id, (code, node.id), f"={node.id}"]
        return [(code, node.id), f"={node.id}"] if node.id in code.co_varnames else [node.id]

    def _mark(self, target: Any) -> None:
        if isinstance(target, ast.Subscript):
            key = getattr(target.slice, "value", None)
            if type(key) is str and (names := self._names(target.value)):
                self._marked |= {(names[0], key), (names[0], ...)}
            else:
                self._mark(target.value)
        elif isinstance(target, ast.Tuple | ast.List | ast.Starred):
            for part in ast.iter_child_nodes(target):
                self._mark(part)
        else:
            self._marked.update(name for name in self._names(target) if str(name)[0] != "=")

    def _passes_items(self, value: ast.AST, aliases: list[Any]) -> bool:
        """If `value` names a dict of which only some items are marked, mark those of `aliases`."""
        names = self._names(value)
        if not aliases or not any((name, ...) in self._marked for name in names):
            return False
        keys = [item[1] for item in self._marked if type(item) is tuple and item[0] in names]
        self._marked.update((alias, key) for alias in aliases for key in keys)
        return self._marked.isdisjoint(names)

    def _give_back(self) -> None:
        callers = self._flow.callers[self._code]
        self._reaches |= None in callers
        self._marked.update(site.end for site in callers if site)

    def _block(self, statements: Iterable[ast.AST], is_decided: bool) -> None:
        for statement in statements:
            self._statement(statement, is_decided)

    def _statement(self, node: Any, is_decided: bool) -> None:
        """`is_decided` says that a marked value decides whether it runs."""
        if isinstance(node, _FUNCTIONS) and self._encloses(node):
            self._mark(ast.Name(getattr(node, "name", "")))
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.Assert)):
            return
        is_alias = isinstance(node, ast.Assign) and len(node.targets) == 1 and not is_decided
        if is_alias and self._passes_items(node.value, self._names(node.targets[0])[:1]):
            return
        children = list(ast.iter_child_nodes(node))
        inner = [
            c for c in children if isinstance(c, ast.stmt | ast.excepthandler | ast.match_case)
        ]
        reads = [self._reads(child, is_decided) for child in children if child not in inner]
        depends = is_decided or any(reads)
        if inner:
            leaves = (ast.Break, ast.Continue)
            is_cut = isinstance(node, ast.For | ast.While) and (node, "cut") in self._marked
            if depends and isinstance(node, ast.For):
                self._mark(node.target)
            self._block(inner, is_cut or (is_decided if isinstance(node, ast.With) else depends))
            if isinstance(node, ast.For | ast.While):
                exits = (part for part in ast.walk(node) if isinstance(part, leaves))
                self._marked.update((node, "cut") for part in exits if part in self._marked)
        elif depends:
            self._marked.add(node)
            for target in [*getattr(node, "targets", ()), getattr(node, "target", None)]:
                self._mark(target)
                self._reaches |= isinstance(node, ast.AugAssign) and self._is_input(target)
                self._reaches |= isinstance(target, ast.Subscript) and self._is_input(target.value)
            if isinstance(node, ast.Return):
                self._give_back()
            lines = range(node.lineno, node.end_lineno + 1)
            self._reaches |= isinstance(node, ast.Raise) or any(
                (self._code.co_filename, line) in self._flow.effects for line in lines
            )

    def _encloses(self, function: Any) -> bool:
        """Whether a function that did not run here, such as a task's, uses a marked variable."""
        return function not in self._flow.definitions.values() and any(
            isinstance(part, ast.Name) and (self._code, part.id) in self._marked
            for part in ast.walk(function)
        )

    def _mark_attributes_set_by(self, name: Any) -> None:
        """For a call in a branch that the example did not take."""
        for (defined, _), functions in _functions_of(self._code).items():
            for part in ast.walk(functions[0]) if defined == name else ():
                if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                    self._mark(part)

    def _is_input(self, node: Any) -> bool:
        code = self._code
        is_parameter = getattr(node, "id", None) in code.co_varnames[: code.co_argcount]
        return (
            is_parameter and None in self._flow.callers[code] and f"={node.id}" not in self._marked
        )

    def _reads(self, node: Any, is_decided: bool) -> bool:
        if isinstance(node, ast.Lambda):
            return self._encloses(node)
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return isinstance(node, ast.Subscript) and self._reads(node.slice, is_decided)
        file = self._code.co_filename
        end = (file, getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0))
        owner, key = _item_read_by(node)
        if type(key) is str and (names := self._names(owner)):
            found = any(name in self._marked or (name, key) in self._marked for name in names)
            rest = [*ast.iter_child_nodes(owner), *getattr(node, "args", ())]
            found |= any(self._reads(part, is_decided) for part in rest)
        elif isinstance(node, ast.Call):
            found = self._call(node, self._flow.callees.get(end, []), is_decided)
        else:
            parts = [self._reads(part, is_decided) for part in ast.iter_child_nodes(node)]
            names = self._names(node)
            found = any(parts) or any({name, (name, ...)} & self._marked for name in names)
        found |= end in self._marked
        if found and hasattr(node, "lineno"):
            self._lines.append(SourceLine(file, node.lineno))
        if found and isinstance(node, ast.NamedExpr | ast.comprehension):
            self._mark(node.target)
        if found and isinstance(node, ast.Yield | ast.YieldFrom):
            self._give_back()
            self._marked |= {self._code.co_name, f".{self._code.co_name}"}
        return found

    def _call(self, node: ast.Call, callees: list[CodeType], is_decided: bool) -> bool:
        name = getattr(node.func, "attr", getattr(node.func, "id", None))
        if name in _LOGS and not callees:
            return False
        if is_decided:
            self._mark_attributes_set_by(name)
        given = [*enumerate(node.args), *((item.arg, item.value) for item in node.keywords)]
        spelled = {f".{item.value!s}" for item in node.args if isinstance(item, ast.Constant)}
        if name in ("getattr", "hasattr") and spelled & self._marked:
            return True
        marked = []
        for key, item in given:
            aliases = [(code, name) for code in callees for name in _parameters(code, [key])]
            if not self._passes_items(item, aliases) and self._reads(item, is_decided):
                marked.append(key)
        for callee in callees:
            self._marked.update((callee, name) for name in _parameters(callee, marked))
        if name in _STORES and isinstance(node.func, ast.Attribute) and not callees:
            if getattr(node.func.value, "id", None) in ("np", "numpy", "operator"):
                return bool(marked)
            if marked or is_decided:
                self._mark(node.func.value)
            return False
        # What the user's own function makes of its arguments is found by following them in it.
        is_followed = any(callee.co_name == name for callee in callees)
        return self._reads(node.func, is_decided) or (bool(marked) and not is_followed)


def _item_read_by(node: ast.AST) -> tuple[Any, Any]:
    """The dict and the constant key of `d["key"]` or `d.get("key")`."""
    match node:
        case ast.Subscript(owner, ast.Constant(key)):
            return owner, key
        case ast.Call(ast.Attribute(owner, "get" | "setdefault"), [ast.Constant(key), *_]):
            return owner, key
    return None, None


def _parameters(code: CodeType, keys: list[Any]) -> Iterator[str]:
    """Those that the arguments at these positions and keywords may go to."""
    names = [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]
    rest = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount + 2]
    for key in keys:
        if type(key) is int and key < len(names):
            yield names[key]
        else:
            yield from [key] if key in code.co_varnames else [*names, *rest]
