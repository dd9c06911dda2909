"""Which of NumPy's names and arguments CuPy has, so that the simulator refuses the rest.

`cupy_surface.json` is written by `tools/snapshot_cupy.py`. For each namespace it lists the names
that both libraries have, each with the NumPy keywords that CuPy's version lacks.
"""

import json
from collections.abc import Iterable
from importlib.resources import files

SURFACE: dict[str, dict[str, list[str]]] = json.loads(
    files("anabranch.devices.sim").joinpath("cupy_surface.json").read_text(encoding="utf-8")
)


def require_name(namespace: str, name: str) -> None:
    if name not in SURFACE[namespace]:
        raise AttributeError(f"CuPy has no {namespace}.{name}, so the simulator has none either")


def require_keywords(namespace: str, name: str, keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if keyword in SURFACE[namespace][name]:
            raise TypeError(
                f"{namespace}.{name} takes no argument {keyword!r} in CuPy, "
                "so it takes none in the simulator"
            )
