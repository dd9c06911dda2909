"""The entry point: telling the formats apart, and the limit on a text's size."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from anabranch.devices import device_of, to_host
from anabranch.engine.frontends.text.reader import GraphReader
from anabranch.engine.frontends.text.script_lowering import Lowering
from anabranch.engine.frontends.text.script_syntax import ScriptReader
from anabranch.engine.frontends.text.supplied import Supplied
from anabranch.engine.frontends.text.syntax import Fault, brief, error_at, read
from anabranch.engine.ir import Graph
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.errors import ParseError
from anabranch.engine.ir.spelling import FORMAT_VERSION

MAX_CHARACTERS = 1 << 27

_GAP = r"(?:\s|#.*)++"
_HEADER = re.compile(rf"(?:{_GAP})?anabranch{_GAP}format{_GAP}([\w.]+)")
# Outside strings and comments, only TorchScript has calls like `aten::add(` and names like `%x.1`.
_TORCHSCRIPT_SIGNS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|#.*|(::\s*+\w++\s*+[(\[]|%\w++\.\w)')


@collector_paused()
def parse(
    text: str,
    constants: Mapping[str, Any] | None = None,
    functions: Mapping[str, Any] | None = None,
) -> Graph:
    """Read a graph from what `str(graph)` gives, or from NativeRT's or TorchScript's text.

    Nothing in the text is imported or evaluated. A fault raises `ParseError`, with its line.

    Args:
        constants: The arrays that the text names, as in `graph.constants`.
        functions: The tasks and other Python objects that it names, as in `graph.functions`.
    """
    if not isinstance(text, str):
        raise TypeError(
            f"expected a str, got {type(text).__name__}: read a file with load(), "
            "and pass str(graph) for a graph of PyTorch's"
        )
    if len(text) > MAX_CHARACTERS:
        raise ParseError(f"the text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    header = _HEADER.match(text)
    if header and header[1] != str(FORMAT_VERSION):
        problem = f"this release reads format {FORMAT_VERSION}, not {brief(header[1])}"
        raise error_at(text, header.start(1), problem)
    graph, supplied = Graph(), Supplied(functions or {})
    graph.constants = {name: _on_host(array) for name, array in (constants or {}).items()}
    try:
        if not header and any(match[1] for match in _TORCHSCRIPT_SIGNS.finditer(text)):
            Lowering(graph, supplied).run(read(text, "torchscript.lark", ScriptReader(supplied)))
        else:
            read(text, "graph.lark", GraphReader(graph, supplied, has_header=bool(header)))
    except Fault as fault:
        raise error_at(text, fault.position, fault.problem) from None
    return graph


def _on_host(array: Any) -> Any:
    if device_of(array):
        return to_host(array)
    return array if isinstance(array, np.ndarray | np.generic) else np.asarray(array)
