import pytest

from tests.jit_checks import always_defer, default_warnings


@pytest.fixture
def ran(monkeypatch):
    """The programs that have run in place of regions, none of which waits to be worth it."""
    with default_warnings():
        yield always_defer(monkeypatch)
