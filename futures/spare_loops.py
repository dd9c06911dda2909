"""Event loops on threads of our own, for coroutines that have no other to run on."""

from __future__ import annotations

import threading
from queue import SimpleQueue
from typing import Any

from anabranch.devices.threads import after_fork, start_afresh
from anabranch.futures.loops import Loop, is_asyncio

# For each library, first the loop that stands in for the users' own, and then one for each that a
# coroutine on it has blocked. They stay, since what one coroutine opens the next may use.
_spares: dict[bool, list[Loop]] = {}
after_fork(_spares.clear)


def start_asyncio_loop() -> Loop:
    import asyncio

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    loop = asyncio.new_event_loop()
    is_running: SimpleQueue[None] = SimpleQueue()
    loop.call_soon(is_running.put, None)
    try:
        start_afresh(threading.Thread(target=serve, name="anabranch-loop", daemon=True))
    except Exception:
        loop.close()
        raise
    is_running.get()  # Or it could be taken for one that has stopped.
    return loop


def _start_trio_loop() -> Loop:
    import trio

    outcomes: SimpleQueue[Any] = SimpleQueue()

    async def main() -> None:
        outcomes.put(trio.lowlevel.current_trio_token())
        await trio.sleep_forever()

    def serve() -> None:
        try:
            trio.run(main)
        except Exception as error:
            outcomes.put(error)

    start_afresh(threading.Thread(target=serve, name="anabranch-loop", daemon=True))
    if isinstance(outcome := outcomes.get(), Exception):
        raise outcome
    return outcome


def spare_loop_for(blocked: Loop) -> Loop:
    """A loop of the same library as `blocked`."""
    spares = _spares.setdefault(is_asyncio(blocked), [])
    position = spares.index(blocked) + 1 if blocked in spares else 0
    if position == len(spares):
        spares.append(start_asyncio_loop() if is_asyncio(blocked) else _start_trio_loop())
    return spares[position]
