"""What packages do to a stock session also works under install()."""

import abc
import gc
import pickle
import weakref

import onnxruntime
import pytest

import lifeguard
from tests.ort import models
from tests.ort.models import FEED, FOREVER, X
from tests.ort.runs import native_session, until_running, with_threads
from tests.ort.test_install import installed  # noqa: F401
from tests.waiting import LIMIT, in_thread

pytestmark = pytest.mark.usefixtures("installed")

Stock = onnxruntime.InferenceSession
CPU = ["CPUExecutionProvider"]


def factor(session):
    return session.run(None, FEED)[0][0, 1] / X[0, 1]


def test_a_call_that_names_the_stock_class_is_guarded():
    class Explicit(Stock):
        def run(self, names, feed):
            return Stock.run(self, names, feed)

        def set_providers(self, providers):
            return Stock.set_providers(self, providers)

    session = Explicit(models.slow(), with_threads(1))
    session.set_providers(CPU)
    run = in_thread(session.run, None, FOREVER)
    until_running()
    session.close()
    assert type(run.exception(LIMIT)) is lifeguard.CallCancelledError


@pytest.mark.parametrize("base", [type, abc.ABCMeta])
def test_class_hooks_see_only_the_classes_that_were_written(base):
    seen = []

    class Registry(base):
        def __init__(cls, *args, **kwargs):
            seen.append(cls.__name__)

    class Base(Stock, metaclass=Registry):
        def __init_subclass__(cls, *, task):
            seen.append(task)

    class Tagger(Base, task="tagging"):
        __slots__ = ("label",)

    with Tagger(models.tiny()) as session:
        session.label = "mine"
        assert isinstance(session, Tagger) and factor(session) == 2
    assert seen == ["Base", "tagging", "Tagger"]


def test_a_mixin_after_the_stock_class_keeps_its_names():
    class Closing:
        def close(self):
            return "theirs"

    class Mixed(Stock, Closing):
        pass

    session = Mixed(models.tiny(), owner="a team", name=7)  # stock ignores unknown keywords
    assert session.close() == "theirs" and factor(session) == 2
    session.handle.close()


def test_a_subclass_with_its_own_way_to_load():
    class Reversed(Stock):
        def __init__(self, model):
            self.loads = 0
            super().__init__(model)

        def _create_inference_session(self, *args):
            self.loads += 1
            stored, self._model_bytes = self._model_bytes, self._model_bytes[::-1]
            super()._create_inference_session(*args)
            self._model_bytes = stored

    with Reversed(models.tiny(3)[::-1]) as session:
        session.set_providers(CPU)
        assert (factor(session), session.loads) == (3, 2)
        alive = native_session(session)
        with pytest.raises(pickle.PicklingError, match="its own way to load"):
            pickle.dumps(session._reference)
    assert alive() is None


def test_a_subclass_can_be_collected():
    class Local(Stock):
        pass

    Local(models.tiny()).close()
    alive = weakref.ref(Local)
    del Local
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("free", [delattr, lambda *place: setattr(*place, None)])
def test_freeing_the_native_session_and_loading_it_again(free):
    with Stock(models.tiny()) as session:
        alive = native_session(session)
        for name in "_inputs_meta", "_sess", "_sess":
            free(session, name)
        assert alive() is None and session._sess is None
        with pytest.raises(lifeguard.ClosedError, match="set_providers"):
            factor(session)
        session.set_providers(CPU)
        assert factor(session) == 2 and session.get_inputs()[0].name == "x"


def test_freeing_takes_nothing_from_a_share():
    session = Stock(models.tiny())
    with session.share() as share:
        del session._sess
        assert session.closed and factor(share) == 2


def test_dropping_the_bytes():
    class Model(bytes):
        def __del__(self):
            freed.append(True)

    freed = []
    with Stock(Model(models.tiny())) as session:
        session._model_bytes = None
        assert freed and factor(session) == 2
        with pytest.raises(RuntimeError, match="_model_bytes were dropped"):
            session.set_providers(CPU)


def test_initializing_again_frees_the_old_model():
    with Stock(models.tiny()) as session:
        alive = native_session(session)
        session.__init__(models.tiny(5))
        assert alive() is None and factor(session) == 5
