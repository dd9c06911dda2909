"""The entry point: telling the formats apart, and the limit on a text's size."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from anabranch.devices import device_of, to_host
from anabranch.engine.errors import ParseError
from anabranch.engine.frontends.text.reader import GraphReader
from anabranch.engine.frontends.text.script_lowering import Lowering
from anabranch.engine.frontends.text.script_syntax import ScriptReader
from anabranch.engine.frontends.text.supplied import Supplied
from anabranch.engine.frontends.text.syntax import Fault, brief, error_at, read
from anabranch.engine.ir import Graph
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.spelling import FORMAT_VERSION

MAX_CHARACTERS = 1 << 27

_GAP = r"(?:\s|#.*)++"
_HEADER = re.compile(rf"(?:{_GAP})?anabranch{_GAP}format{_GAP}([\w.]+)")
# Outside strings and comments, only TorchScript has calls like `aten::add(` and names like `%x.1`.
_TORCHSCRIPT_SIGNS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|#.*|(::\s*+\w++\s*+[(\[]|%\w++\.\w)')

# Both grammars take these types. They are lists there, and arrays without axes here.
_TORCHSCRIPT_LISTS = re.compile(r"%\w++ : (?:Tensor|bool)\[\]")


@collector_paused()
def parse(
    text: str,
    constants: Mapping[str, Any] | None = None,
    functions: Mapping[str, Any] | None = None,
) -> Graph:
    """Read a graph from what `str(graph)` gives, or from NativeRT's or TorchScript's text.

    Nothing in the text is evaluated, and the only module that it can have imported is
    `scipy.special`, by naming one of its ufuncs. A fault raises `ParseError`, with its line.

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
    arrays = {name: _on_host(array) for name, array in (constants or {}).items()}
    errors = []
    for read_into in [partial(_read_ours, has_header=True)] if header else _readers_for(text):
        graph = Graph()
        graph.constants = dict(arrays)
        try:
            read_into(graph, text, Supplied(functions or {}))
        except Fault as fault:
            errors.append(error_at(text, fault.position, fault.problem))
        except ParseError as error:
            errors.append(error)
        else:
            return graph
    # The format that got furthest is the one that was meant.
    raise max(errors, key=lambda error: (error.line, error.column))


def _readers_for(text: str) -> list[Callable[[Graph, str, Supplied], None]]:
    """The formats that a text without a header may have, the likeliest first."""
    if any(match[1] for match in _TORCHSCRIPT_SIGNS.finditer(text)):
        return [_read_torchscript]
    if _TORCHSCRIPT_LISTS.search(text):
        return [_read_torchscript, _read_ours]
    return [_read_ours, _read_torchscript]


def _read_ours(graph: Graph, text: str, supplied: Supplied, has_header: bool = False) -> None:
    read(text, "graph.lark", GraphReader(graph, supplied, has_header))


def _read_torchscript(graph: Graph, text: str, supplied: Supplied) -> None:
    Lowering(graph, supplied).run(read(text, "torchscript.lark", ScriptReader(supplied)))


def _on_host(array: Any) -> Any:
    if device_of(array):
        return to_host(array)
    return array if isinstance(array, np.ndarray | np.generic) else np.asarray(array)
