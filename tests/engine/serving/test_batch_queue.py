"""Which waiting requests make the next batch. The queue is driven by hand, with no engine."""

import math
from dataclasses import dataclass
from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from anabranch.engine.ordering.reentry import exclusively
from anabranch.engine.serving.batch_queue import BatchQueue
from tests.engine.serving.batching import NEVER


@dataclass(eq=False)
class Request:
    shape: tuple = (1,)
    work_priority: int = 0
    group: object = None


class Driven:
    def __init__(self, max_size, max_delay=NEVER, most_running=1, replicas=1):
        self.running = []
        self.queue = BatchQueue(self._start, max_size, max_delay, None, most_running, replicas)

    def _start(self, batch, first):
        self.running.append(batch)

    def add(self, *requests):
        for request in requests:
            rows, *lengths = request.shape
            exclusively(partial(self.queue.expect, request))
            exclusively(partial(self.queue.add, request, request.group, rows, (tuple(lengths),)))

    def end_oldest(self):
        batch = self.running.pop(0)
        exclusively(partial(self.queue.end, batch, []))
        return list(batch.requests)

    def drain(self):
        batches = []
        while self.running:
            batches.append(self.end_oldest())
        return batches


def batches_of(requests, max_size):
    driven = Driven(max_size)
    driven.add(Request(group="busy"), *requests)
    return driven.drain()[1:]


SHAPES = st.tuples(st.integers(0, 3), st.integers(0, 300), st.integers(1, 9))


@given(st.lists(st.builds(Request, SHAPES, st.integers(-1, 1)), max_size=40), st.integers(3, 16))
def test_each_is_served_once_in_order_of_urgency_and_at_most_twice_the_work(requests, max_size):
    waiting = sorted(requests, key=lambda request: -request.work_priority)
    for batch in batches_of(requests, max_size):
        assert batch[0] is waiting[0]
        rows, *lengths = zip(*(request.shape for request in batch), strict=True)
        assert sum(rows) <= max_size
        given = sum(math.prod(request.shape) for request in batch)
        assert sum(rows) * math.prod(map(max, lengths)) <= 2 * given
        for request in batch:
            waiting.remove(request)
    assert not waiting


def test_lengths_are_grouped_and_near_ones_still_share():
    requests = [Request((1, n)) for n in (8, 256, 7, 9, 250, 8, 260, 6)]
    lengths = [[request.shape[1] for request in batch] for batch in batches_of(requests, 32)]
    assert lengths == [[8, 7, 9, 8, 6], [256, 250, 260]]


def test_a_rare_length_is_not_passed_over_by_full_batches_of_another():
    driven, rare = Driven(2), Request((1, 500))
    driven.add(Request((1, 4)), rare, *(Request((1, 4)) for _ in range(10)))
    assert driven.drain()[1] == [rare]


def test_a_batch_that_may_start_gives_its_turn_to_a_more_urgent_request():
    driven, urgent = Driven(2, most_running=2), Request(work_priority=1, group="other")
    driven.add(Request(), urgent, Request(), Request())
    assert [len(batch.requests) for batch in driven.running] == [1, 1]
    assert driven.drain()[1] == [urgent]


def test_replicas_start_at_once_and_share_a_burst():
    driven = Driven(64, most_running=8, replicas=4)
    driven.add(*(Request() for _ in range(32)))
    assert [len(batch.requests) for batch in driven.running] == [1] * 4
    assert [len(batch) for batch in driven.drain()[4:]] == [8, 8, 8, 4]
