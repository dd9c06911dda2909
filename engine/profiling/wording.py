"""Times and names, as the trace, the summary and the picture put them."""

from __future__ import annotations

from anabranch.engine.profiling.records import Label

_PREFIXES = ("torch.ops.", "numpy.", "prim.")


def unit_for(nanoseconds: float) -> tuple[str, float]:
    """A unit that suits the time, and its size."""
    return next(((u, n) for u, n in (("s", 1e9), ("ms", 1e6)) if nanoseconds >= n), ("us", 1e3))


def duration(nanoseconds: float) -> str:
    unit, size = unit_for(nanoseconds)
    count = nanoseconds / size
    return f"{count:.{0 if count >= 100 else 1 if count >= 10 else 2}f} {unit}"


def brief(name: str) -> str:
    """An operator's name without what every other one has too."""
    for prefix in _PREFIXES:
        if name.startswith(prefix):
            return name.removeprefix(prefix).removesuffix(".default")
    return name


def short_name(label: Label) -> str:
    """The value tells apart calls of one operator. An exported model names it after that."""
    stem = label.value.rstrip("0123456789_")
    if len(stem) > 1 and stem in label.name:
        return f"%{label.value}"
    return f"{brief(label.name)} %{label.value}" if label.value else brief(label.name)
