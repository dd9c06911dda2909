"""PyTorch's own samples for testing its operators, as the ATen calls that an export would hold."""

import contextlib
import functools
import itertools
import random
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.oracle.aten_cases import BF16, Case
from tests.oracle.aten_comparison import FORMATS, from_torch
from tests.stress.harness import FORM

# In the usual form a family gives this many samples, and the first of each kind, if small.
SPREAD, LARGEST = 8, 50_000


class Call(NamedTuple):
    family: str
    target: str
    case: Case | None  # None if no archive can hold its arguments, or PyTorch failed.

    @property
    def overload(self):
        return self.target.removeprefix("torch.ops.aten.")

    def __str__(self):
        return f"{self.family}: {self.overload} {self.case}"


def _plain(item):
    if isinstance(item, list | tuple):
        return list(map(_plain, item))
    if isinstance(item, torch.Tensor):
        return from_torch(item.detach()).copy("K")
    if isinstance(item, torch.dtype):
        return BF16 if item is torch.bfloat16 else np.dtype(str(item).removeprefix("torch."))
    if isinstance(item, torch.memory_format):
        return dict(zip(FORMATS.values(), FORMATS, strict=True))[item]
    if isinstance(item, torch.device) or item is torch.strided:
        return None
    if isinstance(item, bool | int | float | complex | str | None):
        return item
    raise TypeError(f"an archive cannot hold {item!r}")


class _Recorder(TorchDispatchMode):
    def __init__(self, family):
        super().__init__()
        self.family, self.calls, self.refused = family, [], None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        case, kwargs = None, kwargs or {}
        with contextlib.suppress(TypeError, KeyError):
            case = Case(tuple(_plain(args)), {name: _plain(item) for name, item in kwargs.items()})
        self.refused = call = Call(self.family, f"torch.ops.{op}", case)
        result = op(*args, **kwargs)
        self.refused = None
        self.calls.append(call)
        return result


def _record(family, sample):
    """In inference mode, a composite operator arrives whole, as it does in an export."""
    recorder = _Recorder(family.full_name)
    try:
        with torch.inference_mode(), recorder:
            family.op(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        recorder.calls.append(Call(family.full_name, repr(error), None))
    return recorder


def _arguments(sample):
    return tree_leaves([sample.input, sample.args, sample.kwargs])


def _size(sample):
    return sum(item.numel() for item in _arguments(sample) if torch.is_tensor(item))


def _kind(sample):
    """Samples of one kind lead to the same overloads, and are all empty or none."""
    arguments = _arguments(sample)
    is_empty = any(torch.is_tensor(item) and not item.numel() for item in arguments)
    return len(sample.args), *sample.kwargs, *dict.fromkeys(map(type, arguments)), is_empty


def _chosen(samples):
    if FORM == "long":
        return samples
    samples = [sample for sample in samples if _size(sample) < LARGEST]
    firsts = {_kind(sample): at for at, sample in reversed(list(enumerate(samples)))}
    spread = np.linspace(0, len(samples) - 1, min(SPREAD, len(samples))).astype(int)
    return [samples[at] for at in sorted({*firsts.values(), *spread.tolist()})]


@contextlib.contextmanager
def _contained():
    """PyTorch's test modules warn, freeze its settings, and draw from global generators."""
    unfrozen = torch.backends.__allow_nonbracketed_mutation()
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(), unfrozen:
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        yield


@functools.cache
def families():
    """Those that take float32 on the CPU. The import takes seconds, so it waits for a test."""
    with _contained():
        from torch.testing._internal.common_methods_invocations import op_db
    return [family for family in op_db if torch.float32 in family.supported_dtypes("cpu")]


@functools.cache
def calls_of(index):
    """What the chosen samples of a family call."""
    family = families()[index]
    with _contained():
        samples = _chosen(list(family.sample_inputs("cpu", torch.float32, set_seed=False)))
        return list(itertools.chain(*(_record(family, sample).calls for sample in samples)))


def refused_calls_of(index):
    family = families()[index]
    with _contained():
        errors = (
            list(family.error_inputs("cpu", set_seed=False)) if family.error_inputs_func else []
        )
        refused = [_record(family, error.sample_input).refused for error in errors]
    return [call for call in refused if call and call.case]
