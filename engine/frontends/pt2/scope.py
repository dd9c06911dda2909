"""Reading the nodes of one of an archive's graphs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from anabranch.engine.errors import ArchiveError
from anabranch.engine.frontends.pt2 import casts
from anabranch.engine.frontends.pt2.budget import ITEM, NODE, Budget
from anabranch.engine.frontends.pt2.higher_order import LOWERINGS
from anabranch.engine.frontends.pt2.schema import ATEN, Sizes, dtype_of, expect, only_entry
from anabranch.engine.frontends.pt2.subclasses import refusal
from anabranch.engine.frontends.pt2.weights import Subclass
from anabranch.engine.ir import Graph, Node, Value, nodes
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.ir.types import ANY, ScalarType, SequenceType, Type

MAX_NESTING = 32

_BATCH_NORM = f"{ATEN}batch_norm.default"
_UPDATING_BATCH_NORM = f"{ATEN}_native_batch_norm_legit.default"
_INNER_TENSOR = "torch.ops.export.access_subclass_inner_tensor.default"
_NOTHING = {"as_none": True}
_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9})')
_IN_PYTORCH = re.compile(r"(^|[/\\])torch[/\\]|^<")
_SYMBOLIC = ("as_sym_int", "as_sym_bool", "as_sym_float")
_PLAIN: dict[str, type] = {"as_int": int, "as_bool": bool, "as_string": str, "as_operator": str}
# Placement decides the device, and every tensor is dense.
_IGNORED = ("as_none", "as_device", "as_layout")
_MEMORY_FORMATS = {
    1: "contiguous_format",
    2: "channels_last",
    3: "channels_last_3d",
    4: "preserve_format",
}
_LISTS = {
    "as_ints": "as_int",
    "as_bools": "as_bool",
    "as_floats": "as_float",
    "as_strings": "as_string",
    "as_tensors": "as_tensor",
    "as_sym_ints": "as_sym_int",
    "as_sym_bools": "as_sym_bool",
    "as_sym_floats": "as_sym_float",
    "as_optional_tensors": "as_optional_tensor",
    "as_nested_tensors": "as_tensors",
    "as_int_lists": "as_ints",
    "as_float_lists": "as_floats",
}


class Subgraph(NamedTuple):
    source: Mapping[str, Any]


class Scope:
    """One graph of the archive, with names of its own. Its nodes go to the insertion point."""

    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        budget: Budget,
        source: Mapping[str, Any],
        outer: Scope | None = None,
    ) -> None:
        self.graph = graph
        self.values: dict[str, Any] = {}
        self.layouts: dict[Value, Any] = outer.layouts if outer else {}  # As the archive has them.
        self._sizes = sizes
        self._budget = budget
        self._source = source
        self._depth: int = outer._depth + 1 if outer else 0
        self._autocasts: bool = outer._autocasts if outer else False
        # Where the node being read came from.
        self._origin: SourceLine | None = outer._origin if outer else None
        self._layer: str = outer._layer if outer else ""
        if self._depth > MAX_NESTING:
            raise ArchiveError(f"its subgraphs nest past the limit of {MAX_NESTING} levels")

    def read(self) -> list[Any]:
        """Add the nodes, once `values` has the inputs, and return the results."""
        origin, layer = self._origin, self._layer
        for node in expect(self._source["nodes"], list):
            metadata = node.get("metadata", {})
            trace, modules = (metadata.get(key, "") for key in ("stack_trace", "nn_module_stack"))
            self._budget.spend(len(trace) + len(modules))
            self._origin = _origin(trace) or origin
            self._layer = _layer(modules) or layer
            self._read_node(node)
        return [self.argument(result) for result in self._source["outputs"]]

    def inline(
        self, subgraph: Subgraph, operands: Sequence[Any], autocasts: bool | None = None
    ) -> list[Any]:
        self._budget.spend(NODE + ITEM * len(operands))
        inner = Scope(self.graph, self._sizes, self._budget, subgraph.source, self)
        if autocasts is not None:
            inner._autocasts = autocasts
        inner.values.update(zip(map(name_in, subgraph.source["inputs"]), operands, strict=True))
        return inner.read()

    def insert(
        self, target: str, arguments: Mapping[str, Any], outputs: Iterable[Type] = (ANY,)
    ) -> Node:
        self._budget.spend(NODE)
        node = self.graph.insert(target, arguments, outputs)
        node.origin, node.scope = self._origin, self._layer
        return node

    def _read_node(self, source: Mapping[str, Any]) -> None:
        target, outputs = expect(source["target"], str), source["outputs"]
        if target == _INNER_TENSOR:
            self._take_apart(*(item["arg"] for item in source["inputs"]), *outputs)
            return
        arguments = {
            expect(item["name"], str) or str(position): self.argument(item["arg"])
            for position, item in enumerate(source["inputs"])
        }
        if target in LOWERINGS:
            results = LOWERINGS[target](self, arguments, list(map(self.type_of, outputs)))
            for output, result in zip(outputs, results, strict=True):
                self._bind(output, result)
            return
        if any(isinstance(item, Subgraph) for item in arguments.values()):
            place = f" in layer {self._layer}" if self._layer else ""
            raise ArchiveError(
                f"it uses the control-flow operator {target}{place}, which is not supported: "
                "express it with torch.cond, torch.while_loop or plain operators"
            )
        if outputs == [_NOTHING]:
            outputs = []
        elif len(outputs) == 1 and len(outputs[0].get("as_tensors", ())) > 1:
            outputs = _items(outputs[0])  # A node with several outputs unpacks its result.
        if target == _BATCH_NORM and arguments["training"] and arguments["running_mean"]:
            # It then writes its running statistics, though its schema does not say so.
            target, outputs = _UPDATING_BATCH_NORM, [*outputs, _NOTHING, _NOTHING]
            del arguments["cudnn_enabled"]
        types = list(map(self.type_of, outputs))
        arguments = casts.write_out(self.insert, target, arguments, types, self._autocasts)
        node = self.insert(target, arguments, ())
        for output, type_ in zip(outputs, types, strict=True):
            self._bind(output, value := node.add_output(type_, name_in(output)))
            if "as_tensor" in output and name_in(output):
                self.layouts[value] = self._source["tensor_values"][name_in(output)]

    def _take_apart(self, source: Any, attribute: Any, output: Any) -> None:
        if not isinstance(whole := self.values[name_in(source)], Subclass):
            raise ArchiveError(
                f"{name_in(source)} is a tensor subclass, as only a weight may be: "
                "give the model plain tensors and export it again"
            )
        self._budget.spend(NODE)
        part = whole.part(self.graph, expect(self.argument(attribute), str), self.type_of(output))
        self.values[name_in(output)] = part

    def _bind(self, output: Mapping[str, Any], result: Any) -> None:
        if name := name_in(output):
            self.values[name] = result
        for position, item in enumerate(_items(output)):
            arguments = {"container": result, "key": position}
            self._bind(item, self.insert(nodes.GET_ITEM, arguments, [self.type_of(item)]).output)

    def type_of(self, encoded: Mapping[str, Any]) -> Type:
        self._budget.spend(ITEM)
        (kind,), name = encoded, name_in(encoded)
        if kind in _LISTS:
            return SequenceType(list, tuple(map(self.type_of, _items(encoded))))
        if not name:
            return ANY
        if kind == "as_tensor":
            return self._sizes.tensor_type(self._source["tensor_values"][name])
        if kind == "as_sym_int":
            return ScalarType(int, self._sizes.size(self._source["sym_int_values"][name]))
        return ScalarType(bool if kind == "as_sym_bool" else float)

    def argument(self, encoded: Mapping[str, Any]) -> Any:
        self._budget.spend(ITEM)
        if name := name_in(encoded):
            if isinstance(value := self.values[name], Subclass):
                raise refusal(value.name)
            return value
        kind, content = only_entry(encoded)
        if kind in _PLAIN:
            return expect(content, _PLAIN[kind])
        if kind in _LISTS:
            return list(map(self.argument, _items(encoded)))
        if kind in _IGNORED:
            return None
        if kind in _SYMBOLIC or kind == "as_optional_tensor":
            return self.argument(content)
        match kind:
            case "as_float":
                return float(content)  # Also from "Infinity" and "NaN".
            case "as_complex":
                return complex(float(content["real"]), float(content["imag"]))
            case "as_scalar_type":
                return dtype_of(content)
            case "as_memory_format":
                return _MEMORY_FORMATS[content]
            case "as_graph":
                return Subgraph(content["graph"])
            case "as_string_to_argument":
                return {key: self.argument(item) for key, item in content.items()}
        raise ArchiveError(
            f"it has an argument of the kind {kind}, which is not supported: "
            "pass only tensors and plain values to operators"
        )


def name_in(encoded: Mapping[str, Any]) -> str:
    """The name of the value that an argument refers to, or "" for anything else."""
    kind, content = only_entry(encoded)
    if kind == "as_tensor":
        return expect(content["name"], str)
    return expect(content.get("as_name", ""), str) if kind in _SYMBOLIC else ""


def _items(encoded: Mapping[str, Any]) -> list[dict[str, Any]]:
    kind, content = only_entry(encoded)
    return [{_LISTS[kind]: item} for item in expect(content, list)] if kind in _LISTS else []


def _origin(stack_trace: str) -> SourceLine | None:
    """The innermost line of the model's own code, or failing that of PyTorch's."""
    frames = _FRAME.findall(stack_trace)
    for file, line in reversed(frames):
        if not _IN_PYTORCH.search(file):
            return SourceLine(file, int(line))
    return SourceLine(frames[-1][0], int(frames[-1][1])) if frames else None


def _layer(module_stack: str) -> str:
    """Each module in the stack has a key, a path and a class."""
    innermost = module_stack.rpartition(";")[2].split(",")
    return innermost[1] if len(innermost) > 2 else ""
