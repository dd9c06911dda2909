"""Install Anabranch from a wheel and from a git URL, and run the demo outside the checkout.

The demo runs beside an `engine.py`, a `devices.py` and a `futures.py` of the user's own.
"""

import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = {"api": "", "devices": "devices", "futures": "futures", "engine": "engine"}


def run(*command, cwd=None):
    subprocess.run(list(map(str, command)), check=True, cwd=cwd)


def check(requirement, folder, environment):
    python = environment / "bin" / "python"
    run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "anabranch")
    run(python, "-m", "pip", "install", "--quiet", requirement)
    (package,) = environment.glob("lib/*/site-packages/anabranch")
    for source, installed in SOURCE_FOLDERS.items():
        for path in (CHECKOUT / source).rglob("*.*"):
            expected = package / installed / path.relative_to(CHECKOUT / source)
            if "__pycache__" not in path.parts and not expected.exists():
                sys.exit(f"{requirement} does not install {path.relative_to(CHECKOUT)}")
    run(python, "digits.py", cwd=folder)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        environment, project, wheels = (Path(scratch) / n for n in ("venv", "project", "wheels"))
        venv.create(environment, with_pip=True)
        shutil.copytree(CHECKOUT / "examples", project)
        for name in ("engine", "devices", "futures"):
            (project / f"{name}.py").write_text(f"raise SystemExit('imported my own {name}.py')\n")
        # By way of the source distribution, so that no stale file in build/ can get in.
        run(sys.executable, "-m", "build", "--quiet", "--outdir", wheels, CHECKOUT)
        check(next(wheels.glob("*.whl")), project, environment)
        check(f"git+{CHECKOUT.as_uri()}", project, environment)


if __name__ == "__main__":
    main()
