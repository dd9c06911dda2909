import pytest

from tests.rigs import rig_for


@pytest.fixture(autouse=True)
def rig():
    """Skips, with the reason, where there is no GPU."""
    rig = rig_for("cuda")
    yield rig
    rig.device.xp.cuda.Device(0).synchronize()


@pytest.fixture
def cupy(rig):
    return rig.device.xp
