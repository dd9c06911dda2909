"""How the time of printing, parsing and verifying grows from 10,000 nodes to 100,000."""

import gc
from functools import partial

import anabranch as ab
from benchmarks.compiling import layered_graph
from benchmarks.harness import alternate, report_cost


def torchscript_text(nodes):
    steps = (f"  %x.{i + 1} : Tensor = aten::mul(%x.{i}, %x.0) # f.py:2:8\n" for i in range(nodes))
    return f"graph(%x.0 : Tensor):\n{''.join(steps)}  return (%x.{nodes})\n"


def work_at(nodes):
    graph = layered_graph(nodes)
    return {
        "printing": partial(str, graph),
        "parsing": partial(ab.parse, str(graph), functions=graph.functions),
        "parsing TorchScript,": partial(ab.parse, torchscript_text(nodes)),
        "verifying": graph.verify,
    }


def measure():
    large, small = work_at(100_000), work_at(10_000)
    for name in large:
        times = alternate(large[name], small[name], rounds=3, before=gc.collect)
        report_cost(f"{name} 100,000 nodes / 10,000, time", *times, 13)


if __name__ == "__main__":
    measure()
