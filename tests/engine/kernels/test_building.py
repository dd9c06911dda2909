"""Which program compiles kernels, and that it ends with its parent."""

import ast
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from anabranch.engine.kernels.numba import building
from anabranch.engine.kernels.numba.kernel_cache import has_numba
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


@pytest.mark.skipif(not has_numba(), reason="needs the jit extra")
def test_the_builder_imports_nothing_of_ours_that_is_outside_the_caches_key():
    report = """
import sys
files = {name: getattr(module, "__file__", None) for name, module in sys.modules.copy().items()}
sys.exit(repr(files))
"""
    with pytest.raises(building.BuildError) as ending:
        list(building.build(sys.executable, ["def kernel(table): return 0", report], {}))
    files = ast.literal_eval(str(ending.value).splitlines()[-1])
    ours = ("__main__", "anabranch", "kernel_builder")
    loaded = {Path(file) for name, file in files.items() if file and name.startswith(ours)}
    assert len(loaded) > 5 and loaded <= set(building.builder_files())
    # Nor does a function that only some other kernel calls.
    for path in building.builder_files():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "anabranch" not in ast.unparse(node), path


@pytest.mark.skipif(not has_numba(), reason="needs the jit extra")
def test_a_change_to_any_file_or_constant_of_the_builder_changes_the_key(monkeypatch, tmp_path):
    from anabranch.engine.kernels.numba import objects

    copy = shutil.copytree(Path(building.builder.__file__).parent, tmp_path / "builder")
    monkeypatch.setattr(building.builder, "__file__", str(copy / "main.py"))
    monkeypatch.setattr(objects, "_toolchain", objects._toolchain.__wrapped__)
    names = [objects.file_name("kernel")]
    for path in copy.rglob("*.py"):
        path.write_text(path.read_text() + "changed = True")
        names.append(objects.file_name("kernel"))
    for constant in building.CONSTANTS:
        monkeypatch.setitem(building.CONSTANTS, constant, 0)
        names.append(objects.file_name("kernel"))
    assert len(set(names)) == len(names) > 10


# The builder finds a stand-in for llvmlite, which says that it has begun and never ends.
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
    (tmp_path / "llvmlite.py").write_text(STUCK)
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
