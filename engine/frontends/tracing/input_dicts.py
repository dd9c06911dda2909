"""The proxy for a dict among the inputs, which notices when its order is used."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from anabranch.engine.frontends.tracing.inference import DependsOn
from anabranch.engine.frontends.tracing.proxies import Traced
from anabranch.engine.ir import Value, nodes
from anabranch.engine.ir.recording import package_of, recording
from anabranch.engine.ir.types import ANY
from anabranch.engine.ops.prim import GET_ATTR, PROPERTY

if TYPE_CHECKING:
    from anabranch.engine.frontends.tracing.recorder import Recorder


class InputDict(dict[Any, Any]):
    """A function that only looks up keys takes them in any order. One that iterates is guarded."""

    __slots__ = ("_unguarded",)
    _unguarded: Traced | None

    def fix_order(self) -> None:
        whole: Traced | None = getattr(self, "_unguarded", None)
        if whole is None or recording.recorder is not whole._recorder:
            return
        recorder = whole._recorder
        keys = recorder.insert(PROPERTY, {"array": whole._value, "name": "keys"}, [ANY]).output
        what = "pass the dict's keys in the example's order, which the function uses: that order"
        recorder.require(keys, whole._example, what)
        if keys.producer.block is recorder.graph.block:  # A branch's guard may never run.
            self._unguarded = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.fix_order()
        return dict, (list(dict.items(self)),)


def _using_order(name: str) -> Callable[..., Any]:
    def method(self: InputDict) -> Any:
        # The tracer looks through its inputs for reasons of its own.
        if package_of(sys._getframe(1)) != "anabranch":
            self.fix_order()
        return getattr(dict, name)(self)

    return method


for _name in ("__iter__", "__reversed__", "items", "keys", "popitem", "values"):
    setattr(InputDict, _name, _using_order(_name))


def dict_for(recorder: Recorder, value: Value, items: dict[Any, Any]) -> dict[Any, Any]:
    """The proxy for the dict `value`, given those for its items."""
    whole = value
    while whole.producer.target in (nodes.GET_ITEM, GET_ATTR):
        whole = whole.producer.operands[0]
    if len(items) < 2 or whole.producer is not recorder.graph.block.input_node:
        return items
    proxy = InputDict(items)
    proxy._unguarded = Traced(recorder, value, tuple(items), ANY, DependsOn.INPUTS)
    return proxy
