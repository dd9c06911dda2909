"""Work in the background: getting kernels, from disk or a compiling process, and chores."""

from __future__ import annotations

import contextlib
import importlib.util
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol, TypeVar

from anabranch.devices.threads import after_fork, log, spawn
from anabranch.engine.kernels.numba import building
from anabranch.engine.kernels.numba.disk_cache import KernelCache

T = TypeVar("T")

# A kernel is ordered once NumPy has done about as much for it as a few milliseconds' work.
_ORDER_AFTER_ELEMENTS = 1 << 20
_ELEMENTS_PER_CALL = 1 << 14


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
    """Callers take no lock, which a signal handler that waits for the workers could be holding.

    Orders and chores stay queued until they are done, so a forked child can go on with them.
    """

    def __init__(self) -> None:
        self._orders: dict[Recipe, Order] = {}
        self._queue: list[Order] = []
        self._chores: deque[tuple[Callable[[Order | None], object], Order | None]] = deque()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._working = threading.Lock()
        for order in self._orders.values():
            order.is_placed = order.function is not None

    def order_for(self, recipe: Recipe) -> Order:
        return self._orders.setdefault(recipe, Order(recipe))

    def note_use(self, order: Order, elements: int) -> None:
        order.elements += elements + _ELEMENTS_PER_CALL
        if order.elements >= _ORDER_AFTER_ELEMENTS:
            self._place(order)
            self.resume()

    def later(self, chore: Callable[[Order | None], object], recipe: Recipe | None) -> None:
        """Call `chore` in the background, once the kernel for `recipe` has come or has failed."""
        order = None if recipe is None else self.order_for(recipe)
        if order:
            self._place(order)
        self._chores.append((chore, order))
        self.resume()

    def resume(self) -> None:
        """See that queued work has a thread. It has none after a fork, or if none could start."""
        if (self._queue or self._chores) and not self._working.locked():
            with contextlib.suppress(RuntimeError, MemoryError):  # NumPy goes on meanwhile.
                spawn(self._work)

    def finish(self) -> None:
        """Get every kernel that has been wanted at all, and wait for them. For measurements."""
        for order in list(self._orders.values()):
            if order.elements:
                self._place(order)
        finished = threading.Event()
        self._chores.append((lambda _: finished.set(), None))
        spawn(self._work)
        finished.wait()

    def _place(self, order: Order) -> None:
        if not order.is_placed:
            self._queue.append(order)
            order.is_placed = True

    def _work(self) -> None:
        # Tested again after the release, for what came while its caller saw this thread at work.
        while (self._queue or self._chores) and self._working.acquire(blocking=False):
            try:
                while self._do_next():
                    pass
            finally:
                self._working.release()

    def _do_next(self) -> bool:
        # Looked at first: the order for a chore is queued before the chore.
        has_chore = bool(self._chores)
        if orders := self._queue[:]:
            _attempt(_fill, orders)
            del self._queue[: len(orders)]
        elif has_chore:
            _attempt(*self._chores[0])
            self._chores.popleft()
        return bool(orders) or has_chore


def _attempt(job: Callable[[T], object], argument: T) -> None:
    try:
        job(argument)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        log.warning("a faster kernel could not be made, so NumPy goes on: %s", reason)


def _fill(orders: list[Order]) -> None:
    kernels = KernelCache()
    missing = [order for order in dict.fromkeys(orders) if not _load(order, kernels)]
    try:
        if missing:
            _build(missing, kernels)
    finally:
        kernels.trim()


def _load(order: Order, kernels: KernelCache) -> bool:
    if order.function is None and (code := kernels.read(_source_and_name(order)[1])):
        _install(order, code)
    return order.function is not None


def _source_and_name(order: Order) -> tuple[str, str]:
    with building.fork_held_off():  # Imports have locks, and so has LLVM.
        from anabranch.engine.kernels.numba import objects  # It loads LLVM.

        source = order.recipe.source()
        return source, objects.file_name(source)


def _install(order: Order, code: bytes) -> None:
    from anabranch.engine.kernels.numba import objects

    with building.fork_held_off():
        order.address = objects.load(code)
        order.function = objects.PROTOTYPE(order.address)


def _build(orders: list[Order], kernels: KernelCache) -> None:
    from anabranch.engine.kernels.numba import objects

    if (python := building.find_python()) is None:
        log.info("there is no Python to compile kernels with, so NumPy goes on")
        return
    with building.fork_held_off():
        settings = {"NUMBA_CPU_FEATURES": objects.processor()["features"]}
    sources, names = zip(*map(_source_and_name, orders), strict=True)
    with contextlib.closing(building.build(python, sources, settings)) as codes:
        for order, name, code in zip(orders, names, codes, strict=False):
            kernels.write(name, code)
            _install(order, code)


workshop = Workshop()
after_fork(workshop._start_afresh)
