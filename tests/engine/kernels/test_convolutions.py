import numpy as np
import pytest

import anabranch as ab
from tests.engine.kernels.helpers import Builder, assert_same, check_every_form, normal, steps


def batch_norm(b, x, channels, variance=None):
    variance = np.abs(normal(channels)) + 0.1 if variance is None else variance
    return b.batch_norm(x, *normal(3, channels), variance, False, 0.1, 1e-5, False)


def test_a_residual_network_changes_its_layout_once_each_way(engine, rig):
    b = Builder()
    x = b.conv2d(b.input(normal(2, 3, 70, 62)), normal(32, 3, 7, 7), None, [2, 2], [3, 3])
    x = b.max_pool2d(b.relu_(batch_norm(b, x, 32)), [3, 3], [2, 2], [1, 1])
    y = b.relu(batch_norm(b, b.conv2d(x, normal(64, 32, 3, 3), normal(64), [1], [1]), 64))
    y = batch_norm(b, b.conv2d(y, normal(32, 64, 1, 1)), 32)
    graph = b.finish(b.relu_(b.add___Tensor(y, x)))
    program = check_every_form(engine, graph, *b.inputs)
    assert steps(program)[-3:] == ["product+add+relu+product+add+add+relu", "permute", "contiguous"]
    assert steps(program).count("permute") == 2
    assert program(*b.inputs).flags.c_contiguous
    on_device = engine.compile(graph, device=rig.device)
    assert not any("batch_norm" in step for step in steps(on_device))
    assert_same(on_device(*b.inputs), ab.interpret(graph, *b.inputs))


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutional_networks(engine, seed):
    rng, b = np.random.default_rng(seed), Builder()
    rank = int(rng.choice([1, 2, 2, 3]))
    size, channels = {1: 3000, 2: 60, 3: 22}[rank], 8
    x = b.input(normal(int(rng.integers(1, 4)), channels, *rng.integers(size, size + 5, rank)))

    def per_axis(low, high):
        return rng.integers(low, high + 1, rank).tolist()

    for step in rng.permutation([0, *rng.integers(0, 8, 3)]):
        sizes = b._known[x].shape[2:]
        if step <= 2 and min(sizes) > 6:
            groups = [1, channels, 2][step]
            weight = normal(channels, channels // groups, *per_axis(1, 3)) / 3
            bias = normal(channels) if rng.random() < 0.5 else None
            settings = per_axis(1, 2), per_axis(0, 2), per_axis(1, 2)
            x = b.convolution(x, weight, bias, *settings, False, [0] * rank, groups)
        elif step == 3 and min(sizes) > 3:
            pool = getattr(b, f"max_pool{rank}d")
            x = pool(x, per_axis(2, 3), per_axis(1, 2), per_axis(0, 1), [1], bool(rng.integers(2)))
        elif step == 4:
            x = batch_norm(b, x, channels)
        elif step == 5:
            x, channels = b.cat([x, b.sigmoid(x)], 1), 2 * channels
        elif step == 6:
            x = b.add__Tensor(b.mul__Tensor(x, normal(*sizes)), b.mean__dim(x, [1], True))
        elif step == 7:
            x = b.mul__Tensor(x, b.input(normal(sizes[-1])))
    graph = b.finish(x, b.permute(x, [0, *range(2, rank + 2), 1]))
    program = engine.compile(graph, jit=False)
    assert_same(program.submit(*b.inputs).result(), ab.interpret(graph, *b.inputs))


def test_a_batch_norm_that_cannot_fold_keeps_its_meaning(engine):
    b = Builder()
    weight = normal(16, 4, 3, 3) * (normal(16, 4, 3, 3) > 0)
    x = b.conv2d(b.input(normal(1, 4, 60, 60)), weight)
    infinite = batch_norm(b, b.conv2d(x, normal(16, 16, 1, 1)), 16, np.full(16, -1e-5, "f4"))
    training = b.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False)
    graph = b.finish(x, batch_norm(b, x, 16), infinite, training)
    assert_same(engine.compile(graph, jit=False)(*b.inputs), ab.interpret(graph, *b.inputs))


def test_a_graph_that_reads_strides_keeps_its_layouts(engine):
    b = Builder()
    y = b.conv1d(b.input(normal(1, 8, 3000)), normal(16, 8, 3))
    graph = b.finish(b.as_strided(b.relu(b.transpose__int(y, 1, 2)), [100], [3]))
    program = engine.compile(graph, jit=False)
    assert "conv1d" in steps(program)
    assert_same(program(*b.inputs), ab.interpret(graph, *b.inputs))
