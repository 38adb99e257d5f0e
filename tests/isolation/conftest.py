import pytest

import lifeguard
from tests.isolation.engine import Engine


@pytest.fixture(scope="module")
def shared():
    """For tests that kill nothing. The grace is long, as a busy machine must not cause a kill."""
    with lifeguard.isolate(Engine, grace=30, name="engine") as engine:
        yield engine


@pytest.fixture
def begun(tmp_path):
    return tmp_path / "begun"


@pytest.fixture
def go(tmp_path):
    return tmp_path / "go"
