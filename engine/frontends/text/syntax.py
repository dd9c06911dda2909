"""Running a grammar over a text, and saying where a text goes wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib import resources
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from anabranch.engine.errors import ParseError

MAX_DEPTH = 128  # Passes and the runtime recurse over nesting, a few frames for each level.

_SHOWN = 60
_DEPTH_CHANGES = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1, "->": -1}
_DESCRIPTIONS = {
    "$END": "the end of the text",
    "VALUE": "a %value",
    "REFERENCE": "an &object",
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "a string",
    "OPERATOR": "an operator",
    "BLOCK_LABEL": "a block",
    "SUFFIX": "'[]', '?'",
    "_SCOPE": "a scope",
    "COMPLEX": "a number",
    "PYTHON_CALL": "an operator",
    "ELEMENTS": "a tensor",
    "HIDDEN": "a <name>",
    "OBJECT": "a name",
}

_reader: ContextVar[object] = ContextVar("reader")


class Fault(Exception):
    """Something is wrong at `token`. `parse` makes it a `ParseError` that shows the line."""

    def __init__(self, token: Token, problem: str) -> None:
        self.position = token.start_pos or 0
        self.problem = problem


def brief(text: object) -> str:
    text = str(text)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def error_at(text: str, position: int, problem: str) -> ParseError:
    start = text.rfind("\n", 0, position) + 1
    line, column = text.count("\n", 0, start) + 1, position - start + 1
    before = text[max(start, position - _SHOWN) : position].lstrip().replace("\t", " ")
    after = text[position : position + _SHOWN].partition("\n")[0].rstrip()
    shown = f"\n    {before}{after}\n    {' ' * len(before)}^" if before or after else ""
    return ParseError(f"line {line}, column {column}: {problem}{shown}", line, column)


class _DepthLimit(PostLex):
    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth = 0
        for token in stream:
            if change := _DEPTH_CHANGES.get(token.value, token.type == "BLOCK_LABEL"):
                depth += change
                if depth > MAX_DEPTH:
                    raise Fault(token, f"brackets and blocks nest more than {MAX_DEPTH} deep")
            yield token


class _Actions:
    """Sends each rule to the method of that name, on the reader of the parse in progress.

    A parser takes long to make and is bound to its actions, while a reader serves one text.
    """

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __getattr__(self, rule: str) -> Callable[[list[Any]], Any]:
        method = getattr(self._kind, rule)
        return lambda children: method(_reader.get(), *children)


@functools.cache
def _parser(grammar: str, kind: type) -> Lark:
    source = (resources.files(__package__) / grammar).read_text("utf-8")
    return Lark(source, parser="lalr", transformer=_Actions(kind), postlex=_DepthLimit())


def read(text: str, grammar: str, reader: object) -> Any:
    """Parse `text`, calling a method of `reader` as each rule is completed."""
    kind: Any = type(reader)
    parser, outer = _parser(grammar, kind), _reader.set(reader)
    try:
        return parser.parse(text)
    except UnexpectedCharacters as error:
        position, expected = error.pos_in_stream or 0, _acceptable(error)
        found = repr(text[position : position + _SHOWN].split()[0])
        if text[position] == '"':
            found = "a string that does not end on its line"
    except UnexpectedToken as error:
        position, expected = error.token.start_pos or 0, _acceptable(error)
        found = repr(brief(error.token))
        if error.token.type == "$END":
            position, found = len(text.rstrip()), "the end of the text"
    finally:
        _reader.reset(outer)
    *others, last = sorted({_describe(parser, name) for name in expected})
    wanted = f"{', '.join(others)} or {last}" if others else last
    raise error_at(text, position, f"expected {wanted}, got {found}")


def _acceptable(error: Any) -> set[str]:
    """What may really come next. The parser's own tables merge states, and so offer too much."""
    return set(error.interactive_parser.accepts())


def _describe(parser: Lark, terminal: str) -> str:
    return _DESCRIPTIONS.get(terminal) or repr(parser.get_terminal(terminal).pattern.value)
