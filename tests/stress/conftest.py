"""The seed and the watchdog of the stress tests."""

import logging
import os
import random
import sys
import threading
import traceback
from pathlib import Path

import pytest

from anabranch.engine.threads import cores
from tests.stress.harness import FORM, amount

# The short form is the same every time. The long one tries something new.
SEED = int(os.environ.get("ANABRANCH_SEED") or amount(0, random.randrange(1 << 32)))
WATCHDOG_SECONDS = amount(600, 3600)


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(WATCHDOG_SECONDS, func_only=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = [
            f"{names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
            for ident, frame in sys._current_frames().items()
            if ident != threading.get_ident()
        ]
        report.sections.append(("the other threads", "\n".join(stacks)))
        report.sections.append(("to repeat", f"ANABRANCH_STRESS={FORM} ANABRANCH_SEED={SEED}"))
    return report


@pytest.fixture
def rng(request):
    """Each test has its own sequence, so it can be repeated alone."""
    return random.Random(f"{SEED} {request.node.name}")


@pytest.fixture
def fast_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture(autouse=True)
def cores_counted_once(monkeypatch):
    """Each new engine reads the system's CPU quotas, and a test here may make thousands."""
    quotas = list(cores._quotas())
    monkeypatch.setattr(cores, "_quotas", lambda: quotas)


@pytest.fixture(autouse=True)
def no_internal_errors():
    """Many errors go unread here, on purpose. Anything else in the log fails the test.

    Nothing is passed on to pytest, whose records would keep every error and its frames alive.
    """
    log, complaints = logging.getLogger("anabranch"), []

    def note(record):
        if "nobody read" not in record.msg:
            complaints.append(logging.Formatter().format(record))
        return False

    log.addFilter(note)
    yield
    log.removeFilter(note)
    assert not complaints, "\n".join(complaints[:3])
