"""Following a pending future to what it waits for.

Its sources and candidates are fixed when it is made. Deeper links come and go: the waits of
running code, the items of a pipeline, the work that is ahead in a queue.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from anabranch.futures.future import Future

Graph: TypeAlias = "dict[Future[Any], list[Future[Any]]]"

# How many links up a returned future is searched for the one that is to take its outcome. A whole
# search would make a queue of futures, each chained on the last, take quadratic time.
MAX_LINKS_SEARCHED = 64


def upstream(future: Future[Any]) -> Iterator[tuple[Future[Any], bool]]:
    """`future` and the pending ones that it is made of, each with whether it cannot do without."""
    pending, seen = [(future, True)], {future}
    while pending and not future.settle_state:
        link, is_needed = pending.pop()
        yield link, is_needed
        for sources, needed in (
            (link.source_futures(), is_needed),
            (link.candidate_futures(), False),
        ):
            for source in sources:
                if not source.settle_state and source not in seen:
                    seen.add(source)
                    pending.append((source, needed))


def needs(future: Future[Any], other: Future[Any] | None) -> bool:
    """Whether `future` is `other`, or cannot succeed without it, as far as a short search shows."""
    found = [future]
    for link in found:
        if link is other:
            return True
        for source in islice(link.source_futures(), MAX_LINKS_SEARCHED + 1 - len(found)):
            if not source.settle_state:
                found.append(source)
    return False


def waiting_for_itself() -> RuntimeError:
    return RuntimeError("a task or callback cannot wait for its own future: it would hang")


def awaited_by(link: Future[Any]) -> list[Future[Any]]:
    """The pending futures that `link` waits for just now, by links of every kind."""
    awaited = [*link.source_futures(), *link.candidate_futures(), *link.awaited()]
    awaited += [waiter.future for waiter in link.current_waits()]
    return [future for future in awaited if not future.settle_state]


def awaited_until_end(work: Future[Any] | None) -> list[Future[Any]]:
    """What a wait for the end of `work` leads to. Its code may run on after a cancel."""
    if work is None:
        return []
    return awaited_by(work) if work.settle_state else [work]


def wait_graph(futures: Iterable[Future[Any]]) -> Graph:
    """`awaited_by` for those of `futures` that are pending, and for all that they lead to."""
    graph: Graph = {}
    unvisited = [future for future in futures if not future.settle_state]
    while unvisited:
        if (link := unvisited.pop()) not in graph:
            graph[link] = awaited_by(link)
            unvisited += graph[link]
    return graph


def cycles_in(graph: Graph) -> dict[Future[Any], Future[Any]]:
    """For each future, one that stands for all that it waits for and that wait for it in turn."""
    finished, seen = [], set()
    needed_by: Graph = {link: [] for link in graph}
    for root in graph:
        path = [] if root in seen else [(root, iter(graph[root]))]
        seen.add(root)
        while path:
            link, awaited = path[-1]
            if (future := next(awaited, None)) is None:
                finished.append(path.pop()[0])
                continue
            needed_by[future].append(link)
            if future not in seen:
                seen.add(future)
                path.append((future, iter(graph[future])))
    cycle_of: dict[Future[Any], Future[Any]] = {}
    for root in reversed(finished):  # Kosaraju's algorithm.
        unvisited = [root]
        while unvisited:
            if (link := unvisited.pop()) not in cycle_of:
                cycle_of[link] = root
                unvisited += needed_by[link]
    return cycle_of


def expedite(future: Future[Any]) -> None:
    """Bring forward the work that `future` waits for, so that few workers are blocked at a time.

    A link that is expedited stays so, and passes that on to whatever it comes to wait for later.
    """
    unvisited, seen = [future], {future}
    while unvisited:
        link = unvisited.pop()
        was_expedited = link.is_expedited
        link.on_expedite()  # Before its links are read. It adds a link, and then reads the mark.
        for source in () if was_expedited else awaited_by(link):
            if source not in seen:
                seen.add(source)
                unvisited.append(source)
