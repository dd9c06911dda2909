from pathlib import Path

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.programs.interface import Interface


def test_a_program_and_its_graph_are_described_alike(engine):
    def bump(x, y):
        y += 1
        return ab.task(np.copy, ordered=True)(x), y

    graph = ab.trace(bump, np.ones(3), np.ones(2, np.int32))
    for interface in [engine.compile(graph).interface(), Interface.of_graph(graph)]:
        types = {name: str(type_) for name, type_ in interface.inputs.items()}
        assert types == {"x": "float64[3]", "y": "int32[2]"}
        assert str(interface.output.items[1]) == "int32[2]"
        assert interface.state == ("has the ordered task 'copy'",)
        assert interface.written_inputs == ("y",)
        assert interface.signature.bind([1], {"y": 2}) == [1, 2]


def test_what_is_no_program_is_named():
    with pytest.raises(TypeError, match=r"engine\.compile.*<Graph"):
        ab.Batcher(ab.Graph(), 8, 0)


def test_a_batcher_takes_a_wrapper_that_forwards_to_a_program(engine):
    program, sizes = (
        engine.compile(ab.load(Path(__file__).parents[3] / "examples/data/digits.pt2")),
        [],
    )

    class Counting:
        def __getattr__(self, name):
            return getattr(program, name)

        def submit(self, *args, **kwargs):
            sizes.append(len([*args, *kwargs.values()][0]))
            return program.submit(*args, **kwargs)

    x = np.ones((2, 169), np.float32)
    answer = ab.Batcher(Counting(), 8, 0).submit(x).result(10)
    np.testing.assert_allclose(answer, program(x), rtol=1e-5)
    assert sizes[0] == 2
