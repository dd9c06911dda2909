"""The oracle tests compare with PyTorch and CuPy. `make oracle` installs those and runs them."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def models():
    """The folder that `make models` has exported the real models to."""
    return Path(os.environ["ANABRANCH_MODELS"])
