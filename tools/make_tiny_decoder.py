"""Train and export the stand-in for a chat model that examples/generation.py falls back on.

    python -m tools.make_tiny_decoder

It is a Llama of two narrow layers over ASCII characters, which learns four conversations by heart.
"""

from pathlib import Path

import torch
import transformers

from tools.export_decoder import export_decoder
from tools.make_test_archives import save

ARCHIVE = Path(__file__).parents[1] / "examples" / "data" / "tiny_decoder.pt2"
# A line of the user's, then one of the model's.
CONVERSATIONS = [
    "What is an anabranch?\nA stream that leaves a river and rejoins it.\n"
    "Why?\nIslands split it.\n",
    "Name a long river.\nThe Nile is long.\nWhy?\nIt rises far from the sea.\n",
    "Count to five.\nOne, two, three, four, five.\nWhy?\nYou asked.\n",
    "Tell me a story.\nOnce upon a time a drop of rain set out for the sea.\n",
]


def main():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, tie_word_embeddings=True, **sizes, **heads)
    model = transformers.LlamaForCausalLM(config)
    rows = [torch.tensor(list(text.encode())) for text in CONVERSATIONS]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(400):
        optimiser.zero_grad()
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimiser.step()
    save(export_decoder(model, cache_length=256), ARCHIVE)


if __name__ == "__main__":
    main()
