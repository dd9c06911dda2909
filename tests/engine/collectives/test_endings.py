"""A failure or a cancel reaches exactly the results that need it, and leaves nothing behind."""

import gc
import weakref

import numpy as np
import pytest

import anabranch as ab
from tests.engine.collectives.helpers import (
    CALLS,
    EXPECTED,
    SIMS,
    assert_results,
    complete,
    halos,
    holding,
    numbered,
    placed,
    produced,
)
from tests.rigs import TIMEOUT, fault_gpu, free_for_idle_threads, recover_gpu

every_collective = pytest.mark.parametrize("name", CALLS)
NEEDING_THE_FIRST = dict.fromkeys(CALLS, (0, 1, 2, 3, 4)) | {"exchange_halos": (0, 1, 4)}


def errors_of(results):
    outcomes = ab.gather(results, return_exceptions=True).result(TIMEOUT)
    return {n: error for n, error in enumerate(outcomes) if isinstance(error, Exception)}


@every_collective
@pytest.mark.parametrize("how", ["fails", "is cancelled", "is dropped", "had failed"])
def test_a_failed_part_fails_the_results_that_need_it_without_waiting_for_others(name, how):
    arrays, promise, late = numbered(5), ab.Promise(), ab.Future()
    first = promise.future
    if how == "had failed":
        first.set_exception(KeyError())
    parts = [first, *placed(arrays[1:], SIMS[1:5])]
    results = CALLS[name]([*parts[:1], late, *parts[2:]], SIMS[:5])
    if how == "fails":
        first.set_exception(KeyError())
    elif how == "is cancelled":
        first.cancel()
    del promise
    needing = NEEDING_THE_FIRST[name]
    assert all(results[n].exception() is first.exception() is not None for n in needing)
    assert not any(result.cancelled() for result in results)
    late.set_result(parts[1])
    for n in set(range(5)).difference(needing):
        assert_results([results[n]], [EXPECTED[name](arrays)[n]], [SIMS[n]])


@every_collective
def test_a_device_that_fails_before_its_part_is_written_fails_those_that_need_it(name):
    arrays, fault = numbered(5), ab.DeviceError("a fault")
    with ab.testing.hold("sim:0"):
        results = CALLS[name](produced(arrays, SIMS[:5]), [*SIMS[:4], "cpu"])
        with ab.testing.inject_fault("sim:0", fault):
            assert errors_of(results) == dict.fromkeys(NEEDING_THE_FIRST[name], fault)


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "exchange_halos"])
def test_a_fault_does_not_wait_for_a_pending_part(name):
    fault = ab.DeviceError("a fault")
    results = CALLS[name]([*placed(numbered(1), SIMS[:1]), ab.Future()], SIMS[:2])
    with ab.testing.inject_fault("sim:0", fault):
        assert errors_of(results) == {0: fault, 1: fault}


@pytest.mark.parametrize("name", ["scatter", "broadcast"])
def test_a_failed_target_fails_only_its_own_result(name):
    arrays, x, fault = numbered(3), ab.Future(), ab.DeviceError("a fault")
    before = CALLS[name]([x], SIMS[:3])
    with ab.testing.inject_fault("sim:1", fault):
        assert before[1].exception() is fault
        complete(x, arrays[0], "sim:0")
        for results in (before, CALLS[name]([x], SIMS[:3])):
            assert errors_of(results) == {1: fault}
            assert_results(results[::2], EXPECTED[name](arrays)[::2], SIMS[:3:2])


def test_a_failed_gpu_fails_only_the_halos_that_need_it():
    pytest.importorskip("cuda_standin")
    arrays, devices, late = numbered(4), ["cuda:1", "cuda:0", "cuda:0", "cuda:0"], ab.Future()
    parts = produced(arrays, devices)
    ab.gather(parts).result(TIMEOUT)
    results = ab.exchange_halos([parts[0], late, *parts[2:]], 1)
    try:
        fault_gpu("cuda:1")
        errors = errors_of(results[:2])
        assert [type(error) for error in errors.values()] == [ab.DeviceError] * 2
        complete(late, arrays[1], devices[1])
        assert_results(results[2:], halos(arrays, 1)[2:], devices[2:])
    finally:
        recover_gpu("cuda:1")


def test_a_dtype_that_a_device_lacks_fails_only_that_result():
    words = np.array(["a", "b"])
    on_cpu, on_device = ab.broadcast(words, ["cpu", "sim:0"])
    assert_results([on_cpu], [words], ["cpu"])
    with pytest.raises(TypeError, match="cannot be moved to sim:0"):
        on_device.result(TIMEOUT)


@every_collective
def test_cancelling_one_result_leaves_the_parts_and_the_other_results(name):
    arrays, parts = numbered(3), [ab.Future() for _ in range(3)]
    results = CALLS[name](parts, SIMS[:3])
    assert results[0].cancel()
    for part, array, device in zip(parts, arrays, SIMS, strict=False):
        complete(part, array, device)
    assert results[0].cancelled()
    assert_results(results[1:], EXPECTED[name](arrays)[1:], SIMS[1:3])


@every_collective
def test_cancelling_all_results_lets_go_of_the_parts(name):
    parts = [ab.Future(), ab.Future()]
    assert all(result.cancel() for result in CALLS[name](parts, SIMS[:2]))
    assert [(part.done(), part.done_listeners) for part in parts] == [(False, {})] * 2


def test_a_run_that_takes_a_cancelled_result_fails(engine):
    program = engine.compile(ab.trace(np.negative, np.ones(2)), device="sim:0")
    (result,) = ab.all_reduce([ab.Future()])
    run = program.submit(result)
    result.cancel()
    with pytest.raises(ab.FutureCancelled):
        run.result(TIMEOUT)


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "exchange_halos"])
@pytest.mark.parametrize("how", ["cancel", "failure"])
def test_whoever_has_read_an_error_may_overwrite_the_part(name, how):
    parts = [ab.Future(), ab.Future()]
    with holding(SIMS[:2]):
        results = CALLS[name](parts, SIMS[:2])
        complete(parts[0], numbered(1)[0], "sim:0")
        results[0].cancel() if how == "cancel" else parts[1].set_exception(KeyError())
        assert results[0].exception() is not None
        parts[0].value()[...] = 0
    assert not ab.to_host(parts[0].value()).any()
    results[1].cancel()


@every_collective
@pytest.mark.parametrize("is_bad", [False, True])
def test_results_keep_no_part_and_need_no_collector(name, is_bad):
    gc.disable()
    try:
        arrays = placed([np.ones(()), np.ones(2)] if is_bad else numbered(2), SIMS[:2])
        parts = [ab.Future(), ab.Future()]
        results = CALLS[name](parts, SIMS[:2])
        references = [*map(weakref.ref, arrays)]
        while parts:
            parts.pop().set_result(arrays.pop())
        assert [result.exception() is not None for result in results] == [
            is_bad and name != "broadcast"
        ] * 2
        free_for_idle_threads()
        assert is_bad or [reference() for reference in references] == [None] * 2
        references += map(weakref.ref, results)
        del results
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("call", [ab.all_reduce, ab.all_gather])
def test_an_error_is_logged_once_unless_any_result_is_read(call, logged):
    parts = [np.ones((1, 2)), np.ones((1, 3))]
    call(parts)[1].exception()
    assert logged() == []
    call(parts)
    assert [type(error) for error in logged()] == [ab.InputError]


def test_a_closing_engine_finishes_a_task_whose_input_is_on_its_way_through_the_host():
    engine, arrays = ab.Engine(threads=1), numbered(2)
    with ab.testing.hold("sim:0"):
        _, on_cpu = ab.all_reduce([*produced(arrays[:1], SIMS[:1]), arrays[1]])
        task = engine.submit(np.copy, on_cpu)
        closed = engine.begin_closing(cancel=False, will_wait=False)
        with pytest.raises(TimeoutError):
            closed.result(0.1)
    closed.result(TIMEOUT)
    assert_results([task], [sum(arrays)], ["cpu"])


def test_a_long_chain_completes_without_recursion():
    first = ab.Future()
    parts = [first, np.zeros(1)]
    for _ in range(1500):
        parts = ab.all_reduce(parts, "max")
    first.set_result(np.ones(1))
    assert_results(parts, [np.ones(1)] * 2, ["cpu"] * 2)


async def test_results_can_be_awaited_and_waited_for_by_a_task():
    async with ab.Engine(threads=1) as engine:
        later = ab.Future()
        results = ab.all_reduce([later, engine.submit(np.ones, 2)])
        waiting = engine.submit(results[0].result)
        engine.submit(later.set_result, np.ones(2))
        assert (await waiting).tolist() == (await results[1]).tolist() == [2, 2]
