"""Run the benchmarks: `python -m benchmarks [NAME...]`. Each gets a process of its own."""

import subprocess
import sys

from benchmarks.harness import machine

CPU_BENCHMARKS = ["scheduling", "futures", "minilm", "compiling", "text", "passes"]

print(machine(), flush=True)
failed = [
    name
    for name in sys.argv[1:] or CPU_BENCHMARKS
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode
]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
