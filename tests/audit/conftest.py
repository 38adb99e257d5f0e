import gc

import pytest

from lifeguard import Lease
from lifeguard.audit import _verdict


@pytest.fixture
def keep():
    """Keeps a handle or lease referenced until the test is over, then ends it."""
    kept = []

    def add(thing):
        kept.append(thing)
        return thing

    yield add
    for thing in reversed(kept):
        thing.release() if isinstance(thing, Lease) else thing.close()


@pytest.fixture
def impatient(monkeypatch):
    """For leaks that are known to last."""
    monkeypatch.setattr(_verdict, "GRACE", 0.01)


@pytest.fixture
def patient(monkeypatch):
    """For work that is known to end, however slow the machine."""
    monkeypatch.setattr(_verdict, "GRACE", 30)
    monkeypatch.setattr(_verdict, "_MOMENT", 30)


@pytest.fixture(autouse=True)
def only_audits_collect(monkeypatch):
    """No chance pass clears a suspect, and an audit's own passes skip the rest of the suite."""
    monkeypatch.setattr(_verdict, "_MOMENT", 0)
    gc.disable()
    gc.freeze()
    yield
    gc.unfreeze()
    gc.enable()
