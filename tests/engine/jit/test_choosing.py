"""When work is deferred, what that may cost, and what `explain` says. The clock is the test's."""

import itertools
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import anabranch as ab
from anabranch.engine.jit import context, decorator, fast_paths, functions
from anabranch.engine.jit.programs import RegionProgram
from anabranch.engine.kernels.numba.kernel_cache import kernel_cache
from tests.jit_checks import CALLS, assert_same, default_warnings


class Clock:
    """A region's own code takes 1 ns for each element, and its program `slowness` times that."""

    def __init__(self, monkeypatch):
        self.now, self.slowness, self.programs = 1.0, 0.2, 0
        run, start = RegionProgram.run, fast_paths.FastPath.start_clock

        def running(program, operands, *args):
            self.programs += 1
            self.now += 1e-9 * self.slowness * sum(map(np.size, operands))
            return run(program, operands, *args)

        def starting(path, case, timing, size, examples):
            start(path, case, timing, size, examples)
            self.now += 1e-9 * size

        monkeypatch.setattr(RegionProgram, "run", running)
        monkeypatch.setattr(fast_paths.FastPath, "start_clock", starting)
        monkeypatch.setattr(kernel_cache, "later", lambda callback, source: None)
        for module in (context, decorator, fast_paths, functions):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)

    def count(self, function, *args, calls):
        """In how many of these calls a program runs."""
        before = self.programs
        for _ in range(calls):
            function(*args)
        return self.programs - before


@pytest.fixture
def clock(monkeypatch):
    with default_warnings():
        yield Clock(monkeypatch)


LARGE = np.ones(1 << 20, np.int8)


def scaled(x):
    return x * 2 + 1


def own_code(x):
    return x * 2 + 1, sys._getframe().f_code


def test_a_program_that_is_faster_is_kept(clock):
    jitted = ab.jit(scaled)
    assert clock.count(jitted, LARGE, calls=1) == 0
    assert clock.count(jitted, LARGE, calls=30) >= 27
    assert clock.count(jitted, LARGE, calls=30) == 30
    assert "gain: 4.9" in jitted.explain()


def test_one_that_is_slower_is_seldom_tried_and_wins_once_it_is_faster(clock):
    clock.slowness, jitted = 1.5, ab.jit(scaled)
    assert 1 <= clock.count(jitted, LARGE, calls=200) <= 2 * 6  # Its tries come in pairs.
    assert "ran plainly: deferring gave 0.6" in jitted.explain()
    clock.slowness = 0.2
    clock.count(jitted, LARGE, calls=220)
    assert clock.count(jitted, LARGE, calls=20) == 20


def test_one_that_would_only_make_numpys_calls_is_never_tried(clock):
    jitted = ab.jit(lambda x: np.sort(x)[::2])
    assert clock.count(jitted, LARGE, calls=CALLS) == 0 and "nothing to fuse" in jitted.explain()


def test_tiny_arrays_get_the_functions_own_code_even_beside_large_ones(clock):
    jitted = ab.jit(own_code)
    for _ in range(CALLS):
        codes = [jitted(x)[1] for x in (np.ones(3), LARGE)]
    assert codes[0] is own_code.__code__ is not codes[1] and clock.programs


def test_arrays_that_grow_out_of_sight_are_noticed(clock):
    def step(state):
        clock.now += 1e-9 * state["x"].size
        return state["x"] * 2 + 1

    jitted, state = ab.jit(step), {"x": np.ones(3)}
    assert clock.count(jitted, state, calls=10) == 0
    state["x"] = LARGE
    assert clock.count(jitted, state, calls=4) >= 1


def test_a_scalar_loop_calls_no_fast_path_for_long(clock, monkeypatch):
    def half(x):
        return x / 2 if x else 0

    def smooth(a):
        for i in range(1, len(a)):
            a[i] = half(a[i] + a[i - 1])
        return a * 2 + 1

    entries = count_entries(monkeypatch)
    assert_same(ab.jit(smooth)(np.arange(5000.0)), smooth(np.arange(5000.0)))
    assert 0 < len(entries) < 100


def count_entries(monkeypatch):
    entries = []
    for kind, name in (fast_paths.FastPath, "run"), (functions.CallSite, "resolve"):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, m=method: entries.append(m) or m(*a))
    return entries


def test_nor_does_one_whose_function_has_met_a_large_array_or_keeps_raising(clock, monkeypatch):
    def polynomial(x):
        return 0 if x is None else x * x + 1

    def integrate(grid):
        values, seen = polynomial(grid), {}
        for i in range(3000):
            try:
                seen[i] = seen[i] + polynomial(i)
            except KeyError:
                seen[i] = polynomial(i)
        return values

    jitted, entries = ab.jit(integrate), count_entries(monkeypatch)
    assert clock.count(jitted, LARGE, calls=6) >= 3
    assert len(entries) < 6 * 150


def test_a_long_function_is_not_rewritten_in_its_first_call(clock):
    body = "    x = x * 2 + 1\n    if x is None: return\n" * 600
    exec(f"def long(x):\n{body}    return sys._getframe().f_code", names := {"sys": sys})
    jitted, own = ab.jit(names["long"]), names["long"].__code__
    assert jitted(np.zeros(2)) is own
    clock.now += 2
    assert jitted(np.zeros(4096)) is not own


def test_variables_that_are_rebound_in_turn_are_freed_in_turn(ran):
    def function(size):
        a, b, c, d, e = (np.ones(size) for _ in range(5))
        a = a * a - a
        b = b * b - b
        c = c * c - c
        d = d * d - d
        e = e * e - e
        return a, b, c, d, e

    jitted = ab.jit(function)
    jitted(1 << 20), jitted(1 << 20)
    tracemalloc.start()
    jitted(1 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ran and peak < 7.5 * 8 * (1 << 20)


def test_a_thousand_shapes_share_one_program(ran):
    jitted = ab.jit(scaled)
    for size in range(1000):
        assert_same(jitted(np.ones((size, 2))), np.full((size, 2), 3.0))
    assert len(ran) > 990 and len(set(ran)) == 1


def test_settings_that_keep_changing_get_only_a_few_programs(ran):
    jitted, x = ab.jit(lambda x, shift: np.roll(x * 2, shift) + 1), np.arange(50.0)
    for shift in range(40):
        assert_same(jitted(x, shift), jitted.__wrapped__(x, shift))
    assert len(set(ran)) < 8 and "keeps changing" in jitted.explain()


def test_dtypes_that_keep_changing_keep_a_bounded_number_of_cases(ran):
    jitted = ab.jit(scaled)
    for dtype, rank in itertools.product("bhilfd", range(1, 4)):
        jitted(np.ones((2,) * rank, dtype))
    (function,) = jitted._functions.known.values()
    assert [len(path.cases) for path in function.paths] == [8]


def test_a_long_loop_holds_nothing_back(ran):
    def loop(x):
        for _ in range(2000):
            earlier = weakref.ref(x)
            x = x * 0.5 + 1
            alive.append(earlier() is not None)
        return x

    alive = []
    ab.jit(loop)(np.ones(8))
    assert len(ran) == 1999 and len(set(ran)) == 1 and not any(alive[1:])


def test_temporaries_that_nothing_reads_again_are_never_stored(ran):
    def chain(x):
        first = x * 2
        second = first + x
        third = second * first
        return third - second

    jitted, x = ab.jit(chain), np.ones(1 << 20)
    jitted(x), jitted(x)
    tracemalloc.start()
    jitted(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


def test_explain_gives_the_lines_the_causes_and_what_to_change(clock):
    def step(field, small):
        field[1:] += 2 * (field[:-1] - field[1:])
        if (field * 2 + 1).max() > 100:
            return None
        small = small * 2 + 1
        print(end="")
        field[0] = small[0] * 2
        return sorted((field * 3 - 1)[:2])

    jitted, first = ab.jit(step), step.__code__.co_firstlineno
    assert "has not been called" in jitted.explain()
    for _ in range(CALLS):
        jitted(LARGE.copy(), np.ones(2))
    entries = jitted.explain().split("\n  line ")[1:]
    expected = [
        (1, "field[1:] += 2 *", "fused: subtract+multiply+add", "gain: ", "stores into an array"),
        (2, "fused: multiply+add+max", "a branch reads a value"),
        (4, "small * 2 + 1", "too little time", "larger arrays"),
        (6, "stores one element", "whole slices"),
        (7, "fused: multiply+subtract", "it calls sorted"),
    ]
    for entry, (line, *words) in zip(entries, expected, strict=True):
        assert entry.startswith(f"{first + line}: ")
        assert [word for word in words if word not in entry] == [], entry
