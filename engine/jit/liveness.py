"""Which local variables a function may still read. The others need never be computed."""

from __future__ import annotations

import dis
import re
from collections.abc import Sequence

from bytecode.instr import TryBegin, TryEnd

from anabranch.engine.jit.callees import READ_FRAMES, Call
from anabranch.engine.jit.instructions import Kind, Listing, Operation

_NONE: frozenset[str] = frozenset()


class Liveness:
    def __init__(self, listing: Listing, calls: Sequence[Call]) -> None:
        operations = listing.operations
        labels = {op.arg: index for index, op in enumerate(operations) if op.kind is Kind.MARK}
        self._always = _read_by_name(listing)
        self._handlers: list[int | None] = []
        successors: list[list[int]] = []
        handler = None
        for index, operation in enumerate(operations):
            following = [index + 1]
            if operation.kind is not Kind.MARK:
                following = following * (not operation.last.is_final())
                following += [labels[operation.last.arg]] if operation.last.has_jump() else []
            elif isinstance(operation.arg, TryBegin | TryEnd):
                handler = labels.get(getattr(operation.arg, "target", None))
            self._handlers.append(handler)
            successors.append(following)
        effects = list(map(reads_and_writes, operations))
        for call in calls:
            if call.may_read_frame:
                effects[call.index] = frozenset(listing.code.co_varnames), _NONE
        self._live = self._solve(effects, successors)

    def _solve(
        self, effects: Sequence[tuple[frozenset[str], frozenset[str]]], successors: list[list[int]]
    ) -> list[frozenset[str]]:
        live, has_changed = [_NONE] * (len(effects) + 1), True
        while has_changed:
            has_changed = False
            for index in reversed(range(len(effects))):
                (reads, writes), handler = effects[index], self._handlers[index]
                names = _NONE.union(*(live[other] for other in successors[index])) - writes | reads
                names = names if handler is None else names | live[handler]
                has_changed |= names != live[index]
                live[index] = names
        return live

    def is_live(self, name: str, index: int) -> bool:
        """Just before the operation with this index."""
        return name in self._live[index] or name in self._always

    def is_seen_by_handler(self, name: str, index: int) -> bool:
        handler = self._handlers[index]
        return handler is not None and self.is_live(name, handler)


def reads_and_writes(operation: Operation) -> tuple[frozenset[str], frozenset[str]]:
    item = operation.last
    if operation.kind is Kind.MARK or item.opcode not in (*dis.haslocal, *dis.hasfree):
        return _NONE, _NONE
    names = frozenset([str(item.arg)])
    return (_NONE, names) if item.name in ("STORE_FAST", "DELETE_FAST") else (names, _NONE)


def _read_by_name(listing: Listing) -> frozenset[str]:
    """Libraries such as pandas and numexpr look up the words of a string in the caller's frame."""
    code = listing.code
    if not READ_FRAMES.isdisjoint(code.co_names):
        return frozenset(code.co_varnames)
    texts = (op.arg for op in listing.operations if op.kind is Kind.CONSTANT)
    formulas = (text for text in texts if type(text) is str and not text.isidentifier())
    return frozenset(word for text in formulas for word in re.findall(r"\w+", text))
