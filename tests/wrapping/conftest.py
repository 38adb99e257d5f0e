from ctypes.util import find_library
from pathlib import Path

import pytest

from tests import native


@pytest.fixture(scope="session")
def emitter_path(tmp_path_factory):
    return native.build(Path(__file__).with_name("emitter.c"), tmp_path_factory.mktemp("emitter"))


@pytest.fixture(params=["ctypes", "cffi"])
def flavour(request):
    return request.param


def needs_library(name):
    return pytest.mark.skipif(find_library(name) is None, reason=f"needs lib{name}")
