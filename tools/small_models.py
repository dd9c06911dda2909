"""Tiny PyTorch modules, one for each thing that an archive can contain.

Each function gives a `Case`. `tools.make_test_archives` turns them into the committed archives.
"""

import collections
import math
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.export import Dim

CASES = {}


@dataclass
class Case:
    module: nn.Module
    calls: list  # Each a tuple of arguments. The first is the example that it is exported with.
    keywords: dict = field(default_factory=dict)
    dynamic_shapes: object = None
    also_decomposed: bool = False
    strict: bool = False
    default_dtype: torch.dtype = torch.float32


def case(build):
    CASES[build.__name__] = build
    return build


def module(forward, **members):
    """A module with this `forward`. Plain tensors among the members become buffers."""
    instance = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        is_buffer = type(member) is torch.Tensor
        (instance.register_buffer if is_buffer else instance.__setattr__)(name, member)
    return instance


def draws(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


@case
def layers():
    block = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6))
    model = module(lambda self, x: self.head(self.block(x)), block=block, head=nn.Linear(6, 2))
    return Case(
        model,
        [draws((3, 4)), draws((1, 4)), draws((8, 4))],
        dynamic_shapes=[{0: Dim("batch", min=1, max=8)}],
        also_decomposed=True,
    )


@case
def derived_sizes():
    def forward(self, x, y, z):
        return x + y[1:], z.reshape(x.shape[0], 2).sum(1) * x.shape[0]

    n = Dim("n", min=3, max=20)
    calls = [draws(size, size + 1, 2 * size) for size in (4, 3, 20)]
    return Case(module(forward), calls, dynamic_shapes=[{0: n}, {0: n + 1}, {0: 2 * n}])


@case
def guarded():
    def forward(self, x, extra):
        if x.shape[0] % 3 == 0 and x.shape[0] > extra["y"].shape[0]:
            return x.reshape(3, -1).sum(0), extra["y"] * 2
        return x, extra["y"]

    calls = [(torch.randn(n), {"y": torch.randn(m)}) for n, m in [(12, 4), (9, 2)]]
    return Case(module(forward), calls, dynamic_shapes=[{0: Dim.AUTO}, {"y": {0: Dim.AUTO}}])


@case
def automatic_sizes():
    model = module(lambda self, x, count: self.linear(x) * count, linear=nn.Linear(3, 2))
    calls = [(torch.randn(rows, 3), count) for rows, count in [(4, 3), (1, 7), (9, 1)]]
    return Case(model, calls, dynamic_shapes=[{0: Dim.AUTO}, Dim.DYNAMIC])


@case
def data_dependent():
    def forward(self, x, count):
        positive = x[x > 0]
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= 6)
        return positive * 2, torch.nonzero(x > 0), torch.ones(n) * x.max().item(), positive.shape[0]

    calls = [(torch.randn(6), torch.tensor(3)), (-torch.ones(6), torch.tensor(0))]
    return Case(module(forward), calls)


@case
def branches():
    def forward(self, x):
        def nested(x):
            return torch.cond(x.max() > 5, lambda x: x * 0.5, lambda x: self.linear(x), (x,))

        y = torch.cond(x.sum() > 0, nested, lambda x: x.cos(), (x,))
        return torch.cond(
            x.shape[0] > 3, lambda y: (y + 1, y.sum()), lambda y: (y - 1, y.mean()), (y,)
        )

    calls = [(torch.rand(4, 2),), (-torch.rand(2, 2),), (torch.rand(5, 2) + 6,)]
    model = module(forward, linear=nn.Linear(2, 2))
    return Case(model, calls, dynamic_shapes=[{0: Dim("rows", min=2)}])


@case
def loop():
    def forward(self, x, limit):
        def step(count, x):
            return count + 1, self.linear(x).tanh()

        return torch.while_loop(lambda count, x: count < limit, step, (torch.tensor(0), x))

    calls = [(torch.randn(2, 3), torch.tensor(limit)) for limit in (3, 0, 20)]
    return Case(module(forward, linear=nn.Linear(3, 3)), calls)


@case
def mapped():
    from torch._higher_order_ops import map as map_rows
    from torch._higher_order_ops import scan

    def forward(self, rows, start):
        def accumulate(total, row):
            return total * 0.5 + row, total * self.scale

        return map_rows(lambda row, y: row.sin() + y, rows, start), scan(accumulate, start, rows)

    return Case(module(forward, scale=torch.randn(3)), [draws((4, 3), 3)])


@case
def wrappers():
    def forward(self, x):
        with torch.no_grad():
            y, z = self.linear(x), x * 2
        with torch.autocast("cpu", enabled=False):
            z = z @ y.T
        with torch.enable_grad():
            return y + 1, z

    return Case(module(forward, linear=nn.Linear(3, 3)), [draws((2, 3))])


@case
def autocast():
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = self.linear(x).relu()
            with torch.autocast("cpu", enabled=False):
                exact = x @ x.T
            return y @ x.T, y + x, exact, nn.functional.mse_loss(y, x)

    return Case(module(forward, linear=nn.Linear(3, 3)), [draws((2, 3))], also_decomposed=True)


Pair = collections.namedtuple("Pair", "low high")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="small_models.Pair")


@dataclass
class Report:
    total: torch.Tensor
    parts: list
    missing: torch.Tensor | None = None


torch.export.register_dataclass(Report, serialized_type_name="small_models.Report")


@case
def nested():
    def forward(self, items, bounds, scale, nothing, *, mode, table):
        first, (second, third) = items
        total = (first + second * third) * scale + table["a"] - table[7]
        clipped = torch.minimum(torch.maximum(total, bounds.low), bounds.high)
        ordered = collections.OrderedDict(z=first, a=None)
        return Report(total, [clipped, 3, mode]), Pair(total - 1, total + 1), ordered, ()

    first, second, third, a, b = draws(*[2] * 5)
    bounds = Pair(torch.zeros(2), torch.ones(2))
    keywords = {"table": {"a": a, 7: b}, "mode": "sum"}
    return Case(module(forward), [([first, (second, third)], bounds, 2.5, None)], keywords)


@case
def starred():
    def forward(self, bounds, *rest):
        return thirds(bounds.low) + bounds.high, thirds(rest[1]) * rest[0]

    calls = [(Pair(*draws(n, 1)), *draws(1, n + 3)) for n in (6, 12)]
    shapes = {"bounds": Pair({0: Dim.AUTO}, None), "rest": (None, {0: Dim.AUTO})}
    return Case(module(forward), calls, dynamic_shapes=shapes)


def thirds(x):
    return x.reshape(3, -1) if x.shape[0] % 3 == 0 else x


@case
def strict():
    def forward(self, pair):
        x, y = pair
        m, n = x.shape[0], y.shape[0]
        fits = math.sqrt(m) > 2 and max(m, n) < 50 and round(m / 4) > 1 and math.ceil(n * 0.3) > 1
        return x.sum() + y if fits else y

    calls = [(draws(9, 12),), (draws(6, 49),)]
    return Case(module(forward), calls, dynamic_shapes=[({0: Dim.AUTO},) * 2], strict=True)


@case
def double_by_default():
    def forward(self, counts):
        return counts / 3, torch.ones(2) / 3

    return Case(module(forward), [(torch.arange(3),)], default_dtype=torch.float64)


@case
def writes():
    def forward(self, x, pair):
        y = x * 2
        y[:, 0] = 5
        y.view(-1)[1:3].add_(1)
        before = x.clone()
        x.mul_(3)
        pair[1][0].add_(y[1, 1])
        return y, before, x + pair[0], x

    calls = [(torch.randn(2, 3), list(draws(3, 2))) for _ in range(2)]
    return Case(module(forward), calls, also_decomposed=True)


@case
def counter():
    def forward(self, x):
        previous = self.total.clone()
        self.steps.add_(1)
        self.total.add_(x)
        return self.steps * 1, previous, self.total

    model = module(forward, steps=torch.tensor(0))
    model.register_buffer("total", torch.zeros(3), persistent=False)
    return Case(model, [draws(3) for _ in range(3)], also_decomposed=True)


@case
def swapped_buffers():
    def forward(self, x):
        old = self.back.clone()
        self.back.copy_(self.front)
        self.front.copy_(old)
        return self.front * x, old

    model = module(forward, front=torch.randn(3), back=torch.randn(3))
    return Case(model, [draws(3) for _ in range(3)], also_decomposed=True)


@case
def shared_buffers():
    def forward(self, x):
        self.window.add_(x)
        self.tied.mul_(2)
        return self.whole * 1, self.column * 1, self.twin * 1

    whole, tied = torch.randn(3, 4), torch.randn(2)
    buffers = {"whole": whole, "window": whole[1, 1:3], "column": whole[:, 2]}
    return Case(module(forward, **buffers, tied=tied, twin=tied), [draws(2) for _ in range(3)])


@case
def layouts():
    def forward(self):
        return {name: weight * 1 for name, weight in self.named_buffers(remove_duplicate=False)}

    whole, tied = torch.randn(4, 6), torch.randn(3)
    weights = {
        "transposed": torch.randn(2, 3).T,
        "channels_last": torch.randn(1, 3, 2, 2).to(memory_format=torch.channels_last),
        "whole": whole,
        "rows": whole[1:3],
        "stepped": whole[1:, 1::2],
        "expanded": torch.randn(3).expand(2, 3),
        "number": torch.tensor(1.5),
        "empty": torch.zeros(0, 3),
        "tied": tied,
        "twin": tied,
    }
    return Case(module(forward, **weights), [()])


@case
def dtypes():
    def forward(self, x):
        stored = dict(self.named_buffers())
        return stored, x * self.of_bfloat16, self.of_float8_e4m3fn.float(), self.of_complex64 * 2j

    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 float16 bfloat16 float64 complex64"
    names += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    values = torch.tensor([1.0, 2.0, 4.0])
    weights = {f"of_{name}": values.to(getattr(torch, name)) for name in names.split()}
    return Case(module(forward, **weights), [(torch.randn(3).bfloat16(),)])


@case
def literals():
    def forward(self, x):
        fresh = torch.tensor([1.0, 2.0, 3.0])
        fresh.add_(x)
        (only,) = x.split(3)
        masked = x.masked_fill(x > 0, float("-inf"))
        return fresh, only, masked, x[None][:, torch.tensor([2, 0])], x.max(0).indices

    return Case(module(forward), [draws(3), draws(3)])


@case
def training():
    def forward(self, x):
        return self.norm(x), self.norm.running_mean * 1, self.norm.running_var * 1

    model = module(forward, norm=nn.BatchNorm1d(3))
    model.train = lambda mode=True: model  # It stays in training mode.
    return Case(model, [draws((4, 3)) for _ in range(3)], also_decomposed=True)


@case
def custom_inverse():
    return Case(module(lambda self, x: torch.linalg.inv(x)), [draws((2, 2))], also_decomposed=True)


@torch.library.custom_op("small_models::shift", mutates_args=())
def shift(x: torch.Tensor, by: float = 1.0) -> torch.Tensor:
    return x + by


@torch.library.custom_op("small_models::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


shift.register_fake(lambda x, by=1.0: torch.empty_like(x))


@case
def custom():
    def forward(self, x):
        y = self.second(self.first(x))
        double_(y)
        double_(y[1:])
        return y

    first, second = module(lambda self, x: shift(x)), module(lambda self, x: shift(x, by=3.0))
    return Case(module(forward, first=first, second=second), [draws(3)], also_decomposed=True)
