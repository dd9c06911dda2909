"""Whether a value can reach a traced function's result, by the source of the code that ran.

Values are followed by name: `name` is a global or a nonlocal, `.name` an attribute, and `=name` a
parameter. Attributes of one name count as one, unless the frames have shown whose they are.
The order of statements is mostly ignored, so an untaken branch counts too.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from anabranch.engine.frontends.python_syntax import syntax_tree
from anabranch.engine.frontends.tracing.bytecode import code_of, instruction_at, offset_of
from anabranch.engine.frontends.tracing.locations import UNNAMED, Change, Name
from anabranch.engine.frontends.tracing.owners import Owners
from anabranch.engine.frontends.tracing.state import REACH_ANY_ATTRIBUTE
from anabranch.engine.ir.recording import SourceLine

# These return nothing, whatever they are given.
_LOGS = {"print", "debug", "info", "warning", "warn", "error", "exception", "critical"}
STORES = {"append", "appendleft", "extend", "insert", "add", "update", "put", "write"}
# Methods that change their object, functions that change their first argument, and parameters.
_CHANGING = STORES | {"fill", "sort", "reverse", "pop", "popleft", "remove", "discard", "clear"}
WRITING = {"shuffle", "copyto", "put", "putmask", "place", "fill_diagonal", "at", "heappush"}
OUTPUTS = {"out", "output"}
_MODULES = ("np", "numpy", "operator", "xp", "cp", "cupy", "torch")
_ENDING = {"exit", "_exit", "abort", "fail"}
# These raise once their object is empty, unless they get more than so many arguments.
_TAKING = {"next": 1, "heappop": 1, "popitem": 0, "popleft": 0, "get_nowait": 0, "__next__": 0}
_TAKING |= {"pop": 1, "send": 1}
_RUN_OUT = {"StopIteration", "IndexError", "KeyError", "LookupError", "Empty", "QueueEmpty"}
_RUN_OUT |= {"Exception", "BaseException"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SOME = object()  # In place of an attribute's owner: at least one object's is marked.
_JUMPS = (ast.Break, ast.Continue, ast.Return)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Site(NamedTuple):
    """An instruction of the user's code."""

    code: CodeType
    offset: int

    @classmethod
    def of(cls, frame: FrameType) -> Site:
        return cls(code_of(frame), offset_of(frame))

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
        tree = syntax_tree(source)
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


def definition(code: CodeType) -> Any:
    candidates = _functions_of(code).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:  # Lambdas on one line.
        ends = {(line, column) for _, line, _, column in code.co_positions() if column}
        for node in sorted(candidates, key=lambda node: -node.col_offset):
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            if all(start <= position <= end for position in ends):
                return node
    return candidates[0] if candidates else None


def is_dataclass_init(code: CodeType) -> bool:
    """A dataclass is given one that has no source, and only stores its arguments."""
    return code.co_name == "__init__" and code.co_filename == "<string>"


def written_by(call: ast.Call) -> list[ast.expr]:
    """What a call of NumPy or of the standard library changes."""
    name, owner = _name_called(call), getattr(call.func, "value", None)
    written = [item.value for item in call.keywords if item.arg in OUTPUTS]
    if owner and name in _CHANGING and getattr(owner, "id", None) not in _MODULES:
        return [owner]
    return written + call.args[:1] if name in WRITING else written


def _name_called(call: ast.Call) -> Any:
    return getattr(call.func, "attr", getattr(call.func, "id", None))


@functools.lru_cache(maxsize=256)
def _comprehension_variables(function: ast.AST) -> dict[ast.AST, tuple[ast.AST, str]]:
    """For each use of one, its comprehension and its name."""
    found: dict[ast.AST, tuple[ast.AST, str]] = {}
    for node in ast.walk(function):  # Outer ones first.
        if isinstance(node, _COMPREHENSIONS):
            names = {getattr(p, "id", None) for g in node.generators for p in ast.walk(g.target)}
            outside = set(ast.walk(node.generators[0].iter))
            for part in ast.walk(node):
                if isinstance(part, ast.Name) and part.id in names and part not in outside:
                    found[part] = (node, part.id)
    return found


def _catches_running_out(node: ast.AST) -> bool:
    kinds = [h.type or ast.Name("Exception") for h in getattr(node, "handlers", ())]
    for item in getattr(node, "items", ()):
        if isinstance(call := item.context_expr, ast.Call) and _name_called(call) == "suppress":
            kinds += call.args
    parts = (part for kind in kinds for part in ast.walk(kind))
    return any(getattr(part, "attr", getattr(part, "id", None)) in _RUN_OUT for part in parts)


class DataFlow:
    def __init__(
        self,
        callers: Mapping[CodeType, set[Site | None]],
        effects: set[SourceLine | None],
        owners: Owners,
    ) -> None:
        """`callers` has None for the traced function, and no site for code that was not watched.

        `effects` are the lines of tasks and writes.
        """
        self.callers = callers
        self.effects = effects
        self.owners = owners
        self.counts_raises = True
        inline = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
        found = {code: definition(code) for code in callers if code.co_name not in inline}
        self.definitions = {code: node for code, node in found.items() if node}
        self.nodes = set(self.definitions.values())
        self._sourceless = {c for c in found.keys() - self.definitions if not is_dataclass_init(c)}
        self.callees: dict[Any, list[CodeType]] = {}  # By the call's end, or else by name.
        for code in self.definitions:
            ends: list[Any] = [site.end for site in callers[code] if site]
            for key in ends or [code.co_name]:
                self.callees.setdefault(key, []).append(code)
        self._used = {
            name
            for code in callers
            for name in (*code.co_names, *code.co_freevars, *code.co_varnames)
        }

    @classmethod
    def of_tasks(cls, codes: Iterable[CodeType], roots: list[CodeType]) -> DataFlow:
        """A task runs in each run, so it raises what it should: only its result counts."""
        flow = cls({code: {None} if code in roots else set() for code in codes}, set(), Owners())
        flow.counts_raises = False
        return flow

    def lacks_source(self, site: Site | None = None) -> bool:
        return site.code in self._sourceless if site else bool(self._sourceless)

    def may_miss(self, names: set[str]) -> bool:
        """Whether they may be read in a way that cannot be followed."""
        if self._sourceless and any(name.lstrip(".=") in self._used for name in names):
            return True
        return any(name[0] == "." for name in names) and bool(REACH_ANY_ATTRIBUTE & self._used)

    def from_sites(self, sites: Iterable[Site]) -> SourceLine | None:
        return _TaintSearch(self, {site.end for site in sites}).run()

    def from_names(self, names: Iterable[str]) -> SourceLine | None:
        """A line that reads them, if they reach the result."""
        return _TaintSearch(self, {key for name in names for key in _keys_of(Name(name))}).run()

    def from_changes(self, changes: Iterable[Change], run_out: bool = False) -> SourceLine | None:
        """`run_out` says that taking items from them will fail in a later call."""
        marked: set[Any] = set()
        for change in changes:
            keys = [key for name in change.names for key in _keys_of(name)]
            items = () if change.item is None else (change.item, ...)
            marked.update([(key, item) for key in keys for item in items] or keys)
        return _TaintSearch(self, marked, run_out).run()


def _keys_of(name: Name) -> list[Any]:
    texts = {name.text, re.sub(r"^\._[^_]\w*?(?=__\w)", ".", name.text)}  # A private one, too.
    if name.owner is None:
        return list(texts)
    return [(owner, text) for text in texts for owner in (name.owner, _SOME)]


class _TaintSearch:
    """Marks all that depends on what is marked, until that includes the result or stops growing."""

    def __init__(self, flow: DataFlow, marked: set[Any], run_out: bool = False) -> None:
        self._flow = flow
        self._run_out = run_out
        self._handler: ast.AST | None = None  # The statement that would catch that failure.
        self._marked = marked
        self._lines: list[SourceLine] = []
        self._reaches = False

    def run(self) -> SourceLine | None:
        count = 0
        while count != len(self._marked) and not self._reaches:
            count = len(self._marked)
            for code, node in self._flow.definitions.items():
                self._code, self._inner_variables = code, _comprehension_variables(node)
                if isinstance(node, ast.Lambda):
                    self._statement(ast.copy_location(ast.Return(node.body), node.body), False)
                else:
                    self._block(node.body, False)
        if not (self._reaches and self._lines):
            return None
        return min(self._lines, key=lambda line: "site-packages" in line.file)

    def _names(self, node: ast.AST, *, is_stored: bool = False) -> list[Any]:
        """The keys that a read of it depends on, or that a store to it marks."""
        code = self._code
        if isinstance(node, ast.Attribute):
            name, owners = f".{node.attr}", self._flow.owners.of(code, node.value)
            if owners is None or not self._inner_variables.keys().isdisjoint(ast.walk(node)):
                return [name] if is_stored else [name, (_SOME, name)]
            return [(_SOME, name) if is_stored else name, *((owner, name) for owner in owners)]
        if not isinstance(node, ast.Name):
            return []
        if node in self._inner_variables:
            return [self._inner_variables[node]]
        own = [(code, node.id)] if is_stored else [(code, node.id), f"={node.id}"]
        if node.id in code.co_cellvars:
            return [node.id, *own]
        return own if node.id in code.co_varnames else [node.id]

    def _mark(self, target: Any, *, in_place: bool = False) -> None:
        if isinstance(target, ast.Subscript):
            key = getattr(target.slice, "value", None)
            if type(key) is str and (names := self._names(target.value, is_stored=True)):
                self._marked.update((name, part) for name in names for part in (key, ...))
            else:
                self._mark(target.value, in_place=True)
        elif isinstance(target, ast.Tuple | ast.List | ast.Starred):
            for part in ast.iter_child_nodes(target):
                self._mark(part, in_place=in_place)
        else:
            self._marked.update(self._names(target, is_stored=True))
            if in_place and isinstance(target, ast.Name):
                self._marked.add(("in place", self._code, target.id))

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
        if not callers:
            name = self._code.co_name
            self._marked |= {name, f".{name}", self._flow.definitions[self._code]}

    def _block(self, statements: Iterable[ast.AST], is_decided: bool) -> None:
        for statement in statements:
            self._statement(statement, is_decided)
            # What follows an early return or a `continue` runs only if that does not.
            is_decided = is_decided or any((statement, kind) in self._marked for kind in _JUMPS)

    def _statement(self, node: Any, is_decided: bool) -> None:
        """`is_decided` says that a marked value decides whether it runs."""
        if isinstance(node, _FUNCTIONS) and self._encloses(node):
            self._mark(ast.Name(getattr(node, "name", "")))
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            return
        if isinstance(node, ast.Assert):  # Its message is read only once it has failed.
            self._reaches |= self._flow.counts_raises and self._reads(node.test, False)
            return
        is_alias = isinstance(node, ast.Assign) and len(node.targets) == 1 and not is_decided
        aliases = self._names(node.targets[0], is_stored=True) if is_alias else []
        if aliases and self._passes_items(node.value, aliases):
            return
        children = list(ast.iter_child_nodes(node))
        inner = [
            c for c in children if isinstance(c, ast.stmt | ast.excepthandler | ast.match_case)
        ]
        reads = [self._reads(child, is_decided) for child in children if child not in inner]
        depends = is_decided or any(reads)
        if inner:
            is_cut = isinstance(node, ast.For | ast.While) and (node, "cut") in self._marked
            if depends and isinstance(node, ast.For):
                self._mark(node.target)
            if depends and isinstance(node, ast.match_case):
                for part in ast.walk(node.pattern):
                    self._mark(ast.Name(getattr(part, "name", None) or ""))
            is_decided = is_cut or (is_decided if isinstance(node, ast.With) else depends)
            outer = self._handler
            for field in ("body", "handlers", "cases", "orelse", "finalbody"):
                is_caught = self._run_out and field == "body" and _catches_running_out(node)
                self._handler = node if is_caught else outer
                may_be_skipped = (node, "fails") in self._marked and field != "finalbody"
                self._block(getattr(node, field, ()), is_decided or may_be_skipped)
            for kind in _JUMPS:
                if any((part, kind) in self._marked for part in inner):
                    is_loop = isinstance(node, ast.For | ast.While)
                    if is_loop and kind is not ast.Continue:
                        self._marked.add((node, "cut"))
                    if not is_loop or kind is ast.Return:
                        self._marked.add((node, kind))
        elif depends:
            if is_decided and isinstance(node, _JUMPS):
                self._marked.add((node, type(node)))
            for target in [*getattr(node, "targets", ()), getattr(node, "target", None)]:
                self._mark(target)
                self._reaches |= isinstance(node, ast.AugAssign) and self._is_input(target)
                self._reaches |= isinstance(target, ast.Subscript) and self._is_input(target.value)
            if isinstance(node, ast.Return):
                self._give_back()
            lines = range(node.lineno, node.end_lineno + 1)
            self._reaches |= isinstance(node, ast.Raise) and is_decided and self._flow.counts_raises
            self._reaches |= any(
                (self._code.co_filename, line) in self._flow.effects for line in lines
            )

    def _encloses(self, function: Any) -> bool:
        """Whether a function that did not run here, such as a task's, uses a marked variable."""
        defaults = [*function.args.defaults, *filter(None, function.args.kw_defaults)]
        if function in self._marked or any(self._reads(part, False) for part in defaults):
            return True
        return function not in self._flow.nodes and any(
            isinstance(part, ast.Name) and (self._code, part.id) in self._marked
            for part in ast.walk(function)
        )

    def _mark_effects_of(self, name: Any) -> None:
        """For a call that a marked value decides on, which the example may not have made."""
        ends = name in _ENDING
        for (defined, _), functions in _functions_of(self._code).items():
            if defined == name:
                ends |= any(isinstance(statement, ast.Raise) for statement in functions[0].body)
                for part in ast.walk(functions[0]):
                    if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                        self._marked.add(f".{part.attr}")
                    elif isinstance(part, ast.Global | ast.Nonlocal):
                        self._marked.update(part.names)
        self._reaches |= ends and self._flow.counts_raises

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
            found = self._call(node, end, is_decided)
        else:
            parts = [self._reads(part, is_decided) for part in ast.iter_child_nodes(node)]
            names = self._names(node)
            found = any(parts) or any({name, (name, ...)} & self._marked for name in names)
        found |= end in self._marked
        if found and hasattr(node, "lineno"):
            self._lines.append(SourceLine(file, node.lineno))
        if found and isinstance(node, ast.NamedExpr | ast.comprehension):
            self._mark(node.target)
        if found and isinstance(node, ast.withitem):
            self._mark(node.optional_vars)
        if found and isinstance(node, ast.Yield | ast.YieldFrom):
            self._give_back()
            self._marked |= {self._code.co_name, f".{self._code.co_name}"}
        return found

    def _call(self, node: ast.Call, end: Any, is_decided: bool) -> bool:
        name = _name_called(node)
        callees = self._flow.callees.get(end) or self._flow.callees.get(name, [])
        if name in _LOGS and not callees:
            return False
        if is_decided:
            self._mark_effects_of(name)
        given = [*enumerate(node.args), *((item.arg, item.value) for item in node.keywords)]
        spelled = {f".{item.value!s}" for item in node.args if isinstance(item, ast.Constant)}
        if name in ("getattr", "hasattr") and any(
            {key, (_SOME, key)} & self._marked for key in spelled
        ):
            return True
        marked = []
        for key, item in given:
            aliases = [(code, name) for code in callees for name in _parameters(code, [key])]
            if not self._passes_items(item, aliases) and self._reads(item, is_decided):
                marked.append(key)
        # What the user's own function makes of its arguments is found by following them in it.
        followed = [callee for callee in callees if callee.co_name == name]
        for callee in callees:
            self._marked.update((callee, name) for name in _parameters(callee, marked))
            for key, item in given:
                names = _parameters(callee, [key]) if followed else callee.co_varnames
                if any(("in place", callee, name) in self._marked for name in names):
                    self._mark(item, in_place=True)
        function = node.func
        if isinstance(function, ast.Attribute) and hasattr(np.ndarray, name) and not callees:
            function = function.value  # `x.sum()` has nothing to do with a meter's `sum`.
        found = self._reads(function, is_decided) or (bool(marked) and not followed)
        takes = self._run_out and not callees and len(node.args) <= _TAKING.get(name, -1)
        if takes and (found or UNNAMED in self._marked) and not is_decided:
            self._marked.add((self._handler, "fails"))
            self._reaches |= self._handler is None
            self._lines.append(SourceLine(self._code.co_filename, node.lineno))
        written = [] if callees else written_by(node)
        if found or is_decided or end in self._marked:
            self._marked |= spelled if name == "setattr" else set()
            for target in written:
                self._mark(target, in_place=True)
                self._reaches |= self._is_input(target)
        return found and not (name in STORES and written == [getattr(node.func, "value", None)])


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
