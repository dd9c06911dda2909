"""What keeps the packages apart, beyond the layers that import-linter holds."""

import ast
import re
import tomllib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = [
    path.relative_to(ROOT)
    for folder in ("api", "devices", "futures", "engine")
    for path in sorted((ROOT / folder).rglob("*.py"))
]
PASSED_AROUND = {
    *("Future", "FutureBase", "Event", "Stream", "Engine", "Scheduler", "Program"),
    *("Graph", "Block", "Node", "Value"),
}
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def package_of(parts):
    return "/".join(parts[:2] if parts[0] == "engine" else parts[:1]).removesuffix(".py")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in OF_NAMED_TUPLES


def is_own(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def reached_for(node):
    """The name in `other.name`, or in `getattr(other, "name")` and its kin."""
    match node:
        case ast.Attribute() if not is_own(node):
            return node.attr
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [other, ast.Constant(name), *_]):
            return None if ast.unparse(other) == "self" else name


def defined_by(kind):
    """The private attributes that a class's body declares or assigns."""
    names = set()
    for statement in kind.body:
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        names |= {getattr(target, "id", getattr(target, "name", "")) for target in targets}
    for node in ast.walk(kind):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            names.add(node.attr)
    return set(filter(is_private, names))


def private_uses(sources):
    """Each import, attribute or override that reaches for another package's private name.

    It goes by names alone. So no package may reach into an object by a name that is also private
    to a class that passes through every package, such as `Future`.
    """
    trees = {path: ast.parse(source) for path, source in sources.items()}
    classes, owners, exported = {}, defaultdict(set), defaultdict(set)
    for path, tree in trees.items():
        for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
            classes[package_of(path.parts), kind.name] = kind
            for name in defined_by(kind):
                owners[name].add(package_of(path.parts))
                if kind.name in PASSED_AROUND:
                    exported[name].add(package_of(path.parts))

    def inherited(package, kind):
        for base in kind.bases:
            name = re.sub(r"\[.*", "", ast.unparse(base)).rpartition(".")[2]
            is_local = classes.get((package, name), kind) is not kind
            for home, other in [(package, name)] if is_local else classes:
                if other == name and (parent := classes[home, name]) is not kind:
                    yield from ((home, private) for private in defined_by(parent))
                    yield from inherited(home, parent)

    for path, tree in trees.items():
        package, imported = package_of(path.parts), set()
        for node in ast.walk(tree):
            names = []
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("anabranch."):
                if package_of(node.module.split(".")[1:]) != package:
                    names = [alias.name for alias in node.names if is_private(alias.name)]
                    imported |= {alias.asname or alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in imported:
                names = [node.attr] if is_private(node.attr) else []
            elif isinstance(node, ast.ClassDef):
                foreign = {name for home, name in inherited(package, node) if home != package}
                used = {
                    n.attr for n in ast.walk(node) if isinstance(n, ast.Attribute) and is_own(n)
                }
                names = sorted(foreign & (used | defined_by(node)))
            elif name := reached_for(node):
                homes = exported[name] or owners[name]
                names = [name] if homes and package not in homes else []
            yield from (f"{path}:{node.lineno}: {name}" for name in names)


def test_no_package_uses_a_private_name_of_another():
    assert list(private_uses({path: (ROOT / path).read_text("utf-8") for path in FILES})) == []


def test_the_search_finds_imports_attributes_and_overrides():
    sources = {
        Path("engine/lower/a.py"): "class Base:\n    _kept = 1\n    def _hook(self): ...",
        Path("engine/lower/b.py"): "from anabranch.engine.lower.a import _helper\nbase._kept",
        Path("engine/upper/c.py"): (
            "from anabranch.engine.lower.a import Base, _helper\n"
            "base._kept\n"
            "class Derived(Base):\n    def _hook(self): ...\n"
            "Base._table, getattr(base, '_kept')"
        ),
    }
    found = sorted(use.removeprefix("engine/upper/c.py:") for use in private_uses(sources))
    assert found == ["1: _helper", "2: _kept", "3: _hook", "5: _kept", "5: _table"]


def test_every_package_is_installed():
    folders = {path.parent.parts for path in FILES}
    found = {".".join(["anabranch", *parts[parts[0] == "api" :]]) for parts in folders}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    assert found == set(project["tool"]["setuptools"]["packages"])
