"""Compiled kernels as machine code, and as functions that release the GIL. This needs no Numba."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.metadata
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from anabranch.engine.ops.aten.special import GELU_POLYNOMIAL

ENTRY = "kernel"
PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)


def processor() -> dict[str, str]:
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        # LLVM uses half of each register on Intel processors, to keep their clock high. The
        # products between these kernels have lowered it already.
        features["prefer-256-bit"] = False
    return {"cpu": llvm.get_host_cpu_name(), "features": features.flatten()}


@cache
def tile_shape() -> tuple[int, int]:
    """The bytes in a vector register, and how many of those a product's tile has side by side."""
    if llvm.get_host_cpu_features().get("avx512f"):
        return 64, 4
    if llvm.get_host_cpu_features().get("avx"):
        return 32, 2
    return 16, 4 if llvm.get_process_triple().startswith(("aarch64", "arm64")) else 2


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(opt=3, jit=True, **processor())


@cache
def _toolchain() -> str:
    """All but its source that a kernel's code depends on."""
    folder = Path(__file__).parent
    files = [path.read_bytes() for path in sorted(folder.glob("*.py"))]
    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    return repr([files, versions, GELU_POLYNOMIAL.tolist(), llvm.get_process_triple(), processor()])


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
