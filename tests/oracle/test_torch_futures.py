"""Code written for `torch.futures` does the same after a change of import."""

import pytest
import torch.futures

import anabranch as ab


def scenario(futures):
    log = []
    first, second = futures.Future(), futures.Future[int](devices=[])
    first.add_done_callback(lambda fut: log.append(("callback", fut.value())))
    chained = first.then(callback=lambda fut: fut.wait() + 1).then(lambda fut: fut.value() * 3)
    both = futures.collect_all(futures=[chained, second])
    log.append((first.done(), both.done()))
    first.set_result(result=42)
    second.set_result(7)
    log.append([fut.wait() for fut in both.wait()])
    log.append((futures.wait_all([first, second]), futures.wait_all([])))

    broken = futures.Future()
    broken.set_exception(result=ValueError("intentional"))
    misuses = [broken.wait, lambda: first.set_result(1), lambda: futures.wait_all([None])]
    for misuse, error in zip(misuses, [ValueError, RuntimeError, RuntimeError], strict=True):
        with pytest.raises(error):
            misuse()
    return log


def test_the_same_code_runs_on_both():
    assert scenario(ab) == scenario(torch.futures)


def test_a_torch_future_can_be_adapted():
    good, bad = torch.futures.Future(), torch.futures.Future()
    adapted = [ab.as_future(good.then(lambda fut: fut.value() + 1)), ab.as_future(bad)]
    good.set_result(1)
    bad.set_exception(KeyError("kept"))
    assert adapted[0].value() == 2
    assert isinstance(adapted[1].exception(), KeyError)
    assert ab.as_future(good).value() == 1
