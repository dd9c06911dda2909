"""A seeded generator of small functions, with views, stores, aliases, branches and state."""

import random
import types

import numpy as np

VIEWS = ["{}[1:]", "{}[:-1]", "{}[::-1][1:]", "{}[k:k + n - 1]"]
WHOLE = ["{}", "{}[::-1]", "{}[:, ::-1]", "{}.T.T", "{}[...]", "np.asarray({})"]
NARROW = ["{}[k]", "{}[:, k, None]", "{}[0, 0]", "{}.max(axis=0)", "{}.min(1, keepdims=True)"]
NUMBERS = ["2", "0.5", "rate", "k", "state.gain", "table['w'][1]", "(rate * k + 1)", "len(a)"]
UNARY = ["-{}", "abs({})", "np.square({})", "np.floor({})", "np.roll({}, 1, 0)", "{}.copy()"]
UNARY += ["np.clip({}, -2, 3)", "helper({})", "state.method({})", "np.sort({})", "{}.astype(float)"]
BINARY = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "np.maximum({}, {})",
    "np.where({0} > 1, {1}, {0})",
]
BINARY += ["({} / (abs({}) + 1))", "({} + scribble({}))", "({} if k else {})"]
ARRAYS = ["a", "b", "c", "t", "u", "state.field", "captured"]

HELPERS = """
def helper(x, by=1):
    y = x * 0.5 + by
    return y - x

def scribble(x):
    captured[0] += 1
    return x

class State:
    def __init__(self, field):
        self.field, self.gain, self.log = field, 0.25, []

    def method(self, x):
        self.log.append(len(self.log))
        return x * self.gain + self.doubled

    @property
    def doubled(self):
        self.log.append("read")
        return self.gain * 2
"""


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def pick(self, *options):
        return self.random.choice(options)

    def array(self, depth, shapes=WHOLE):
        if depth <= 0:
            return self.pick(*shapes).format(self.pick(*ARRAYS))
        first = self.array(depth - 1, shapes)
        if self.random.random() < 0.3:
            return self.pick(*UNARY).format(f"({first})")
        if self.random.random() < 0.6:
            return self.pick(*BINARY).format(first, self.array(depth - self.pick(1, 2), shapes))
        other = self.pick(*NUMBERS, *(NARROW if shapes is WHOLE else ())).format(self.pick(*ARRAYS))
        return self.pick(*BINARY[:3]).format(*self.random.sample([first, other], 2))

    def statement(self, depth):
        name, local = self.pick(*ARRAYS), self.pick("t", "u")
        whole, part = self.array(self.pick(0, 1, 2, 3)), self.array(self.pick(0, 1, 2), VIEWS)
        target, update = self.pick(*VIEWS).format(name), self.pick("+=", "-=", "*=")
        simple = [
            *[f"{local} = {whole}"] * 4,
            f"{target} = {part}",
            f"{target} {update} {part}",
            f"{local} {update} {whole}",
            f"state.field {update} {whole}",
            f"{name}[{name} > 1] = {self.pick(*NUMBERS)}",
            f"{name}[k, 0] = ({whole}).max()",
            f"t, u = u, {whole}",
            f"t = u = {whole}",
            f"np.subtract({whole}, 1, {self.pick('out=', '')}{name})",
            f"state.field = {whole}",
            f"state.gain = float(({whole}).min()) % 1",
            f"kept.append({self.pick(whole, local, part)})",
            f"rate {update} 0.5",
            f"{local} = np.zeros(a.shape)",
        ]
        if not depth or self.random.random() < 0.75:
            return [self.pick(*simple)]
        failing = self.pick("a[:2] + b[:3]", "b[k + 100] * 2", "c[np.array([1, 99])] + 1", "1 // k")
        return self.pick(
            [f"if ({whole}).max() > 2:", *self.block(depth), "else:", *self.block(depth)],
            ["for k in range(2):", *self.block(depth)],
            [
                "try:",
                *self.block(depth),
                f"    {local} = {whole}; kept.append({failing})",
                "except (ValueError, IndexError, ZeroDivisionError):",
                *self.block(depth),
            ],
            ["with np.errstate(all='raise'):", *self.block(depth)],
            [f"if k and n > 4: {target} = {part} + ({failing})"],
        )

    def block(self, depth):
        count = self.pick(1, 2, 3)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth - 1)]

    def source(self):
        lines = ["t = a * 1; u = b; n = len(a); kept = []"]
        lines += [line for _ in range(self.pick(2, 4, 6)) for line in self.statement(2)]
        lines.append(f"return {self.pick('t', 'u', 'None')}, {self.array(2)}, kept")
        body = "".join(f"\n    {line}" for line in lines)
        return f"{HELPERS}\ndef function(a, b, c, state, table, rate, k):{body}"


def load(source):
    module = types.ModuleType("generated")
    module.np = np
    exec(compile(source, "<generated>", "exec"), vars(module))
    return module


def arguments(module, seed, width=5):
    """Small whole numbers, so that no rounding decides a branch. The module gets its array too."""
    rng = np.random.default_rng(seed)
    shape, dtype = (int(rng.integers(3, 7)), width), np.float32 if seed % 5 == 4 else np.float64
    a, b, c, field, module.captured = rng.integers(-3, 4, (5, *shape)).astype(dtype)
    a, b = a.copy(), np.asfortranarray(b) if seed % 2 else b.copy()
    c = (c, a, a[::-1], module.captured)[seed % 4]
    return a, b, c, module.State(field), {"w": [1, 1.5]}, 0.5, seed % 2
