import pytest

from tests.serving.cache.store import Store


@pytest.fixture
def store():
    store = Store(big=2, huge=3)
    yield store
    store.assert_all_freed_once()
