"""The generated function that evaluates a region's cheap steps, and checks types as it goes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.engine.jit.instructions import BUILDERS
from anabranch.engine.jit.regions import Region, Step
from anabranch.engine.ops.calls import Writer

MISS: Any = object()  # The inputs are not of the types that a prologue was written for.


class Prologue:
    """It is written by running it: each step is evaluated on the inputs at hand, too.

    `read(function, *args)`, if given, makes each call that may read a host array's elements.
    """

    def __init__(self, region: Region, inputs: Sequence[Any], read: Any) -> None:
        self.values = dict(zip(region.inputs, inputs, strict=True))
        self.names = {step: f"x{position}" for position, step in enumerate(region.inputs)}
        self._parameters = list(self.names.values())
        self._read = read
        self._writer = Writer([])
        self._checks: set[str] = set()
        self._first_names: dict[str, str] = {}  # By the text of a call, and by later names for it.
        self._may_warn = False

    def emit(self, line: str) -> None:
        self._writer.emit(None, line)

    def name(self, step: Step) -> str:
        return self._writer.bind(step.detail) if step.is_constant else self.names[step]

    def value(self, step: Step) -> Any:
        return step.detail if step.is_constant else self.values[step]

    def check(self, step: Step, test: str, *bound: Any) -> None:
        """In `test`, {0} is the step's value, and {1} and so on are `bound`."""
        if not step.is_constant:
            test = test.format(self.name(step), *map(self._writer.bind, bound))
            if test not in self._checks:
                self._checks.add(test)
                self.emit(f"if not ({test}): return {self._writer.bind(MISS)}")

    def typed(self, step: Step) -> Any:
        """Its value, whose type will be the same in every run."""
        value = self.value(step)
        if step.function in BUILDERS:
            return value
        if type(value).__module__ in ("builtins", "numpy"):
            self.check(step, "type({0}) is {1}", type(value))
        else:  # The class may hold the code that holds this, and the collector cannot see that.
            self.check(step, "type({0}) is {1}()", weakref.ref(type(value)))
        return value

    def evaluate(self, step: Step, function: Any, args: Sequence[Step], *more: Any) -> None:
        values = [*map(self.value, args), *more]
        names = [*map(self.name, args), *map(self._writer.bind, more)]
        self.values[step] = function(*values)
        is_read = self._read and type(values[0]) is np.ndarray
        if is_read and function is not getattr and function not in BUILDERS:
            function, names = self._read, [self._writer.bind(function), *names]
        name, first = self.assign(step, self.call_text(function, names)), self._first_names
        call = self.call_text(function, [first.get(item, item) for item in names])
        first[name] = first.setdefault(call, name)

    def first_name(self, step: Step) -> str:
        """That of the first step with an equal value, so that equal views become one operand."""
        return self._first_names.get(self.name(step), self.name(step))

    def calculate(self, step: Step, function: Any, args: Sequence[Step]) -> None:
        """`evaluate` for arithmetic on numbers, about which NumPy may warn."""
        self.evaluate(step, function, args)
        self._may_warn |= any(isinstance(self.value(s), np.generic) for s in (step, *args))

    def assign(self, step: Step, expression: str) -> str:
        name = self.names[step] = f"v{len(self.names)}"
        self.emit(f"{name} = {expression}")
        return name

    def call_text(self, function: Any, names: Sequence[str]) -> str:
        return f"{self._writer.bind(function)}({', '.join(names)})"

    def function(self) -> Callable[..., Any]:
        """Of `execute` and the inputs. It raises where the region's own code would warn."""
        run = self._writer.routine("<anabranch prologue>", "execute", *self._parameters)
        return (
            np.errstate(divide="raise", over="raise", invalid="raise")(run)
            if self._may_warn
            else run
        )
