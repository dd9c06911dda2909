"""Compiled kernels as machine code, and as functions that release the GIL. This needs no Numba."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.metadata
from functools import cache

import llvmlite.binding as llvm

from anabranch.engine.kernels.numba import building
from anabranch.engine.kernels.numba.builder.target import ENTRY, processor, target_machine

PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)


@cache
def tile_shape() -> tuple[int, int]:
    """The bytes in a vector register, and how many of those a product's tile has side by side."""
    if llvm.get_host_cpu_features().get("avx512f"):
        return 64, 4
    if llvm.get_host_cpu_features().get("avx"):
        return 32, 2
    return 16, 4 if llvm.get_process_triple().startswith(("aarch64", "arm64")) else 2


@cache
def _toolchain() -> str:
    """All but its source that a kernel's code depends on."""
    files = [path.read_bytes() for path in building.builder_files()]
    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    return repr([files, versions, building.CONSTANTS, llvm.get_process_triple(), processor()])


def file_name(source: str) -> str:
    return hashlib.sha256((_toolchain() + source).encode()).hexdigest()


def load(code: bytes) -> int:
    """The kernel's address."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(ENTRY)
    engine.detach()  # The code stays for good: a worker may be inside it when the process exits.
    return address  # type: ignore[no-any-return]
