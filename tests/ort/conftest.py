import pytest

from lifeguard.ort import InferenceSession, Runtime
from tests.ort import models
from tests.ort.runs import with_threads


@pytest.fixture
def tiny():
    with InferenceSession(models.tiny(), name="tiny") as session:
        yield session


@pytest.fixture
def slow():
    with InferenceSession(models.slow(), with_threads(1), name="slow") as session:
        yield session


@pytest.fixture(params=["InferenceSession", "Runtime"])
def load(request):
    if request.param == "InferenceSession":
        yield InferenceSession
    else:
        with Runtime() as runtime:
            yield runtime.session


@pytest.fixture
def tiny_path(tmp_path):
    path = tmp_path / "tiny.onnx"
    path.write_bytes(models.tiny())
    return path


@pytest.fixture
def slow_path(tmp_path):
    path = tmp_path / "slow.onnx"
    path.write_bytes(models.slow())
    return path
