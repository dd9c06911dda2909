"""Reading the archives of `torch.export.save`."""

from anabranch.engine.frontends.pt2.program import read_program

__all__ = ["read_program"]
