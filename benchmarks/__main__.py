"""Run the benchmarks: `python -m benchmarks [NAME...]`. Each gets a process of its own."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness import machine

CPU_BENCHMARKS = sorted(
    path.stem
    for path in Path(__file__).parent.glob("*.py")
    if not path.stem.startswith(("_", "gpu", "harness", "jit_"))
)

print(machine(), flush=True)
failed = [
    name
    for name in sys.argv[1:] or CPU_BENCHMARKS
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode
]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
