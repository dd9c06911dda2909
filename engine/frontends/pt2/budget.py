"""A limit on the memory, and so the time, that an archive's description of its graph may take.

A few bytes can ask for much: JSON becomes objects that are many times its size, a guard becomes a
node for each operator, and one long shape may be the type of any number of values.
"""

from __future__ import annotations

import json
from typing import Any

from anabranch.engine.errors import ArchiveError

# The larger of a size and a multiple of the file's size.
MAX_GRAPH_BYTES, MAX_GRAPH_EXPANSION = 1 << 30, 24

# Generous estimates in bytes: of a node, of an argument, a type or a size, and of a character of
# Python or SymPy text.
NODE, ITEM, CHARACTER = 3000, 400, 100
# What JSON's punctuation announces: a dict, a list, an item, and a key.
_PUNCTUATION = {"{": 190, "[": 150, ",": 70, ":": 70}


class Budget:
    def __init__(self, file_size: int) -> None:
        self._left = max(MAX_GRAPH_BYTES, MAX_GRAPH_EXPANSION * file_size)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ArchiveError(
                f"reading its graph would take memory past the limit of {MAX_GRAPH_BYTES >> 20} "
                f"MiB or {MAX_GRAPH_EXPANSION} times the file's size: export the model in parts "
                "or, if it is compressed and you trust it, zip it again without compression"
            )

    def parse_json(self, text: str) -> Any:
        """Pay for the objects before any is made."""
        # One wide character makes its whole string take four bytes for each.
        self.spend(len(text) * (1 if text.isascii() and "\\u" not in text else 8))
        self.spend(sum(text.count(mark) * size for mark, size in _PUNCTUATION.items()))
        return json.loads(text)
