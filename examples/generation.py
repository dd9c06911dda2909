"""A chat server: one copy of the weights, a session for each client, and tokens as they come.

    python examples/generation.py                checks itself with four clients, and exits
    python examples/generation.py --port 8000    serves until Ctrl-C: try `nc localhost 8000`

The default model is a tiny stand-in that knows four conversations. For a real one:

    python -m tools.export_decoder HuggingFaceTB/SmolLM2-135M-Instruct decoder.pt2
    python examples/generation.py --model decoder.pt2 HuggingFaceTB/SmolLM2-135M-Instruct

A client sends a line. It gets a line of JSON for each piece of the answer, and then `null`.
"""

import argparse
import asyncio
import contextlib
import json
import operator
from pathlib import Path

import numpy as np

import anabranch as ab

STAND_IN = Path(__file__).parent / "data" / "tiny_decoder.pt2"
MAX_ANSWER = 64  # Tokens.


class Characters:
    """The stand-in's tokenizer, with the part of transformers' interface that is used here."""

    eos_token_id = ord("\n")

    def apply_chat_template(self, messages, add_generation_prompt):
        text = "".join(f"{message['content']}\n" for message in messages)
        return {"input_ids": list(text.encode("ascii", "replace"))}

    def decode(self, ids):
        return bytes(ids).decode()


class Conversation:
    def __init__(self, session, tokenizer):
        self.session, self.tokenizer = session, tokenizer
        self.messages = []
        self.cached = []  # The tokens whose keys and values the session holds.

    async def next_token(self, ids):
        """The likeliest one after `ids`. Only those that the cache lacks go through the model."""
        start = [*map(operator.eq, self.cached, ids[:-1]), False].index(False)
        positions = np.arange(start, len(ids))
        logits = await self.session.run(input_ids=[ids[start:]], cache_position=positions)
        self.cached = ids
        return int(logits[0, -1].argmax())

    async def answer(self, question):
        """Yields pieces of text."""
        self.messages.append({"role": "user", "content": question})
        prompt = self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True)
        tokens, sent = [], ""
        while len(tokens) < MAX_ANSWER:
            token = await self.next_token(prompt["input_ids"] + tokens)
            if token == self.tokenizer.eos_token_id:
                break
            tokens.append(token)
            text = self.tokenizer.decode(tokens)
            if not text.endswith("\ufffd"):  # A character may span several tokens.
                yield text[len(sent) :]
                sent = text
        self.messages.append({"role": "assistant", "content": sent})


class Server:
    def __init__(self, program, tokenizer):
        self.program, self.tokenizer = program, tokenizer
        self.handlers = set()

    async def handle(self, reader, writer):
        async def send(item):
            writer.write(f"{json.dumps(item)}\n".encode())
            await writer.drain()  # It waits for a slow client, and raises once one has left.

        self.handlers.add(asyncio.current_task())
        asyncio.current_task().add_done_callback(self.handlers.discard)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            # However this block ends, the session's cache is freed.
            async with self.program.session() as session:
                conversation = Conversation(session, self.tokenizer)
                try:
                    async for line in reader:
                        async for piece in conversation.answer(
                            line.decode(errors="replace").strip()
                        ):
                            await send(piece)
                        await send(None)
                except (IndexError, ValueError, ab.InputError):
                    await send({"error": "the conversation is too long for the model's cache"})


async def talk(address, questions, patience=None):
    """A client. With `patience`, it hangs up after so many pieces."""
    reader, writer = await asyncio.open_connection(*address)
    answers = []
    with contextlib.closing(writer):
        for question in questions:
            writer.write(f"{question}\n".encode())
            pieces = []
            while len(pieces) != patience and (line := await reader.readline()) != b"null\n":
                pieces.append(json.loads(line))
            answers.append("".join(pieces))
    return answers


async def check(server, address):
    openings = "What is an anabranch?", "Name a long river.", "Count to five."
    scripts = [[opening, "Why?"] for opening in openings]
    leaving = talk(address, ["Tell me a story."], patience=9)
    (cut_short,), *together = await asyncio.gather(leaving, *(talk(address, s) for s in scripts))
    for questions, answers in zip(scripts, together, strict=True):
        assert answers == await talk(address, questions)
        for question, answer in zip(questions, answers, strict=True):
            print(f"> {question}\n{answer}")
    await asyncio.gather(*server.handlers)
    print(f"> Tell me a story.\n{cut_short} [the client leaves]")
    print("conversations at once got the answers that they get alone, and all sessions are closed")


async def serve(graph, tokenizer, device, port):
    async with ab.Engine() as engine:
        program = engine.compile(graph, device=device, output_device="cpu")
        await program.warm_up(input_ids=[[0]], cache_position=[0])
        server = Server(program, tokenizer)
        async with await asyncio.start_server(server.handle, "127.0.0.1", port or 0) as listener:
            if port is None:
                await check(server, listener.sockets[0].getsockname())
            else:
                await listener.serve_forever()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", nargs=2, metavar=("ARCHIVE", "TOKENIZER"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--port", type=int, help="serve on this port of localhost")
    options = parser.parse_args()
    archive, tokenizer = STAND_IN, Characters()
    if options.model:
        from transformers import AutoTokenizer

        archive, tokenizer = options.model[0], AutoTokenizer.from_pretrained(options.model[1])
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(ab.load(archive), tokenizer, options.device, options.port))


if __name__ == "__main__":
    main()
