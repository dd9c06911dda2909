"""Reading the archives of `torch.export.save`."""

from anabranch.engine.frontends.pt2.archive import HOW_TO_EXPORT
from anabranch.engine.frontends.pt2.program import read_program

__all__ = ["HOW_TO_EXPORT", "read_program"]
