"""Following a pending future to what it waits for.

Its `_sources` and `_candidates` are fixed when it is made. Deeper links come and go: the waits of
running code, the items of a pipeline, the work that is ahead in a queue.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anabranch.futures.future import Future

# How many links up a returned future is searched for the one that is to take its outcome. A whole
# search would make a queue of futures, each chained on the last, take quadratic time.
MAX_LINKS_SEARCHED = 64


def upstream(future: Future[Any]) -> Iterator[tuple[Future[Any], bool]]:
    """`future` and the pending ones that it is made of, each with whether it cannot do without."""
    pending, seen = [(future, True)], {future}
    while pending and not future._state:
        link, is_needed = pending.pop()
        yield link, is_needed
        for sources, needed in ((link._sources(), is_needed), (link._candidates(), False)):
            for source in sources:
                if not source._state and source not in seen:
                    seen.add(source)
                    pending.append((source, needed))


def needs(future: Future[Any], other: Future[Any] | None) -> bool:
    """Whether `future` is `other`, or cannot succeed without it, as far as a short search shows."""
    found = [future]
    for link in found:
        if link is other:
            return True
        for source in islice(link._sources(), MAX_LINKS_SEARCHED + 1 - len(found)):
            if not source._state:
                found.append(source)
    return False


def waiting_for_itself() -> RuntimeError:
    return RuntimeError("a task or callback cannot wait for its own future: it would hang")


def awaited_by(link: Future[Any]) -> list[Future[Any]]:
    """The pending futures that `link` waits for just now, by links of every kind."""
    awaited = [*link._sources(), *link._candidates(), *link._awaited()]
    awaited += [waiter.future for waiter in link._waiters()]
    return [future for future in awaited if not future._state]


def wait_graph(futures: Iterable[Future[Any]]) -> dict[Future[Any], list[Future[Any]]]:
    """`awaited_by` for those of `futures` that are pending, and for all that they lead to."""
    graph: dict[Future[Any], list[Future[Any]]] = {}
    unvisited = [future for future in futures if not future._state]
    while unvisited:
        if (link := unvisited.pop()) not in graph:
            graph[link] = awaited_by(link)
            unvisited += graph[link]
    return graph


def hurry(future: Future[Any]) -> None:
    """Bring forward the work that `future` waits for, so that few workers are blocked at a time.

    A link that is hurried stays so, and passes that on to whatever it comes to wait for later.
    """
    unvisited, seen = [future], {future}
    while unvisited:
        link = unvisited.pop()
        was_hurried = link._is_hurried
        link._hurry()  # Before its links are read. It adds a link first, and then reads the mark.
        for source in () if was_hurried else awaited_by(link):
            if source not in seen:
                seen.add(source)
                unvisited.append(source)
