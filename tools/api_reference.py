"""Write docs/api.md from the public names and their docstrings.

python -m tools.api_reference
"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import anabranch as ab
from anabranch.engine.programs.runnable import Runnable
from anabranch.engine.runtime.closing import Closable
from anabranch.futures.base import FutureBase

PAGE = Path(__file__).parents[1] / "docs/api.md"
MODULES = (ab, ab.ir, ab.passes, ab.testing)
# Users get these from a method, and never call the class.
MADE_FOR_USERS = (
    ab.Event,
    ab.Group,
    ab.Jitted,
    ab.Profile,
    ab.Program,
    ab.Session,
    ab.Statistics,
    ab.ir.Block,
    ab.ir.Node,
    ab.ir.Value,
)
PROTOCOLS = ("__call__", "__iter__", "__await__", "__enter__", "__aenter__")
UNSHOWN_BASES = (
    "object",
    "ABC",
    "FutureBase",
    "Generic",
    "Opaque",
    "Closable",
    "Runnable",
    "LocalRunnable",
    "tuple",
)
# Members that our packages use of each other. They are not public, and may change.
INTERNAL = {
    Closable: "begin_closing close_async is_own_work",
    Runnable: """after_closing belongs_to bytes_held compiled contents interface let_go new_run
        note_warm_up refusal submit_bound""",
    ab.Event: "acknowledge fired has_passed inherited notify poll source",
    FutureBase: " ".join(vars(FutureBase)),
    ab.Graph: "pack",
    ab.Lazy: "run_once stream_lease unstarted",
    ab.Stream: "backend_stream",
    ab.ir.Block: "input_node insert output_node",
    ab.ir.Node: """errstate following in_errstate op operand_names operands operands_named order
        preceding task_views viewed written""",
    ab.ir.Type: "held may_hold_arrays",
    ab.ir.Value: "use_set",
}
LEAD = """# API reference

Every public name, from its docstring. These keep working in every later release, as do the
attributes that the manual names. Modules and members that are not listed here are private.
`python -m tools.api_reference` writes this page.
"""


class Entry(NamedTuple):
    module: str
    name: str  # A member's is `Class.member`.
    signature: str  # Empty for what is not called.
    item: Any


def signature_of(function, drops_self=False):
    parameters = list(inspect.signature(function).parameters.values())[drops_self:]
    bare = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare))


def members(kind):
    """Its own methods and attributes, with those of bases that have no entry."""
    exported = [getattr(module, name) for module in MODULES for name in module.__all__]
    internal = {name for base in kind.__mro__ for name in INTERNAL.get(base, "").split()}
    for base in kind.__mro__:
        is_ours = base.__module__.startswith("anabranch")
        if base is kind or (is_ours and not any(base is item for item in exported)):
            for name, member in vars(base).items():
                if name in PROTOCOLS or not (name.startswith("_") or name in internal):
                    yield name, member


def class_entries(module, name, kind):
    is_called = kind not in MADE_FOR_USERS and not issubclass(kind, BaseException)
    yield Entry(module, name, signature_of(kind) if is_called else "", kind)
    for member_name, member in sorted(dict(reversed(list(members(kind)))).items()):
        function = getattr(member, "__func__", member)
        is_function = inspect.isfunction(function)
        drops_self = not isinstance(member, staticmethod)
        signature = signature_of(function, drops_self) if is_function else ""
        yield Entry(module, f"{name}.{member_name}", signature, function)
        if function is ab.Pipeline.map:  # Its iterator's class has no public name.
            iterator = get_type_hints(function)["return"]
            _, *methods = class_entries(module, f"{name}.map(...)", iterator)
            yield from methods


def entries():
    seen = []
    for module in MODULES:
        named = {name: getattr(module, name) for name in module.__all__}
        for name, item in sorted(named.items(), key=lambda pair: pair[0].lower()):
            if not inspect.isclass(item):
                yield Entry(
                    module.__name__, name, signature_of(item) if callable(item) else "", item
                )
            elif item in seen:
                yield Entry(module.__name__, name, "", None)
            else:
                seen.append(item)
                yield from class_entries(module.__name__, name, item)


def docstring_of(item):
    has_its_own = inspect.isclass(item) or inspect.isfunction(item) or isinstance(item, property)
    return inspect.getdoc(item) or "" if has_its_own else ""


def as_markdown(docstring):
    """An `Args:` section becomes a list."""
    prose, _, arguments = docstring.partition("Args:\n")
    items = re.sub(r"(?m)^(\*?\w[\w, *]*):", r"- `\1`:", textwrap.dedent(arguments))
    return (prose + re.sub(r"(?m)^    ", "  ", items)).strip()


def section(entry):
    text = as_markdown(docstring_of(entry.item))
    if "." in entry.name:
        is_async = inspect.iscoroutinefunction(entry.item)
        heading = f"#### `{'await ' * is_async}{entry.name}{entry.signature}`"
        is_shown = entry.name.endswith("__call__") or not entry.name.endswith("__")
        return f"{heading}\n\n{text}\n" if text and is_shown else None
    if entry.item is None:
        text = f"The same as `anabranch.{entry.name}`."
    elif isinstance(entry.item, tuple):
        text = f"In order: {', '.join(f'`{item.__name__}`' for item in entry.item)}."
    elif inspect.isclass(entry.item):
        bases = [base.__name__ for base in entry.item.__bases__]
        if shown := [f"`{base}`" for base in bases if base not in UNSHOWN_BASES]:
            text += f"\n\nDerives from {' and '.join(shown)}."
    return f"### `{entry.name}{entry.signature}`\n\n{text}\n"


def public_names():
    return [f"{entry.module}.{entry.name}{entry.signature}" for entry in entries()]


def current_page():
    parts, everything = [LEAD], list(entries())
    for module in MODULES:
        parts.append(f"## `{module.__name__}`\n\n{inspect.getdoc(module)}\n")
        parts += filter(None, (section(e) for e in everything if e.module == module.__name__))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
