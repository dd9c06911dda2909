"""Random pipelines give what plain generators give, hold few items, and never hang."""

import contextlib
import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.pipelines import inboxes
from tests.rigs import until_quiet
from tests.stress.harness import until

P, SKIP = ab.Pipeline, ab.Pipeline.SKIP
DEVICES = ["sim:0", "sim:1", "sim:2"]
PATIENCE = 50


class Bad(Exception):
    pass


class BadSource(Exception):
    pass


class Part(NamedTuple):
    """Some stages, the generator that they stand for, and the items that they may hold."""

    stages: list
    plain: object
    places: int


def number(x):
    return int(ab.to_host(x)[0])


def expanding(fn):
    """An item that fails goes on as its error, as with `return_exceptions`."""

    def plain(items):
        for item in items:
            try:
                yield from [item] if isinstance(item, Bad) else fn(item)
            except Bad as error:
                yield error

    return plain


def mapping(fn):
    return expanding(lambda x: [] if (y := fn(x)) is SKIP else [y])


def chained(parts):
    def plain(items):
        for part in parts:
            items = part.plain(items)
        return items

    return Part([s for part in parts for s in part.stages], plain, sum(p.places for p in parts))


class Maker:
    def __init__(self, engine, seed):
        self.engine, self.random = engine, random.Random(seed)
        self.is_merged = self.random.random() < 0.2  # Then no stage may depend on the order.

    def depth(self):
        return self.random.choice([1, 1, 2, 3])

    def call(self, work, fn=None, **options):
        depth = self.depth()
        places = depth * len(options.get("devices", [None]))
        return Part([P.stage(work, depth=depth, **options)], mapping(fn or work), places)

    def line(self, level, in_branch=False):
        kinds = [self.add, self.replicas, self.drop, self.fail]
        kinds += [] if self.is_merged else [self.total]
        kinds += [] if in_branch else [self.expand, self.expand]
        kinds += [] if in_branch or self.is_merged else [self.batch, self.flush]
        nested = [lambda: self.branch(level - 1), lambda: self.pipeline(level - 1, in_branch)]
        kinds += [*nested, nested[0]] if level else []
        count = self.random.randint(1, 2 if in_branch else 4)
        return chained([self.random.choice(kinds)() for _ in range(count)])

    def add(self):
        return self.call(ab.task(lambda x: x + 1, self.random.choice([None, "cpu", *DEVICES])))

    def replicas(self):
        def triple(x):
            return x * 3

        work = ab.trace(triple, np.ones(1, int)) if self.random.random() < 0.3 else triple
        return self.call(work, triple, devices=self.random.choices(DEVICES, k=3))

    def drop(self):
        divisor = self.random.randint(2, 5)
        return self.call(ab.task(lambda x: x if x[0] % divisor else SKIP, "cpu"))

    def fail(self):
        divisor = self.random.randint(3, 11)

        def check(x):
            if x[0] % divisor == 0:
                raise Bad(int(x[0]), divisor)
            return x

        async def check_later(x):
            return check(x)

        return self.call(ab.task(self.random.choice([check, check_later]), "cpu"), check)

    def accumulator(self):
        total = np.zeros(1, int)

        def add(x):
            total[:] = (total * 2 + x) % 1009
            return total.copy()

        return add, total.copy

    def total(self):
        return self.call(ab.task(self.accumulator()[0], "cpu", ordered=True), self.accumulator()[0])

    def flush(self):
        (add, last), (plain_add, plain_last) = self.accumulator(), self.accumulator()

        def plain(items):
            yield from mapping(plain_add)(items)
            yield plain_last()

        return self.call(ab.task(add, "cpu"), flush=last)._replace(plain=plain)

    def expand(self):
        def elements(x):
            for n in range(x[0] % 4):
                if (x[0] + n) % 13 == 12:
                    raise Bad(int(x[0]))
                yield x + n

        async def later(x):
            for element in elements(x):
                yield element

        def listed(x):
            return [x + 1, x + 2]

        work, plain, device = self.random.choice(
            [(elements, elements, "cpu"), (later, elements, "cpu"), (listed, listed, "sim:1")]
        )
        part = self.call(ab.task(work, device), expand=True)
        return Part(part.stages, expanding(plain), 3 * part.places + 8)

    def summing(self):
        def weighted(parts):
            parts = parts.values() if isinstance(parts, dict) else parts
            return sum(part * weight for weight, part in enumerate(parts, 1))

        return self.call(ab.task(weighted, self.random.choice(["cpu", *DEVICES])))

    def batch(self):
        size = self.random.randint(1, 4)

        def plain(items):
            members = []
            for item in items:
                if isinstance(item, Bad):
                    yield item
                elif len(members := [*members, item]) == size:
                    yield members
                    members = []
            yield from [members] if members else []

        return chained([Part([P.batch(size)], plain, size + 1), self.summing()])

    def branch(self, level):
        lines = [self.line(level, in_branch=True) for _ in range(self.random.randint(1, 3))]

        def all_of(x):
            results = [list(line.plain([x])) for line in lines]
            for result in itertools.chain(*results):
                if isinstance(result, Bad):
                    raise result
            return [result[0] for result in results] if all(results) else SKIP

        stage = P.branch(*(line.stages for line in lines))
        if self.random.random() < 0.5:
            stage = P.branch(**{f"b{n}": line.stages for n, line in enumerate(lines)})
        places = (len(lines) + 1) * max(line.places for line in lines)
        return chained([Part([stage], mapping(all_of), places), self.summing()])

    def pipeline(self, level, in_branch):
        line = self.line(level, in_branch)
        return line._replace(stages=[P(self.engine, line.stages)])

    def source(self):
        """For the pipeline, and for the generators."""
        count, start = self.random.randint(0, 14), self.random.randint(0, 50)
        fails = not self.is_merged and self.random.random() < 0.15

        def plain():
            yield from (np.array([start + n]) for n in range(count))
            if fails:
                raise BadSource

        async def later():
            for item in plain():
                yield item

        kinds = [plain, later] if fails else [plain, later, lambda: list(plain())]
        return self.random.choice(kinds)(), plain()

    def whole(self):
        ours, plain = zip(*(self.source() for _ in range(3)), strict=True)
        line = self.line(2)
        if self.is_merged:
            return line, P.merge(ours[0], P.merge(*ours[1:])), itertools.chain(*plain)
        if self.random.random() < 0.25:
            line = chained([self.summing(), line])
            return line, P.zip(*ours[:2]), zip(*plain[:2], strict=False)
        return line, ours[0], plain[0]


def outcomes(results):
    """Ends with what was raised, if anything was."""
    try:
        for result in results:
            yield repr(result) if isinstance(result, Bad) else number(result)
    except (Bad, BadSource) as error:
        yield repr(error)


@pytest.mark.parametrize("first_seed", range(0, 240, 40))
def test_any_pipeline_gives_what_plain_generators_give(first_seed, monkeypatch, logged):
    monkeypatch.setattr(inboxes, "LAST_READ_SECONDS", PATIENCE)
    for seed in range(first_seed, first_seed + 40):
        with ab.Engine(threads=1 + seed % 3) as engine, ThreadPoolExecutor(1) as consumer:
            try:
                check(Maker(engine, seed), consumer)
            except BaseException as error:
                error.add_note(f"with the seed {seed}")
                engine.close(cancel=True)
                raise
        until(lambda: not engine.work_scheduler.readers)  # A read that was left may yet raise.
    assert [error for error in logged() if not isinstance(error, Bad | BadSource)] == []


def check(maker, consumer):
    (line, items, plain_items), chance = maker.whole(), maker.random.random
    ordered, yields_errors, is_held = chance() < 0.6, chance() < 0.6, chance() < 0.4
    wanted = maker.random.randint(0, 5) if chance() < 0.25 else None
    expected = list(outcomes(line.plain(plain_items)))
    pipeline = P(maker.engine, line.stages)

    def require_bounded():
        statistics = pipeline.statistics()
        assert statistics.queued + statistics.running <= 2 * line.places + 8

    def consume():
        found = []
        with pipeline.map(items, yields_errors, ordered=ordered) as results:
            for outcome in itertools.islice(outcomes(results), wanted):
                require_bounded()
                found.append(outcome)
        return found

    with ab.testing.hold(maker.random.choice(DEVICES)) if is_held else contextlib.nullcontext():
        consumed = consumer.submit(consume)
        until(lambda: consumed.done() or pipeline.statistics().bottleneck)
        until_quiet(maker.engine)
        require_bounded()
    found = consumed.result(PATIENCE)

    errors = [n for n, outcome in enumerate(expected) if isinstance(outcome, str)]
    if ordered and not maker.is_merged:
        assert found == expected[: None if yields_errors or not errors else errors[0] + 1][:wanted]
    elif yields_errors or not errors:
        assert len(found) == len(expected[:wanted])
        assert Counter(found) <= Counter(expected)
    else:
        assert Counter(found) <= Counter(expected)
        assert len(found) == wanted or isinstance(found[-1], str)
        assert not any(isinstance(outcome, str) for outcome in found[:-1])
