"""Compiling kernels in a child process, which never outlives this one.

Numba holds the GIL for about a second per kernel. In the process that serves, every NumPy call
would have to wait for it meanwhile.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from anabranch.engine.kernels.numba.builder import main as builder
from anabranch.engine.ops.aten.special import GELU_POLYNOMIAL, LARGEST_SQUARE

# What kernels share with NumPy's operators. The builder may not import it, so it is sent.
CONSTANTS = {"gelu_polynomial": GELU_POLYNOMIAL.tolist(), "largest_square": float(LARGEST_SQUARE)}

_PYTHON_NAME = re.compile(r"(platform-)?(python|pypy)[\d.]*(t|d|w|_d|-dbg)?(\.exe)?", re.IGNORECASE)
_KERNEL_LINE = re.compile(f"{builder.MARK} ([0-9a-f]+) {builder.MARK}")
_FORK_WAIT_SECONDS = 10  # The step may be importing a module that the forking thread is inside.

_running: set[subprocess.Popen[bytes]] = set()
_no_fork = threading.RLock()
_is_exiting = False


class BuildError(Exception):
    pass


def fork_held_off() -> contextlib.AbstractContextManager[object]:
    """For a short step that would leave a forked child with locks held or pipes open."""
    return _no_fork


def builder_files() -> list[Path]:
    return sorted(Path(builder.__file__).parent.rglob("*.py"))


def find_python() -> str | None:
    """An interpreter like this one. `sys.executable` may be an application that embeds Python."""
    if getattr(sys, "frozen", False) or "__compiled__" in globals():  # The latter is Nuitka's.
        return None
    name = f"python{sys.version_info.major}.{sys.version_info.minor}{getattr(sys, 'abiflags', '')}"
    installed = Path(sys.exec_prefix, "python.exe" if os.name == "nt" else f"bin/{name}")
    for path in (Path(sys.executable or ""), installed):
        if _PYTHON_NAME.fullmatch(path.name) and os.access(path, os.X_OK):
            return str(path)
    return None


def build(python: str, sources: Sequence[str], settings: Mapping[str, str]) -> Generator[bytes]:
    """The code for each source, as it comes. Close this on the thread that began it."""
    with _no_fork:
        if _is_exiting:
            return
        process = subprocess.Popen(
            [python, "-P", builder.__file__],
            bufsize=0,  # A forked child could not close a buffer whose lock was held.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONPATH": _import_path(), **settings},
            start_new_session=True,  # Ctrl-C is meant for a run.
        )
        _running.add(process)
    try:
        yield from _exchange(process.stdin, process.stdout, sources)
    except BuildError:
        if not _is_exiting:
            raise
    finally:
        process.kill()
        process.wait()
        with _no_fork:
            _close_pipes(process)
            _running.discard(process)


def _import_path() -> str:
    return os.pathsep.join(map(str, filter(None, sys.path)))


def _exchange(requests: Any, replies: Any, sources: Sequence[str]) -> Iterator[bytes]:
    unsent = memoryview(f"{json.dumps([sources, CONSTANTS])}\n".encode())
    with contextlib.suppress(OSError):  # It has ended, and its output says why.
        while unsent:
            unsent = unsent[requests.write(unsent) :]
    missing, messages = len(sources), []
    with io.BufferedReader(replies) as lines:
        for line in lines:
            text = line.decode(errors="replace").rstrip()
            if kernel := _KERNEL_LINE.match(text):
                yield bytes.fromhex(kernel[1])
                if not (missing := missing - 1):
                    return
            elif text:
                messages.append(text)
    raise BuildError("\n".join(["the compiling process ended early", *messages]))


def _close_pipes(process: Any) -> None:
    process.stdin.close()
    process.stdout.close()


@atexit.register
def _end_builders() -> None:
    global _is_exiting
    _is_exiting = True
    for process in _running.copy():
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)


def _allow_steps() -> None:
    with contextlib.suppress(RuntimeError):  # The wait for the lock has timed out.
        _no_fork.release()


def _forget_builders() -> None:
    global _no_fork
    _no_fork = threading.RLock()
    while _running:
        process = _running.pop()
        _close_pipes(process)
        process.returncode = 0  # It is not ours to wait for.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _no_fork.acquire(timeout=_FORK_WAIT_SECONDS),
        after_in_parent=_allow_steps,
        after_in_child=_forget_builders,
    )
