"""Several sources as one."""

from __future__ import annotations

from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Sequence,
    Sized,
)
from typing import Any, cast

from anabranch.devices.structure import Opaque
from anabranch.engine.pipelines.sources import is_iterable


class Combined(Opaque):
    """What `Pipeline.merge` and `Pipeline.zip` return. A flow reads each source by itself.

    Other code can iterate over it too, and `read` then makes a flow for that.
    """

    def __init__(self, sources: Sequence[Any], is_zip: bool, read: Callable[[Any], Any]) -> None:
        name = "zip" if is_zip else "merge"
        if not sources:
            raise ValueError(f"{name} needs at least one source")
        for source in sources:
            if not is_iterable(source):
                raise TypeError(f"{name} takes iterables and async iterables, got {source!r}")
        readers = [source for source in sources if isinstance(source, Iterator | AsyncIterator)]
        if len(set(map(id, readers))) < len(readers):
            raise ValueError(
                f"{name} reads its sources at the same time, so it cannot take one iterator twice"
            )
        self.sources = sources
        self.is_zip = is_zip
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(cast(Iterable[Any], self._read(self)))

    def __aiter__(self) -> AsyncIterator[Any]:
        return aiter(cast(AsyncIterable[Any], self._read(self)))


def length_of(items: Any) -> int | None:
    if isinstance(items, Combined):
        known = [length for length in map(length_of, items.sources) if length is not None]
        if len(known) < len(items.sources):
            return None
        return min(known) if items.is_zip else sum(known)
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # A loader may define `__len__` and still not know.
        return None
