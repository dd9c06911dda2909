"""How pure-Python tasks scale with the number of workers, beside a `ThreadPoolExecutor`.

They scale only on a free-threaded Python. With a GIL this shows what the workers cost.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anabranch as ab
from anabranch.engine.threads.blas import usable_cores
from benchmarks.harness import alternate, report_speedup

HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


def collatz_steps(count):
    steps = 0
    for number in range(1, count):
        while number != 1:
            number = 3 * number + 1 if number % 2 else number // 2
            steps += 1
    return steps


def scaling(threads, tasks, size):
    graph = ab.Graph()
    graph.output(*(graph.call(collatz_steps, size) for _ in range(tasks)))

    def serial():
        return [collatz_steps(size) for _ in range(tasks)]

    def submitted(executor):
        futures = [executor.submit(collatz_steps, size) for _ in range(tasks)]
        return [future.result() for future in futures]

    with ab.Engine(threads) as engine, ThreadPoolExecutor(threads) as pool:
        program = engine.compile(graph)
        assert list(program()) == submitted(engine) == submitted(pool) == serial()
        rivals = serial, program, partial(submitted, engine), partial(submitted, pool)
        alone, as_graph, as_submits, peer = alternate(*rivals, rounds=7)
    work = f"{tasks:,} tasks on {threads} workers"
    target = 0.8 if HAS_GIL else round(0.75 * threads, 1)
    report_speedup(f"{work}, as a graph, beside a loop", as_graph, alone, target)
    report_speedup(f"{work}, submitted, beside a loop", as_submits, alone, target)
    report_speedup(f"{work}, submitted, beside the pool", as_submits, peer, 0.95)


if __name__ == "__main__":
    print(f"The GIL is {'on' if HAS_GIL else 'off'}.")
    cores = usable_cores()
    for threads in sorted({min(count, cores) for count in (2, 4, 8, 16)}):
        scaling(threads, tasks=64, size=1000)  # Milliseconds each.
        scaling(threads, tasks=4000, size=50)  # Tens of microseconds each.
