"""The program that compiles kernels with Numba. `building` starts it.

It reads a line with a JSON list of sources, and prints a line for each kernel. It writes no file,
so it may be ended at any moment. It is run by its path and imports little at first, so that it is
tied to its parent before anything slow begins.
"""

from __future__ import annotations

import ctypes
import faulthandler
import json
import os
import signal
import sys
import threading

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
    sources = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_when_input_ends, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(10)  # Answers come first.

    from anabranch.engine.kernels.numba.builder.compiling import build_all

    for code in build_all(sources):
        print(f"\n{MARK} {code.hex()} {MARK}", flush=True)


if __name__ == "__main__":
    main()
