"""Each way in, by each layout of devices, by each outcome, by each way of reading.

The oracle is the same code, run serially on the CPU. The kinds of input and of capture take turns.
A simulated kernel is slow, so the layouts with a device take turns too: each way in, outcome and
way of reading meets the CPU stream and at least one of them. ANABRANCH_STRESS=long tries them all.
"""

import itertools

import pytest

from tests.rigs import TIMEOUT
from tests.streams import work
from tests.streams.scenes import LAYOUTS, Bench, Case, Layout, Scene
from tests.streams.ways_in import INPUTS, WAYS_IN
from tests.streams.ways_of_reading import WAYS_OF_LOOPING, WAYS_OF_READING
from tests.stress.harness import amount


def fits(way, layout):
    return way.is_placed or layout.source == layout.home


PAIRS = [
    pytest.param(way, layout, id=f"{way_name}, {layout_name}")
    for way_name, way in WAYS_IN.items()
    for layout_name, layout in LAYOUTS.items()
    if fits(way, layout)
]


def inputs_for(way, outcome):
    needs_its_own_future = outcome == "cancel" and way.is_inline and way.is_callback
    if outcome == "late error in the input" or needs_its_own_future:
        return INPUTS[2:]
    return INPUTS[1:] if way.is_callback else INPUTS


def has_its_turn(way, layout, turn):
    rivals = [other for other in LAYOUTS.values() if fits(way, other) and other.home != "cpu"]
    return layout not in rivals or amount(rivals[turn % len(rivals)], layout) == layout


def cases(way, layout):
    for turn, outcome in enumerate(way.outcomes, list(WAYS_IN.values()).index(way)):
        variants = list(itertools.product(inputs_for(way, outcome), work.CAPTURES))
        readings = list(WAYS_OF_LOOPING if way.is_pipeline else WAYS_OF_READING)
        for n in range(max(len(readings), len(variants))):
            variant = variants[(n * 5 + turn) % len(variants)]  # 5 shares no factor with them.
            if has_its_turn(way, layout, n + turn):
                yield Case(way, layout, outcome, readings[n % len(readings)], *variant)


@pytest.fixture(scope="module")
def bench():
    bench = Bench("sim")
    yield bench
    bench.close()


@pytest.fixture(scope="module")
def cuda_bench():
    cuda_standin = pytest.importorskip("cuda_standin")
    bench = Bench("cuda")
    with cuda_standin.jitter(300):  # Or a missing event would seldom give a wrong value.
        yield bench
    bench.close()


def mismatch(bench, case):
    try:
        error, found = Scene(bench, case).play()
    except Exception as failure:
        bench.renew_streams()  # What it left on them must not fail the next case.
        if isinstance(failure, TimeoutError):
            bench.patience = 0.1  # The test has failed, so the other hangs need only be named.
        return repr(failure)
    expected_error, expected = work.serially(case)
    if (error and type(error)) is not expected_error:
        return f"got {error!r}, and not {expected_error}"
    return None if found == expected else f"found {found}, and not {expected}"


def check(bench, played):
    bench.patience = TIMEOUT
    failures = [f"{case}: {why}" for case in played if (why := mismatch(bench, case))]
    work.Scenes.by_number.clear()
    if failures:
        pytest.fail("\n".join([f"{len(failures)} cases failed:", *failures]), pytrace=False)


@pytest.mark.parametrize(("way", "layout"), PAIRS)
def test_a_reader_finds_what_serial_code_would_leave(bench, way, layout):
    check(bench, cases(way, layout))


@pytest.mark.parametrize(("way", "layout"), [p for p in PAIRS if p.values[1].home != "cpu"])
def test_a_reader_finds_the_same_on_cuda(cuda_bench, way, layout):
    """Faults aside, after which a GPU's arrays cannot be read."""
    on_cuda = Layout(*(name.replace("sim", "cuda") for name in layout))
    played = [case for case in cases(way, layout) if case.outcome != "fault"]
    check(cuda_bench, [case._replace(layout=on_cuda) for case in played])
