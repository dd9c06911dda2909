"""Checked by mypy, never run."""

import concurrent.futures
from typing import assert_type

import anabranch as ab


def describe(parent: ab.Future[int]) -> str:
    return str(parent.value())


async def measure(parent: ab.Future[int]) -> float:
    return await parent / 2


async def types_flow(number: ab.Future[int], engine: ab.Engine) -> None:
    assert_type(await number, int)
    assert_type(number.then(describe), ab.Future[str])
    assert_type(number.then(lambda parent: [parent.wait()]).result(), list[int])
    assert_type(number.then_async(lambda parent: parent.then(describe)), ab.Future[str])
    assert_type(number.then_async(measure), ab.Future[float])
    assert_type(await ab.gather([number]), list[int])
    assert_type(await ab.gather([number], return_exceptions=True), list[int | BaseException])
    assert_type(ab.collect_all([number]), ab.Future[list[ab.Future[int]]])
    assert_type(ab.collect_any([number]), ab.Future[int])
    assert_type(ab.wait_all([number]), list[int])
    assert_type(next(ab.as_completed([number])), ab.Future[int])
    assert_type(ab.Promise[str]().future, ab.Future[str])
    assert_type(ab.Lazy(describe, number).wait(), str)
    assert_type(ab.as_future(concurrent.futures.Future[bytes]()), ab.Future[bytes])
    assert_type(engine.submit(describe, number), ab.Future[str])
    assert_type(engine.submit(measure, number), ab.Future[float])
    number.set_result("text")  # type: ignore[arg-type]
