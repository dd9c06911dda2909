"""Checked by mypy and pyright, never run. An ignore that is not needed is an error in both."""

import asyncio
import concurrent.futures
from collections.abc import Sequence
from typing import assert_type

import numpy as np
import numpy.typing as npt

import anabranch as ab

Field = npt.NDArray[np.float64]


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


def twice(number: int) -> int:
    return 2 * number


async def fetch(key: str) -> bytes:
    return key.encode()


async def mixed_types(
    number: ab.Future[int], text: ab.Future[str], task: asyncio.Task[bytes]
) -> None:
    first, second = await ab.gather((number, text))
    assert_type(first, int)
    assert_type(second, str)
    assert_type(ab.gather((number, text, task)).result(), tuple[int, str, bytes])
    six = ab.gather((number, text, task, text, number, ab.after(1)))
    assert_type(six, ab.Future[tuple[int, str, bytes, str, int, None]])
    outcomes = await ab.gather((number, text), return_exceptions=True)
    assert_type(outcomes, tuple[int | BaseException, str | BaseException])
    listed: Sequence[int | str] = await ab.gather([number, text])
    assert listed == ab.wait_all([number, text])
    ab.gather([number, text]).then(lambda values: len(values.value()))
    ab.gather([number, text], return_exceptions=True)
    ab.collect_any([number, text])
    ab.collect_all([number, text])
    ab.first_success([number, text])
    ab.as_completed([number, text])
    ab.gather([1])  # type: ignore


async def services(number: ab.Future[int], engine: ab.Engine) -> None:
    assert_type(await engine.run(twice, number), int)
    assert_type(await engine.run(fetch, "key"), bytes)
    assert_type(engine.submit(lambda: number), ab.Future[int])
    assert_type(engine.submit(ab.task(fetch, blocking=True), "key"), ab.Future[bytes])
    assert_type(ab.after(1), ab.Future[None])
    assert_type(ab.after(1, b"late").within(2), ab.Future[bytes])
    assert_type(ab.first_success([number, number]), ab.Future[int])
    assert_type(engine.as_executor().submit(twice, 1), concurrent.futures.Future[int])
    assert_type(engine.statistics().queued, int)
    async with engine.group() as group:
        assert_type(group, ab.Group)
        assert_type(group.submit(twice, number), ab.Future[int])
        assert_type(group.submit(fetch, "key"), ab.Future[bytes])
        assert_type(group.add(ab.Lazy(twice, 1)), ab.Lazy[int])
        hedge = ab.after(1).then_async(lambda _: group.submit(fetch, "key"))
        assert_type(group.add(hedge), ab.Future[bytes])


@ab.jit
def step(field: Field, rate: float) -> Field:
    return field * rate


class Solver:
    @ab.jit(device="cpu")
    def energy(self, field: Field) -> float:
        return float(field.sum())


async def jitted(field: Field) -> None:
    assert_type(step(field, 0.1), Field)
    assert_type(step.submit(field, 0.1), ab.Future[Field])
    assert_type(await step.run(field, 0.1), Field)
    assert_type(Solver().energy(field), float)
    assert_type(await Solver().energy.run(field), float)
    assert_type(ab.jit(fetch).submit("key"), ab.Future[bytes])
    assert_type(await ab.jit(fetch).run("key"), bytes)
    step(field, "fast")  # type: ignore
