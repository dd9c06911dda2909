"""A source's `finally` runs, however its loop ends."""

import contextlib
import itertools

import anyio
import pytest

import anabranch as ab
from tests.engine.runtime.kinds import Door, on_every_loop, until
from tests.futures.test_future import MyError
from tests.rigs import TIMEOUT


def plain_source(log):
    try:
        yield from itertools.count()
    finally:
        log.append("cleaned")


async def async_source(log):
    try:
        for number in itertools.count():
            yield number
    finally:
        await anyio.sleep(0.001)
        log.append("cleaned")


for_each_source = pytest.mark.parametrize("source", [plain_source, async_source])


def failing_at_one(number):
    if number == 1:
        raise MyError
    return number


@for_each_source
@pytest.mark.parametrize("ending", ["break", "error", "close", "unread"])
def test_a_source_has_cleaned_up_when_the_engine_has_closed(source, ending):
    log = []
    with ab.Engine(threads=2) as engine:
        results = ab.Pipeline(engine, [failing_at_one]).map(source(log))
        assert next(results) == 0
        if ending == "break":
            del results
        elif ending == "close":
            results.close()
        elif ending == "error":
            with pytest.raises(MyError):
                next(results)
        for reader in list(engine.work_scheduler.readers):  # It was left in the middle of a read.
            reader.wait(TIMEOUT)
    until(lambda: not engine.work_scheduler.readers)
    assert log == ["cleaned"]


@on_every_loop
@for_each_source
@pytest.mark.parametrize("ending", ["break", "error", "cancel"])
def test_a_source_cleans_up_when_an_async_loop_is_left(run, source, ending):
    log = []

    async def main():
        async with ab.Engine(threads=2) as engine:
            with anyio.CancelScope() as scope, contextlib.suppress(MyError):
                async for _ in ab.Pipeline(engine, [failing_at_one]).map(source(log)):
                    if ending == "break":
                        break
                    if ending == "cancel":
                        scope.cancel()
        until(lambda: not engine.work_scheduler.readers)
        return log.copy()

    assert run(main) == ["cleaned"]


@on_every_loop
def test_an_async_source_in_the_middle_of_a_read_is_cancelled(engine, run):
    log, reading = [], ab.Future()

    async def source():
        try:
            yield 0
            reading.set_result(None)
            await anyio.sleep_forever()
        finally:
            log.append("cleaned")

    async def main():
        results = ab.Pipeline(engine, [abs]).map(source())
        await anext(results)
        await reading
        await results.aclose()
        return log.copy()

    assert run(main) == ["cleaned"]


@pytest.mark.parametrize("fails", ["in the read", "in the cleanup"])
def test_a_plain_source_is_closed_when_its_read_returns_and_its_error_logged(engine, logged, fails):
    door, error = Door(), MyError()

    def source():
        try:
            yield 0
            door()
            if fails == "in the cleanup":
                yield 1
        finally:
            raise error

    results = ab.Pipeline(engine, [abs]).map(source())
    assert next(results) == 0
    door.await_caller()
    results.close()
    until(lambda: engine.work_scheduler.readers)
    door.open()
    until(lambda: not engine.work_scheduler.readers)
    assert logged() == [error]
