import abc
import pickle

import numpy as np
import onnxruntime
import pytest
from onnxruntime import InferenceSession as ImportedEarlier

import lifeguard
import lifeguard.ort
from tests.ort import models
from tests.ort.models import FEED, X
from tests.ort.runs import native_session


class Wrapper(onnxruntime.InferenceSession):
    """A subclass as other packages write them, with names that the guarded session also has."""

    def __init__(self, model, **kwargs):
        super().__init__(model, **kwargs)
        self.model = model
        self.closed = self.handle = self._handle = self._executor = self._lease = "theirs"
        self.runs = 0

    def run(self, *args):
        self.runs += 1
        return super().run(*args)

    def __getstate__(self):
        return {"model": self.model}

    def __setstate__(self, state):
        self.__init__(state["model"])


class OldStyle(onnxruntime.InferenceSession, metaclass=abc.ABCMeta):
    def __init__(self, factor):
        onnxruntime.InferenceSession.__init__(self, models.tiny(factor))
        self.factor = factor

    def run(self, *args):
        return onnxruntime.InferenceSession.run(self, *args)

    def __reduce__(self):
        return type(self), (self.factor,)


@pytest.fixture
def installed():
    """Install for one test, and leave things as they were found."""
    found = dict(vars(onnxruntime.InferenceSession))
    lifeguard.ort.install()
    yield
    lifeguard.ort.uninstall()
    if vars(onnxruntime.InferenceSession) != found:
        lifeguard.ort.install()


pytestmark = pytest.mark.usefixtures("installed")


def assert_guarded(session):
    alive = native_session(session)
    np.testing.assert_array_equal(session.run(None, FEED)[0], 2 * X)
    session.run(None, FEED, onnxruntime.RunOptions())
    session._reference.handle.close()
    assert alive() is None
    with pytest.raises(lifeguard.ClosedError):
        session.run(None, FEED)


def test_a_name_imported_earlier_makes_guarded_sessions():
    session = ImportedEarlier(models.tiny(), providers=["CPUExecutionProvider"])
    assert isinstance(session, ImportedEarlier)
    assert isinstance(session, lifeguard.ort.InferenceSession)
    assert_guarded(session)


def test_a_subclass_keeps_its_overrides_and_attributes():
    session = Wrapper(models.tiny())
    assert isinstance(session, Wrapper)
    assert type(session).__name__ == "Wrapper"
    assert_guarded(session)
    assert (session.runs, session.closed, session.handle) == (3, "theirs", "theirs")


@pytest.mark.parametrize(
    "make",
    [lambda: ImportedEarlier(models.tiny()), lambda: Wrapper(models.tiny()), lambda: OldStyle(2)],
    ids=["stock", "getstate", "reduce"],
)
def test_pickling(make):
    session = make()
    twin = pickle.loads(pickle.dumps(session))
    assert type(twin) is type(session)
    assert_guarded(twin)
    assert_guarded(session)


def test_install_is_idempotent_and_uninstall_spares_existing_sessions():
    lifeguard.ort.install()
    guarded = ImportedEarlier(models.tiny())
    lifeguard.ort.uninstall()
    stock = ImportedEarlier(models.tiny())
    assert type(stock) is ImportedEarlier
    assert type(Wrapper(models.tiny())) is Wrapper
    assert not hasattr(stock, "close")
    lifeguard.ort.uninstall()
    assert_guarded(guarded)
    lifeguard.ort.install()
    np.testing.assert_array_equal(stock.run(None, FEED)[0], 2 * X)


@pytest.mark.skipif(
    not hasattr(ImportedEarlier, "_from_initialized_c_session"),
    reason="this onnxruntime has no model packages",
)
def test_a_session_that_skips_the_constructor():
    with lifeguard.ort.InferenceSession(models.tiny()) as source:
        session = ImportedEarlier._from_initialized_c_session(source._sess)
    assert session.get_session_options().intra_op_num_threads == 0
    with pytest.raises(NotImplementedError, match="model package"):
        session.set_providers(None)
    with pytest.raises(pickle.PicklingError, match="model package"):
        pickle.dumps(session)
    assert_guarded(session)
