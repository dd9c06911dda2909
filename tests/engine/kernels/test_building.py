"""Which program compiles kernels, and that it ends with its parent."""

import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from anabranch.engine.kernels.numba import building
from tests.rigs import TIMEOUT


def test_a_frozen_application_has_no_python_to_start(monkeypatch):
    assert building.find_python() == sys.executable
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert building.find_python() is None


@pytest.mark.parametrize("name", [None, "", "uwsgi", "python-app", "gone/python"])
def test_an_application_that_embeds_python_is_not_started_again(monkeypatch, tmp_path, name):
    for application in ("uwsgi", "python-app"):
        (tmp_path / application).touch(0o700)
    monkeypatch.setattr(sys, "executable", name and str(tmp_path / name))
    assert Path(building.find_python()).is_relative_to(sys.exec_prefix)
    monkeypatch.setattr(sys, "exec_prefix", str(tmp_path))
    assert building.find_python() is None


def test_a_failure_of_the_compiling_process_is_told_with_its_output():
    with pytest.raises(building.BuildError, match="PYTHONHASHSEED"):
        list(building.build(sys.executable, ["x" * 200_000], {"PYTHONHASHSEED": "no number"}))
    assert not building._running


# The builder finds a stand-in for the package, which says that it has begun and never ends.
STUCK = """
import os, threading
with open(os.environ["BEGUN"], "w") as pipe:
    print(os.getpid(), file=pipe)
threading.Event().wait()
"""
PARENT = """
import os, sys, threading
from anabranch.engine.kernels.numba import building

settings = {"PYTHONPATH": sys.argv[1], "BEGUN": sys.argv[1] + "/begun"}
codes = building.build(sys.executable, ["kernel"], settings)
threading.Thread(target=list, args=[codes], daemon=True).start()
exec(input())
"""
ENDINGS = {
    "exit": "pass",
    "_exit": "os._exit(0)",
    "SIGTERM": "os.kill(os.getpid(), 15)",
    "SIGKILL": "os.kill(os.getpid(), 9)",
    "a forked child lives on": "os.fork() or os.read(0, 1); os._exit(0)",
}


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="waits for another's child")
@pytest.mark.parametrize(
    ("ending", "platform"),
    [*((name, "linux") for name in ENDINGS), ("a forked child lives on", "other")],
)
def test_the_compiling_process_never_outlives_its_parent(tmp_path, ending, platform):
    (tmp_path / "anabranch.py").write_text(STUCK)
    # Elsewhere the kernel does not help, and only the pipe tells.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.platform = {platform!r}")
    os.mkfifo(tmp_path / "begun")
    command = [sys.executable, "-W", "ignore", "-c", PARENT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as parent:
        builder = os.pidfd_open(int((tmp_path / "begun").read_text()))
        try:
            print(ENDINGS[ending], file=parent.stdin, flush=True)
            parent.wait(TIMEOUT)
            has_ended = select.select([builder], [], [], TIMEOUT)[0]
            if not has_ended:
                signal.pidfd_send_signal(builder, signal.SIGKILL)
            assert has_ended
        finally:
            os.close(builder)
