from pathlib import Path

import mypy.api


def test_types_flow_through_then_gather_and_await():
    cases = Path(__file__).with_name("typing_cases.py")
    report, _, status = mypy.api.run(["--strict", str(cases)])
    assert status == 0, report
