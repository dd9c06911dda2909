"""Rewrite the table at the end of docs/models.md from the registry of operators.

python -m tools.operator_table
"""

import itertools
from pathlib import Path

import anabranch.engine.ops  # noqa: F401 (it fills the registry)
from anabranch.engine.ir.operators import REGISTRY

PAGE = Path(__file__).parents[1] / "docs/models.md"
HEADER = "| | Operators, with their overloads |\n|---|---|\n"
ATEN = "torch.ops.aten."


def initial(name):
    return name.lstrip("_")[0].upper()


def table():
    overloads = {}
    for target in sorted(REGISTRY):
        if target.startswith(ATEN):
            name, _, overload = target.removeprefix(ATEN).partition(".")
            overloads.setdefault(name, []).append(overload)

    def cell(name):
        is_plain = overloads[name] == ["default"]
        return f"`{name}`" if is_plain else f"`{name}` ({', '.join(overloads[name])})"

    names = sorted(overloads, key=lambda name: name.lstrip("_").lower())
    rows = itertools.groupby(names, initial)
    return HEADER + "".join(f"| {letter} | {', '.join(map(cell, row))} |\n" for letter, row in rows)


def current_page():
    prose, _ = PAGE.read_text(encoding="utf-8").split(HEADER)
    return prose + table()


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
