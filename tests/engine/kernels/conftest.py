import pytest

from tests.engine.kernels.helpers import reseed


@pytest.fixture(autouse=True)
def _same_numbers_and_no_failed_builds(logged):
    reseed()
    yield
    assert not logged()
