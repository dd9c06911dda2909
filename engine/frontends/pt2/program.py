"""Turning an archive's program into a graph."""

from __future__ import annotations

import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from anabranch.engine.frontends.pt2.archive import Archive
from anabranch.engine.frontends.pt2.schema import MAJOR_VERSION, Sizes, dtype_of
from anabranch.engine.ir import Graph, Value, nodes
from anabranch.engine.ir.errors import ArchiveError
from anabranch.engine.ir.recording import SourceLine
from anabranch.engine.ir.types import ANY, DictType, LiteralType, ScalarType, SequenceType, Type

_FRAME = re.compile(r'File "([^"\n]*)", line (\d+)')
_SEQUENCES = {"builtins.tuple": tuple, "builtins.list": list}
_SYMBOLIC = {"as_sym_int": int, "as_sym_bool": bool, "as_sym_float": float}
_PLAIN = {"as_int", "as_ints", "as_bool", "as_bools", "as_string", "as_strings"}
_DAMAGE = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    SyntaxError,
    struct.error,
    zlib.error,
)


def read_program(path: str | os.PathLike[str]) -> Graph:
    try:
        with closing(Archive(path)) as archive:
            program = archive.json("models/model.json")
            if (major := program["schema_version"]["major"]) != MAJOR_VERSION:
                raise ArchiveError(
                    f"its schema has the major version {major}, and only {MAJOR_VERSION} is known"
                )
            return _Reader(program, archive.tensors()).read()
    except ArchiveError as error:
        raise ArchiveError(f"cannot load {os.fspath(path)}: {error}") from error.__cause__
    except zipfile.BadZipFile as error:
        raise ArchiveError(
            f"cannot load {os.fspath(path)}: it is truncated, or is no archive of "
            f"torch.export.save ({error})"
        ) from error
    except _DAMAGE as error:
        raise ArchiveError(f"cannot load {os.fspath(path)}: it is damaged ({error!r})") from error


def _only_entry(union: dict[str, Any]) -> tuple[str, Any]:
    (entry,) = union.items()
    return entry


def _keys(spec: dict[str, Any]) -> list[Any]:
    keys = json.loads(spec["context"]) if isinstance(spec["context"], str) else None
    if not isinstance(keys, list) or len(keys) != len(spec["children_spec"]):
        raise ArchiveError(f"it takes or returns a {spec['type']}, whose fields it does not name")
    return keys


class _Reader:
    def __init__(self, program: dict[str, Any], tensors: dict[str, Any]) -> None:
        self._module = program["graph_module"]
        self._source = self._module["graph"]
        self._tensors = tensors
        self._sizes = Sizes(program["range_constraints"])
        self._graph = Graph()
        self._values: dict[str, Value] = {}

    def read(self) -> Graph:
        call = self._module["module_call_graph"][0]["signature"]
        self._read_inputs(call)
        for node in self._source["nodes"]:
            self._read_node(node)
        specs = self._module["signature"]["output_specs"]
        if others := {kind for spec in specs for kind in spec} - {"user_output"}:
            raise ArchiveError(
                f"it has an output of the kind {others.pop()}, which is not supported"
            )
        results = map(self._argument, self._source["outputs"])
        self._graph.output(self._assemble(json.loads(call["out_spec"])[1], results))
        self._graph.verify()
        return self._graph

    def _read_inputs(self, call: dict[str, Any]) -> None:
        leaves, stored = [], {}
        specs = self._module["signature"]["input_specs"]
        for spec, argument in zip(specs, self._source["inputs"], strict=True):
            kind, fields = _only_entry(spec)
            if kind in ("user_input", "constant_input"):
                leaves.append(argument)
            elif kind in ("parameter", "buffer", "tensor_constant"):
                stored[fields["arg"]["name"]] = fields[f"{kind}_name"]
            else:
                raise ArchiveError(f"it has an input of the kind {kind}, which is not supported")
        positional, keywords = json.loads(call["in_spec"])[1]["children_spec"]
        count = len(positional["children_spec"])
        names = (call.get("forward_arg_names") or [f"arg_{i}" for i in range(count)])[:count]
        trees = [*positional["children_spec"], *keywords["children_spec"]]
        for_types, for_values = iter(leaves), iter(leaves)
        inputs = [
            self._graph.input(name, self._input_type(tree, for_types))
            for name, tree in zip([*names, *_keys(keywords)], trees, strict=True)
        ]
        for value, tree in zip(inputs, trees, strict=True):
            self._take_apart(value, tree, for_values)
        for name, qualified in stored.items():
            self._values[name] = self._graph.constant(self._tensors[qualified], qualified)

    def _input_type(self, tree: dict[str, Any], leaves: Iterator[dict[str, Any]]) -> Type:
        if tree["type"] is None:
            leaf = next(leaves)
            name = _name_in(leaf)
            return self._type_of(name) if name else LiteralType(self._argument(leaf))
        items = tuple(self._input_type(child, leaves) for child in tree["children_spec"])
        if tree["type"] in _SEQUENCES:
            return SequenceType(_SEQUENCES[tree["type"]], items)
        return DictType(tuple(zip(_keys(tree), items, strict=True)))

    def _take_apart(self, value: Value, tree: dict[str, Any], leaves: Iterator[Any]) -> None:
        parts: Any
        if isinstance(value.type, SequenceType | DictType):
            items = value.type.items
            parts = items if isinstance(value.type, DictType) else enumerate(items)
            for (key, type_), child in zip(parts, tree["children_spec"], strict=True):
                part = self._graph.insert(nodes.GET_ITEM, {"container": value, "key": key}, [type_])
                self._take_apart(part.output, child, leaves)
        elif name := _name_in(next(leaves)):
            self._values[name] = value

    def _assemble(self, tree: dict[str, Any], leaves: Iterator[Any]) -> Any:
        """A foreign class, such as a transformers output, becomes a dict in field order."""
        if tree["type"] is None:
            return next(leaves)
        items = [self._assemble(child, leaves) for child in tree["children_spec"]]
        if tree["type"] in _SEQUENCES:
            return _SEQUENCES[tree["type"]](items)
        return dict(zip(_keys(tree), items, strict=True))

    def _read_node(self, source: dict[str, Any]) -> None:
        arguments = {
            item["name"] or str(position): self._argument(item["arg"])
            for position, item in enumerate(source["inputs"])
        }
        outputs = source["outputs"]
        is_list = len(outputs) == 1 and "as_tensors" in outputs[0]
        if is_list:
            names = [tensor["name"] for tensor in outputs[0]["as_tensors"]]
        else:
            names = [] if outputs == [{"as_none": True}] else list(map(_name_in, outputs))
        node = self._graph.insert(source["target"], arguments, [])
        metadata = source.get("metadata", {})
        if frames := _FRAME.findall(metadata.get("stack_trace", "")):
            node.origin = SourceLine(frames[-1][0], int(frames[-1][1]))
        innermost = metadata.get("nn_module_stack", "").rpartition(";")[2].split(",")
        node.scope = innermost[1] if len(innermost) > 2 else ""
        if is_list and len(names) == 1:  # One output would otherwise get the list itself.
            parts = {"container": node.add_output(), "key": 0}
            node = self._graph.insert(nodes.GET_ITEM, parts, [])
        for name in names:
            self._values[name] = node.add_output(self._type_of(name) if name else ANY, name)

    def _type_of(self, name: str) -> Type:
        if meta := self._source["tensor_values"].get(name):
            return self._sizes.tensor_type(meta)
        if size := self._source["sym_int_values"].get(name):
            return ScalarType(int, self._sizes.size(size))
        return ScalarType(bool if name in self._source["sym_bool_values"] else float)

    def _argument(self, encoded: dict[str, Any]) -> Any:
        if name := _name_in(encoded):
            return self._values[name]
        kind, content = _only_entry(encoded)
        if kind in _PLAIN:
            return content
        if kind in _SYMBOLIC or kind == "as_optional_tensor":
            return self._argument(content)
        if kind == "as_float":
            return float(content)  # Also from "Infinity" and "NaN".
        if kind == "as_floats":
            return list(map(float, content))
        if kind == "as_scalar_type":
            return dtype_of(content)
        if kind in ("as_none", "as_device", "as_layout", "as_memory_format"):
            return None  # Placement decides the device, and no result depends on the layout.
        if kind in ("as_tensors", "as_sym_ints", "as_sym_bools", "as_sym_floats"):
            return [self._argument({kind[:-1]: item}) for item in content]
        if kind == "as_optional_tensors":
            return list(map(self._argument, content))
        raise ArchiveError(f"it has an argument of the kind {kind}, which is not supported")


def _name_in(encoded: dict[str, Any]) -> str:
    """The name of the value that an argument refers to, or "" for anything else."""
    kind, content = _only_entry(encoded)
    if kind == "as_tensor":
        return str(content["name"])
    return str(content.get("as_name", "")) if kind in _SYMBOLIC else ""
