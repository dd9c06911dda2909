"""Puts the stand-in under CuPy at its import. A `.pth` file calls `install` at start-up."""

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, PathFinder
from pathlib import Path

HERE = Path(__file__).parent
RUNTIME = "cupy_backends.cuda.api.runtime"
# Modules whose kernels come compiled, and the function in `replacements` that mends each.
PATCHES = {"cupy.cuda.thrust": "patch_thrust", "cupy.random._generator_api": "patch_generator"}


def load_libraries():
    """Return the driver. Once loaded, each library answers to its name ahead of any real one."""
    import ctypes

    from numpy.linalg import _umath_linalg

    driver = ctypes.CDLL(HERE / "lib" / "libcuda.so.1")
    for path in (HERE / "lib").glob("lib*"):
        # CuPy has CUB linked in, and only a global symbol comes before a module's own.
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL if path.stem == "libcub" else ctypes.RTLD_LOCAL)
    lapack = ctypes.CDLL(_umath_linalg.__file__)
    ctypes.c_void_p.in_dll(driver, "standin_lapack").value = lapack._handle
    return driver


class PatchingLoader(ExtensionFileLoader):
    def exec_module(self, module):
        from cuda_standin import replacements

        super().exec_module(module)
        getattr(replacements, PATCHES[self.name])(module)


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "cupy_backends":
            load_libraries()
            os.environ["CUPY_COMPILE_WITH_PTX"] = "1"
            os.environ.setdefault("CUPY_CACHE_DIR", str(HERE / "cache" / "ptx"))
        if name != RUNTIME and name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        if name == RUNTIME:
            spec.origin = str(HERE / "lib" / f"runtime{EXTENSION_SUFFIXES[0]}")
        spec.loader = (PatchingLoader if name in PATCHES else ExtensionFileLoader)(
            name, spec.origin
        )
        return spec


def install():
    if os.environ.get("CUDA_STANDIN") != "0" and Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)
