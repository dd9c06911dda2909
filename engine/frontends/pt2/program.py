"""Turning an archive's program into a graph: its inputs, its outputs and what it writes back."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from anabranch.engine.errors import ArchiveError, GraphError
from anabranch.engine.frontends.pt2.archive import HOW_TO_EXPORT, Archive
from anabranch.engine.frontends.pt2.dict_order import guard_dict_order
from anabranch.engine.frontends.pt2.guards import Path, add_guards
from anabranch.engine.frontends.pt2.layouts import restore_layouts
from anabranch.engine.frontends.pt2.schema import MAJOR_VERSION, Sizes, expect, only_entry
from anabranch.engine.frontends.pt2.scope import Scope, name_in
from anabranch.engine.frontends.pt2.trees import Tree, read_tree
from anabranch.engine.frontends.pt2.weights import add_weights
from anabranch.engine.ir import Graph, Value, nodes
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.types import DictType, LiteralType, SequenceType, Type, item_types
from anabranch.engine.ops.prim import COPY, COPY_INTO

# The reader follows the schema without checking each step. These are how a wrong step shows.
_DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    StopIteration,
    SyntaxError,
    TypeError,
    ValueError,
)
# zipfile seeks to wherever a damaged directory points, hence OSError.
_BROKEN_ZIP = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, OSError)
_STORED = ("parameter", "buffer", "tensor_constant")


@collector_paused()
def read_program(file: IO[bytes], mapped: bool) -> Graph:
    """The graph of the zip `file`. Unless that is `mapped`, the graph does not depend on it."""
    try:
        archive = Archive(file, mapped)
        program = archive.json(f"models/{archive.program_name}.json")
        major = expect(program["schema_version"]["major"], int)
        if major != MAJOR_VERSION:
            advice = "upgrade Anabranch, or export it with an older PyTorch"
            age, advice = ("newer", advice) if major > MAJOR_VERSION else ("older", HOW_TO_EXPORT)
            raise ArchiveError(
                f"its schema has the major version {major}, which is {age} than the supported "
                f"{MAJOR_VERSION}: {advice}"
            )
        return _ProgramReader(archive, program).read()
    except ArchiveError:
        raise
    except MemoryError:
        pass  # Its traceback holds all that was read, so it must go before anything is made.
    except GraphError as error:
        raise ArchiveError(f"its graph cannot be run: {error}") from error
    except _BROKEN_ZIP as error:
        raise ArchiveError(
            f"it is a truncated or damaged zip file ({error}): copy or download it again"
        ) from error
    except _DAMAGE as error:
        raise ArchiveError(f"it is damaged ({error!r:.200}): copy or export it again") from error
    raise ArchiveError(
        "it needs more memory than this process may have: raise the limit, or load a smaller model"
    )


class _ProgramReader:
    def __init__(self, archive: Archive, program: Mapping[str, Any]) -> None:
        self._archive = archive
        self._guards = program.get("guards_code", [])
        self._module = program["graph_module"]
        self._call = self._module["module_call_graph"][0]["signature"]
        self._graph = Graph()
        sizes = Sizes(program["range_constraints"], archive.budget)
        self._scope = Scope(self._graph, sizes, archive.budget, self._module["graph"])
        self._by_path: dict[Path, Value] = {}
        self._dicts: dict[Value, tuple[Any, ...]] = {}  # Among the inputs, with their keys.

    def read(self) -> Graph:
        scope = self._scope
        given, stored, types = [], {}, {}
        specs = self._module["signature"]["input_specs"]
        for spec, argument in zip(specs, self._module["graph"]["inputs"], strict=True):
            kind, fields = only_entry(spec)
            if kind in ("user_input", "constant_input"):
                given.append(argument)
            elif kind in _STORED:
                qualified = stored[name_in(argument)] = expect(fields[f"{kind}_name"], str)
                types[qualified] = scope.type_of(argument)
            elif kind == "token":
                scope.values[name_in(argument)] = None
            elif kind == "custom_obj":
                raise ArchiveError(
                    f"{fields['custom_obj_name']} is a pickled object, and nothing is unpickled: "
                    "export the model without TorchBind objects"
                )
            else:
                raise ArchiveError(f"it has an input of the kind {kind}, which is not supported")
        self._read_inputs(given)
        add_guards(self._graph, self._guards, self._by_path, self._archive.budget)
        weights = add_weights(self._graph, self._archive, types)
        scope.values |= {name: weights[qualified] for name, qualified in stored.items()}
        self._read_outputs(scope.read(), weights)
        restore_layouts(self._graph, scope.layouts, self._archive.budget)
        guard_dict_order(self._graph, self._dicts, self._module["graph"]["nodes"])
        self._graph.verify()
        return self._graph

    def _tree(self, key: str, leaf_count: int) -> Tree:
        named_tuples = self._module.get("treespec_namedtuple_fields", {})
        tree = read_tree(self._call[key], named_tuples, self._archive.budget)
        if tree.leaf_count != leaf_count:
            raise ValueError(f"{key} has {tree.leaf_count} leaves for {leaf_count} values")
        return tree

    def _read_inputs(self, leaves: list[Any]) -> None:
        positional, keywords = self._tree("in_spec", len(leaves)).children
        count = len(positional.children)
        names = (self._call.get("forward_arg_names") or [f"arg_{i}" for i in range(count)])[:count]
        types = map(self._input_type, leaves)
        trees = [*positional.children, *keywords.children]
        inputs = [
            self._graph.input(name, tree.type(types))
            for name, tree in zip([*names, *(keywords.names or ())], trees, strict=True)
        ]
        self._graph.by_keyword.update(inputs[count:])
        remaining, taken = enumerate(leaves), {value.name for value in inputs}
        for position, (value, tree) in enumerate(zip(inputs, trees, strict=True)):
            # A guard names an input as `forward` does, where it may be an item of *args.
            paths: list[Path] = [(value.name,)]
            stem, _, index = value.name.rpartition("_")
            if position < count and index.isdecimal() and stem not in taken:
                paths.append((stem, int(index)))
            self._take_apart(value, tree, paths, remaining)

    def _input_type(self, leaf: Mapping[str, Any]) -> Type:
        scope = self._scope
        return scope.type_of(leaf) if name_in(leaf) else LiteralType(scope.argument(leaf))

    def _take_apart(
        self, value: Value, tree: Tree, paths: list[Path], leaves: Iterator[Any]
    ) -> None:
        if not isinstance(value.type, SequenceType | DictType):
            number, leaf = next(leaves)
            self._scope.values[name_in(leaf)] = value
            # A strict export numbers the leaves instead.
            self._by_path.update(dict.fromkeys([*paths, ("flat_args", number)], value))
            return
        if tree.kind is dict and not tree.is_class and tree.names and len(tree.names) > 1:
            self._dicts[value] = tree.names
        for position, (key, type_) in enumerate(item_types(value.type).items()):
            part = self._graph.insert(nodes.GET_ITEM, {"container": value, "key": key}, [type_])
            step = tree.names[position] if tree.names else key
            longer = [(*path, step) for path in paths]
            self._take_apart(part.output, tree.children[position], longer, leaves)

    def _read_outputs(self, results: list[Any], weights: Mapping[str, Value]) -> None:
        """A decomposed program writes nothing, and returns the new state with its results."""
        specs = self._module["signature"]["output_specs"]
        results = [item for item, spec in zip(results, specs, strict=True) if "token" not in spec]
        destinations: list[Value | None] = []
        for spec in specs:
            kind, fields = only_entry(spec)
            if kind == "user_output":
                destinations.append(None)
            elif kind == "user_input_mutation":
                destinations.append(self._scope.values[fields["user_input_name"]])
            elif kind in ("buffer_mutation", "parameter_mutation"):
                destinations.append(weights[fields[kind.replace("mutation", "name")]])
            elif kind != "token":
                raise ArchiveError(
                    f"it has an output of the kind {kind}, as a training graph does: "
                    "export the model for inference"
                )
        graph, overwritten = self._graph, _views_of([value for value in destinations if value])
        results = [
            graph.insert(COPY, {"value": result}, [result.type]).output
            if isinstance(result, Value) and result in overwritten
            else result
            for result in results
        ]
        returned = []
        for destination, result in zip(destinations, results, strict=True):
            if destination:
                graph.insert(COPY_INTO, {"destination": destination, "source": result}, [])
            else:
                returned.append(result)
        graph.output(self._tree("out_spec", len(returned)).assemble(iter(returned)))


def _views_of(values: list[Value]) -> set[Value]:
    """`values`, and all that may share their memory."""
    found, pending = set(values), list(values)
    while pending:
        value = pending.pop()
        for user in value.users:
            views: list[Value] = []
            if user.target == nodes.OUTPUT and user.block.owner:
                views = user.block.owner.outputs
            elif user.target == nodes.LOOP or user.target not in REGISTRY or value in user.viewed():
                views = [*user.outputs, *(v for block in user.blocks for v in block.inputs)]
            pending += [view for view in views if view not in found]
            found.update(views)
    return found
