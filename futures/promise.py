"""The writing end of a future, kept apart so that losing it can be noticed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Generic, TypeVar

from anabranch.devices import DeviceLike
from anabranch.devices.structure import Opaque
from anabranch.futures.errors import BrokenPromise
from anabranch.futures.future import Future

T = TypeVar("T")


class Promise(Opaque, Generic[T]):
    """Completes `.future`. If it is dropped first, the future fails with `BrokenPromise`."""

    __slots__ = ("__weakref__", "_future")

    def __init__(self, devices: Iterable[DeviceLike] | None = None) -> None:
        self._future: Future[T] = Future(devices)

    @property
    def future(self) -> Future[T]:
        """The future to hand to readers."""
        return self._future

    def set_result(self, result: T, arrays: Iterable[object] | None = None) -> None:
        """`Future.set_result`, on its future."""
        self._future.set_result(result, arrays)

    def try_set_result(self, result: T, arrays: Iterable[object] | None = None) -> bool:
        """`Future.try_set_result`, on its future."""
        return self._future.try_set_result(result, arrays)

    def set_exception(self, result: BaseException) -> None:
        """`Future.set_exception`, on its future."""
        self._future.set_exception(result)

    def try_set_exception(self, result: BaseException) -> bool:
        """`Future.try_set_exception`, on its future."""
        return self._future.try_set_exception(result)

    def __del__(self) -> None:
        future = getattr(self, "_future", None)  # Absent if the constructor raised.
        if future is not None and not future.done():
            future.abandon(BrokenPromise("the promise was dropped before it was kept"))
