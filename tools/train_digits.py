"""Train the small digit classifier that examples/digits.py runs, and export it.

    python -m tools.train_digits

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0), in the copy that scikit-learn ships. Needs torch and scikit-learn.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from examples.digits import features

DATA = Path(__file__).parents[1] / "examples" / "data"


def main():
    digits = load_digits()
    images = digits.images.astype(np.uint8)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=400, random_state=0
    )
    inputs, targets = torch.from_numpy(features(train_images)), torch.from_numpy(train_labels)

    torch.manual_seed(0)
    layers = [torch.nn.Linear(inputs.shape[1], 96), torch.nn.ReLU(), torch.nn.Linear(96, 10)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    for _ in range(600):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    batch = {0: torch.export.Dim("batch", min=1)}
    program = torch.export.export(model.eval(), (inputs[:2].clone(),), dynamic_shapes=[batch])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    DATA.mkdir(exist_ok=True)
    torch.export.save(program, DATA / "digits.pt2")
    with torch.inference_mode():
        scores = model(torch.from_numpy(features(test_images))).numpy()
    np.savez_compressed(DATA / "digits.npz", images=test_images, labels=test_labels, scores=scores)
    print(f"held-out accuracy: {np.mean(scores.argmax(1) == test_labels):.1%}")


if __name__ == "__main__":
    main()
