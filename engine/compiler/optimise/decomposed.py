"""Undoing what exporters add: copies, repeated heads, and operators in pieces."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from anabranch.devices import CPU
from anabranch.engine.compiler.optimise.editing import Editor, arguments_of, is_float, is_real
from anabranch.engine.ir import Node, Value
from anabranch.engine.ir.matching import aten, atens, tensor_of
from anabranch.engine.ir.nodes import LIST_PACK
from anabranch.engine.ops.aten.rules import FLOAT32, is_half, is_integral

_VIEWS = "view _unsafe_view reshape"


def drop_copies(editor: Editor) -> None:
    """Where nothing writes either array, and nobody outside sees the copy, the original serves."""
    if not editor.may_change_layouts or editor.graph.find_nodes(aten("view.dtype")):
        return
    for node in editor.candidates(atens("clone")):
        source, memory_format = arguments_of(node).values()
        if node.device is CPU or editor.is_exposed(node.output) or not tensor_of(source):
            continue
        # Each of several readers might make the new layout for itself.
        if memory_format in (None, "preserve_format") or len(node.output.use_set) == 1:
            editor.bypass(node, source)


def spell_as_pools(editor: Editor) -> None:
    """A mean of whole planes or volumes was an adaptive pool, which has a kernel of its own."""
    for node in editor.candidates(atens("mean.dim")):
        x, dims, keepdim, dtype = arguments_of(node).values()
        type_ = tensor_of(x)
        if node.device is CPU or not type_ or keepdim is not True or dtype is not None:
            continue
        rank = len(dims) if dims in ([-1, -2], [-1, -2, -3]) else 0
        if rank and len(type_.shape) - rank in (1, 2) and (is_real(x) or is_half(type_.dtype)):
            editor.replace_by(
                node, aten(f"adaptive_avg_pool{rank}d"), self=x, output_size=[1] * rank
            )


def join_attention(editor: Editor) -> None:
    for node in list(editor.candidates(atens(_VIEWS))):
        if is_real(node.output):
            with contextlib.suppress(_Mismatch):
                last, arguments = _Reader(editor, node).attention(node)
                editor.replace_by(last, aten("scaled_dot_product_attention"), **arguments)


def group_heads(editor: Editor) -> None:
    """Attention reads the keys and values of a group of heads, in place of a copy for each head."""
    for node in list(editor.graph.find_nodes(aten("scaled_dot_product_attention"))):
        with contextlib.suppress(_Mismatch):
            query, key, value = (node.arguments[name] for name in ("query", "key", "value"))
            key, value = _Reader(editor, node).groups(key, value, _shape(query)[:-2])
            for name, item in {"key": key, "value": value, "enable_gqa": True}.items():
                node.set_argument(name, item)
            editor.has_changed = True


def rotary_operands(editor: Editor, last: Node) -> list[Value] | None:
    """`x`, the cosines and the sines, if this sum ends a rotary embedding."""
    with contextlib.suppress(_Mismatch):
        return _Reader(editor, last).rotary(last.output)
    return None


class _Mismatch(Exception):
    """These nodes are not PyTorch's decomposition."""


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _shape(value: Any) -> tuple[Any, ...]:
    type_ = tensor_of(value)
    _require(type_ and None not in type_.shape)
    return type_.shape  # type: ignore[no-any-return]


class _Reader:
    """Goes from a result back to its operands. Each method raises `_Mismatch` unless it fits."""

    def __init__(self, editor: Editor, reader: Node) -> None:
        self._editor = editor
        self._reader = reader  # Where the operands are to be read.

    def attention(self, last: Node) -> tuple[Node, dict[str, Any]]:
        """The node that the operator can replace, and its arguments."""
        batch, product = _shape(last.output)[:-2], last.arguments["self"]
        _require(_shape(last.output)[-2:] == _shape(product)[1:])
        weights, value = self._factors(product, batch)
        scores, mask = self._safe_softmax(weights), None
        if self._is(scores, "add.Tensor"):
            scores, mask, _ = self._made(scores, "add.Tensor", alpha=1)
            _require(tensor_of(mask) and not is_integral(tensor_of(mask).dtype))
        product = self._made(scores, _VIEWS)[0]
        _require(_shape(weights) == _shape(scores) == (*batch, *_shape(product)[1:]))
        (query, left), (keys, right) = (
            self._made(factor, "mul.Scalar") for factor in self._factors(product, batch)
        )
        rank = len(_shape(keys))
        key, _ = self._made(keys, "permute", dims=[*range(rank - 2), rank - 1, rank - 2])
        _require(type(left) is type(right) is float and _shape(query)[:-2] == batch)
        _require(len({tensor_of(x).dtype for x in (query, key, value, weights)}) == 1)
        options: dict[str, Any] = {"attn_mask": mask, "scale": left * right}
        with contextlib.suppress(_Mismatch):
            self._causal_mask(mask, _shape(scores)[-2:])
            options |= {"attn_mask": None, "is_causal": True}
        with contextlib.suppress(_Mismatch):
            (key, value), options["enable_gqa"] = self.groups(key, value, batch), True
        with contextlib.suppress(_Mismatch):
            last, query, key, value = self._in_halves(last, query, key, value)
        return last, {"query": query, "key": key, "value": value, **options}

    def rotary(self, result: Value) -> list[Value]:
        straight, crossed, _ = self._made(result, "add.Tensor", alpha=1)
        (x, cos), (swapped, sin) = (self._made(term, "mul.Tensor") for term in (straight, crossed))
        pack, dim = self._made(swapped, "cat")
        _require(isinstance(pack, Value) and pack.producer.target == LIST_PACK)
        _require(len(pack.producer.arguments) == 2 and not self._editor.aliases.storages(pack))
        negated, first = pack.producer.arguments.values()
        shape, (second,) = _shape(x), self._made(negated, "neg")
        _require(shape and type(shape[-1]) is int and not shape[-1] % 2)
        last, half = (-1, len(shape) - 1), shape[-1] // 2
        for part, begin in ((first, 0), (second, half)):
            whole, axis, start, _, _ = self._made(part, "slice.Tensor", step=1)
            _require(whole is x and dim in last and axis in last and (start or 0) == begin)
            _require(_shape(part)[-1] == half)
        _require(all(is_float(y) and tensor_of(y).dtype == tensor_of(x).dtype for y in (cos, sin)))
        return [x, cos, sin]

    def groups(self, key: Value, value: Value, batch: tuple[Any, ...]) -> tuple[Value, Value]:
        key, value = self._unrepeated(key, batch), self._unrepeated(value, batch)
        _require(_shape(key)[:-2] == _shape(value)[:-2])
        return key, value

    def _is(self, value: Any, overloads: str) -> bool:
        is_known = tensor_of(value) and value.producer.target in atens(overloads)
        return bool(is_known and self._editor.is_steady(value.producer, self._reader))

    def _made(self, value: Any, overloads: str, **literals: Any) -> list[Any]:
        """The arguments of the node that has made `value`."""
        _require(self._is(value, overloads))
        given = arguments_of(value.producer)
        _require(all(np.array_equal(given[name], item) for name, item in literals.items()))
        return list(given.values())

    def _expanded(self, value: Value) -> tuple[Any, tuple[Any, ...]]:
        """For a view of an expanded array: that array, and the shape that it was expanded to."""
        whole = self._made(value, _VIEWS)[0]
        whole = self._made(whole, "clone")[0] if self._is(whole, "clone") else whole
        return self._made(whole, "expand")[0], _shape(whole)

    def _factors(self, product: Value, batch: tuple[Any, ...]) -> list[Any]:
        """Those of a `matmul`, before it flattened their batch."""
        factors = []
        for flat in self._made(product, "bmm"):
            x, full = self._expanded(flat)
            _require(full == (*batch, *_shape(flat)[1:]) and _shape(x)[-2:] == full[-2:])
            factors.append(x)
        return factors

    def _safe_softmax(self, weights: Value) -> Any:
        """The scores, if a row that is masked throughout gives zeros."""
        is_masked, zeros, plain = self._made(weights, "where.self")
        self._made(zeros, "full_like", fill_value=0)
        scores = self._made(plain, "_softmax", dim=-1)[0]
        is_seen = self._made(self._made(is_masked, "logical_not")[0], "any.dim", dim=-1)[0]
        compared, _ = self._made(
            self._made(is_seen, "logical_not")[0], "eq.Scalar", other=-math.inf
        )
        _require(compared is scores and _shape(is_masked) == (*_shape(scores)[:-1], 1))
        _require(len(weights.use_set) == 1)  # Otherwise they are computed anyway.
        return scores

    def _causal_mask(self, mask: Any, sizes: tuple[Any, ...]) -> None:
        is_seen, *biases = self._made(mask, "where.self")
        constant = self._editor.constant
        _require(all(map(np.array_equal, map(constant, biases), (0, -math.inf))))
        is_earlier, ones = self._made(is_seen, "logical_and")
        if not np.all(constant(ones)):
            self._made(ones, "full", fill_value=True)
        distance, _ = self._made(is_earlier, "le.Scalar", other=0)
        columns, rows, _ = self._made(distance, "sub.Tensor", alpha=1)
        _require((_shape(rows), _shape(columns)) == ((sizes[0], 1), (1, sizes[1])))
        for numbers in (rows, columns):
            _require(tensor_of(numbers).dtype == np.int64)
            if (known := constant(numbers)) is None:
                self._made(
                    self._made(numbers, "unsqueeze")[0], "arange.start_step", start=0, step=1
                )
            else:
                _require(np.array_equal(known.ravel(), np.arange(known.size)))

    def _unrepeated(self, value: Value, batch: tuple[Any, ...]) -> Any:
        """Keys or values before each head was repeated for its group of queries."""
        single, full = self._expanded(value)
        x = self._made(single, "unsqueeze")[0]
        own = _shape(x)
        _require(len(own) > 2 and _shape(single) == (*own[:-2], 1, *own[-2:]))
        _require(full[:-3] + full[-2:] == own and own[:-3] == batch[:-1])
        _require(_shape(value) == (*batch, *own[-2:]))
        return x

    def _in_halves(self, last: Node, *operands: Value) -> tuple[Any, ...]:
        """The operator itself computes halves in float32, and rounds once."""
        users = last.output.users
        _require(len(users) == 1 == len(users[0].outputs) and users[0].block is last.block)
        _require(tensor_of(last.output).dtype == FLOAT32)
        _require(users[0].target == aten("_to_copy") and self._editor.is_pure(users[0]))
        _require(arguments_of(users[0])["memory_format"] is None)
        halves = [self._made(x, "_to_copy")[0] for x in operands]
        _require(all(map(tensor_of, halves)))
        dtypes = {tensor_of(x).dtype for x in (*halves, users[0].output)}
        _require(len(dtypes) == 1 and is_half(*dtypes))
        _require(all(self._editor.is_steady(x.producer, users[0]) for x in operands))
        return users[0], *halves
