import pytest

import anabranch as ab
from tests.engine.cluster.sites import Door, Site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two workers of two threads each, for the tests that kill nothing."""
    workers = {"a": [], "b": ["--resources", "GPU=1"]}
    with Site(tmp_path_factory.mktemp("site"), workers) as site:
        yield site


@pytest.fixture
def cluster(site):
    cluster = ab.Cluster(site.client)
    yield cluster
    cluster.close(cancel=True)


@pytest.fixture
def door(tmp_path):
    return Door(tmp_path / "door")
