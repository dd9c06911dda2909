import concurrent.futures
import weakref

import numpy as np
import pytest

import anabranch as ab
from tests.engine.runtime.kinds import is_freed, on_every_loop
from tests.futures.test_future import MyError, done, failed
from tests.rigs import TIMEOUT


def test_a_quick_failure_is_passed_over_and_not_logged(logged):
    quick, slow, slower = members = [ab.Future() for _ in range(3)]
    first = ab.first_success(members)
    quick.set_exception(MyError())
    assert not first.done()
    slow.set_result(2)
    assert (first.value(), slower.done(), slower.done_listeners) == (2, False, {})
    assert ab.first_success([done(1), failed(MyError()), done(3)]).value() == 1
    del quick, members
    assert not logged()


def test_if_all_fail_their_errors_come_together_in_order():
    errors, members = [MyError(), KeyError()], [ab.Future() for _ in range(3)]
    first = ab.first_success([*members, members[0]])
    members[2].cancel()
    members[1].set_exception(errors[1])
    members[0].set_exception(errors[0])
    with pytest.raises(ExceptionGroup) as caught:
        first.value()
    *own, cancel = caught.value.exceptions
    assert (own, type(cancel)) == (errors, ab.FutureCancelled)


def test_cancelling_the_members_logs_nothing(logged):
    member = ab.Future()
    assert not ab.first_success([member]).done()
    member.cancel()
    del member
    assert not logged()


def test_no_futures_and_other_things_are_refused():
    with pytest.raises(ValueError, match="at least one future"):
        ab.first_success([])
    with pytest.raises(TypeError, match="expected a future"):
        ab.first_success([1])


def test_a_cancel_leaves_the_members():
    member = ab.Future()
    assert ab.first_success([member]).cancel()
    assert (member.done(), member.done_listeners) == (False, {})


def test_it_keeps_no_loser_and_starts_no_lazy_for_nothing():
    loser, lazy = done(np.zeros(1)), ab.Lazy(int)
    first, reference = ab.first_success(iter([lazy, done(1), loser])), weakref.ref(loser)
    del loser
    assert (first.value(), is_freed(reference), lazy.done()) == (1, True, False)


@on_every_loop
def test_a_hedged_call_on_a_loop(run, engine):
    async def main():
        hedge = ab.after(0.001).then_async(lambda _: engine.submit(abs, -2))
        stuck = concurrent.futures.Future()
        return await ab.first_success([engine.submit(int, "x"), stuck, hedge])

    assert run(main) == 2


def produced(rig, stream, number):
    future = ab.Future()
    with stream:
        future.set_result(rig.full(0) + number)
    return future


def test_the_winner_is_the_first_whose_device_work_finishes(rig):
    slow, quick = ab.Stream(rig.device), ab.Stream(rig.device)
    with rig.stall(slow):
        with rig.stall(quick):
            first = ab.first_success([produced(rig, slow, 1), produced(rig, quick, 2)])
            doubled = first.then(lambda parent: parent.value() * 2)
            assert not first.done()
        assert rig.read(doubled.wait(TIMEOUT)) == 4
        assert first.fence.homes() == [rig.device]


@pytest.mark.parametrize("has_rival", [True, False])
def test_one_whose_device_fails_after_it_was_queued_does_not_win(has_rival):
    fault, rival, doomed = MyError(), ab.Future(), ab.Future()
    with ab.testing.hold("sim:1"):
        doomed.set_result(ab.Device("sim:1").xp.ones(1) + 1)
        first = ab.first_success([doomed, rival][: 1 + has_rival])
        with ab.testing.inject_fault("sim:1", fault):
            rival.set_result(2)
            if has_rival:
                assert first.result(TIMEOUT) == 2
            else:
                with pytest.raises(ExceptionGroup) as caught:
                    first.result(TIMEOUT)
                assert caught.value.exceptions == (fault,)


def test_when_all_fail_the_reader_follows_the_kernels_that_they_queued(rig, engine):
    array = rig.full(0)

    def write(array):
        rig.lag()
        array += 1
        raise MyError

    with pytest.raises(ExceptionGroup):
        ab.first_success([engine.submit(write, array)]).wait(TIMEOUT)
    assert rig.read(array) == 1
