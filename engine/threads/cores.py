"""How many cores the process can keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_USUAL_MOUNT = "/sys/fs/cgroup"


def visible_cores() -> int:
    """Those that it may run on. Libraries size their thread pools by these."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_cores() -> int:
    """The visible ones, or a container's CPU quota if that is less. A fraction counts as a core."""
    return min([visible_cores(), *_quotas()])


def _read(path: str | PurePosixPath) -> str:
    try:
        with Path(path).open(errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _quotas() -> Iterator[int]:
    """Those of the process's control groups, and of the groups above, which bind it too."""
    for line in _read("/proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 has one hierarchy, and names no controllers.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for folder in _folders(controllers, PurePosixPath(group)):
            words = [word for name in files for word in _read(folder / name).split()]
            with contextlib.suppress(ValueError):  # No file, or "max".
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _folders(controllers: str, group: PurePosixPath) -> set[PurePosixPath]:
    folders = set()
    for root, mount in _mounts(controllers):
        if group.is_relative_to(root) and ".." not in (inner := group.relative_to(root)).parts:
            folders |= {PurePosixPath(mount, part) for part in (inner, *inner.parents)}
    return folders


def _mounts(controllers: str) -> Iterator[tuple[str, str]]:
    """Groups of the hierarchy, each with its mount point. A container sees only its own."""
    for name in {controllers, controllers and "cpu"}:
        yield "/", f"{_USUAL_MOUNT}/{name}"
    kind = " - cgroup " if controllers else " - cgroup2 "
    for line in _read("/proc/self/mountinfo").splitlines():
        if kind in line:
            _, _, _, root, mount, *_, options = line.split()
            if not controllers or "cpu" in options.split(","):
                yield root, mount
