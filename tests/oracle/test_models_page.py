import re
import subprocess
import sys

from tools.operator_table import PAGE


def test_the_code_on_the_page_runs(tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))
    command = [sys.executable, "-c", code]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert len(printed.stdout.splitlines()) == 5
