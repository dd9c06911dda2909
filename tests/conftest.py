import gc
import logging
import re

import pytest
from hypothesis import HealthCheck, settings

import anabranch as ab
from tests.rigs import rig_for

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Many tests collect garbage, and each time would go through all the modules and test items."""
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption(
        "--skip-uninstalled",
        action="store_true",
        help="skip the files that need a package which is not installed, as on a borrowed GPU",
    )


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and collector.config.getoption("--skip-uninstalled"):
        missing = re.search(
            r"ModuleNotFoundError: [^'\n]*?(?:'|import of )(\w+)", report.longreprtext
        )
        if missing and missing[1] not in ("anabranch", "tests", "cupy"):
            report.outcome = "skipped"
            report.longrepr = str(collector.path), 0, f"needs {missing[1]}"
    return report


@pytest.fixture
def engine():
    """Four workers whatever the machine, so that barriers of up to four parties are met."""
    engine = ab.Engine(threads=4)
    yield engine
    engine.close(cancel=True)


@pytest.fixture
def logged():
    """A function that gives the errors that Anabranch has logged during the test."""
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    gc.collect()
    logging.getLogger("anabranch").addHandler(handler)

    def errors():
        gc.collect()
        return [
            record.exc_info[1] if record.exc_info else record.getMessage() for record in records
        ]

    yield errors
    logging.getLogger("anabranch").removeHandler(handler)


@pytest.fixture(params=["sim", "cuda"])
def rig(request):
    """An accelerator, and the means to stall its streams."""
    rig = rig_for(request.param)
    yield rig
    if request.param == "cuda":
        rig.device.xp.cuda.Device(0).synchronize()
