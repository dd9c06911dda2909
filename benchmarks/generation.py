"""SmolLM2-135M: tokens a second beside transformers' `generate`, for one conversation and four."""

import asyncio
import os
from functools import partial
from pathlib import Path

import torch
import transformers

import anabranch as ab
from benchmarks.harness import alternate, let_threads_go_idle, report, sized, warm_up
from examples.generation import Conversation
from tools.export_decoder import load_decoder
from tools.export_models import SMOLLM2, archive_of

TOKENS = sized(48, 12)
# Their prompts have one length, so that `generate` can take them as a batch without padding.
QUESTIONS = [f"Write a long poem about a {thing}." for thing in ("river", "cat", "tree", "ship")]


def ours(program, prompts):
    async def converse(ids):
        async with program.session() as session:
            conversation = Conversation(session, None)
            for _ in range(TOKENS):
                ids = [*ids, await conversation.next_token(ids)]
        return ids

    async def together():
        return await asyncio.gather(*map(converse, prompts))

    return asyncio.run(together())


def theirs(model, *batches):
    generate = partial(model.generate, max_new_tokens=TOKENS, do_sample=False)
    results = [generate(x, attention_mask=torch.ones_like(x)) for x in map(torch.tensor, batches)]
    return torch.cat(results).tolist()


def report_rate(work, tokens, seconds, peer, at_least):
    detail = f"{tokens / seconds:.1f} against {tokens / peer:.1f} tokens/s"
    target = f">= {at_least}x" if at_least else "none"
    report(work, f"{peer / seconds:.2f}x", peer / seconds >= at_least, target, detail)


def main():
    model, tokenizer = load_decoder(SMOLLM2), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with ab.Engine() as engine:
        program = engine.compile(
            ab.load(archive_of("smollm2", Path(os.environ["ANABRANCH_MODELS"])))
        )
        with program.session() as session:
            spans = prompts[0], prompts[0][:1]
            warm_up(
                *(partial(session, input_ids=[s], cache_position=[*range(len(s))]) for s in spans)
            )
        assert ours(program, prompts) == theirs(model, prompts)
        timed = partial(alternate, before=let_threads_go_idle)
        one = timed(
            partial(ours, program, prompts[:1]), partial(theirs, model, prompts[:1]), rounds=5
        )
        report_rate("one conversation, beside generate", TOKENS, *one, 1.3)
        four, in_turn, batched = timed(
            partial(ours, program, prompts),
            partial(theirs, model, *([prompt] for prompt in prompts)),
            partial(theirs, model, prompts),
            rounds=3,
        )
        report_rate("four conversations, beside generate on each", 4 * TOKENS, four, in_turn, 1.3)
        report_rate("four conversations, beside generate on a batch", 4 * TOKENS, four, batched, 0)


if __name__ == "__main__":
    main()
