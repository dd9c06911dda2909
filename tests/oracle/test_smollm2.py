"""SmolLM2 with a static cache gives the greedy tokens of transformers."""

import asyncio

import pytest
import torch
import transformers

import anabranch as ab
from examples.generation import Conversation
from tools.export_decoder import load_decoder
from tools.export_models import SMOLLM2

pytestmark = pytest.mark.filterwarnings("ignore", "error:::anabranch")

TOKENS = 16
QUESTIONS = "What is the capital of France?", "Write a poem about a river."


@pytest.mark.timeout(900)
async def test_conversations_at_once_get_the_tokens_of_generate(models, engine, monkeypatch):
    model, tokenizer = load_decoder(SMOLLM2), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    prompts, expected = [], []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        whole = model.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False)
        prompts.append(ids)
        expected.append(whole[0].tolist())
    del model
    program = engine.compile(ab.load(models / "smollm2.pt2", mmap=True))

    async def generate(ids, length):
        async with program.session() as session:
            conversation = Conversation(session, tokenizer)
            while len(ids) < length:
                ids = [*ids, await conversation.next_token(ids)]
        return ids

    # The first tokens come from NumPy alone.
    assert await generate(prompts[0], len(prompts[0]) + 2) == expected[0][: len(prompts[0]) + 2]
    await program.warm_up(input_ids=[[0]], cache_position=[0])
    assert await asyncio.gather(*map(generate, prompts, map(len, expected))) == expected

    monkeypatch.setattr("examples.generation.MAX_ANSWER", TOKENS)
    async with program.session() as session:
        pieces = [piece async for piece in Conversation(session, tokenizer).answer(QUESTIONS[0])]
    answer = expected[0][len(prompts[0]) :]
    assert "".join(pieces) == tokenizer.decode(answer, skip_special_tokens=True)
