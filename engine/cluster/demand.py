"""Futures that notice when somebody wants their value, so that it need not be fetched before."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Literal

from anabranch.futures import Future
from anabranch.futures.lowlevel import Listener, ThreadState


class _Listeners(dict[Listener, Literal[True]]):
    """Every way to wait for a future, or to chain on it, adds an entry here."""

    __slots__ = ("owner",)
    owner: weakref.ref[OnDemand]

    def __setitem__(self, listener: Listener, value: Literal[True]) -> None:
        super().__setitem__(listener, value)
        if owner := self.owner():
            owner._want()


class DependentListener(Future[None]):
    """Listens on behalf of a run that will read the value on a worker, so nothing is fetched.

    A run gives up its place only to later ones that are wanted. `Place.is_polled` cannot say that
    for a listener which needs the earlier run too, and so would gain nothing.
    """

    is_waiter = True

    def __init__(self, inputs: Iterable[Future[Any]]) -> None:
        super().__init__()
        self._inputs = inputs

    def source_futures(self) -> Iterable[Future[Any]]:
        return self._inputs

    def on_done(self, source: Future[Any], thread: ThreadState) -> None:
        pass


class OnDemand(Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        self.done_listeners = _Listeners()
        self.done_listeners.owner = weakref.ref(self)

    def _want(self) -> None:
        """Called any number of times, from any thread."""
        raise NotImplementedError

    def _listen_without_wanting(self, listener: DependentListener) -> None:
        dict.__setitem__(self.done_listeners, listener, True)

    def done(self) -> bool:
        self._want()  # Or a loop that polls it would never end.
        return super().done()


class Part(OnDemand):
    """A future of `whole`'s `value[key]`. A worker can take that part for itself."""

    is_waiter = False

    def __init__(self, whole: Future[Any], key: Any) -> None:
        super().__init__()
        self.whole, self.key = whole, key

    def source_futures(self) -> Iterable[Future[Any]]:
        return (self.whole,)

    def _want(self) -> None:
        if not self.settle_state:
            self.whole.add_listener(self)

    def on_done(self, source: Future[Any], thread: ThreadState) -> Future[Any] | None:
        if source.has_failed():
            return self if self.settle_as(source) else None
        try:
            settled = self.settle_value(source.value()[self.key], None)
        except Exception as error:
            settled = self.settle_error(error)
        return self if settled else None
