"""Completing, reading and chaining. The first group is what `torch.futures` promises."""

import asyncio
import contextlib
import contextvars
import copy
import functools
import gc
import itertools
import pickle
import threading
import traceback
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import anabranch as ab
from tests.rigs import TIMEOUT


class MyError(Exception):
    pass


class Payload:
    pass


def done(value):
    future = ab.Future()
    future.set_result(value)
    return future


def failed(error):
    future = ab.Future()
    future.set_exception(error)
    return future


def throw(error):
    raise error


def increment(parent):
    return parent.wait() + 1


def frames_of(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def test_a_value_arrives_once():
    future = ab.Future[int]()
    assert not future.done()
    for read in (future.value, future.exception):
        with pytest.raises(ab.InvalidStateError):
            read()
    future.set_result(1)
    for again in (lambda: future.set_result(2), lambda: future.set_exception(MyError())):
        with pytest.raises(RuntimeError, match="only be marked completed once"):
            again()
    assert not future.try_set_result(2)
    assert not future.try_set_exception(MyError())
    assert not future.cancel()
    assert (future.wait(), future.value(), future.result(), future.exception()) == (1, 1, 1, None)


def test_an_exception_can_be_a_value():
    error = MyError()
    assert done(error).wait() is error
    with pytest.raises(TypeError, match="exception instance"):
        ab.Future().set_exception("text")


def test_wait_blocks_until_another_thread_completes():
    future = ab.Future()
    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(future.wait) for _ in range(2)]
        pool.submit(future.set_result, 7)
    assert [wait.result() for wait in waits] == [7, 7]


def test_a_future_cannot_be_pickled():
    for attempt in (pickle.dumps, copy.copy):
        with pytest.raises(RuntimeError, match="Can not pickle"):
            attempt(ab.Future())


def test_each_link_holds_its_own_step():
    links = [ab.Future()]
    for _ in range(20):
        links.append(links[-1].then(increment))
    links[0].set_result(0)
    assert [link.value() for link in links] == list(range(21))


@pytest.mark.parametrize("callback", [lambda parent: parent + 1, lambda: None])
def test_a_misfitting_callback_fails_only_its_child(callback):
    parent = ab.Future()
    child = parent.then(callback)
    parent.set_result(1)
    assert parent.wait() == 1
    with pytest.raises(TypeError):
        child.wait()


def test_then_runs_on_failure_too_and_does_not_flatten():
    assert failed(MyError()).then(lambda parent: type(parent.exception())).wait() is MyError
    inner = ab.Future()
    assert done(1).then(lambda parent: inner).wait() is inner


def test_callbacks_and_links_share_one_ordered_queue(logged):
    future, order, error = ab.Future(), [], MyError()
    future.add_done_callback(lambda parent: order.append(1))
    future.then(lambda parent: order.append(2))
    future.add_done_callback(lambda parent: throw(error))
    future.add_done_callback(lambda parent: order.append(3))
    assert order == []
    future.set_result(None)
    future.add_done_callback(lambda parent: order.append(4))
    assert order == [1, 2, 3, 4]
    assert logged() == [error]


def test_a_callback_can_be_withdrawn():
    future, calls = ab.Future(), []
    for _ in range(2):
        future.add_done_callback(calls.append)
    assert future.remove_done_callback(calls.append) == 2
    future.set_result(1)
    assert calls == []


def test_a_callback_runs_on_the_completing_thread_after_waiters_are_woken():
    future, woken = ab.Future(), threading.Event()
    child = future.then(lambda parent: woken.wait(TIMEOUT) and threading.current_thread())
    waiter = threading.Thread(target=lambda: future.wait() and woken.set())
    waiter.start()
    future.set_result(True)
    waiter.join()
    assert child.value() is threading.current_thread()


def test_a_callback_runs_in_its_registrants_context():
    variable, future, seen = contextvars.ContextVar("variable"), ab.Future(), []
    variable.set("registrant")
    child = future.then(lambda parent: variable.get())
    future.add_done_callback(lambda parent: seen.append(variable.get()))
    variable.set("completer")
    future.set_result(None)
    assert [child.value(), *seen] == ["registrant"] * 2


@pytest.mark.parametrize("make", [ThreadPoolExecutor, ab.Engine])
def test_then_on_an_executor(make):
    with make(1) as executor:
        child = done(1).then(lambda f: (f.value(), threading.current_thread()), executor=executor)
        value, thread = child.wait(TIMEOUT)
        assert (value, thread is threading.current_thread()) == (1, False)
        with pytest.raises(MyError):
            failed(MyError()).then(increment, executor=executor).wait(TIMEOUT)
    with pytest.raises(RuntimeError, match=r"closed|shutdown"):
        done(1).then(increment, executor=executor).wait(TIMEOUT)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_then_on_a_process_pool():
    with ProcessPoolExecutor(1) as pool:
        assert done(1).then(increment, executor=pool).wait(TIMEOUT) == 2


def test_an_executor_that_drops_the_callback_fails_the_child():
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(release.wait, TIMEOUT)
        child = done(1).then(increment, executor=pool)
        pool.shutdown(wait=False, cancel_futures=True)
        release.set()
    assert isinstance(child.exception(), ab.FutureCancelled)


def test_then_async_takes_the_inner_outcome():
    inner, error = ab.Future(), MyError()
    child = done(1).then_async(lambda parent: inner)
    assert not child.done()
    inner.set_result(2)
    assert child.value() == 2
    assert done(1).then_async(lambda parent: failed(error)).exception() is error
    assert done(1).then_async(lambda parent: throw(error)).exception() is error
    with ThreadPoolExecutor(1) as pool:
        assert done(1).then_async(lambda parent: pool.submit(abs, -3)).wait(TIMEOUT) == 3
    with pytest.raises(TypeError, match="must return a future, got int"):
        done(1).then_async(increment).wait()


@pytest.mark.parametrize(
    "derive",
    [
        lambda child, engine: child,
        lambda child, engine: child.then(increment).then(increment),
        lambda child, engine: ab.gather([ab.Future(), child]),
        lambda child, engine: engine.submit(abs, child.then(increment)),
    ],
)
def test_then_async_refuses_a_future_that_waits_for_its_own(derive, engine):
    head = ab.Future()
    child = head.then_async(lambda parent: derive(child, engine))
    head.set_result(1)
    with pytest.raises(RuntimeError, match="it would hang"):
        child.value()


def test_then_async_may_race_its_own_future_against_another():
    head, other = ab.Future(), ab.Future()
    child = head.then_async(lambda parent: ab.collect_any([child, other]))
    head.set_result(1)
    other.set_result(2)
    assert child.value() == 2


def test_then_async_does_not_search_all_of_a_long_queue(monkeypatch):
    queue, searched = [ab.Future()], []
    for _ in range(1000):
        queue.append(queue[-1].then(increment))
    sources = type(queue[-1]).source_futures
    monkeypatch.setattr(
        type(queue[-1]), "source_futures", lambda f: searched.append(f) or sources(f)
    )
    child = done(0).then_async(lambda parent: queue[-1])
    queue[0].set_result(0)
    assert (child.value(), len(searched) < 100) == (1000, True)


def test_then_async_needs_no_second_worker():
    with ab.Engine(threads=1) as engine:
        chain = engine.submit(int).then_async(lambda parent: engine.submit(abs, -4))
        assert chain.wait(TIMEOUT) == 4


# Errors


def test_an_error_keeps_its_identity_and_origin_down_a_chain():
    error, head = MyError(), ab.Future()
    first = tail = head.then(lambda parent: throw(error))
    for _ in range(100):
        tail = tail.then(increment)
    head.set_result(0)
    with pytest.raises(MyError) as caught:
        tail.wait()
    assert caught.value is error
    assert frames_of(error)[-1] == "throw"
    assert frames_of(tail.exception()) == frames_of(first.exception())
    assert len(frames_of(error)) < 5


def test_reading_an_error_changes_and_retains_nothing():
    future = done(0).then(lambda parent: throw(MyError()))
    before, payloads = frames_of(future.exception()), []

    def read():
        payload = Payload()
        payloads.append(weakref.ref(payload))
        try:
            raise KeyError(payload)
        except KeyError:
            with pytest.raises(MyError):
                future.result()

    for _ in range(50):
        read()
    assert frames_of(future.exception()) == before
    assert future.exception().__context__ is None
    gc.collect()
    assert not any(payload() for payload in payloads)


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration])
def test_any_base_exception_completes_the_child_and_stops_nothing(kind):
    future = ab.Future()
    child, sibling = future.then(lambda parent: throw(kind())), future.then(increment)
    future.set_result(1)
    assert type(child.exception()) is kind
    assert sibling.value() == 2


def test_an_unread_error_is_logged_once_however_far_it_travels(logged):
    head = ab.Future()
    ends = [head.then(increment).then(increment), ab.gather([head]), head.then_async(lambda f: f)]
    head.set_exception(MyError())
    assert all(end.done() for end in ends)
    del head, ends
    assert [type(error) for error in logged()] == [MyError]


def test_a_read_error_and_a_cancel_are_not_logged(logged):
    failed(MyError()).then(increment).exception()
    failed(MyError()).then(lambda parent: parent.exception())
    done(1).try_set_exception(MyError())
    cancelled = ab.Future()
    cancelled.then(increment)
    cancelled.cancel()
    done(1).then(lambda parent, other=cancelled: other.value())
    del cancelled
    assert logged() == []


# Long chains

LINKS = 1_000_000


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def by_then(parent):
    return parent.then(increment)


def by_then_async(parent):
    return parent.then_async(lambda parent: done(parent.value() + 1))


def by_set_result(parent):
    child = ab.Future()
    parent.add_done_callback(lambda parent: child.set_result(parent.value() + 1))
    return child


@pytest.mark.parametrize("link", [by_then, by_then_async, by_set_result])
def test_a_chain_of_a_million_links_completes(link, no_collector):
    tail = head = ab.Future(devices=[])
    for _ in range(LINKS):
        tail = link(tail)
    head.set_result(0)
    assert tail.value() == LINKS


@pytest.mark.parametrize("link", [by_then, by_then_async, by_set_result])
def test_a_chain_that_is_dropped_unfinished_is_freed_at_once(link, no_collector):
    tail = head = ab.Future()
    for _ in range(LINKS):
        tail = link(tail)
    last = weakref.ref(tail)
    del head, tail
    assert last() is None


def test_a_loop_written_as_recursion_on_done_futures_does_not_overflow():
    def count(parent):
        return parent if parent.value() == 20_000 else done(parent.value() + 1).then_async(count)

    assert done(0).then_async(count).value() == 20_000


@pytest.mark.parametrize("depth", [0, 15, 16, 17, 100])
def test_a_callback_may_complete_a_future_and_wait_on_its_child(depth):
    def complete_and_wait(parent):
        other = ab.Future()
        child = other.then(increment).then(increment)
        other.set_result(parent.value())
        return child.wait(TIMEOUT)

    tail = head = ab.Future()
    for _ in range(depth):
        tail = by_set_result(tail)
    result = tail.then(complete_and_wait)
    head.set_result(0)
    assert result.value() == depth + 2


def test_a_callback_may_wait_on_a_later_sibling_but_not_on_itself():
    future = ab.Future()
    first = future.then(lambda parent: second.wait(TIMEOUT))
    second = future.then(increment).then(increment)
    selfish = future.then(lambda parent: ab.gather([selfish.then(increment)]).wait(TIMEOUT))
    future.set_result(0)
    assert first.value() == 2
    with pytest.raises(RuntimeError, match="its own future"):
        selfish.value()


def test_a_waiting_callback_keeps_its_place_in_the_order(engine):
    future, order = ab.Future(), []
    future.add_done_callback(lambda parent: engine.submit(int).wait() or order.append(1))
    future.add_done_callback(lambda parent: order.append(2))
    future.set_result(None)
    assert order == [1, 2]


# Timeouts and cancelling


@pytest.mark.parametrize("read", [ab.Future.wait, ab.Future.result])
@pytest.mark.parametrize("timeout", [0, -1, 0.01])
def test_a_timeout_detaches_only_its_waiter(read, timeout):
    future = ab.Future()
    with pytest.raises(TimeoutError):
        read(future, timeout)
    assert not future.done_listeners
    future.set_result(1)
    assert read(future, float("inf")) == 1


def test_cancel_is_an_ordinary_failure_that_the_producer_need_not_notice():
    future = ab.Future()
    child = future.then(increment)
    assert future.cancel()
    future.set_result(1)
    future.set_exception(MyError())
    assert (future.cancelled(), child.cancelled()) == (True, False)
    for reader in (future, child):
        with pytest.raises(ab.FutureCancelled) as caught:
            reader.wait()
        assert isinstance(caught.value, Exception)


def test_cancelling_a_child_drops_its_callback_and_leaves_parent_and_inner_running():
    parent, inner, calls = ab.Future(), ab.Future(), []
    parent.then(calls.append).cancel()
    follower = parent.then_async(lambda parent: inner)
    assert len(parent.done_listeners) == 1
    parent.set_result(1)
    follower.cancel()
    assert (calls, inner.done(), inner.done_listeners) == ([], False, {})


def test_racing_threads_complete_it_once_and_run_each_callback_once():
    parties = 6
    futures = [ab.Future() for _ in range(2000)]
    start = threading.Barrier(parties, timeout=TIMEOUT)
    wins, calls = [], []

    def race(party):
        start.wait()
        for future in futures:
            future.add_done_callback(calls.append)
            if future.cancel() if party % 2 else future.try_set_result(party):
                wins.append(future)

    with ThreadPoolExecutor(parties) as pool:
        list(pool.map(race, range(parties)))
    assert len(wins) == len(set(wins)) == len(futures)
    assert len(calls) == parties * len(futures)


# Promise and Lazy


def test_a_promise_completes_its_future_or_breaks_it():
    kept, dropped = ab.Promise[int](), ab.Promise()
    future, orphan = kept.future, dropped.future.then(increment)
    kept.set_result(1)
    assert not kept.try_set_exception(MyError())
    del kept, dropped
    assert future.value() == 1
    with pytest.raises(ab.BrokenPromise):
        orphan.wait(TIMEOUT)


def test_a_lazy_runs_once_at_the_first_wait_also_under_a_race():
    calls, start = [], threading.Barrier(4, timeout=TIMEOUT)
    lazy = ab.Lazy(lambda x: calls.append(x) or x * 2, 21)
    lazy.add_done_callback(lambda lazy: None)
    assert (calls, lazy.done()) == ([], False)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: start.wait() * 0 + lazy.wait(), range(4))) == [42] * 4
    assert calls == [21]
    assert ab.Lazy.ready(5).wait() == 5


def test_a_lazy_keeps_its_error_and_cannot_wait_for_itself():
    lazy = ab.Lazy(lambda: lazy.wait())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="its own value"):
            lazy.wait()
    indirect = ab.Lazy(lambda: indirect.then(increment).wait(TIMEOUT))
    with pytest.raises(RuntimeError, match="its own future"):
        indirect.wait()


@pytest.mark.parametrize("read", ["wait", "result"])
def test_a_failed_lazy_is_freed_without_the_collector(read, no_collector):
    lazies = [ab.Lazy(lambda: 1 / 0)]
    alive = weakref.ref(lazies[0])
    with contextlib.suppress(ZeroDivisionError):
        getattr(lazies.pop(), read)()
    assert alive() is None


async def test_whatever_needs_a_lazy_starts_it(engine):
    assert await ab.Lazy(int) == 0
    assert await ab.Lazy(int).then(increment) == 1
    assert await ab.gather([ab.Lazy(int)]) == [0]
    assert await engine.submit(str, ab.Lazy(int)) == "0"


async def test_asyncio_wait_starts_a_lazy():
    lazy = ab.Lazy(int)
    assert await asyncio.wait([lazy], timeout=TIMEOUT) == ({lazy}, set())


@pytest.mark.parametrize("depth", [0, 40])
def test_completions_inside_a_callback_keep_their_order_at_any_depth(depth):
    one, other, head = ab.Future(), ab.Future(), ab.Future()
    first, tail = ab.collect_any([other, one]), head
    for _ in range(depth):
        tail = by_set_result(tail)
    tail.add_done_callback(lambda _: (one.set_result(1), other.set_result(2)))
    head.set_result(0)
    assert first.value() == 1


def test_a_long_chain_of_callbacks_that_each_wait_on_the_next_ones_child():
    futures, seen = [ab.Future() for _ in range(2001)], []

    def pass_on(following, parent):
        child = following.then(increment)
        following.set_result(parent.value() + 1)
        seen.append(child.wait(TIMEOUT))

    for future, following in itertools.pairwise(futures):
        future.add_done_callback(functools.partial(pass_on, following))
    futures[0].set_result(0)
    assert sorted(seen) == list(range(2, 2002))
