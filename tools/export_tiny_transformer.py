"""Export the untrained four-layer transformer that examples/split_model.py cuts up. Needs torch.

python -m tools.export_tiny_transformer
"""

from pathlib import Path

import torch

PATH = Path(__file__).parents[1] / "examples" / "data" / "tiny_transformer.pt2"
WIDTH = 16


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.attend = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, mask):
        parts = self.attend(self.norm(x)).chunk(3, dim=-1)
        x = x + torch.nn.functional.scaled_dot_product_attention(*parts, attn_mask=mask)
        return x + self.down(self.up(x).relu())


class Transformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(32, WIDTH)
        self.layers = torch.nn.ModuleList(Layer() for _ in range(4))

    def forward(self, tokens, mask):
        x, mask = self.embed(tokens), mask.unsqueeze(1)
        for layer in self.layers:
            x = layer(x, mask)
        return x


def main():
    torch.manual_seed(0)
    examples = torch.zeros(8, 24, dtype=torch.int64), torch.ones(8, 24, dtype=torch.bool)
    axes = {0: torch.export.Dim("batch", min=1), 1: torch.export.Dim("length", min=1)}
    program = torch.export.export(Transformer().eval(), examples, dynamic_shapes=[axes, axes])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, PATH)


if __name__ == "__main__":
    main()
