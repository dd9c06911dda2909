"""From the sources of kernels to their machine code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numba

from . import target
from .attention import attention
from .elementary import namespace
from .executor import executor
from .integers import integer_functions
from .memory import accesses
from .products import product
from .storage import conversions

# LLVM ends a process that loads code with a symbol that it cannot find.
_IN_THE_C_LIBRARY = (
    *("llvm.", "erf", "ceil", "floor", "rint", "sqrt", "fabs", "copysign", "trunc"),
    *("clock_gettime", "sched_yield"),
)


def build(source: str, names: dict[str, Any]) -> bytes:
    """The source may set `vectors`, to say how many a loop takes at a time."""
    names["vectors"] = 4
    exec(source, names)
    llvm.set_option("anabranch", f"-force-vector-interleave={names['vectors']}")
    signature = numba.int64(numba.types.CPointer(numba.int64))
    # Once the body is inside its wrapper, LLVM sees that the wrapper's error handling is dead.
    compiled = numba.cfunc(signature, error_model="numpy", forceinline=True)(names["kernel"])
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for function in module.functions:
        if function.is_declaration and not function.name.startswith(_IN_THE_C_LIBRARY):
            raise RuntimeError(f"a kernel calls {function.name}, which only Numba provides")
    module.get_function(compiled.native_name).name = target.ENTRY
    return target.target_machine().emit_object(module)  # type: ignore[no-any-return]


def build_all(sources: Iterable[str], constants: dict[str, Any]) -> Iterator[bytes]:
    names = namespace(**constants) | accesses() | integer_functions() | conversions()
    names |= {"attention": attention, "executor": executor, "product": product}
    for source in sources:
        yield build(source, names)
