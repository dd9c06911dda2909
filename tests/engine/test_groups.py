import asyncio
import contextlib
import threading
import weakref

import anyio
import numpy as np
import pytest

import anabranch as ab
from anabranch.engine import groups
from anabranch.engine.ordering import deadlocks
from anabranch.futures.lowlevel import end_callbacks, late_failures, wait_graph
from tests.engine.runtime.kinds import (
    KINDS,
    Door,
    all_workers_busy,
    in_thread,
    is_freed,
    on_every_loop,
    row,
    submitter,
    until,
)
from tests.engine.runtime.test_process import output_of
from tests.futures.test_future import MyError, failed
from tests.rigs import TIMEOUT, until_quiet
from tests.stress.harness import single


@pytest.fixture(autouse=True)
def patience_without_end(monkeypatch):
    """So that nothing depends on how soon a thread gets to its next line."""
    monkeypatch.setattr(groups, "PATIENCE_SECONDS", 1e6)


def throw(error):
    raise error


def until_stopped():
    until(ab.stop_requested)


def until_ending(group):
    until(lambda: group._members.end is not None and group._members.end.done_listeners)


@contextlib.contextmanager
def raises_together(*errors):
    with pytest.raises(ExceptionGroup) as caught:
        yield
    assert sorted(map(id, caught.value.exceptions)) == sorted(map(id, errors))


def test_the_block_waits_for_its_members_and_for_those_that_they_add(engine):
    def parent():
        until_ending(group)
        return [group.submit(abs, -2), group.add(ab.after(0.001, 3))]

    with engine.group() as group:
        first, added = group.submit(parent), ab.after(0.001, 1)
        assert group.add(added) is added
    assert [member.value() for member in [added, *first.value()]] == [1, 2, 3]


@on_every_loop
def test_a_hedged_request_survives_a_quick_failure(run, engine):
    async def fetch(place):
        if place == "near":
            raise MyError
        return row(2.0)

    program = engine.compile(ab.trace(lambda x: x + 1, row()))

    async def main():
        async with engine.group() as group:
            near = group.submit(fetch, "near")
            far = group.add(ab.after(0.002).then_async(lambda _: group.submit(fetch, "far")))
            scores = await group.add(program.submit(ab.first_success([near, far])))
            group.cancel()
        return scores.tolist()

    assert run(main) == [3]


def test_the_failure_of_a_hedged_call_that_has_lost_harms_nothing(engine):
    with engine.group() as group:
        loser, other = group.add(ab.Future()), group.add(ab.Future())
        assert ab.first_success([loser, ab.after(0, 1)]).result(TIMEOUT) == 1
        loser.set_exception(MyError())
        ab.after(0.005).add_done_callback(lambda _: other.set_result(2))
    assert (other.value(), type(loser.exception())) == (2, MyError)


SUBMITTED = [*KINDS, "session", "replica", "jit call"]


def submit_as(kind, engine, function):
    match kind:
        case "session":
            return engine.compile(single(function)).session().submit(row())
        case "replica":
            return engine.compile(single(function), devices=["cpu", "cpu"]).submit(row())
        case "jit call":
            return ab.jit(function, engine).submit(row())
    return submitter(kind, engine, function)(row())


def running(kind, engine, door):
    """A future whose code is to stand at `door`."""
    start = ab.Future()

    async def coroutine(_):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.to_thread(door.leave)

    async def suspended(_):
        asyncio.get_running_loop().call_soon(door.arrive)
        await coroutine(_)

    async def chain():
        return [ab.Lazy.ready(1).then_async(suspended)]

    def stand(x):
        door.arrive()
        door.leave()
        return x

    match kind:
        case "coroutine":
            return engine.submit(suspended, 1)
        case "chained coroutine":
            return engine.submit(chain).result(TIMEOUT)[0]
        case "callback" | "callback on an engine":
            child = start.then(stand, executor=None if kind == "callback" else engine)
            in_thread(start.set_result, 1)
            return child
        case "lazy":
            lazy = ab.Lazy(stand, 1)
            in_thread(lambda: ab.collect_any([lazy]))
            return lazy
    return submit_as(kind, engine, stand)


class Stand:
    def __init__(self):
        self.arrived, self.may_leave, self.has_left = threading.Event(), threading.Event(), False
        self.arrive = self.arrived.set

    def leave(self):
        assert self.may_leave.wait(TIMEOUT)
        self.has_left = True


OTHER_KINDS = ["coroutine", "chained coroutine", "callback", "callback on an engine", "lazy"]


@pytest.mark.parametrize("way", ["group", "member", "limit"])
@pytest.mark.parametrize("kind", [*SUBMITTED, *OTHER_KINDS])
def test_the_block_outlasts_the_code_of_a_cancelled_member(engine, kind, way):
    door = Stand()
    with contextlib.suppress(ExceptionGroup), engine.group() as group:
        member = running(kind, engine, door)
        assert door.arrived.wait(TIMEOUT)
        group.add(member.within(0) if way == "limit" else member)
        if way != "limit":
            (group if way == "group" else member).cancel()
        until(member.cancelled)
        in_thread(lambda: (until_ending(group), door.may_leave.set()))
    assert (member.cancelled(), door.has_left) == (True, True)
    until(lambda: member not in end_callbacks and member not in late_failures)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cancelled_member_that_is_queued_never_runs_and_is_not_waited_for(engine, kind):
    calls = []
    submit = submitter(kind.replace("blocking ", ""), engine, calls.append)
    with all_workers_busy(engine), pytest.raises(MyError), engine.group() as group:
        member = group.add(submit(row()))
        raise MyError
    engine.close()
    assert (member.cancelled(), calls) == (True, [])


def test_what_joins_a_cancelled_group_is_cancelled(engine):
    calls = []
    with engine.group() as group:
        head = group.add(ab.Future())
        child = group.add(head.then(calls.append))
        group.cancel()
        late = [group.submit(calls.append, 1), group.add(ab.after(3600))]
    assert all(member.cancelled() for member in [head, child, *late])
    assert not calls


@pytest.mark.parametrize("kind", SUBMITTED)
def test_a_failure_that_nobody_wants_cancels_the_others_and_is_raised(engine, kind, logged):
    error = MyError()
    with raises_together(error), engine.group() as group:
        others = [group.submit(until_stopped), group.add(ab.Future())]
        group.add(submit_as(kind, engine, lambda x: throw(error)))
    assert (all(other.cancelled() for other in others), logged()) == (True, [])


@on_every_loop
def test_on_a_loop_it_does_so_while_the_block_awaits_another_member(run, engine):
    error = MyError()

    async def main():
        with raises_together(error):
            async with engine.group() as group:
                group.submit(throw, error)
                await group.add(ab.Future())

    run(main)


def test_on_a_thread_too_and_even_if_that_waits_for_something_else(engine, monkeypatch):
    error, cancelled = MyError(), threading.Event()
    with raises_together(error), engine.group() as group:
        group.submit(throw, error)
        group.add(ab.Future()).wait(TIMEOUT)
    monkeypatch.setattr(groups, "PATIENCE_SECONDS", 0.01)
    with raises_together(error), engine.group() as group:
        group.add(ab.Future()).add_done_callback(lambda _: cancelled.set())
        group.submit(throw, error)
        assert cancelled.wait(TIMEOUT)


def test_failures_are_raised_together_even_if_one_has_cancelled_the_other(engine, logged):
    errors, both = [MyError(), KeyError()], threading.Barrier(2, timeout=TIMEOUT)
    with raises_together(*errors), engine.group() as group:
        group.submit(lambda: (both.wait(), throw(errors[0])))
        group.submit(lambda: (both.wait(), until_stopped(), throw(errors[1])))
    assert not logged()


def test_the_blocks_own_error_joins_them(engine):
    errors = [MyError(), KeyError()]
    with raises_together(*errors), engine.group() as group:
        group.add(failed(errors[0]))
        raise errors[1]


def test_ctrl_c_goes_on_as_it_is_and_the_failures_are_logged(engine, logged):
    def block():
        with contextlib.suppress(KeyboardInterrupt), engine.group() as group:
            group.add(failed(MyError()))
            raise KeyboardInterrupt

    block()
    until(logged)
    assert list(map(type, logged())) == [MyError]


CHAINS = {
    "then": lambda engine, member: member.then(id),
    "then_async": lambda engine, member: member.then_async(lambda _: ab.after(0)),
    "callback": lambda engine, member: member.add_done_callback(id),
    "gather": lambda engine, member: ab.gather([member]),
    "outcomes": lambda engine, member: ab.gather([member], return_exceptions=True),
    "first_success": lambda engine, member: ab.first_success([ab.Lazy.ready(1), member]),
    "within": lambda engine, member: member.within(3600),
    "argument": lambda engine, member: engine.submit(id, member),
    "adapter": lambda engine, member: member.to_concurrent(),
}
HEEDING = CHAINS | {
    "wait": lambda engine, member: member.wait(),
    "exception": lambda engine, member: member.exception(),
}


@pytest.mark.parametrize("heed", HEEDING.values(), ids=HEEDING)
def test_a_member_may_fail_before_the_next_line_asks_for_it(engine, heed):
    with all_workers_busy(engine), engine.group() as group:
        other = group.add(ab.after(0.005, 1))
        member = group.add(failed(MyError()))
        with contextlib.suppress(MyError):
            heed(engine, member)
    assert (other.value(), type(member.exception())) == (1, MyError)


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_a_failure_that_goes_down_a_chain_is_not_the_groups(engine, chain):
    with engine.group() as group:
        other, member = group.add(ab.Future()), group.add(ab.Future())
        chain(engine, member)
        member.set_exception(MyError())
        ab.after(0.005).add_done_callback(lambda _: other.set_result(1))
    assert (other.value(), type(member.exception())) == (1, MyError)


@on_every_loop
def test_a_failure_that_the_block_awaits_is_its_own_to_handle(run, engine):
    async def main():
        async with engine.group() as group:
            other = group.add(ab.Future())
            for member in (group.add(failed(MyError())), None):
                with pytest.raises(MyError):
                    await (member or group.submit(throw, MyError()))
            other.set_result(1)
        with pytest.raises(MyError):
            async with engine.group() as group:
                last = group.add(ab.Future())
                await group.submit(throw, MyError())
        return other.value(), last.cancelled()

    assert run(main) == (1, True)


async def test_asyncios_own_combinators_count_as_waiting(engine):
    async with engine.group() as group:
        member = group.add(failed(MyError()))
        assert await asyncio.gather(member, return_exceptions=True) == [member.exception()]
        assert await group.submit(abs, -1) == 1


def test_a_callback_may_return_a_member_that_has_failed_already(engine):
    with engine.group() as group:
        child = ab.after(0.001).then_async(lambda _: group.add(failed(MyError())))
        with pytest.raises(MyError):
            child.wait(TIMEOUT)
        assert group.submit(abs, -1).wait(TIMEOUT) == 1


def test_a_failure_that_a_member_only_passes_on_is_raised_once(engine):
    error = MyError()
    with raises_together(error), engine.group() as group:
        source = group.add(ab.Future())
        for _ in range(2):
            group.add(source.then(ab.Future.value))
        source.set_exception(error)


def test_a_wait_that_has_given_up_no_longer_counts(engine):
    error = MyError()
    with raises_together(error), engine.group() as group:
        member = group.add(ab.Future())
        with pytest.raises(TimeoutError):
            member.wait(0.001)
        member.set_exception(error)


@on_every_loop
@pytest.mark.parametrize("moment", ["inside", "at the end"])
def test_a_cancel_of_the_block_stops_the_members_and_waits_for_their_code(run, engine, moment):
    started, ended = ab.Future(), []

    def work():
        started.set_result(None)
        until_stopped()
        ended.append(True)

    async def main():
        with anyio.CancelScope() as scope:
            async with engine.group() as group:
                member = group.submit(work)
                await started
                scope.cancel()
                if moment == "inside":
                    await member
        return scope.cancelled_caught, member.cancelled(), ended.copy()

    assert run(main) == (True, True, [True])


async def test_repeated_cancels_of_an_asyncio_task_do_not_cut_the_wait_short(engine):
    door, group = Door(), engine.group()

    async def request():
        async with group:
            await group.submit(door)

    task = asyncio.create_task(request())
    await asyncio.to_thread(door.await_caller)
    for _ in range(5):
        task.cancel()
        await asyncio.sleep(0)
    assert not task.done()
    door.open()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_coroutine_that_is_thrown_away_cancels_its_group(engine):
    member = ab.Future()

    async def request():
        async with engine.group() as group:
            group.add(member)
            await asyncio.sleep(0)

    coroutine = request()
    coroutine.send(None)
    coroutine.close()
    assert member.cancelled()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_cancel_reaches_the_members_of_nested_groups(is_async):
    started, ended = threading.Event(), []

    def leaf():
        started.set()
        until_stopped()
        ended.append(True)

    def branch(depth):
        with engine.group() as inner:
            inner.submit(branch, depth - 1) if depth else inner.submit(leaf)

    async def async_branch(depth):
        async with engine.group() as inner:
            inner.submit(async_branch, depth - 1) if depth else inner.submit(leaf)

    with ab.Engine(threads=1) as engine:
        with engine.group() as outer:
            outer.submit(async_branch if is_async else branch, 2)
            assert started.wait(TIMEOUT)
            outer.cancel()
        assert ended


def test_the_failures_of_a_nested_group_nest(engine):
    def branch():
        with engine.group() as inner:
            inner.submit(throw, MyError())

    with pytest.raises(ExceptionGroup) as caught, engine.group() as outer:
        outer.submit(branch)
    assert caught.group_contains(MyError, depth=2)


def test_a_future_may_be_in_two_groups_and_twice_in_one(engine):
    error, member = MyError(), ab.Future()
    outer, inner = engine.group(), engine.group()
    with raises_together(error), outer, raises_together(error), inner:
        inner.add(inner.add(outer.add(member))).set_exception(error)


def test_the_wait_at_the_end_leads_to_the_members(engine):
    leaf, group = ab.Future(), engine.group()

    def block():
        with group:
            group.add(ab.first_success([leaf.within(3600)]))

    job = engine.submit(block)
    until(lambda: leaf in wait_graph([job]))
    leaf.set_result(1)
    job.result(TIMEOUT)


@pytest.mark.parametrize("through", ["first_success", "within", "the end", "a late member"])
def test_urgency_passes_through(through):
    order = []
    with ab.Engine(threads=1) as engine, all_workers_busy(engine):
        _, needed = [engine.submit(order.append, name) for name in ("other", "needed")]
        group, gate = engine.group(), ab.Future()

        def block():
            with ab.priority(1), group:
                group.add(needed if through == "the end" else gate)

        if through in ("first_success", "within"):
            link = needed.within(3600) if through == "within" else ab.first_success([needed])
            with ab.priority(1):
                ended = link.then(id)
        else:
            ended = in_thread(block)
        if through == "a late member":
            until(lambda: hasattr(group._members.end, "work_priority"))
            group.add(needed)
        until(lambda: needed.work_priority == 1)
        gate.set_result(None)
    ended.result(TIMEOUT)
    assert order == ["needed", "other"]


def test_members_keep_their_order_however_late_an_input_is(engine, monkeypatch):
    monkeypatch.setattr(deadlocks, "PATIENCE_SECONDS", -1)
    late, calls = ab.Future(), []
    step = ab.task(calls.append, ordered=True)
    with engine.group() as group:
        group.submit(step, late)
        group.submit(step, 2)
        until_quiet(engine)
        has_given_way = deadlocks.look()
        late.set_result(1)
    assert (has_given_way, calls) == (False, [1, 2])


def test_ordered_members_that_wait_for_each_other_are_untangled(engine):
    calls, late = [], ab.Future()
    step = ab.task(lambda x: calls.append(x) or 1, ordered=True)
    with engine.group() as group:
        group.submit(step, ab.first_success([late.then_async(ab.Future.value).within(3600)]))
        late.set_result(group.submit(step, 2))
    assert calls == [2, 1]


def test_a_group_that_would_wait_for_its_own_task_says_so(engine):
    def block(own, chain):
        with engine.group() as group:
            group.add(chain(own[0].wait()))

    for chain in (lambda job: job, lambda job: job.then(id)):
        own = ab.Future()
        job = engine.submit(lambda own=own, chain=chain: block([own], chain))
        own.set_result(job)
        with pytest.raises(RuntimeError, match="would hang"):
            job.result(TIMEOUT)


def test_misuse_is_refused(engine):
    group = engine.group()
    with pytest.raises(RuntimeError, match="only inside `with`"):
        group.submit(int)
    with group:
        with pytest.raises(TypeError, match="expected a future, got type"):
            group.add(int)
        with pytest.raises(TypeError, match="needs a function"):
            group.submit(1)
    with pytest.raises(RuntimeError, match="has ended"):
        group.add(ab.Future())
    with pytest.raises(RuntimeError, match="serves one block"), group:
        pass


def test_a_long_lived_group_keeps_no_member_that_has_ended(engine):
    with engine.group() as group:
        reference = weakref.ref(group.submit(np.zeros, 1).result(TIMEOUT))
        until(lambda: is_freed(reference))


def test_closing_the_engine_ends_the_block():
    with ab.Engine(threads=1) as engine, engine.group() as group:
        member = group.submit(id, ab.Future())
        engine.close(cancel=True)
    assert member.cancelled()


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_code_after_the_block_follows_the_members_kernels(rig, engine, is_cancelled):
    arrays, started = [rig.full(0) for _ in range(20)], threading.Event()
    ab.current_stream(rig.device).synchronize()

    def write(array):
        if is_cancelled:
            started.set()
            until_stopped()
        array += 1

    with rig.stall(), engine.group() as group:  # The host waits for no device.
        for array in arrays[: 1 if is_cancelled else None]:
            group.submit(write, array)
        if is_cancelled:
            assert started.wait(TIMEOUT)
            group.cancel()
    assert {rig.read(array) for array in arrays[: 1 if is_cancelled else None]} == {1}


def test_ctrl_c_at_the_end_of_the_block_and_a_fork_inside_it():
    script = """
        def work():
            started.set()
            while not ab.stop_requested():
                time.sleep(0.001)
            print("stopped")

        engine, started = ab.Engine(), threading.Event()
        try:
            with engine.group() as group:
                group.submit(work)
                started.wait()
                if child := os.fork():
                    os.wait()
                    ctrl_c_once_asleep()
            print("child", flush=True)
            os._exit(0)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert output_of(script) == ["child", "stopped", "interrupted"]
