"""Finding the BLAS libraries that are loaded, while other threads may be loading more.

threadpoolctl's own search runs Python in a callback of `dl_iterate_phdr`, which holds the loader's
lock. A thread that loads a library holds the GIL and waits for that lock, so the two deadlock.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from typing import Any

import threadpoolctl

_MAPS = Path("/proc/self/maps")
_LINKED_TO_BLAS = ("numpy._core._multiarray_umath", "scipy.linalg._fblas")


def _search(controller: Any) -> None:
    try:
        paths = _mapped_files()
    except OSError:  # There is no /proc, or no descriptor is left.
        paths = _linked_files()
    prefixes = tuple(p for kind in threadpoolctl._ALL_CONTROLLERS for p in kind.filename_prefixes)
    for path in paths:
        if path.rpartition("/")[2].lower().startswith(prefixes):
            with contextlib.suppress(OSError):  # It is mapped as data, or has been unloaded.
                controller._make_controller_from_path(path)


class _Search(threadpoolctl.ThreadpoolController):  # type: ignore[misc]
    _find_libraries_with_dl_iterate_phdr = _search

    def _warn_if_incompatible_openmp(self) -> None:
        """That warning is for those who ask threadpoolctl themselves."""


# Libraries such as scikit-learn search too, while the engine may load LLVM in the background.
if os.access(_MAPS, os.R_OK):
    threadpoolctl.ThreadpoolController._find_libraries_with_dl_iterate_phdr = _search


def _mapped_files() -> list[str]:
    """From the highest address down, which is about the order in which they were loaded."""
    lines = os.fsdecode(_MAPS.read_bytes()).split("\n")
    names = dict.fromkeys(line.partition(" /")[2] for line in reversed(lines))
    return ["/" + name.removesuffix(" (deleted)") for name in names if name]


def _linked_files() -> list[str]:
    """The files from which NumPy and SciPy get the functions of a BLAS."""
    symbols = [name for kind in threadpoolctl._ALL_CONTROLLERS for name in kind.check_symbols]
    dladdr, paths = ctypes.CDLL(None).dladdr, []
    for module in _LINKED_TO_BLAS:
        if file := getattr(sys.modules.get(module), "__file__", None):
            extension = ctypes.CDLL(file)
            for name in symbols:
                found = (ctypes.c_char_p * 4)()  # A `Dl_info`, which begins with the path.
                if hasattr(extension, name) and dladdr(extension[name], found):
                    paths.append(os.fsdecode(found[0] or b""))
    return paths


class LoadedLibraries:
    def __init__(self) -> None:
        self._found: tuple[int, list[Any]] = (0, [])

    def forget(self) -> None:
        self._found = (0, [])

    def get(self) -> list[Any]:
        """threadpoolctl's controllers. It searches again after an import, such as SciPy's."""
        modules, libraries = self._found
        if modules != (now := len(sys.modules)):
            libraries = [found for found in _Search().lib_controllers if found.user_api == "blas"]
            self._found = now, libraries
        return libraries
