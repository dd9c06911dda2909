"""The functions under one `ab.jit` function, and the code that each runs with.

In a probing call every region has its fast path, and every call of the user's code is followed.
Other calls get only those that have led to arrays worth deferring.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from types import CodeType, FunctionType, MethodType
from typing import Any

from anabranch.devices.threads import log
from anabranch.engine.frontends.tracing.locations import is_users
from anabranch.engine.frontends.tracing.state import is_installed
from anabranch.engine.jit import guards
from anabranch.engine.jit.callees import Call, find_calls
from anabranch.engine.jit.context import Context
from anabranch.engine.jit.declining import raise_unless_ours
from anabranch.engine.jit.fast_paths import LEAST_SECONDS, FastPath
from anabranch.engine.jit.inlining import expansions
from anabranch.engine.jit.instructions import Listing
from anabranch.engine.jit.liveness import Liveness
from anabranch.engine.jit.regions import RegionFinder
from anabranch.engine.jit.rewriting import rewrite

_MOST_FUNCTIONS = 256
_SECONDS_PER_BYTE = 5e-6  # To rewrite bytecode.
_CALLS_TO_JUDGE = 16
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def with_code(function: FunctionType, code: CodeType) -> FunctionType:
    made = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
    return made


class CallSite:
    """It sleeps if its calls come too quickly for any to be worth following."""

    def __init__(self, functions: weakref.ref[Functions]) -> None:
        self.is_awake = True
        self.is_worthy = False
        self.callees: set[int] = set()  # The ids of their code.
        self._functions = functions
        self._count = 0
        self._last = 0.0, 0  # The time and the count of worthy runs when it was last judged.

    def resolve(self, is_probing: bool, callee: Any) -> Any:
        functions = self._functions()
        if functions is None:  # A generator has outlived its `ab.jit` function.
            return callee
        self._count += 1
        if not (self._count % _CALLS_TO_JUDGE or functions.context.device):
            self._judge(functions.context)
        return functions.rewritten(callee, is_probing, self)

    def _judge(self, context: Context) -> None:
        (since, runs), self._last = self._last, (perf_counter(), context.worthy_runs)
        if runs == context.worthy_runs and self._last[0] - since < _CALLS_TO_JUDGE * LEAST_SECONDS:
            self.is_awake = False
            if self.is_worthy:
                context.sleepers.add(self)


class Function:
    def __init__(self, function: FunctionType, receiver: Any, functions: Functions) -> None:
        self.listing = Listing(function.__code__)
        calls = list(find_calls(self.listing.operations, function, receiver))
        self._expansions = expansions(self.listing, calls)
        self.calls = [replace(call, function=None) for call in calls]  # It would keep `self` alive.
        self.barriers: dict[int, str] = {}
        self.paths: list[FastPath] = []
        self.sites: dict[Call, CallSite] = {}
        self.is_worthy = False
        self._context = functions.context
        self._functions = weakref.ref(functions)
        self._liveness = Liveness(self.listing, calls)
        self._codes: dict[bool, tuple[object, CodeType]] = {}
        self._find_regions()

    def _find_regions(self) -> None:
        context, file = self._context, self.listing.code.co_filename
        finder = RegionFinder(
            self.listing.operations, self.calls, self._expansions, self._liveness, self.barriers
        )
        known = {(path.region.start, path.region.end): path for path in self.paths}
        self.paths = [
            known.get((region.start, region.end)) or FastPath(region, file, context)
            for region in finder
            if context.device or region.computes
        ]
        # On a device, the region's own code must leave the arrays there too.
        inlined = self._expansions if context.device else ()
        calls = (c for c in self.calls if c.callee in finder.barriers or c.index in inlined)
        self.sites = {call: self.sites.get(call) or CallSite(self._functions) for call in calls}

    def all_paths(self) -> list[FastPath]:
        return [path for outer in self.paths for path in (outer, outer.without_store) if path]

    def learn(self) -> None:
        """Cut regions at the barriers that their fast paths have met."""
        paths = self.all_paths()
        barriers = {index: why for path in paths for index, why in dict(path.barriers).items()}
        if barriers.keys() - self.barriers.keys():
            self.barriers = self.barriers | barriers
            self._find_regions()
        self.is_worthy |= any(path.is_worthy for path in paths)

    def code(self, is_probing: bool) -> CodeType:
        paths = [p for p in self.paths if is_probing or _is_worthy(p)]
        sites = {call: s for call, s in self.sites.items() if is_probing or s.is_worthy}
        known = self._codes.get(is_probing)
        if known is None or known[0] != (paths, sites):
            resolvers = {c: (s, partial(s.resolve, is_probing)) for c, s in sites.items()}
            has_device = self._context.device is not None
            code = self.listing.code
            if paths or sites or has_device:
                code = rewrite(self.listing, paths, resolvers, has_device)
            known = self._codes[is_probing] = (paths, sites), code
        return known[1]


def _is_worthy(path: FastPath) -> bool:
    return path.is_worthy or bool(path.without_store and path.without_store.is_worthy)


class Functions:
    """Threads may race on it. They then do some work twice, and either result is right."""

    def __init__(self, context: Context, package: str, unwrap: Callable[[Any], Any]) -> None:
        self.context = context
        self.known: dict[int, Function] = {}  # By the id of the code, which each one holds.
        self.left_out: dict[int, tuple[CodeType, str]] = {}
        self._package, self._unwrap = package, unwrap
        self._codes: dict[tuple[int, bool], CodeType] = {}  # As of `_changes`.
        self._changes = 0

    def wake(self, is_probing: bool) -> None:
        sleepers, self.context.sleepers = self.context.sleepers, set()
        for sleeper in list(sleepers):
            sleeper.is_awake = True
        for function in list(self.known.values()) if is_probing else ():
            for path in function.paths:
                path.wake()
            for site in function.sites.values():
                site.is_awake = True

    def rewritten(self, callee: Any, is_probing: bool, site: CallSite | None = None) -> Any:
        """What to call in its place. `site` is None for the `ab.jit` function itself."""
        kind, receiver = type(callee), None
        if kind is partial:
            inner = self.rewritten(callee.func, is_probing, site)
            is_same = inner is callee.func
            return callee if is_same else partial(inner, *callee.args, **callee.keywords)
        if kind is FunctionType:
            function = callee
        elif kind is MethodType:
            function, receiver = callee.__func__, callee.__self__
        elif (inner := self._unwrap(callee)) is not None:
            return self.rewritten(inner, is_probing)
        else:
            function, receiver = guards.class_attribute(kind, "__call__"), callee
        if type(function) is not FunctionType:
            return callee
        code = self._code_for(function, receiver, is_probing, site)
        if code is function.__code__:
            return callee
        function = with_code(function, code)
        return function if receiver is None else MethodType(function, receiver)

    def _code_for(
        self, callee: FunctionType, receiver: Any, is_probing: bool, site: CallSite | None
    ) -> CodeType:
        own, context = callee.__code__, self.context
        key = id(own)
        if self._changes != context.changes and context.may_spend():
            self._learn()
        if site and key in self.known and key not in site.callees:
            site.callees.add(key)
            context.changes += self.known[key].is_worthy
        if code := self._codes.get((key, is_probing)):
            return code
        if key in self.left_out or not self._is_followed(callee, site):
            return own
        start = perf_counter()
        try:
            if key not in self.known:
                self.known[key] = self._read(callee, receiver)
            if site:
                site.callees.add(key)
            code = self._codes[key, is_probing] = self.known[key].code(is_probing)
        except Exception as error:
            raise_unless_ours(error)
            log.debug("ab.jit calls %s plainly", own.co_qualname, exc_info=True)
            code, self.left_out[key] = own, (own, str(error))
        context.spent += perf_counter() - start
        return code

    def _read(self, callee: FunctionType, receiver: Any) -> Function:
        if self.context.device and callee.__code__.co_flags & _RESUMES:
            raise NotImplementedError("a generator or a coroutine cannot keep arrays on a device")
        return Function(callee, receiver, self)

    def _is_followed(self, callee: FunctionType, site: CallSite | None) -> bool:
        """Libraries are called as they are, unless the `ab.jit` function is one of theirs."""
        code, package = callee.__code__, str(callee.__globals__.get("__name__")).partition(".")[0]
        if package == "anabranch":
            return False
        seconds = len(code.co_code) * _SECONDS_PER_BYTE
        if site is None:
            return id(code) in self.known or self.context.may_spend(seconds)
        has_room = id(code) in self.known or len(self.known) + len(self.left_out) < _MOST_FUNCTIONS
        is_own = package == self._package or (is_users(package) and not is_installed(code))
        return has_room and is_own and self.context.may_spend(seconds)

    def _learn(self) -> None:
        start, self._changes = perf_counter(), self.context.changes
        functions = list(self.known.values())
        for function in functions:
            function.learn()
        sites = [(function, site) for function in functions for site in function.sites.values()]
        while found := [
            (function, site)
            for function, site in sites
            if not site.is_worthy and any(self.known[key].is_worthy for key in list(site.callees))
        ]:
            for function, site in found:
                function.is_worthy = site.is_worthy = site.is_awake = True
        self._codes = {}
        self.context.spent += perf_counter() - start
