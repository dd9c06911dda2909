"""Running Python in a new process, which has loaded no library and made no context."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # Seconds, with every kernel yet to be compiled.


def run_python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=os.environ | environment,
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_script(script, **environment):
    return run_python("-c", script, **environment).split()
