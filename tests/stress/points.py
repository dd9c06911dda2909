"""Where the explorer may stop a thread: in which modules, and before which instructions.

Every module counts unless it is listed here, so code that moves or is new is stepped through.
"""

import ast
import dis
import importlib
import os
import re
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, MappingView
from functools import cache, reduce
from pathlib import Path
from queue import SimpleQueue
from types import GeneratorType

import anabranch as ab

# The folder that all our frames lie under. It is not resolved, since an install may be of links.
OURS = str(Path(ab.__file__).parent) + os.sep

# One of these that makes a lock, a queue or a thread is stepped through all the same.
WITHOUT_SHARED_STATE = {
    "cli": "it only calls the public names",
    "devices.reach": "a search of the caller's objects",
    "devices.sim.array": "arithmetic, which logs its accesses under the simulator's lock",
    "devices.sim.indexing": "arithmetic",
    "devices.sim.namespace": "arithmetic",
    "devices.structure": "a search of the caller's objects",
    "engine.compiler": "one thread makes a plan, and nothing changes it afterwards",
    "engine.frontends": "one thread builds a graph",
    "engine.ir": "a program has its own copy of the graph, and only reads it",
    "engine.ops": "functions of their arguments",
    "engine.passes": "functions from a graph to a graph",
}
# These wait where no schedule can follow. Each has the tests that race it with real threads.
OUT_OF_REACH = {
    "devices.cuda": "tests/gpu",  # In the driver.
    "engine.cluster": "tests/engine/cluster",  # For other processes.
    "engine.kernels": "tests/engine/kernels",  # In compiled code, and for the compiler's process.
}

_MAKES_PRIMITIVE = re.compile(r"\b(R?Lock|SimpleQueue|threading\.Thread)\(|(?<!def)(?<!\.) spawn\(")
# Parts of the names of the instructions that read or change an object, in any version of Python.
# The first kind read what the instruction before them has left, and nothing else.
_READS_LAST = re.compile("IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT|EXTEND|UPDATE|MERGE|CONTAINS|UNPACK")
_SHARING = re.compile(
    f"{_READS_LAST.pattern}|ATTR|METHOD|SUBSCR|(BINARY|STORE)_SLICE|^CALL(?!_INTRINSIC)"
    "|BEFORE_WITH|FOR_ITER|(BINARY|COMPARE)_OP|(LOAD|STORE)_(GLOBAL|DEREF)"
)
_MAKES_BOOL = {"IS_OP", "COMPARE_OP", "CONTAINS_OP", "TO_BOOL", "UNARY_NOT"}
_VARIABLE_LOADS = {"LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"}
# These look into no container. What `map` and the like will read, they read when they are iterated.
_PURE = {"cast", "filter", "get_ident", "id", "isinstance", "map", "partial", "super", "type"}
_METHODS_IN_C = {
    name
    for kind in (OrderedDict, SimpleQueue, deque, list, set, type(threading.Lock()), GeneratorType)
    for name in dir(kind)
} - {"__init__"}
_MUTABLE = (dict, list, set, deque, Iterator, MappingView)


@cache
def sources():
    """The text of each of our modules, by its name within the package."""
    paths = (
        Path(folder, name)
        for folder, _, names in os.walk(OURS, followlinks=True)
        for name in names
        if name.endswith(".py") and name != "__main__.py"
    )
    return {
        ".".join(path.relative_to(OURS).with_suffix("").parts): path.read_text("utf-8")
        for path in sorted(paths)
    }


def is_under(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def makes_primitive(name):
    return bool(_MAKES_PRIMITIVE.search(sources()[name]))


@cache
def stepped_modules():
    """By name. They are imported now, since a thread that stops in an import holds a real lock."""
    return {
        name: importlib.import_module(f"anabranch.{name}".removesuffix(".__init__"))
        for name in sources()
        if not is_under(name, OUT_OF_REACH)
        and (makes_primitive(name) or not is_under(name, WITHOUT_SHARED_STATE))
    }


def _has_self(step):
    """Whether it leaves `self` on the stack. Later versions load two variables at once."""
    return bool(step) and "LOAD_FAST" in step.opname and "self" in step.argrepr.split(", ")


class Points:
    """The instructions of some files that can touch what another thread can change.

    To stop before any other instruction is the same as to stop at the next of these.
    """

    def __init__(self, files):
        self.files = frozenset(files)
        self._assigned = set()  # Names of attributes.
        self._defined = set()  # Of functions and classes, whose own instructions are points.
        self._callees = {}  # The name that each call is made by, by where the call ends.
        # What may change after a constructor has set it, with the classes on which. None is any.
        self._changing = defaultdict(set)
        self._known = {}  # By id, since a code object is slow to hash.
        for file in self.files:
            self._read(ast.parse(Path(file).read_text("utf-8")), file, None, None)

    def _read(self, node, file, kind, function):
        if isinstance(node, ast.Global | ast.Nonlocal):
            for name in node.names:
                self._changing[name].add(None)
        elif isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            self._assigned.add(node.attr)
            is_own = getattr(node.value, "id", None) == "self"
            if not (is_own and function == "__init__"):
                self._changing[node.attr].add(kind if is_own else None)
        elif isinstance(node, ast.Call):
            self._callees[file, node.end_lineno, node.end_col_offset] = node.func
        elif isinstance(node, ast.ClassDef):
            self._defined.add(kind := node.name)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            self._defined.add(function := node.name)
        for child in ast.iter_child_nodes(node):
            self._read(child, file, kind, function)

    def in_code(self, code):
        """By offset: the instruction, and the variable and attributes that give its operand."""
        if id(code) not in self._known:
            found, path, before = {}, (), None
            is_new = code.co_name == "__init__" and not code.co_cellvars  # Nobody else has `self`.
            for step in dis.get_instructions(code):
                is_of_self = path == ("self",) and step.opname in ("LOAD_ATTR", "STORE_ATTR")
                is_of_self &= step.argval not in self._defined  # A method is given the object.
                is_new &= step.argval != "super" and (is_of_self or not _has_self(before))
                if step.is_jump_target:
                    path, before = (), None
                is_sharing = _SHARING.search(step.opname) and not (is_new and is_of_self)
                if is_sharing and self._may_share(code, before, step):
                    found[step.offset] = step, path
                if step.opname in _VARIABLE_LOADS:
                    path = (step.argval,)
                else:
                    path = (*path, step.argval) if path and step.opname == "LOAD_ATTR" else ()
                before = step
            self._known[id(code)] = code, found
        return self._known[id(code)][1]

    def _may_share(self, code, before, step):
        name, last = step.opname, before and before.opname
        if name.startswith("LOAD") or name.endswith("DEREF"):
            return step.argval in self._changing
        if name.startswith("CALL") and name != "CALL_FUNCTION_EX":
            end = code.co_filename, step.positions.end_lineno, step.positions.end_col_offset
            return not self._is_harmless(self._callees.get(end), code)
        if _READS_LAST.search(name):
            return last not in _MAKES_BOOL
        return not (name == "COMPARE_OP" and last == "LOAD_CONST")

    def _is_harmless(self, callee, code):
        if isinstance(callee, ast.Name):
            is_variable = callee.id in code.co_varnames + code.co_freevars + code.co_cellvars
            return not is_variable and (callee.id in _PURE or callee.id in self._defined)
        name = getattr(callee, "attr", None)
        return name in self._defined and name not in _METHODS_IN_C and name not in self._assigned

    def is_private(self, frame):
        """Whether the point that `frame` is at shares nothing after all, given its operand."""
        step, path = self.in_code(frame.f_code)[frame.f_lasti]
        try:
            variable, *attributes = path
            scope = frame.f_locals if variable in frame.f_locals else frame.f_globals
            operand = reduce(getattr, attributes, scope[variable])
        except (ValueError, LookupError, AttributeError):
            return False
        if _READS_LAST.search(step.opname):
            return not isinstance(operand, _MUTABLE)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            kinds = {None, *(kind.__name__ for kind in type(operand).__mro__)}
            is_fixed = "LOAD" in step.opname and kinds.isdisjoint(self._changing[step.argval])
            return is_fixed or isinstance(operand, threading.local | tuple)
        return False


@cache
def our_points(without=()):
    modules = stepped_modules()
    return Points(modules[name].__file__ for name in modules if not is_under(name, without))
