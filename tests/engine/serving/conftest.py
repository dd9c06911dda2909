import pytest

from anabranch.engine.serving.batch_checks import Checks


@pytest.fixture
def past_the_checks(monkeypatch):
    """Batchers act as if their early batches had agreed with single runs."""
    monkeypatch.setattr(Checks, "are_due", lambda self, requests: False)
