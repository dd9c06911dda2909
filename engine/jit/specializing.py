"""A region for inputs of certain types: what its prologue evaluates, and what is deferred.

Attributes, views and arithmetic on numbers are evaluated. Array work is deferred to a graph,
whose operands are those views and numbers.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anabranch.engine.ir.operators import op_for_function
from anabranch.engine.jit import guards
from anabranch.engine.jit.callees import (
    ARRAY_METHODS,
    UFUNC_METHODS,
    VIEW_METHODS,
    works_on_arrays,
    works_on_numbers,
)
from anabranch.engine.jit.guards import NUMBERS, is_array, is_basic_index
from anabranch.engine.jit.inlining import LOOKUPS, function_of
from anabranch.engine.jit.instructions import BUILDERS, store_item
from anabranch.engine.jit.prologue import Prologue
from anabranch.engine.jit.regions import Region, Step

_NEEDS_VALUE = "Python needs the value"
_KEEPS_METHOD = "a method is kept for later"


class Obstacle(Exception):
    """Why a step keeps its region from being deferred. A barrier is one to cut the region at."""

    def __init__(self, reason: str, is_barrier: bool = True) -> None:
        super().__init__(reason)
        self.is_barrier = is_barrier


@dataclass(slots=True, eq=False)
class Specialization:
    """`run(execute, *inputs)` gives the region's outputs, `MISS`, or None if it has declined.

    `execute(operands, size)` is to give the results of the deferred steps, or None.
    """

    run: Callable[..., Any] = field(init=False)
    has_arrays: bool = False
    on_device: bool = False  # Some operands are a device's arrays.
    obstacles: dict[Step, Obstacle] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)  # The deferred ones.
    operands: dict[Step, int] = field(default_factory=dict)  # Several may share a position.
    settings: dict[Step, Any] = field(default_factory=dict)  # Values that the graph fixes.
    results: list[Step] = field(default_factory=list)


def specialize(region: Region, inputs: Sequence[Any], read: Any) -> Specialization:
    with np.errstate(divide="raise", over="raise", invalid="raise"):
        return _Specializer(region, Prologue(region, inputs, read)).build()


class _Specializer:
    def __init__(self, region: Region, prologue: Prologue) -> None:
        self._region, self._prologue = region, prologue
        self._made = Specialization()
        self._methods: set[Step] = set()  # Attributes that are looked up with their call.
        self._pending: set[Step] = set()  # Deferred steps, and containers that hold some.
        self._positions: dict[str, int] = {}  # Of the operands, by their names.

    def build(self) -> Specialization:
        made, unknown = self._made, set[Step]()
        for step in self._region.steps:
            try:
                if unknown.isdisjoint(step.args):
                    self._take(step)
                    continue
            except Obstacle as obstacle:  # A copy, since its traceback holds the inputs.
                made.obstacles[step] = Obstacle(str(obstacle), obstacle.is_barrier)
            unknown.add(step)
        for step in self._methods.intersection(self._region.outputs):
            made.obstacles[step] = Obstacle(_KEEPS_METHOD)
        if made.obstacles:
            made.steps = []
            self._prologue.emit("return None")
        else:
            self._finish()
        made.run = self._prologue.function()
        values = self._prologue.values.values()
        made.has_arrays = any(issubclass(type(v), np.ndarray) or is_array(v) for v in values)
        return made

    def _take(self, step: Step) -> None:
        function, args = step.function, step.args
        if not self._methods.isdisjoint(args[function is operator.call :]):
            raise Obstacle(_KEEPS_METHOD)
        if function in BUILDERS and self._pending.isdisjoint(args):
            self._prologue.evaluate(step, function, args)
        elif function in BUILDERS:
            self._pending.add(step)
        elif function in LOOKUPS:
            self._take_lookup(step)
        elif function is getattr:
            self._take_attribute(step, args[0], step.detail)
        elif function is operator.getitem:
            self._take_item(step, *args)
        elif function is store_item:
            self._take_store(step, *args)
        elif function is not operator.call:
            self._take_operator(step)
        elif args[0] in self._methods:
            self._take_method_call(step, args[0], args[1:])
        else:
            self._take_call(step, args[0], args[1:])

    # What a value is. Each answer is checked in every run.

    def _is_array(self, step: Step) -> bool:
        if step in self._pending:
            return step.function not in BUILDERS
        return is_array(self._prologue.typed(step))

    def _is_number(self, step: Step) -> bool:
        return step not in self._pending and type(self._prologue.typed(step)) in NUMBERS

    def _is_basic_index(self, step: Step) -> bool:
        if step in self._pending:
            return False
        value = self._prologue.typed(step)
        if step.function in BUILDERS:  # The types of its parts cost less to check.
            return all([*map(self._is_basic_index, step.args), is_basic_index(value)])
        if type(value) in (tuple, slice):
            self._prologue.check(step, "{1}({0}) is {2}", is_basic_index, is_basic_index(value))
        return is_basic_index(value)

    def _is_view_of(self, array: Step, others: Sequence[Step]) -> bool:
        """Whether a call that makes views, given these, can be evaluated."""
        is_there = array not in self._pending and self._is_array(array)
        return is_there and all(map(self._is_basic_index, others))

    def _foreign(self, step: Step) -> Obstacle:
        """Another call may pass a plain array there, and then the region had better be whole."""
        kind = tuple if step in self._pending else type(self._prologue.value(step))
        return Obstacle(f"it works on a {kind.__name__}", kind in (tuple, list, str))

    # Steps

    def _take_lookup(self, step: Step) -> None:
        prologue = self._prologue
        if not self._pending.isdisjoint(step.args):
            raise Obstacle(_NEEDS_VALUE)
        prologue.evaluate(step, step.function, step.args, step.detail)
        if step.function is function_of and prologue.typed(step) is None:
            raise Obstacle("it calls another function than it did at first")

    def _take_attribute(self, step: Step, owner: Step, name: str) -> None:
        prologue = self._prologue
        if self._is_array(owner) and name in ARRAY_METHODS:
            self._methods.add(step)
        elif self._is_array(owner) or self._is_number(owner):
            if name not in guards.ARRAY_ATTRIBUTES:
                raise Obstacle(f"it reads the attribute {name}")
            if owner in self._pending:
                self._defer(step)
            else:
                prologue.evaluate(step, getattr, [owner], name)
        elif owner in self._pending or issubclass(type(prologue.value(owner)), np.ndarray):
            raise self._foreign(owner)
        elif (
            type(ufunc := prologue.value(owner)) is np.ufunc
            and name in UFUNC_METHODS
            and works_on_arrays(ufunc)
        ):
            self._fix(owner, ufunc)
            self._methods.add(step)
        elif guards.is_class_constant(prologue.value(owner), name):
            prologue.check(owner, "{0} is {1}()", weakref.ref(prologue.value(owner)))
            prologue.evaluate(step, type.__getattribute__, [owner], name)
        elif guards.is_stored_attribute(prologue.value(owner), name):
            prologue.evaluate(step, object.__getattribute__, [owner], name)
        else:
            raise Obstacle(f"the attribute {name} runs code")

    def _take_item(self, step: Step, container: Step, index: Step) -> None:
        if self._is_view_of(container, [index]):
            self._prologue.evaluate(step, operator.getitem, step.args)
        elif self._is_array(container):
            self._defer(step)
        elif not self._pending.isdisjoint(step.args):
            raise Obstacle(_NEEDS_VALUE)
        elif issubclass(kind := type(self._prologue.value(container)), np.ndarray):
            raise self._foreign(container)
        elif kind in (tuple, list, dict, range) and (
            self._is_basic_index(index) or type(self._prologue.value(index)) is str
        ):
            self._prologue.evaluate(step, operator.getitem, step.args)
        else:
            raise Obstacle(f"it indexes a {kind.__name__}")

    def _take_store(self, step: Step, value: Step, container: Step, index: Step) -> None:
        if not self._is_array(container):
            raise Obstacle("it stores into what is no array", is_barrier=False)
        if self._is_view_of(container, [index]):
            view = Step(operator.getitem, (container, index))
            self._prologue.evaluate(view, operator.getitem, view.args)
            if not (self._is_array(view) and self._prologue.value(view).ndim):
                raise Obstacle(
                    "it stores one element. Store whole slices, if the order allows",
                    is_barrier=False,
                )
            if value not in self._pending and self._is_stored_already(value, view):
                return
            whole = Step(None, detail=..., is_constant=True)
            step = Step(store_item, (value, view, whole), None, step.index, step.line)
        self._defer(step)

    def _is_stored_already(self, value: Step, view: Step) -> bool:
        """`a[i] += b` ends by storing in `a[i]` the view that it has just updated."""
        prologue = self._prologue
        if is_same := guards.is_same_view(prologue.typed(value), prologue.value(view)):
            prologue.check(value, f"{{1}}({{0}}, {prologue.name(view)})", guards.is_same_view)
        return is_same

    def _take_operator(self, step: Step) -> None:
        for arg in step.args:
            if not (self._is_array(arg) or self._is_number(arg)):
                raise self._foreign(arg)
        if not any(map(self._is_array, step.args)):
            self._prologue.calculate(step, step.function, step.args)
        elif step.function in (operator.pow, operator.ipow):
            self._defer(step, numbers=1)  # NumPy picks a function by the exponent's value.
        else:
            self._defer(step)

    def _take_method_call(self, step: Step, method: Step, args: Sequence[Step]) -> None:
        (owner,), name = method.args, method.detail
        if name in VIEW_METHODS and not step.detail and self._is_view_of(owner, args):
            function = getattr(type(self._prologue.value(owner)), name)
            self._prologue.evaluate(step, function, [owner, *args])
        else:
            self._defer(method)
            self._defer(step, numbers=None if name == "clip" else 0)

    def _take_call(self, step: Step, callee: Step, args: Sequence[Step]) -> None:
        prologue = self._prologue
        function = None if callee in self._pending else prologue.typed(callee)
        if not (works_on_numbers(function) or works_on_arrays(function)):
            raise Obstacle("it calls foreign code")
        self._fix(callee, function)
        if type(function) is np.ufunc and len(args) - len(step.detail) > function.nin:
            raise Obstacle("it gives `out` by position")
        is_plain = args and not step.detail and self._pending.isdisjoint(args)
        op = op_for_function(function)
        if is_plain and works_on_numbers(function) and all(map(self._is_number, args)):
            prologue.calculate(step, function, args)
        elif is_plain and function is len and self._is_sized(args[0]):
            prologue.evaluate(step, function, args)
        elif not works_on_arrays(function):
            raise Obstacle(_NEEDS_VALUE)
        elif is_plain and op and not op.seconds_per_element and self._is_view_of(args[0], args[1:]):
            prologue.evaluate(step, function, args)
        else:  # To most functions an int is an axis or a size, which a graph must know.
            takes_numbers = type(function) is np.ufunc or function in (np.where, np.clip)
            self._defer(step, numbers=None if takes_numbers else 0)

    def _is_sized(self, step: Step) -> bool:
        return self._is_array(step) or type(self._prologue.value(step)) in (tuple, list)

    def _fix(self, step: Step, function: Any) -> None:
        self._prologue.check(step, "{0} is {1}", function)
        self._made.settings[step] = function

    # Deferred work

    def _defer(self, step: Step, numbers: int | None = None) -> None:
        """Up to that position, arguments that are numbers may differ from run to run."""
        keywords = len(step.detail) if step.function is operator.call else 0
        numbers = len(step.args) - keywords if numbers is None else numbers
        holds_arrays = [self._pass(arg, place < numbers) for place, arg in enumerate(step.args)]
        if not any(holds_arrays) and step not in self._methods:
            raise Obstacle("it makes an array")
        self._made.steps.append(step)
        self._pending.add(step)

    def _pass(self, step: Step, may_vary: bool) -> bool:
        """Make it an operand or a setting of the graph. Returns whether it holds an array."""
        made, prologue = self._made, self._prologue
        if step.function in BUILDERS:
            holds_arrays = [self._pass(part, may_vary) for part in step.args]
            made.steps += [] if step in made.steps else [step]
            return any(holds_arrays)
        if step.is_constant or step in self._pending or step in made.settings:
            return step in self._pending
        value = prologue.typed(step)
        is_operand = may_vary or step in made.operands or not guards.is_setting(value)
        if is_array(value):
            test = "({0}.dtype is {1} or {0}.dtype == {1}) and {0}.ndim == {2}"
            prologue.check(step, test, value.dtype, value.ndim)
            made.on_device |= type(value) is not np.ndarray
            if not guards.is_numeric(value.dtype):
                raise Obstacle(f"it works on the dtype {value.dtype}", is_barrier=False)
        elif type(value) is bool or not (is_operand and type(value) in NUMBERS):
            if not guards.is_setting(value):
                raise self._foreign(step)
            prologue.check(step, "{0} is {1} or {2}({0}, {1})", value, guards.is_same_setting)
            made.settings[step] = value
            return False
        positions = self._positions
        made.operands[step] = positions.setdefault(prologue.first_name(step), len(positions))
        return is_array(value)

    def _finish(self) -> None:
        region, prologue = self._region, self._prologue
        if self._made.steps:
            arrays = (step for step in self._made.operands if is_array(prologue.value(step)))
            sizes = {f"{prologue.first_name(step)}.size": None for step in arrays}
            # For an empty array, some functions give another dtype or raise.
            prologue.emit(f"sizes = [{', '.join(sizes)}]")
            prologue.emit("if 0 in sizes: return None")
            prologue.emit(f"results = execute([{', '.join(self._positions)}], sum(sizes))")
            prologue.emit("if results is None: return None")
        readers = (s for s in region.steps if s.detail not in ("dtype", "itemsize", "ndim"))
        used = {arg for step in readers for arg in step.args}
        for step in region.steps:  # What nothing uses is computed all the same, since it may fail.
            if step not in used and step.function is not store_item:
                self._output(step)
        prologue.emit(f"return [{', '.join(map(self._output, region.outputs))}]")

    def _output(self, step: Step) -> str:
        prologue, results = self._prologue, self._made.results
        if step not in self._pending or step in prologue.names:
            return prologue.name(step)
        if step.function in BUILDERS:
            parts = list(map(self._output, step.args))
            return prologue.assign(step, prologue.call_text(step.function, parts))
        results.append(step)
        return prologue.assign(step, f"results[{len(results) - 1}]")
