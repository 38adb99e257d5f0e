import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lifeguard import Handle
from tests.calls.engine import Engine


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def handle(engine):
    with Handle(engine, None, name="engine", cancel=Engine.interrupt) as handle:
        yield handle


@pytest.fixture
def blocked_executor():
    """An executor whose only thread is busy until `release` is set, or the test ends."""
    with ThreadPoolExecutor(1) as executor:
        executor.release = threading.Event()
        executor.submit(executor.release.wait)
        yield executor
        executor.release.set()
