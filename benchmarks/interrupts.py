"""The time from Ctrl-C to its `KeyboardInterrupt`, at random moments of each kind of work."""

import json
import statistics
import subprocess
import sys
from collections import defaultdict

from benchmarks.harness import duration, report

if __name__ == "__main__":
    command = [sys.executable, "-m", "tests.stress.interrupted", "0", "800"]
    delays = defaultdict(list)
    for line in subprocess.check_output(command, text=True).splitlines():
        record = json.loads(line)
        delays[record["work"]].append(record["wall"])
    for work, seconds in delays.items():
        slowest, median = max(seconds), duration(statistics.median(seconds))
        label = f"Ctrl-C during {work}, slowest of {len(seconds)}"
        report(label, duration(slowest), slowest < 0.1, "< 100 ms", f"median {median}")
