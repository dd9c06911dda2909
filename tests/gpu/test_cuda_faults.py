"""A fault lasts as long as its process, so each case has one of its own."""

import pytest

from tests.gpu.processes import run_script

MET_BY_A_NODE = """
import gc, logging, sys, cuda_standin, numpy as np, pytest, anabranch as ab

logging.basicConfig(stream=sys.stdout)

def kernel(xp, x):
    cuda_standin.fault()
    xp.cuda.get_current_stream().synchronize()

ab.register_op("test.faulty", kernel)
graph = ab.Graph()
graph.output(graph.call("test.faulty", graph.input("x")))
with ab.Engine() as engine, pytest.raises(ab.DeviceError, match="cuda:0 has failed"):
    engine.compile(graph, device="cuda:0")(np.ones(2))
gc.collect()
"""


def test_a_fault_that_a_node_meets_first_is_a_device_error():
    pytest.importorskip("cuda_standin")
    assert not run_script(MET_BY_A_NODE)
