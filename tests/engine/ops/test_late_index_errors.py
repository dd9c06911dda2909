"""Each operator that takes an array of indices queues its check, and fails once that has run."""

import numpy as np
import pytest

import anabranch as ab
from tests.rigs import TIMEOUT, until_quiet

ROW, TABLE = np.arange(4.0), np.arange(16.0).reshape(4, 4)
PAIR, ROWS = np.ones(2), np.ones((2, 4))


def aten(overload, *args, shape=(2,)):
    """`...` among the arguments stands for the indices, and `[...]` for a list of them."""

    def build():
        graph = ab.Graph()
        index = graph.call("torch.ops.aten.reshape.default", graph.input("index"), list(shape))

        def fill(arg):
            if isinstance(arg, list):
                return list(map(fill, arg))
            if isinstance(arg, np.ndarray):
                return graph.call("torch.ops.aten.clone.default", arg)
            return index if arg is ... else arg

        graph.output(graph.call(f"torch.ops.aten.{overload}", *map(fill, args)))
        return graph

    return build


def traced(use):
    def function(index):
        x = ROW + index.sum() * 0
        result = use(x, index)
        return x if result is None else result

    return lambda: ab.trace(function, np.array([0, 1]))


def assign(x, index):
    x[index] = -1


ATEN = {
    "cross_entropy_loss.default": (ROWS, ...),
    "embedding.default": (TABLE, ...),
    "embedding_bag.default": (TABLE, ..., np.array([0])),
    "embedding_renorm_.default": (TABLE, ..., 1.0, 2.0),
    "gather.default": (ROW, 0, ...),
    "index.Tensor": (TABLE, [None, ...]),
    "index_add.default": (ROW, 0, ..., PAIR),
    "index_copy.default": (ROW, 0, ..., PAIR),
    "index_fill.int_Scalar": (ROW, 0, ..., 1),
    "index_put.default": (ROW, [...], PAIR),
    "index_put_.default": (ROW, [...], PAIR, True),
    "index_reduce.default": (ROW, 0, ..., PAIR, "amax"),
    "index_select.default": (TABLE, 1, ...),
    "nll_loss.default": (ROWS, ..., ROW + 1),
    "one_hot.default": (..., 4),
    "scatter.reduce": (ROW, 0, ..., PAIR, "multiply"),
    "scatter.src": (ROW, 0, ..., PAIR),
    "scatter.value": (ROW, 0, ..., 1),
    "scatter_add.default": (ROW, 0, ..., PAIR),
    "scatter_reduce.two": (ROW, 0, ..., PAIR, "mean"),
    "take.default": (ROW, ...),
    "take_along_dim.default": (ROW, ..., 0),
}
IMAGE = np.ones((1, 1, 2))
GRAPHS = {overload: aten(overload, *args) for overload, args in ATEN.items()} | {
    "max_unpool2d": aten("max_unpool2d.default", IMAGE, ..., [1, 4], shape=IMAGE.shape),
    "getitem": traced(lambda x, i: x[i]),
    "setitem": traced(assign),
    "numpy.take": traced(np.take),
    "ndarray.take": traced(lambda x, i: x.take(i)),
    "numpy.take_along_axis": traced(lambda x, i: np.take_along_axis(x, i, 0)),
    "numpy.put": traced(lambda x, i: np.put(x, i, -1)),
    "numpy.put_along_axis": traced(lambda x, i: np.put_along_axis(x, i, -1, 0)),
    "numpy.add.at": traced(lambda x, i: np.add.at(x, i, 1)),
}


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
def test_an_index_out_of_range_is_reported_once_the_device_has_got_there(engine, build):
    graph, good = build(), np.array([3, 1])
    program = engine.compile(graph, device="sim:0")
    np.testing.assert_allclose(*map(first, (ab.to_host(program(good)), ab.interpret(graph, good))))
    for bad in (4, 1 << 40, -5):
        with ab.testing.hold("sim:0"):
            run = program.submit(np.array([bad, 1]))
            until_quiet(engine)
            assert not run.done() or run.exception() is None
        with pytest.raises(IndexError, match="out of range for an axis of size 4"):
            run.result(TIMEOUT)


def first(result):
    return result[0] if isinstance(result, tuple | list) else result
