"""Some code tells from a stack what a thread is doing. A move or a rename must not blind it."""

import importlib
import inspect
from pathlib import Path
from types import CodeType

import pytest

import anabranch as ab
from anabranch.engine.compiler import codegen
from anabranch.engine.ordering import blockage, reentry
from anabranch.engine.runtime import exiting, jobs, run, steps, waits
from anabranch.engine.threads import blas_search
from anabranch.futures import Future


def functions_in(code):
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner.co_name
            yield from functions_in(inner)


@pytest.mark.parametrize(
    "module",
    sorted(
        {*reentry._NEVER_CALLING_OUT, *blockage._WAITING_MODULES, blas_search._LINKED_TO_BLAS[0]}
    ),
)
def test_each_named_module_exists(module):
    assert importlib.import_module(module).__name__ == module


@pytest.mark.parametrize(
    ("module", "function"), sorted({*blockage._CALLERS, reentry._ASLEEP, exiting._IDLE_IN_A_POOL})
)
def test_each_named_function_is_written_in_its_module(module, function):
    source = Path(importlib.import_module(module).__file__).read_text("utf-8")
    assert function in functions_in(compile(source, module, "exec"))


def test_the_named_callers_are_on_the_stack_of_a_job_and_of_a_node(engine):
    def callers():
        stack = {(f.frame.f_globals["__name__"], f.function) for f in inspect.stack(0)}
        return len(stack & blockage._CALLERS)

    graph = ab.Graph()
    graph.output(graph.call(callers))
    assert engine.submit(callers).result() == engine.compile(graph).submit().result() == 1


def test_no_base_of_a_future_is_taken_to_call_out():
    modules = {base.__module__ for base in Future.__mro__}
    ours = {name for name in modules if name.startswith("anabranch.futures")}
    assert ours and ours <= reentry._NEVER_CALLING_OUT


def test_every_module_that_orders_work_is_taken_not_to_call_out():
    """A new one must be listed there, or here if it looks into the user's objects."""
    package = reentry.__name__.rpartition(".")[0]
    modules = {path.stem for path in Path(reentry.__file__).parent.glob("[a-z]*.py")}
    unlisted = {name for name in modules if f"{package}.{name}" not in reentry._NEVER_CALLING_OUT}
    assert unlisted == {"blockage", "uses"}


@pytest.mark.parametrize("module", [codegen, jobs, run, steps])
def test_our_generators_are_known_by_their_modules(module):
    assert module.__name__.startswith(waits._OUR_GENERATORS)
