import pytest

from tests.real.lab.bench import require_isolation


@pytest.fixture(autouse=True)
def loopback_only():
    require_isolation()
