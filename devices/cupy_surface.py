"""Which of NumPy's names and arguments CuPy has. `tools/snapshot_cupy.py` writes the data."""

import json
from functools import cache
from importlib.resources import files


@cache
def cupy_surface() -> dict[str, dict[str, list[str]]]:
    """By namespace, the names that both have, each with the NumPy keywords that CuPy's lacks."""
    text = files("anabranch.devices").joinpath("cupy_surface.json").read_text(encoding="utf-8")
    return json.loads(text)  # type: ignore[no-any-return]
