import asyncio
import contextlib
import json

import pytest

import anabranch as ab
from examples import generation


@contextlib.asynccontextmanager
async def served(engine, device="cpu"):
    """The server, its address, and the sessions that it has opened."""
    program = engine.compile(ab.load(generation.STAND_IN), device=device, output_device="cpu")
    sessions = []

    class Watched:
        def session(self):
            sessions.append(program.session())
            return sessions[-1]

    server = generation.Server(Watched(), generation.Characters())
    async with await asyncio.start_server(server.handle, "127.0.0.1", 0) as listener:
        yield server, listener.sockets[0].getsockname(), sessions
        await asyncio.gather(*server.handlers)


async def test_conversations_at_once_keep_their_own_history(engine):
    async with served(engine) as (_, address, _):
        talks = [[opening, "Why?"] for opening in ("Name a long river.", "Count to five.")]
        assert await asyncio.gather(*(generation.talk(address, talk) for talk in talks)) == [
            ["The Nile is long.", "It rises far from the sea."],
            ["One, two, three, four, five.", "You asked."],
        ]


async def test_a_client_that_leaves_frees_its_session(engine):
    async with served(engine) as (_, address, sessions):
        assert await generation.talk(address, ["Tell me a story."], patience=4) == ["Once"]
    with pytest.raises(ab.Error, match="closed"):
        await sessions[0].run(input_ids=[[1]], cache_position=[0])


@pytest.mark.parametrize("length", [255, 300])
async def test_a_conversation_that_outgrows_the_cache_is_told_so(engine, length):
    async with served(engine) as (_, address, _):
        reader, writer = await asyncio.open_connection(*address)
        with contextlib.closing(writer):
            writer.write(b"a" * length + b"\n" + b"b\n")
            *_, last = [json.loads(line) async for line in reader]
        assert "too long" in last["error"]
