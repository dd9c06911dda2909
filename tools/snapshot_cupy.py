"""Record which of NumPy's names and keywords the installed CuPy has, for the simulator.

    python -m tools.snapshot_cupy

Needs CuPy and SciPy, but no GPU. An oracle test fails when the committed file is out of date.
"""

import inspect
import json
import re
import types
from pathlib import Path

import cupy
import cupyx.scipy.special
import numpy as np
import scipy.special

SURFACE = Path(__file__).parents[1] / "devices" / "cupy_surface.json"

PAIRS = {
    "cupy": (np, cupy),
    "cupy.fft": (np.fft, cupy.fft),
    "cupy.linalg": (np.linalg, cupy.linalg),
    "cupy.random": (np.random, cupy.random),
    "cupy.lib": (np.lib, cupy.lib),
    "cupy.lib.stride_tricks": (np.lib.stride_tricks, cupy.lib.stride_tricks),
    "ndarray": (np.ndarray, cupy.ndarray),
    "Generator": (np.random.Generator, cupy.random.Generator),
}


def keywords(function):
    """The names of a function's parameters, or None if unknown or unlimited."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        # Compiled methods state their signature on the first line of their docstring.
        first_line = re.match(r"[\w.]+\((.*)\)", (function.__doc__ or "").lstrip())
        if not first_line or "**" in first_line[1]:
            return None
        return set(re.findall(r"(\w+)(?:: [^,=]+)?\s*(?:=[^,]*)?(?:,|$)", first_line[1]))
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def missing_keywords(owner, name, ours, theirs):
    if not callable(ours) or inspect.isclass(ours) or isinstance(ours, np.ufunc):
        return []
    wanted, offered = keywords(ours), keywords(theirs)
    if wanted is None and owner is np.ndarray and hasattr(np, name):
        wanted = keywords(getattr(np, name))  # Such methods forward to the function's keywords.
    return sorted(wanted - offered - {"a", "self"}) if wanted and offered else []


def special_functions():
    """SciPy's ufuncs with one result that are ufuncs in CuPy too, by the name that each reports."""
    pairs = (
        (ours, getattr(cupyx.scipy.special, name, None))
        for name, ours in vars(scipy.special).items()
    )
    return sorted(
        {"zeta"}  # SciPy's is a function around a private ufunc.
        | {
            ours.__name__
            for ours, theirs in pairs
            if isinstance(ours, np.ufunc)
            and isinstance(theirs, cupy.ufunc)
            and (theirs.nin, theirs.nout, ours.nout) == (ours.nin, 1, 1)
            and hasattr(cupyx.scipy.special, ours.__name__)
        }
    )


def snapshot():
    return {"cupyx.scipy.special": {name: [] for name in special_functions()}} | {
        path: {
            name: missing_keywords(ours, name, getattr(ours, name), getattr(theirs, name))
            for name in sorted(set(dir(ours)) & set(dir(theirs)))
            if not name.startswith("_") and not isinstance(getattr(ours, name), types.ModuleType)
        }
        for path, (ours, theirs) in PAIRS.items()
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(path)}: {json.dumps(names)}" for path, names in snapshot().items()]
    SURFACE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
