"""A stress test that hangs is stopped, and says where every thread was and how to repeat it."""

import os
import subprocess
import sys
from pathlib import Path

HANGS = """
import threading

def stuck_on_purpose():
    threading.Event().wait()

def test_it():
    threading.Thread(target=stuck_on_purpose, daemon=True).start()
    threading.Event().wait()
"""


def test_a_hang_ends_with_the_seed_and_all_stacks(tmp_path):
    conftest = Path(__file__).with_name("conftest.py").read_text(encoding="utf-8")
    (tmp_path / "conftest.py").write_text(f"{conftest}\nWATCHDOG_SECONDS = 1\n", encoding="utf-8")
    (tmp_path / "test_hangs.py").write_text(HANGS, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pytest_timeout", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"ANABRANCH_SEED": "1234", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "ANABRANCH_SEED=1234" in done.stdout
    assert "in stuck_on_purpose" in done.stdout
