"""Work in the background: getting kernels, from disk or a compiling process, and chores."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from anabranch.devices.threads import after_fork, guarded, log, spawn

# A kernel is ordered once NumPy has done about as much for it as a few milliseconds' work.
_ORDER_AFTER_ELEMENTS = 1 << 20
_ELEMENTS_PER_CALL = 1 << 14
_BUILD_SECONDS = 600


@cache
def has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


class Recipe(Protocol):
    def source(self) -> str:
        """Python that defines `kernel`, for the compiling process."""


@dataclass(slots=True, eq=False)
class Order:
    recipe: Recipe
    function: Callable[[bytes], int] | None = None
    address: int = 0  # Of the function, for other compiled code to call.
    elements: int = 0
    is_placed: bool = False


class Workshop:
    def __init__(self) -> None:
        self._orders: dict[Recipe, Order] = {}
        self._start_afresh()

    def _start_afresh(self) -> None:
        # Taken directly: a condition's own `with` is Python code, which Ctrl-C can leave locked.
        lock = threading.RLock()
        self._lock = guarded(lock)
        self._changed = threading.Condition(lock)
        self._queue: list[Order] = []
        self._chores: list[Callable[[], object]] = []
        self._is_busy = False
        for order in self._orders.values():
            order.is_placed = order.function is not None

    def order_for(self, recipe: Recipe) -> Order:
        return self._orders.setdefault(recipe, Order(recipe))

    def note_use(self, order: Order, elements: int) -> None:
        order.elements += elements + _ELEMENTS_PER_CALL
        if order.elements >= _ORDER_AFTER_ELEMENTS and not order.is_placed:
            self._place(order)

    def later(self, chore: Callable[[Order | None], object], recipe: Recipe | None) -> None:
        """Call `chore` in the background, once the kernel for `recipe` has come or has failed."""
        order = None if recipe is None else self.order_for(recipe)
        with self._lock:
            self._chores.append(partial(chore, order))
            self._place(order)

    def finish(self) -> None:
        """Get every kernel that has been wanted at all, and wait for them. For measurements."""
        with self._lock:
            for order in list(self._orders.values()):
                if order.elements:
                    self._place(order)
            self._changed.wait_for(lambda: not self._is_busy)

    def _place(self, order: Order | None) -> None:
        with self._lock:
            if order and not order.is_placed:
                order.is_placed = True
                self._queue.append(order)
            if (self._queue or self._chores) and not self._is_busy:
                spawn(self._work)
                self._is_busy = True

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._queue:
                    job, self._queue = partial(_fill, self._queue), []
                elif self._chores:
                    job = self._chores.pop(0)  # type: ignore[assignment]
                else:
                    self._is_busy = False
                    self._changed.notify_all()
                    return
            try:
                job()
            except Exception as error:
                reason = getattr(error, "stderr", None) or repr(error)
                log.warning("a faster kernel could not be made, so NumPy goes on: %s", reason)


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("ANABRANCH_CACHE") or Path(base, "anabranch"), "kernels")


def _fill(orders: list[Order]) -> None:
    folder = cache_folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:
        pass  # A container's home is often read-only.
    else:
        orders = _load(orders, folder)
    if orders and os.access(folder, os.W_OK):
        _build(orders, folder)
    elif orders:
        with tempfile.TemporaryDirectory() as temporary:
            _build(orders, Path(temporary))


def _load(orders: list[Order], folder: Path) -> list[Order]:
    """Fill the orders whose kernels are in `folder`, and return the others."""
    from anabranch.engine.tuning.native import objects  # It loads LLVM.

    for order in orders:
        if address := objects.load(folder / objects.file_name(order.recipe.source())):
            order.address, order.function = address, objects.PROTOTYPE(address)
    return [order for order in orders if order.function is None]


def _build(orders: list[Order], folder: Path) -> None:
    from anabranch.engine.tuning.native import objects

    texts = [order.recipe.source() for order in orders]
    sources = {str(folder / objects.file_name(text)): text for text in texts}
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "NUMBA_CPU_FEATURES": objects.processor()["features"],
    }
    try:
        subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}.builder"],
            input=json.dumps(sources),
            env=os.environ | settings,
            capture_output=True,
            text=True,
            check=True,
            timeout=_BUILD_SECONDS,
            start_new_session=True,  # Ctrl-C is meant for a run.
        )
    finally:
        _load(orders, folder)


workshop = Workshop()
after_fork(workshop._start_afresh)
