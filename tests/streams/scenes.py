"""One case of the matrix, played with every stream held for as long as the case allows."""

import asyncio
import contextlib
import itertools
import threading
from concurrent import futures
from functools import partial
from typing import NamedTuple

import numpy as np
import trio

import anabranch as ab
from tests.rigs import TIMEOUT, hold_gpu
from tests.streams import work
from tests.streams.ways_in import Way
from tests.streams.ways_of_reading import WAYS_OF_LOOPING, WAYS_OF_READING, look

ROLES = ("submitter", "producer", "reader")
_numbers = itertools.count()


class Layout(NamedTuple):
    source: str  # Where the input is.
    home: str  # Where the code runs.
    captured: str  # Where the arrays that it has captured are.


LAYOUTS = {
    "one device": Layout("sim:0", "sim:0", "sim:0"),
    "captured on a second device": Layout("sim:0", "sim:0", "sim:1"),
    "moved to a second device": Layout("sim:0", "sim:1", "sim:1"),
    "a CPU stream": Layout("cpu", "cpu", "cpu"),
    "uploaded from a CPU stream": Layout("cpu", "sim:0", "sim:0"),
}


class Case(NamedTuple):
    way: Way
    layout: Layout
    outcome: str
    reading: str
    input: str
    capture: str

    @property
    def writes_input(self):
        return self.way.has_state and self.layout.source == self.layout.home

    @property
    def waits_itself(self):
        """A lazy is given a future as it is, so no input array tells which device is current."""
        return self.way.is_lazy and self.input != "an array"

    def __str__(self):
        return f"{self.outcome}, read by {self.reading}, from {self.input} and {self.capture}"


class Bench:
    """What cases share: an engine, streams, threads, running loops and small programs."""

    def __init__(self, kind):
        self.devices = devices = ("cpu", f"{kind}:0", f"{kind}:1")
        self.patience = TIMEOUT
        self.engine = ab.Engine(1)  # With one worker, an empty task shows that all before it ran.
        self.threads = futures.ThreadPoolExecutor(4)
        self.renew_streams()
        row = np.ones(work.SIZE)
        lookup, copy = ab.trace(work.look_up, row, np.arange(work.SIZE)), ab.trace(np.copy, row)
        self.lookups = {device: self.engine.compile(lookup, device=device) for device in devices}
        self.copiers = {device: self.engine.compile(copy, device=device) for device in devices}
        self._closed = ab.Future()
        self._spawners = {"asyncio": futures.Future(), "trio": futures.Future()}
        self._loops = [
            threading.Thread(target=lambda: asyncio.run(self._serve_asyncio()), daemon=True),
            threading.Thread(target=lambda: trio.run(self._serve_trio), daemon=True),
        ]
        for thread in self._loops:
            thread.start()

    def renew_streams(self):
        self.streams = {role: {name: ab.Stream(name) for name in self.devices} for role in ROLES}

    def hold(self, device):
        if device.startswith("sim"):
            return ab.testing.hold(device)
        return hold_gpu(device, *(streams[device] for streams in self.streams.values()))

    async def _serve_asyncio(self):
        loop = asyncio.get_running_loop()
        self._spawners["asyncio"].set_result(
            lambda job: asyncio.run_coroutine_threadsafe(job(), loop)
        )
        await self._closed

    async def _serve_trio(self):
        async with trio.open_nursery() as nursery:
            token = trio.lowlevel.current_trio_token()
            self._spawners["trio"].set_result(partial(token.run_sync_soon, nursery.start_soon))
            await self._closed
            nursery.cancel_scope.cancel()

    def start_on(self, loop, function):
        outcome = futures.Future()

        async def job():
            try:
                outcome.set_result(await function())
            except Exception as error:
                outcome.set_exception(error)

        self._spawners[loop].result(TIMEOUT)(job)
        return outcome

    def close(self):
        self.engine.close(cancel=True)
        self._closed.set_result(None)
        for thread in self._loops:
            thread.join(TIMEOUT)
        self.threads.shutdown(wait=False)


def _taken(items):
    """Of threads that race for the only item, one gets it, and the others get None."""
    with contextlib.suppress(IndexError):
        return items.pop()


class Scene:
    def __init__(self, bench, case):
        self.bench, self.case = bench, case
        self.engine, self.patience = bench.engine, bench.patience
        self.home, self.number = case.layout.home, next(_numbers)
        self.started, self._queued, self._left = (threading.Event() for _ in range(3))
        self._was_called, self._future = False, None
        self._gate = ab.Future()  # Code that is to be interrupted waits here.
        self._fault = contextlib.ExitStack()
        self._holds, self._swaps = [], []
        # The last device is the current one. That is never the code's own, if there is another.
        devices = sorted(set(case.layout), key=lambda device: device != self.home)
        self._streams = {
            role: {device: bench.streams[role][device] for device in devices} for role in ROLES
        }
        # Whether the code can be called only once the streams have been let go.
        self._is_held_back = (
            case.layout.source == "cpu"
            or case.outcome == "late error in the input"
            or case.way.waits_for_input
        )

    def play(self):
        """Return the error that the reader got, and what it found in the arrays."""
        work.Scenes.by_number[self.number] = self
        try:
            self._hold()
            seen = self._loop() if self.case.way.is_pipeline else self._submit_and_read()
        finally:
            self._wind_up()
        for event in seen.events:
            event.synchronize(self.patience)
        copies = seen.copies or self.touched  # A failed device can be read only afterwards.
        return seen.error, [array.tolist() for array in copies]

    def _hold(self):
        holds, go = contextlib.ExitStack(), threading.Event()
        self._holds.append(holds)
        for device in self._streams["submitter"]:
            if device == "cpu":
                holds.callback(go.set)
                self._streams["submitter"][device].submit(go.wait)
                self._streams["producer"][device].submit(go.wait)
            else:
                holds.enter_context(self.bench.hold(device))

    def release(self):
        """Let the streams go. Before that, swap the weights under any kernels that read them."""
        with _taken(self._holds) or contextlib.nullcontext():
            self._swap()

    def _swap(self):
        if self._was_called and self._queued.is_set() and (replace := _taken(self._swaps)):
            replace(None)
            replace(self._written("submitter", self.case.layout.captured, -1))

    def _wind_up(self):
        with self._fault:
            self.release()
        self._gate.try_set_result(None)
        if self._was_called:
            self._await(self._left, "the code to return")
        self._drain()
        for streams in self._streams.values():
            for stream in streams.values():
                stream.synchronize(self.patience)

    def _await(self, event, what):
        if not event.wait(self.patience):
            raise TimeoutError(f"waited in vain for {what}")

    def _drain(self):
        for _ in ab.as_completed([self.engine.submit(int)], self.patience):
            pass

    @contextlib.contextmanager
    def _as(self, role):
        with contextlib.ExitStack() as stack:
            for stream in self._streams[role].values():
                stack.enter_context(stream)
            yield

    def as_submitter(self):
        return self._as("submitter")

    def as_reader(self):
        return self._as("reader")

    # The submitter's part.

    def _written(self, role, device, fill):
        with self._streams[role][device] as stream:
            if device != "cpu":
                return stream.device.xp.full(work.SIZE, float(fill))
        array = np.zeros(work.SIZE)
        stream.submit(array.fill, fill)
        return array

    def _prepare(self):
        """Write the arrays, and return the code."""
        case, (source, _, captured) = self.case, self.case.layout
        is_array = case.input == "an array"
        x = self._written("submitter" if is_array else "producer", source, work.INPUT)
        state = self._written("submitter", captured, work.STATE)
        function, coroutine, replace = work.CAPTURES[case.capture](
            self.number, state, self._written("submitter", captured, work.WEIGHTS)
        )
        self._swaps.append(replace)
        self._captures_written = self._streams["submitter"][captured].record()
        self.touched = [x, state]
        self.look = partial(look, self.number, self.touched)
        self.given = x if is_array else ab.Future()
        if case.outcome == "late error in the input":
            with self._streams["producer"][source]:
                self.given = self.bench.lookups[source].submit(x, work.BAD_INDEX)
        elif case.input == "a done future":
            self._feed()
        return coroutine if case.way.helpers else function

    def _feed(self):
        with self._streams["producer"][self.case.layout.source]:
            self.given.set_result(self.touched[0])

    def _feed_if_pending(self):
        if self.case.input == "a pending future" and self.case.outcome != "late error in the input":
            self._feed()

    def _submit_and_read(self):
        way, code = self.case.way, self._prepare()

        def submit():
            with self.as_submitter():
                return way.start(self, code, self.given)

        async def submit_from_loop():
            return submit()

        if way.loop:
            self._future = self.bench.start_on(way.loop, submit_from_loop).result(self.patience)
        else:
            self._future = submit()
        self._feed_if_pending()
        if way.is_lazy and self._is_held_back:  # It would run on this thread, and wait there.
            self.release()
        self._interrupt()
        with self.as_reader():
            return WAYS_OF_READING[self.case.reading](self, self._future)

    def _loop(self):
        stages = self.case.way.start(self, self._prepare(), None)
        seen = self.bench.threads.submit(WAYS_OF_LOOPING[self.case.reading], self, stages)
        self._await(self.started, "the loop to start")
        self._feed_if_pending()
        self._interrupt()
        if not self._is_held_back:
            self._await(self._queued, "the code to be called")
        self._drain()
        self.release()
        return seen.result(self.patience)

    def _interrupt(self):
        """Cancel or fault, once the code has queued its kernels and while it still runs."""
        if self.case.outcome in ("cancel", "fault") and not self.case.way.is_inline:
            self._let_it_start()
            self._await(self._queued, "the code to be called")
            self._strike()

    def _strike(self):
        if self.case.outcome == "cancel":
            self._future.cancel()
            return
        device = "sim:0" if self.home == "cpu" else self.home
        self._swap()  # A failed device takes no more work.
        self._fault.enter_context(ab.testing.inject_fault(device, ab.DeviceError("a fault")))
        if self.home == "cpu":
            self._gate.set_result(None)

    # The code's part.

    @contextlib.contextmanager
    def running(self):
        try:
            yield
        finally:
            self._left.set()

    @contextlib.contextmanager
    def queuing(self):
        try:
            yield
        finally:
            self._queued.set()

    def received(self, x):
        if isinstance(x, ab.Future):
            x = x.value() if self.case.way.is_callback else x.wait(self.patience)
        elif self.case.way.is_callback:
            raise AssertionError("a callback got no future")
        self._was_called = True
        if not self.case.waits_itself:
            assert ab.current_device() == self.home, f"{ab.current_device()} is current"
        return x

    def end(self, y):
        outcome, way = self.case.outcome, self.case.way
        if outcome == "error":
            raise ValueError("the code failed")
        if outcome == "late error" and way.late_error != "node":
            run = self.bench.lookups[self.home].submit(y, work.BAD_INDEX)
            if way.late_error == "returned":
                return run
            self.release()
            return run.wait(self.patience)
        if outcome in ("cancel", "fault"):
            self._strike() if way.is_inline else self._gate.wait()
        return y

    async def end_async(self, y):
        if self.case.outcome == "late error":
            run = self.bench.lookups[self.home].submit(y, work.BAD_INDEX)
            self.release()
            return await run
        if self.case.outcome in ("cancel", "fault"):
            await self._gate
            return y
        return self.end(y)

    # The reader's part.

    def _let_it_start(self):
        if self._is_held_back and self._holds:
            self.bench.threads.submit(self._drain).result(self.patience)  # Off our own streams.
            self.release()

    def until_done(self, future):
        """Wait without ordering any stream, and let the streams go only if the case needs it."""
        self._let_it_start()
        if self.case.outcome == "late error" and self.case.way.late_error != "waited for":
            self._await(self._queued, "the code to be called")
            self.release()
        for _ in ab.as_completed([future], self.patience):
            pass

    def until_finished(self, future):
        self.until_done(future)
        self.release()

    def follow_submitter_if_never_called(self):
        """Then no work stands between the submitter's writes and the reader."""
        if not self._was_called:
            self._captures_written.synchronize(self.patience)
