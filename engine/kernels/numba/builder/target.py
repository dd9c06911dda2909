"""The processor that kernels are compiled for."""

from typing import Any

import llvmlite.binding as llvm

ENTRY = "kernel"


def processor() -> dict[str, str]:
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        # LLVM uses half of each register on Intel processors, to keep their clock high. The
        # products between these kernels have lowered it already.
        features["prefer-256-bit"] = False
    return {"cpu": llvm.get_host_cpu_name(), "features": features.flatten()}


def converts_float16() -> bool:
    """Elsewhere LLVM would call functions that a process need not have."""
    is_arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    return bool(is_arm or llvm.get_host_cpu_features().get("f16c"))


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(opt=3, jit=True, **processor())
