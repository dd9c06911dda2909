"""Turning the tree of a TorchScript text into a graph."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from lark import Token

from anabranch.devices import Device, DeviceError
from anabranch.engine.errors import GraphError
from anabranch.engine.frontends.text.reader import named_arguments, verify_at
from anabranch.engine.frontends.text.script_calls import Overloads, built_in
from anabranch.engine.frontends.text.script_syntax import (
    GROUPS,
    NO_GRAD,
    UNTYPED,
    Body,
    Statement,
    TensorLiteral,
    is_hidden,
)
from anabranch.engine.frontends.text.script_types import INT, literal_type, output_type
from anabranch.engine.frontends.text.supplied import Supplied
from anabranch.engine.frontends.text.syntax import MAX_DEPTH, Fault, brief
from anabranch.engine.ir import Block, Graph, Node, Task, Value, nodes
from anabranch.engine.ir.operators import REGISTRY
from anabranch.engine.ir.type_rules import NONE, conflicts
from anabranch.engine.ir.types import (
    ANY,
    DeviceType,
    DTypeType,
    ListType,
    MappingType,
    OptionalType,
    ScalarType,
    SequenceType,
    TensorType,
    Type,
    sequence_of,
)
from anabranch.engine.ops import prim
from anabranch.engine.ops.torchscript import PREFIX, dtype_for

# Placement decides the device, and no result depends on the others.
_IGNORED_ARGUMENTS = ("device", "layout", "memory_format", "pin_memory")
_ALWAYS = {
    **{f"prim::{name}": False for name in ("requires_grad", "is_nested", "is_sparse")},
    **dict.fromkeys(("prim::is_quantized", "aten::is_grad_enabled"), False),
    "prim::layout": 0,  # Strided.
}
_DECIDED_AHEAD = [f"_operator.{name}" for name in ("eq", "ne", "not_", "and_", "or_")]
_GIVE_THEIR_CONTAINER = ("aten::append", "aten::_set_item", "aten::add_")
_EXPORT = "export the model with torch.export, and read it with ab.load"
_TO = "torch.ops.aten.to.dtype_layout"


class _Function(NamedTuple):
    name: str
    is_fallback: bool  # The optimiser's own copy of a function, which no caller has.


class _Operand(NamedTuple):
    item: Any  # A value, or the literal of a constant.
    type: Type


class Lowering:
    """Constants become literals, and a branch that they rule out is left out.

    That matters because PyTorch's own functions are inlined with all their options, and the
    unused ones call operators that need not be supported.
    """

    def __init__(self, graph: Graph, supplied: Supplied) -> None:
        self._graph = graph
        self._supplied = supplied
        self._overloads = Overloads()
        self._operands: dict[str, _Operand] = {}
        self._places: dict[Node, Token] = {}
        self._depth = 0
        self._unclaimed = dict(graph.constants)  # A fork's graph may use a name for another value.

    def run(self, body: Body) -> None:
        graph = self._graph
        for token, type_ in body.parameters:
            type_ = TensorType() if type_ is UNTYPED else type_
            name = re.sub(r"(?<=.)\.[0-9]+$", "", token[1:])  # The function's own name for it.
            name = graph.unique_name(name) if name in graph.value_names else name
            self._define(token, graph.input(name, type_), type_)
        self._finish(graph.block, body)
        self._places[graph.block.input_node] = body.end
        verify_at(graph, self._places)

    def _define(self, token: Token, item: Any, type_: Type) -> None:
        if token in self._operands:
            raise Fault(token, f"{brief(token)} is already defined")
        self._operands[token] = _Operand(item, type_)

    def _use(self, token: Token) -> _Operand:
        if token not in self._operands:
            raise Fault(token, f"{brief(token)} is not defined before this")
        return self._operands[token]

    def _results(self, body: Body) -> list[Any]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise Fault(body.end, f"blocks and forks nest more than {MAX_DEPTH} deep")
        for statement in body.statements:
            operands = [self._use(token) for token in statement.uses]
            lower: Callable[..., Sequence[Any]] = _SPECIAL.get(statement.operator, Lowering._call)
            if any(type_ is NO_GRAD for _, type_ in (*operands[:1], *statement.outputs)):
                lower = Lowering._skip
            try:
                items = lower(self, statement, operands)
            except GraphError as error:
                raise Fault(statement.token, str(error)) from None
            _expect(statement, "outputs", len(statement.outputs), len(items))
            for position, (token, type_) in enumerate(statement.outputs):
                if type_ is UNTYPED:
                    type_ = self._inferred(statement, operands, position)
                self._define(token, items[position], type_)
        self._depth -= 1
        return [self._use(token).item for token in body.results]

    def _inferred(self, statement: Statement, operands: list[_Operand], position: int) -> Type:
        if statement.operator == "prim::Constant":
            return literal_type(statement.attributes.get("value"))
        if statement.operator == "prim::If":  # A branch that was left out has defined nothing.
            ends = [end for body in statement.blocks for end in body.results[position:][:1]]
            types = {_general(self._operands[end].type) for end in ends if end in self._operands}
            return types.pop() if len(types) == 1 else ANY
        name = statement.operator.partition("::")[2]
        return output_type(name, [type_ for _, type_ in operands], position)

    def _finish(self, block: Block, body: Body) -> None:
        self._places[block.output_node] = body.end
        with self._graph.inserting_before(block):
            for item in self._results(body):
                block.add_output(self._graph.value_of(item))

    def _add(self, statement: Statement, target: str | Task, /, *args: Any, **kwargs: Any) -> Node:
        op = REGISTRY.get(target) if isinstance(target, str) else target.op
        node = self._graph.insert(target, named_arguments(statement.token, op, args, kwargs), [])
        self._places[node] = statement.token
        return node

    def _emit(
        self, statement: Statement, target: str | Task, /, *args: Any, **kwargs: Any
    ) -> list[Value]:
        return _add_outputs(self._add(statement, target, *args, **kwargs), statement)

    def _call(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        namespace, name = statement.operator.split("::")
        items, types = [item for item, _ in operands], [type_ for _, type_ in operands]
        results = [type_ for _, type_ in statement.outputs]
        if statement.blocks and namespace != "aten":  # Compiling says that it is not supported.
            return self._with_blocks(statement, operands, f"torch.ops.{namespace}.{name}")
        _expect(statement, "blocks", len(statement.blocks), 0)
        if statement.operator in _ALWAYS:
            return [_ALWAYS[statement.operator]]
        if namespace in ("aten", "prim") and (target := built_in(name, types, results)):
            if target in _DECIDED_AHEAD and all(type(item) in (bool, int, str) for item in items):
                with contextlib.suppress(TypeError):  # It is then refused with its place, below.
                    return [REGISTRY[target].kernel_for(np)(*items)]
            if statement.operator in _GIVE_THEIR_CONTAINER:
                self._add(statement, target, *items)
                return items[: len(results)]
            if name in ("min", "max") and results == [ScalarType(float)]:  # Also of an int.
                extreme = self._add(statement, target, *items).add_output()
                return self._emit(statement, f"{PREFIX}float", extreme)
            return self._emit(statement, target, *items)
        target = self._overloads.choose(namespace, name, types)
        if target in ("torch.ops.aten.to.prim_Device", "torch.ops.aten.to.prim_dtype"):
            dtype, _, copy = items[-3:]
            return self._aten(statement, _TO, self=items[0], dtype=dtype, copy=copy)
        arguments = named_arguments(statement.token, REGISTRY.get(target), items, {})
        for key, item in statement.attributes.items():
            if key == "types" or is_hidden([item]):
                return self._missing(statement, f"its attribute {key} cannot be read")
        return self._aten(statement, target, **(arguments | statement.attributes))

    def _missing(self, statement: Statement, problem: str, remedy: str = _EXPORT) -> list[Value]:
        """Stands for valid text that cannot run. Compiling gives the reason."""
        outputs = ", ".join(token for token, _ in statement.outputs)
        place = f"{brief(outputs)} = {statement.operator}".removeprefix(" = ")
        reason = f"{place}, on line {statement.token.line} of its text: {problem}: {remedy}"
        return self._emit(statement, nodes.MISSING, reason=reason)

    def _aten(self, statement: Statement, target: str, /, **arguments: Any) -> Sequence[Value]:
        for name, item in arguments.items():
            if name in _IGNORED_ARGUMENTS:
                arguments[name] = None
            elif name.endswith("dtype") and isinstance(item, Value):
                converter = self._add(statement, f"{PREFIX}dtype", item)
                arguments[name] = converter.add_output(OptionalType(DTypeType()))
            elif name.endswith("dtype") and type(item) is int:
                arguments[name] = dtype_for(item)
        return self._emit(statement, target, **arguments)

    def _constant(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        _expect(statement, "outputs", len(statement.outputs), 1)
        if isinstance(name := statement.attributes.get("name"), str):
            return [_Function(name, "fallback" in statement.attributes)]
        item, (token, type_) = statement.attributes.get("value"), statement.outputs[0]
        type_ = literal_type(item) if type_ is UNTYPED else type_
        if item is None and isinstance(type_, TensorType):  # PyTorch's undefined tensor.
            return [None]
        is_tensor = isinstance(type_, TensorType)
        if is_tensor and (array := self._unclaimed.pop(token[1:], None)) is not None:
            self._graph.constant_names[id(array)] = token[1:]
            return [self._graph.constant(array)]
        dtype = getattr(type_, "dtype", None)
        # PyTorch prints only the real parts of a complex tensor.
        if is_hidden(item) or (dtype is not None and dtype.kind == "c"):
            remedy = f"give parse() constants={{{token[1:]!r}: array}}" if is_tensor else _EXPORT
            return self._missing(statement, "the text does not hold its exact value", remedy)
        try:
            if isinstance(item, TensorLiteral) and is_tensor:
                return [self._graph.constant(np.array(item.numbers, dtype).reshape(item.shape))]
            return [_typed(item, type_)]
        except DeviceError as error:
            return self._missing(statement, str(error), "leave the device to compile()")
        except (TypeError, ValueError, OverflowError) as error:
            raise GraphError(f"expected a constant of the type {type_}: {error}") from None

    def _uninitialized(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        """A placeholder that no run reads. It has no type, so that it fits wherever it flows."""
        node = self._add(statement, nodes.LITERAL, None)
        return [node.add_output()]

    def _cast(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        _expect(statement, "inputs", len(operands), 1)
        item = operands[0].item
        found = item.type if isinstance(item, Value) else NONE if item is None else ANY
        if any(conflicts(type_, found) for _, type_ in statement.outputs):
            return self._uninitialized(statement, [])
        return [item]

    def _identity(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        _expect(statement, "inputs", len(operands), 2)
        for (item, type_), (other, _) in (operands, operands[::-1]):
            is_known = not isinstance(item, Value) or not isinstance(type_, OptionalType)
            if other is None and is_known and (type_ != ANY or not isinstance(item, Value)):
                is_none = item is None or type_ == NONE
                return [is_none == (statement.operator == "aten::__is__")]
        return self._call(statement, operands)

    def _skip(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        return [None] * len(statement.outputs)

    def _is_instance(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        kinds = tuple(map(_kind_name, statement.attributes.get("types", ())))
        return self._emit(statement, f"{PREFIX}isinstance", *(x for x, _ in operands), kinds)

    def _if(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        _expect(statement, "inputs", len(operands), 1)
        if len(statement.blocks) == 1 and not statement.outputs:
            statement.blocks.append(Body((), (), statement.token, ()))
        elif len(statement.blocks) == 1 and operands[0].item is not True:
            problem = "it has no block1 to give its outputs when the condition is false"
            return self._missing(statement, problem, "add that block")
        elif len(statement.blocks) != 1:
            _expect(statement, "blocks", len(statement.blocks), 2)
        if type(condition := operands[0].item) is bool:
            return self._results(statement.blocks[0 if condition else 1])
        outputs = self._with_blocks(statement, operands)
        # In `unknown and False`, both branches give the same constant.
        for position, ends in enumerate(zip(*(b.results for b in statement.blocks), strict=False)):
            one, other = (self._use(token).item for token in ends)
            if type(one) is bool and one is other and position < len(outputs):
                outputs[position] = one
        return outputs

    def _with_blocks(
        self, statement: Statement, operands: list[_Operand], target: str = ""
    ) -> list[Any]:
        target = target or statement.operator.replace("::", ".")
        carried = dict(enumerate([INT, *(type_ for _, type_ in operands[2:])]))
        node = self._add(statement, target, *(item for item, _ in operands))
        for body in statement.blocks:
            block = node.add_block()
            for position, (token, type_) in enumerate(body.parameters):
                value = block.add_input(_general(type_), _name(token))
                self._define(
                    token, value, carried.get(position, ANY) if type_ is UNTYPED else type_
                )
            self._finish(block, body)
        return _add_outputs(node, statement)

    def _deferred(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        node = self._add(statement, nodes.FORK if "fork" in statement.operator else nodes.LAZY)
        with self._own_graph(statement, operands) as body:
            self._finish(node.add_block(), body)
        return _add_outputs(node, statement)

    def _group(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        with self._own_graph(statement, operands) as body:
            return self._results(body)[: len(statement.outputs)]  # Others serve a backward pass.

    @contextlib.contextmanager
    def _own_graph(self, statement: Statement, operands: list[_Operand]) -> Iterator[Body]:
        """The graph that follows `with`, which has names of its own."""
        _expect(statement, "graphs", len(statement.blocks), 1)
        (body,) = statement.blocks
        _expect(statement, "inputs", len(operands), len(body.parameters))
        outer, self._operands = self._operands, {}
        for (token, type_), operand in zip(body.parameters, operands, strict=True):
            self._define(token, operand.item, operand.type if type_ is UNTYPED else type_)
        yield body
        self._operands = outer

    def _python_call(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        name = statement.attributes.get("name")
        if not isinstance(name, str) or statement.attributes.get("has_scalars"):
            return self._missing(statement, f"the text does not hold the arguments of {name}")
        if name not in self._supplied.functions:
            remedy = f"give parse() functions={{{name!r}: ...}}"
            return self._missing(statement, f"the text does not hold the body of {name}", remedy)
        return self._call_function(statement, [_Operand(_Function(name, False), ANY), *operands])

    def _call_function(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        function, *args = [item for item, _ in operands] or [None]
        if not isinstance(function, _Function):
            raise GraphError("expected a constant function as its first input")
        if function.is_fallback:
            remedy = "print the function's inlined_graph, and not its optimised one"
            return self._missing(statement, "the text does not hold the fallback", remedy)
        callee = self._supplied.functions.get(function.name)
        if callee is None:
            raise GraphError(
                f"TorchScript does not print the body of {function.name}: pass it in `functions`, "
                f"as a Python function or as the graph that parse() reads from its own text"
            )
        if isinstance(callee, Graph):
            return self._graph.inline(callee, args)
        task = self._supplied.task(statement.token, function.name, {})
        return self._emit(statement, task, *args)

    def _pack(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        _expect(statement, "outputs", len(statement.outputs), 1)
        items, type_ = [item for item, _ in operands], statement.outputs[0][1]
        target, extra = nodes.TUPLE_PACK, {}
        if statement.operator == "prim::ListConstruct":
            target = nodes.LIST_PACK
        elif statement.operator == "prim::DictConstruct":
            target, items, extra = nodes.DICT_PACK, items[1::2], {"keys": tuple(items[::2])}
        elif isinstance(type_, SequenceType) and type_.kind is not tuple:
            extra = {"kind": type_.kind}  # type: ignore[dict-item]
        return self._emit(statement, target, *items, **extra)

    def _unpack(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        target = f"{PREFIX}only" if len(statement.outputs) == 1 else nodes.UNPACK
        return self._emit(statement, target, *(item for item, _ in operands))

    def _raise(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        _expect(statement, "inputs", len(operands), 2)
        message, kind = (item for item, _ in operands)
        if kind is None and isinstance(message, str):  # Only a failed assertion has no class.
            message = message.removeprefix("AssertionError: ")
        return self._emit(statement, prim.RAISE, message, kind or "AssertionError")

    def _attribute(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        items = [item for item, _ in operands]
        items.insert(1, statement.attributes.get("name"))
        return self._emit(statement, statement.operator.replace("::", "."), *items)

    def _tensor(self, statement: Statement, operands: list[_Operand]) -> Sequence[Any]:
        _expect(statement, "inputs", min(len(operands), 1), 1)
        (data, type_), dtype = operands[0], operands[1].item if operands[1:] else None
        if isinstance(type_, TensorType):
            return self._aten(statement, _TO, self=data, dtype=dtype)
        if statement.operator == "prim::NumToTensor" and type_ == ScalarType(float):
            dtype = np.dtype(np.float64)
        return self._aten(statement, f"{PREFIX}tensor", data=data, dtype=dtype)


def _with_arguments(target: str, count: int, *extra: Any) -> Callable[..., Sequence[Any]]:
    """Lowers to `target`, which takes the first `count` inputs and then `extra`."""

    def lower(self: Lowering, statement: Statement, operands: list[_Operand]) -> Any:
        return self._emit(statement, target, *(item for item, _ in operands[:count]), *extra)

    return lower


_SPECIAL: dict[str, Callable[..., Sequence[Any]]] = {
    "prim::Constant": Lowering._constant,
    "prim::Uninitialized": Lowering._uninitialized,
    "prim::unchecked_cast": Lowering._cast,
    "prim::data": Lowering._cast,
    "prim::profile": Lowering._cast,
    "prim::If": Lowering._if,
    "prim::Loop": Lowering._with_blocks,
    "prim::fork": Lowering._deferred,
    "prim::awaitable": Lowering._deferred,
    "prim::CallFunction": Lowering._call_function,
    "prim::PythonOp": Lowering._python_call,
    **{f"prim::{name}": Lowering._group for name in GROUPS},
    "prim::RaiseException": Lowering._raise,
    "prim::tolist": _with_arguments(f"{PREFIX}tolist", 1),
    "aten::warn": _with_arguments(f"{PREFIX}warn", 1),
    "aten::dim": _with_arguments(prim.PROPERTY, 1, "ndim"),
    "aten::cpu": Lowering._cast,
    "prim::isinstance": Lowering._is_instance,
    **dict.fromkeys(("aten::__is__", "aten::__isnot__"), Lowering._identity),
    **dict.fromkeys(("prim::GetAttr", "prim::SetAttr"), Lowering._attribute),
    **dict.fromkeys(("prim::ListUnpack", "prim::TupleUnpack"), Lowering._unpack),
    **dict.fromkeys(("aten::tensor", "aten::as_tensor", "prim::NumToTensor"), Lowering._tensor),
    **{f"prim::{kind}Construct": Lowering._pack for kind in ("List", "Tuple", "Dict")},
}


def _expect(statement: Statement, what: str, found: int, expected: int) -> None:
    if found != expected:
        problem = f"the {what} of {brief(statement.operator)}: expected {expected}, got {found}"
        raise Fault(statement.token, problem)


def _name(token: Token) -> str:
    return token[1:].replace(".", "_")


def _kind_name(type_: Type) -> str:
    if isinstance(type_, ListType):
        return "list" if type_.item == ANY else f"{_kind_name(type_.item)}[]"
    if not isinstance(type_, TensorType | ScalarType) and type_ != NONE:
        raise GraphError(f"isinstance is not supported for {type_}")
    return str(_general(type_))


def _general(type_: Type) -> Type:
    """A traced tensor's dtype is that of the example, and another input gives another."""
    return TensorType() if isinstance(type_, TensorType) else ANY if type_ is UNTYPED else type_


def _add_outputs(node: Node, statement: Statement) -> list[Value]:
    return [node.add_output(_general(type_), _name(token)) for token, type_ in statement.outputs]


def _typed(item: Any, type_: Type) -> Any:
    """A constant's literal. Its type says whether 1 is an int, a float or True."""
    if isinstance(type_, OptionalType):
        return None if item is None else _typed(item, type_.item)
    if isinstance(type_, ScalarType):
        if isinstance(item, str) != (type_.kind is str):
            raise TypeError(f"got {brief(repr(item))}")
        return type_.kind(item)
    if isinstance(type_, DeviceType):
        return Device(item)
    if isinstance(type_, ListType):
        return [_typed(part, type_.item) for part in item]
    if isinstance(type_, MappingType):
        return {
            _typed(key, type_.key): _typed(part, type_.value) for key, part in dict(item).items()
        }
    if isinstance(type_, SequenceType):
        parts = [_typed(*pair) for pair in zip(item, type_.items, strict=True)]
        return sequence_of(type_.kind, parts)
    if isinstance(type_, TensorType) or isinstance(item, TensorLiteral):
        raise TypeError("a tensor's type and elements must go together")
    return item
