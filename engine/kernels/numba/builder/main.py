"""The program that compiles kernels with Numba. `building` starts it.

It reads a line of JSON with the sources and constants, and prints a line for each kernel. It writes
no file, so it may be ended at any moment. It is run by its path and imports little at first, so
that it is tied to its parent before anything slow begins.
"""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import json
import os
import signal
import sys
import threading
from pathlib import Path
from types import ModuleType

MARK = "anabranch-kernel"
_BUILD_SECONDS = 600
_PR_SET_PDEATHSIG = 1


def _exit_when_input_ends() -> None:
    """The parent holds the pipe open for as long as it lives."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    if sys.platform == "linux":  # This also works if a fork in C has copied the pipe.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    faulthandler.dump_traceback_later(_BUILD_SECONDS, exit=True)
    sources, constants = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_when_input_ends, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(10)  # Answers come first.

    # As a package of its own: under its full name, every package above it would be imported too.
    package = sys.modules["kernel_builder"] = ModuleType("kernel_builder")
    package.__path__ = [str(Path(__file__).parent)]
    for code in importlib.import_module("kernel_builder.compiling").build_all(sources, constants):
        print(f"\n{MARK} {code.hex()} {MARK}", flush=True)


if __name__ == "__main__":
    main()
