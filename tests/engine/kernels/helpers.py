"""Building typed graphs by hand, and running programs in each of their optimised forms."""

import contextlib
import itertools

import numpy as np

import anabranch as ab
from anabranch.engine.compiler.compiling import compile_graph
from anabranch.engine.ir.matching import aten, tensor_of
from anabranch.engine.ir.nodes import with_ends
from anabranch.engine.ir.types import TensorType, type_of
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
from anabranch.engine.kernels.numba.part_queue import PartQueue
from anabranch.engine.kernels.operators import name_of
from anabranch.engine.runtime.inline import run_inline
from anabranch.engine.threads import parallel


class Builder:
    """`builder.relu(x)` adds an ATen node. It is run at once, which gives its result's type."""

    def __init__(self):
        self.graph, self.inputs, self._known = ab.Graph(), [], {}

    def input(self, array):
        value = self.graph.input(f"x{len(self.inputs)}", type_of(array))
        self.inputs.append(array)
        self._known[value] = array
        return value

    def _actual(self, item):
        if isinstance(item, list):
            return list(map(self._actual, item))
        return self._known[item] if isinstance(item, ab.ir.Value) else item

    def __getattr__(self, name):
        def call(*args, **kwargs):
            value = self.graph.call(aten(".".join(name.rsplit("__", 1))), *args, **kwargs)
            op = value.producer.op
            given = op.name_arguments(self._actual(list(args)), kwargs)
            result = self._known[value] = op.kernel_for(np)(*op.arrange(given)[0])
            value.type = type_of(result)
            return value

        return call

    def finish(self, *outputs):
        self.graph.output(*outputs)
        return self.graph


def steps(program):
    """What the program's nodes do, constants and packs aside."""
    nodes = getattr(program, "compiled", program).graph.block.walk()
    names = [name_of(node) for node in nodes if not node.op.structural]
    return [name.removeprefix("torch.ops.aten.").removesuffix(".default") for name in names]


def warm_up(program, *inputs):
    """Wait until its kernels are compiled and its weights laid out."""
    for _ in range(2):
        for _ in range(3):
            program(*inputs)
        kernel_cache.finish()


@contextlib.contextmanager
def compiled_calls():
    """A list that gains a source for each call of a compiled kernel."""
    calls, ready = [], [handle for handle in kernel_cache._handles.values() if handle.function]
    originals = [handle.function for handle in ready]
    for handle, function in zip(ready, originals, strict=True):
        handle.function = lambda t, o=handle, f=function: calls.append(o.source) or f(t)
    try:
        yield calls
    finally:
        for handle, function in zip(ready, originals, strict=True):
            handle.function = function


@contextlib.contextmanager
def launches():
    """A list that gains each launch of a call list."""
    seen, post = [], PartQueue.post
    PartQueue.post = lambda self, launch, *rest: seen.append(launch) or post(self, launch, *rest)
    try:
        yield seen
    finally:
        PartQueue.post = post


def as_region(function, *inputs, device="cpu", jit=True):
    """Compiled for any sizes, and without the checks of a program's inputs, which may overlap."""
    with np.errstate(all="ignore"):
        graph = ab.trace(function, *(x.copy() if type(x) is np.ndarray else x for x in inputs))
    for node in with_ends(graph.block):
        for value in node.outputs:
            if type_ := tensor_of(value):
                value.type = TensorType(type_.dtype, (None,) * len(type_.shape), type_.example)
    return compile_graph(graph, device, None, None, True, None, jit, False)


def run_region(compiled, engine, *inputs):
    with parallel.helped_by(engine.work_scheduler.workers):
        return run_inline(compiled.plan, list(inputs), None)


def assert_same(actual, expected, tolerance=1e-5):
    """Equal dtypes, shapes, NaN and infinities, and the rest within a share of the largest."""
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
        return
    actual = ab.to_host(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0) if expected.size else 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * float(largest))


def check_every_form(engine, graph, *inputs, tolerance=1e-5):
    """With NumPy and with compiled kernels, new and warm. Returns the last program."""
    expected = ab.interpret(graph, *inputs)
    for jit in (False, True):
        program = engine.compile(graph, jit=jit)
        assert_same(program.submit(*inputs).result(), expected, tolerance)
        warm_up(lambda *args, program=program: program.submit(*args).result(), *inputs)
        assert_same(program.submit(*inputs).result(), expected, tolerance)
    return program


_seeds = itertools.count()


def normal(*shape, dtype=np.float32):
    """Seeded by the shape, and different on each call within a test."""
    return np.random.default_rng([*shape, next(_seeds)]).standard_normal(shape).astype(dtype)


def reseed():
    global _seeds
    _seeds = itertools.count()


def far_batch_norm():
    """A graph, its input and the exact result. Two running means are far from zero."""
    b, mean, variance = Builder(), np.float32([1e5, 0.5, -3e4]), np.float32([2, 3, 0.5])
    x = normal(4, 3, 300) + mean[:, None]
    result = b.batch_norm(b.input(x), None, variance, mean, variance, False, 0.1, 0.0, False)
    exact = (x.astype(float) - mean[:, None]) / np.sqrt(variance[:, None]) + variance[:, None]
    return b.finish(result), x, exact
