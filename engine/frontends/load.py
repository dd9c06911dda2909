"""Opening a graph that is stored in a file."""

from __future__ import annotations

import os

from anabranch.engine.frontends.pt2 import read_program
from anabranch.engine.ir import Graph


def load(path: str | os.PathLike[str]) -> Graph:
    """Read a `torch.export` archive (`.pt2`), without PyTorch.

    Nothing in the file is unpickled, imported or evaluated. Its weights are mapped, not copied,
    so do not overwrite the file while the graph is in use.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected the path of a .pt2 file, got {type(path).__name__}")
    return read_program(path)
