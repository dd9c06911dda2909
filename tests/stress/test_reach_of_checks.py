"""The explorer goes on covering the concurrent code, wherever that is moved."""

import importlib
import re
from pathlib import Path

from tests.stress import points
from tests.stress.explorer import explore, modules_entered

CONCURRENT_PACKAGES = [
    *("devices", "futures", "engine.threads", "engine.ordering", "engine.runtime"),
    *("engine.programs", "engine.serving", "engine.pipelines"),
    *("engine.groups", "engine.executor", "futures.timers", "engine.runtime.ledger"),
]
# These make a lock or a thread, and yet no scenario runs them.
NOT_ENTERED = {
    "engine.compiler.replay": "a stream records only after many runs",
    "engine.frontends": "its lock is for loading, which no run does",
    "engine.late_imports": "its lock is for a module's first use",
    "engine.ops": "its lock is for registering, and its thread runs an event loop",
    "engine.runtime.exiting": "it needs a process of its own",
    "engine.serving.batch_checks": "a batch is checked only where no proof shows it sound",
    "engine.threads.blas": "the limit is the process's",
    "futures.coroutines": "an event loop waits where no schedule can follow",
    "futures.spare_loops": "the same",
}


def test_the_lists_name_only_what_exists():
    for listed in (*points.WITHOUT_SHARED_STATE, *points.OUT_OF_REACH, *NOT_ENTERED):
        assert any(points.is_under(name, [listed]) for name in points.sources()), listed
    for tests in points.OUT_OF_REACH.values():
        assert list((Path(__file__).parents[2] / tests).glob("test_*.py")), tests


def test_no_module_waits_in_a_way_that_the_explorer_cannot_replace():
    others = re.compile(r"threading\.(Event|Condition|\w*Semaphore|Barrier|Timer)\(|\bQueue\(")
    assert [
        name for name in points.stepped_modules() if others.search(points.sources()[name])
    ] == []


def test_some_scenario_enters_each_concurrent_module():
    files = sorted(Path(__file__).parent.glob("test_*_interleavings.py"))
    modules = [importlib.import_module(f"tests.stress.{file.stem}") for file in files]
    cases = [case for module in modules for case in getattr(module, "SCENARIOS", ())]
    scenarios = [case if callable(case) else case.values[0] for case in cases]
    entered = set().union(*map(modules_entered, scenarios))
    for package in CONCURRENT_PACKAGES:
        assert any(points.is_under(name, [package]) for name in entered), package
    concurrent = set(filter(points.makes_primitive, points.stepped_modules()))
    assert {
        name for name in concurrent - entered if not points.is_under(name, NOT_ENTERED)
    } == set()


class Shared:
    def __init__(self):
        self.items, self.flag, self.callback = [], False, int

    def change(self):
        self.items.append(1)
        self.flag, self.callback = True, bool

    def read_in_every_way(self):
        items = self.items
        return (
            1 if items else 0,
            1 in self.items,
            len(items),
            len([*self.items]),
            sum(item for item in items),
            self.flag,
            self.callback() is False,
        )


def test_a_thread_is_stopped_between_any_two_reads_of_shared_state():
    def play(race):
        shared = Shared()
        seen.add(race(shared.read_in_every_way, shared.change)[0])

    seen = set()
    explore(play, preemptions=1, points=points.Points([__file__]))
    assert seen >= {(0,) * stale + (1,) * (7 - stale) for stale in range(8)}
