"""Reading graph text: our own format, NativeRT's and TorchScript's."""

from anabranch.engine.frontends.text.parsing import MAX_CHARACTERS, parse

__all__ = ["MAX_CHARACTERS", "parse"]
