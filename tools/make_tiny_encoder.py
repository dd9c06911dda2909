"""Export the stand-in for MiniLM that examples/embedding_service.py falls back on.

    python -m tools.make_tiny_encoder

It has MiniLM's inputs and outputs, one attention layer, 1,000 tokens and random weights.
"""

from pathlib import Path

import torch

from tools.make_test_archives import save

ARCHIVE = Path(__file__).parents[1] / "examples" / "data" / "tiny_encoder.pt2"
WIDTH = 8


class TinyEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(1000, WIDTH)
        self.positions = torch.nn.Embedding(512, WIDTH)
        self.project = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.norm = torch.nn.LayerNorm(WIDTH)

    def forward(self, input_ids, attention_mask):
        tokens = self.words(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        query, key, value = self.project(tokens).chunk(3, dim=-1)
        scores = (query @ key.transpose(1, 2)).masked_fill(attention_mask[:, None] == 0, -1e9)
        hidden = self.norm(tokens + scores.softmax(-1) @ value)
        return {"last_hidden_state": hidden, "pooler_output": hidden[:, 0].tanh()}


def main():
    torch.manual_seed(0)
    inputs = {
        name: torch.ones(2, 16, dtype=torch.int64) for name in ("input_ids", "attention_mask")
    }
    axes = {
        0: torch.export.Dim("batch", min=1, max=1024),
        1: torch.export.Dim("length", min=1, max=512),
    }
    shapes = dict.fromkeys(inputs, axes)
    save(torch.export.export(TinyEncoder().eval(), (), inputs, dynamic_shapes=shapes), ARCHIVE)


if __name__ == "__main__":
    main()
