"""The ufuncs of `scipy.special` as operators. Each is declared, and SciPy imported, on demand."""

from __future__ import annotations

import contextlib
import importlib
import sys
from functools import partial
from typing import Any

import numpy as np

from anabranch.devices.cupy_surface import cupy_surface
from anabranch.engine.errors import GraphError
from anabranch.engine.ir.operators import Op, declare, declared_on_demand
from anabranch.engine.late_imports import importing
from anabranch.engine.ops.device_special import on_device
from anabranch.engine.ops.numpy_devices import Arguments, kind_of, translate_ufunc
from anabranch.engine.ops.numpy_elements import dtype_of

MODULE = "scipy.special"
_declared: set[str] = set()


def reports_errors() -> bool:
    """Whether `scipy.special.errstate` asks for more than it does by default."""
    modes = sys.modules[MODULE].geterr()
    return any(mode != "ignore" for kind, mode in modes.items() if kind != "memory")


def _named(name: str) -> np.ufunc | None:
    """Some public names are functions around a ufunc, as all are under SCIPY_ARRAY_API."""
    for module in filter(None, map(sys.modules.get, (MODULE, f"{MODULE}._ufuncs"))):
        # The name may come from a file, and a module's `__getattr__` may import what it is asked.
        if type(found := vars(module).get(name)) is np.ufunc:
            return found
    return None


def _declare_wanted(wanted: object) -> None:
    if type(wanted) is np.ufunc and _named(wanted.__name__) is wanted:
        _declare(wanted.__name__, wanted)
    elif type(wanted) is str and wanted.rpartition(".")[0] == MODULE:
        with contextlib.suppress(ImportError), importing():
            importlib.import_module(MODULE)
        if ufunc := _named(name := wanted.rpartition(".")[2]):
            _declare(name, ufunc)


def _declare(name: str, ufunc: np.ufunc) -> None:
    outs = ("out", *map(str, range(ufunc.nin, ufunc.nargs)))
    op = Op(
        f"{MODULE}.{name}",
        partial(_kernel_for, ufunc),
        views=outs,
        writes=outs,
        elementwise=ufunc.nout == 1 and ufunc.signature is None,
        seconds_per_element=2e-8,
        cupy_arguments=partial(_translate, ufunc),
    )
    with importing():
        if name not in _declared:
            declare(op, ufunc if name == ufunc.__name__ else None)
            _declared.add(name)


def _kernel_for(ufunc: np.ufunc, xp: Any) -> Any:
    if xp is np:
        return ufunc
    if ufunc.__name__ not in cupy_surface()[f"cupyx.{MODULE}"]:
        raise AttributeError(f"CuPy has no {ufunc.__name__}")
    return partial(_on_device, ufunc, xp)


def _translate(ufunc: np.ufunc, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    if "where" in kwargs:
        raise GraphError("CuPy lacks its argument 'where'")
    if any(kind_of(item) == "c" or type(item) is complex for item in args[: ufunc.nin]):
        raise GraphError("CuPy lacks it for complex numbers")
    return translate_ufunc(ufunc, args, kwargs)


def _on_device(ufunc: np.ufunc, xp: Any, /, *args: Any, out: Any = None, **options: Any) -> Any:
    """CuPy has other loops, so the operands are cast to those that SciPy would choose."""
    operands, out = args[: ufunc.nin], args[-1] if len(args) > ufunc.nin else out
    *given, made = ufunc.resolve_dtypes(
        (*map(dtype_of, operands), None if out is None else out.dtype),
        signature=(*[None] * ufunc.nin, options.get("dtype")),
        casting=options.get("casting", "same_kind"),
    )
    arrays = [xp.asarray(item, dtype) for item, dtype in zip(operands, given, strict=True)]
    result = on_device(ufunc.__name__, xp, *arrays).astype(made, copy=False)
    if out is None:
        return result
    xp.copyto(out, result, "unsafe")
    return out


declared_on_demand.append(_declare_wanted)
