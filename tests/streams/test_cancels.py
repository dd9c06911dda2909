"""Code goes on after a cancel. Once it has ended, the error's reader follows all its kernels."""

import threading

import numpy as np
import pytest

import anabranch as ab
from tests.engine.runtime.kinds import Door
from tests.rigs import TIMEOUT


@pytest.mark.parametrize("reads_a_child", [False, True])
@pytest.mark.parametrize("way", ["coroutine", "task", "callback", "run"])
def test_a_cancel_covers_the_kernels_that_come_after_it(way, reads_a_child):
    x, door, began = ab.to_device(np.ones(2), "sim:0"), Door(), threading.Event()

    def add(x):
        began.set()
        door()
        x += 1

    async def add_in_clean_up(x):
        try:
            began.set()
            await ab.Future()
        finally:
            x += 1

    with ab.Engine(2) as engine:
        if way == "run":
            graph = ab.Graph()
            graph.output(graph.call(ab.task(add, mutates=[0]), graph.input("x")))
            future = engine.compile(graph, device="sim:0").submit(x)
        elif way == "callback":
            future = engine.submit(lambda x: x, x).then(lambda f: add(f.value()), executor=engine)
        else:
            future = engine.submit(add if way == "task" else add_in_clean_up, x)
        child = future.then(ab.Future.value)
        assert began.wait(TIMEOUT)
        assert future.cancel()
        door.open()
    assert isinstance((child if reads_a_child else future).exception(), ab.FutureCancelled)
    assert ab.to_host(x).tolist() == [2, 2]
