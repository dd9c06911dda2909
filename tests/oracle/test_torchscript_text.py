"""TorchScript's printed graphs, parsed and run here, against the scripted functions."""

import copy
import math
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn import functional

import anabranch as ab
from anabranch.engine.ir.operators import REGISTRY
from tests.engine.frontends.text.comparing import round_trip
from tools import snapshot_overloads

X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)
Y = np.cos(X)
CASES = []


def case(*input_sets, calls=()):
    def note(function):
        CASES.append(pytest.param(function, input_sets, calls, id=function.__name__))
        return function

    return note


def script(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return torch.jit.script(function)


def parsed(function, calls=()):
    functions = {callee.__name__: parsed(callee, calls[:i]) for i, callee in enumerate(calls)}
    return ab.parse(str(script(function).inlined_graph), functions=functions)


def to_torch(item):
    if isinstance(item, list):
        return [to_torch(part) for part in item]
    return torch.from_numpy(item) if isinstance(item, np.ndarray) else item


def assert_same(found, expected):
    if isinstance(expected, Tensor):
        np.testing.assert_allclose(found, expected.numpy(), rtol=2e-5, atol=1e-6, strict=True)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert isinstance(found, list) == isinstance(expected, list)
        assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert type(found) is type(expected), (found, expected)
        assert found == expected or found == pytest.approx(expected, rel=1e-12, nan_ok=True)


class Pair(NamedTuple):
    tensor: Tensor
    count: int


@case((X,))
def identity(x):
    return x


@case((X, Y))
def arithmetic(x, y):
    scaled = (x + y) * 2 - y / 3 + 1 - x * y
    return scaled, 1 - x, 2 / (y + 2), x**2, 2**x, -x, x @ y.t(), x // 2, x % 2, x > y, x == 1


@case((X, Y))
def overloads(x, y):
    values, indices = torch.max(x, 1)
    return (
        (values, indices, torch.max(x), torch.max(x, y), x.sum(), x.sum(1, keepdim=True)),
        (x.mean(), x.mean([0]), x.clamp(0, 1), x.clamp(min=y), x.var(1), x.std(), x.argmax(1)),
        (torch.where(x > 0, x, y), torch.where(x > 0, x, 0.0), x.masked_fill(x < 0, 5.0)),
        (torch.div(x, 2, rounding_mode="floor"), torch.add(x, y, alpha=3), x.any(), x.all(1)),
        (x.split(2, 1), x.split([1, 3], 1), x.unsqueeze(0).squeeze(0), x.round(decimals=1)),
    )


@case((X, Y))
def shapes_and_indexing(x, y):
    rows, columns = x.shape
    first, second = x.chunk(2, 1)
    (whole,) = x.chunk(1)
    sizes = (x.size(), x.size(-1), x.dim(), x.numel(), len(x), x.is_floating_point())
    joined = torch.cat([second, first, y], 1), torch.stack([x, whole])
    return x.view(columns, rows), x.T, x[1], x[:, 1:3], x[x > 0], x[None, -1, ::2], sizes, joined


@case((X,), (X.astype(np.float64),))
def dtypes_and_creation(x):
    made = torch.zeros([2, 3], dtype=x.dtype, device=x.device), torch.arange(5), torch.ones_like(x)
    literal = torch.tensor([1.0, 2.0]), torch.tensor(3), torch.tensor(0.5), torch.as_tensor([True])
    converted = x.long(), x.to(torch.float64), x.to("cpu"), x.to(made[1]), x.cpu().half()
    numbers = float(x.sum()), int(x[2, 3]), bool(x[0, 0]), x[1, 1].item()
    row: list[float] = x[0].tolist()
    return made, literal, converted, numbers, row, x.dtype == torch.float32


@case((X, Y))
def library_functions(x, y):
    hidden = functional.linear(functional.relu(x), y, y[:, 0])
    normal = functional.layer_norm(functional.gelu(hidden), [3])
    return functional.softmax(functional.dropout(normal, 0.5, False), -1)


@case((X, Y))
def writes(x, y):
    row = x[0]
    x += 1
    before = row * 1
    x[0] = 5.0
    x[:, 1:2] = y[:, 0:1]
    y.mul_(x)
    return before, row + 0, y.sum()


@case((X, None, 0), (X, Y, 1), (-X, Y, 2))
def branches(x, y: Tensor | None, mode: int):
    if y is not None:
        x = x + y
    if mode == 0:
        return x, "none"
    if x.sum() > 0 and mode < 2:
        x = x * 2
    elif not mode:
        x = x - 1
    return x, "some"


@case((X, 0), (X, 7), (X, -1))
def loops(x, n: int):
    total = 0
    for i in range(n):
        if i % 2 == 0:
            continue
        if i > 4:
            break
        x = x + i
    for j in range(10, 1, -3):
        for k, row in enumerate(x):
            total += j * k + int(row[0])
    while x.abs().max() < 100:
        x = x * 2
    return x, total


@case((7, -2, 2.5), (-7, 2, 0.0), (0, 3, -1.5))
def numbers(a: int, b: int, c: float):
    whole = a + b, a // b, a % b, -a, abs(a), a & b, a | b, a ^ b, a << 2, min(a, b), max([a, b, 1])
    real = a / b, a / c, b**2, c**2, max(a, c), math.sqrt(c), math.log(c), float(a), round(c)
    exact = math.floor(c), math.ceil(c), int(c), a < c, bool(a), math.isnan(c), 1e-7, -math.inf
    return whole, real, exact, (1 + 2j) * c, -1.5 - 0.25j


@case((X, [3, 1, 2]))
def lists(x, sizes: list[int]):
    rows: list[Tensor] = []
    for size in sizes:
        rows.append(x * size)
    other = rows
    other.append(x)
    rows[0] = rows.pop() + 1
    rows += [x]
    rows.insert(1, -x)
    sizes.append(len(rows))
    sizes.extend([9, 8])
    del sizes[0]
    before = sizes[:]
    sizes.sort()
    sizes.reverse()
    facts = 9 in sizes, sizes.index(8), sum(sizes), sizes == before, sorted(before), [0] * 3
    return torch.stack(rows), before, sizes[1:-1] + [i * i for i in sizes], facts


@case((X, {"a": 1}, "b"), (X, {"a": 1}, "a"))
def dicts(x, counts: dict[str, int], key: str):
    table = {"a": x, key: x + 1, "z": x + 2}
    counts[key] = counts.get(key, 10) + len(table)
    counts.update({"q": 5})
    total = counts.pop("q") + counts.pop("absent", 1) + counts.setdefault("new", 3)
    for name, count in counts.items():
        total += count * len(name)
    return table, counts, "b" in table, list(table.keys()), list(counts.values()), total


@case((X, (2, 0.5)))
def tuples(x, options: tuple[int, float]):
    count, rate = options
    pair = Pair(x * rate, count)
    return pair, pair.tensor + pair[1], (count,), options[-1], (1, 2, 3)[count]


@case(("a,B c", 3))
def strings(text: str, n: int):
    fixed = 'naïve "✓" # \\ \t\n%x.1'
    parts = text.split(","), text.upper(), text[1:] + str(n), text[0], text.endswith(" c")
    return fixed, f"{text} and {n}", "-".join([text, text.strip()]), parts, text == "a"


@case(("Ab c", 6))
def other_built_ins(text: str, n: int):
    letters = [chr(ord(letter) + 1) for letter in text]
    words = text.find("c"), text.title(), text.replace("A", "x"), "%d of %s" % (n, text)  # noqa: UP031
    return letters, words, divmod(n, 4), math.factorial(n), math.gcd(n, 4), int("3"), float("1.5")


@case((X, 2), (X, "a"), (X, [1]), (X, None))
def unions(x, option: int | str | list[int] | None):
    total: Tensor | None = None
    for _ in range(2):
        total = x if total is None else total + x
    assert total is not None
    if isinstance(option, int):
        return total * option
    if isinstance(option, list):
        return total + option[0]
    return total


@case((X,))
def numbers_from_tensors(x):
    with torch.no_grad():
        total = x.sum().item()
    return total + 1, x * total, total > 0, max(x.size()), x.shape == [3, 4], x.is_cuda, x.dtype


@case((np.stack([X, Y])[None],))
def convolution(x):
    maps = functional.conv2d(x, torch.ones(3, 2, 3, 3), padding=1)
    pooled = functional.adaptive_avg_pool2d(functional.max_pool2d(maps, 2), [1, 1]).flatten(1)
    larger = functional.interpolate(x, scale_factor=2.0, mode="nearest")
    return functional.normalize(pooled), functional.pad(x, [1, 1]), larger


@case((X, Y))
def fork_of_an_operator(x, y):
    futures = [torch.jit.fork(torch.add, x, y * i) for i in range(3)]
    return [torch.jit.wait(future) for future in futures]


def scale(x, factor: int = 2):
    return x * factor


def scale_twice(x):
    first, second = torch.jit.fork(scale, x), torch.jit.fork(scale, x, 5)
    return torch.jit.wait(first) + second.wait(), x.dim()


@case((X,), calls=(scale, scale_twice))
def forks_of_functions(x):
    future = torch.jit.fork(scale_twice, scale(x))
    total, rank = torch.jit.wait(future)
    return total + rank


def bump(x):
    return x.add_(1) * 1


@case((X, True), (X, False), calls=(bump,))
def awaitables(x, is_needed: bool):
    later = torch.jit._awaitable(bump, x)
    result = x * torch.jit._awaitable_wait(torch.jit._awaitable_nowait(2))
    if is_needed:
        result = result + torch.jit._awaitable_wait(later) + torch.jit._awaitable_wait(later)
    return result, x + 0


@pytest.mark.parametrize(("function", "input_sets", "calls"), CASES)
def test_a_parsed_graph_does_what_the_scripted_function_does(engine, function, input_sets, calls):
    graph = round_trip(parsed(function, calls))
    runners = [
        lambda *inputs: ab.interpret(graph, *inputs),
        engine.compile(graph),
        engine.compile(graph, optimize=False),
    ]
    if function not in (writes, awaitables):  # An input that is written must be on the device.
        runners.append(engine.compile(graph, device="sim:0", output_device="cpu"))
    for inputs in input_sets:
        theirs = to_torch(list(copy.deepcopy(inputs)))
        expected = script(function)(*theirs)
        for run in runners:
            ours = list(copy.deepcopy(inputs))
            assert_same(run(*ours), expected)
            for mine, other in zip(ours, theirs, strict=True):
                if isinstance(other, Tensor):
                    assert_same(mine, other)


def checked(x, n: int):
    if n < 0:
        raise ValueError(f"{n} is negative")
    assert n != 1, "not one"
    if n == 2:
        raise Exception("two")
    return [x, x, x, x][n]


@pytest.mark.parametrize(
    ("n", "kind", "message"),
    [
        (-1, ValueError, "-1 is negative"),
        (1, AssertionError, "not one"),
        (2, Exception, "two"),
        (4, IndexError, "out of range"),
    ],
)
def test_what_raises_there_raises_here(engine, n, kind, message):
    with pytest.raises(Exception, match=message):
        script(checked)(to_torch(X), n)
    program = engine.compile(parsed(checked))
    with pytest.raises(kind, match=message):
        program(X, n)
    np.testing.assert_array_equal(program(x=X, n=3), X)


def test_a_forked_function_that_is_not_printed_is_asked_for():
    text = str(script(scale_twice).inlined_graph)
    with pytest.raises(ab.ParseError, match="does not print the body of scale"):
        ab.parse(text)
    graph = ab.parse(text, functions={"scale": scale})
    np.testing.assert_allclose(ab.interpret(graph, X)[0], 7 * X, rtol=1e-6)


def test_a_traced_function_with_scalar_constants():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        traced = torch.jit.trace(lambda x: (x * 2 + 0.5).sum(1) / x.size(1), to_torch(X))
    assert_same(ab.interpret(ab.parse(str(traced.inlined_graph)), Y), traced(to_torch(Y)))


def argument_types(target):
    name, overload = target.split(".")[3:]
    schema = getattr(getattr(torch.ops.aten, name), overload)._schema
    types = [snapshot_overloads.spelled(str(argument.type)) for argument in schema.arguments]
    return [type_.replace("number", "Scalar").replace("Generator?", "NoneType") for type_ in types]


def test_each_registered_overload_is_chosen_for_its_own_types():
    wrong, count = {}, 0
    for target in [name for name in REGISTRY if name.startswith("torch.ops.aten.")]:
        types = argument_types(target)
        names = [f"%a.{index}" for index in range(len(types))]
        parameters = ", ".join(map(" : ".join, zip(names, types, strict=True)))
        call = f"aten::{target.split('.')[3]}({', '.join(names)})"
        nodes = ab.parse(f"graph({parameters}): %y : Tensor = {call} return (%y)").nodes
        chosen = nodes[-1].target if nodes else ""
        if chosen.startswith("torch.ops."):  # The others are built-ins, such as aten::size.
            count += 1
            if chosen not in REGISTRY or argument_types(chosen) != types:
                wrong[target] = chosen
    assert wrong == {}
    assert count > 500


def test_the_table_of_overloads_is_up_to_date():
    assert snapshot_overloads.TABLE.read_text() == snapshot_overloads.snapshot()
