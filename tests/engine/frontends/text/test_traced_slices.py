import numpy as np

import anabranch as ab


def test_a_traced_slice_bound_survives_the_round_trip():
    graph = ab.parse(str(ab.trace(lambda x, n: x[:n], np.ones(3), 2)))
    assert ab.interpret(graph, np.arange(3.0), 1).tolist() == [0]
