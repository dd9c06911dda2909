"""The process that compiles kernels with Numba. It reads a JSON object from files to sources.

Numba holds the GIL for about a second per kernel. In the process that serves, every NumPy call
would have to wait for it meanwhile.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba

from anabranch.engine.tuning.native import objects
from anabranch.engine.tuning.native.numba_attention import attention
from anabranch.engine.tuning.native.numba_executor import executor
from anabranch.engine.tuning.native.numba_math import namespace
from anabranch.engine.tuning.native.numba_products import product

# LLVM ends a process that loads code with a symbol that it cannot find.
_IN_THE_C_LIBRARY = (
    *("llvm.", "erf", "ceil", "floor", "rint", "sqrt", "fabs", "copysign"),
    *("clock_gettime", "sched_yield"),
)


def build(source: str, names: dict[str, Any]) -> bytes:
    exec(source, names)
    signature = numba.int64(numba.types.CPointer(numba.int64))
    # Once the body is inside its wrapper, LLVM sees that the wrapper's error handling is dead.
    compiled = numba.cfunc(signature, error_model="numpy", forceinline=True)(names["kernel"])
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for function in module.functions:
        if function.is_declaration and not function.name.startswith(_IN_THE_C_LIBRARY):
            raise RuntimeError(f"a kernel calls {function.name}, which only Numba provides")
    module.get_function(compiled.native_name).name = objects.ENTRY
    return objects.target_machine().emit_object(module)  # type: ignore[no-any-return]


def main() -> None:
    if hasattr(os, "nice"):
        os.nice(10)  # Answers come first.
    # A polynomial is one long chain, so several vectors must be under way to fill the processor.
    llvm.set_option("anabranch", "-force-vector-interleave=4")
    names = namespace() | {"attention": attention, "executor": executor, "product": product}
    for path, source in json.load(sys.stdin).items():
        objects.save(Path(path), build(source, names))


if __name__ == "__main__":
    main()
