"""What recording costs while a profile is open, beside the same work with none."""

import numpy as np

import anabranch as ab
from benchmarks.harness import alternate, duration


def compare(engine, name, count, work, calls):
    def profiled():
        with engine.profile():
            work()

    on, off = alternate(profiled, work, calls=calls)
    extra = duration((on - off) / count)
    print(f"{name + ', profiled / not':<58} {on / off:>8.2f}x  {extra} more for each", flush=True)


def sines(x):
    for _ in range(1000):
        x = np.sin(x)
    return x


if __name__ == "__main__":
    with ab.Engine(threads=2) as engine:
        x = np.linspace(0, 1, 16)
        chain = engine.compile(ab.trace(sines, x), optimize=False)
        compare(engine, "1,000 tiny dependent nodes", 1000, lambda: chain(x), 20)

        graph = ab.Graph()
        graph.output(*(graph.call(abs, index) for index in range(1000)))
        compare(engine, "1,000 strands of one empty task", 1000, engine.compile(graph), 3)

        def submit_all():
            ab.wait_all([engine.submit(abs, index) for index in range(1000)])

        compare(engine, "1,000 empty submitted functions", 1000, submit_all, 3)
