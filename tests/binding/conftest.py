import ctypes
import shutil
from ctypes.util import find_library
from pathlib import Path

import pytest

from tests import native


@pytest.fixture(scope="session")
def emitter_path(tmp_path_factory):
    return native.build(Path(__file__).with_name("emitter.c"), tmp_path_factory.mktemp("emitter"))


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    return native.build(Path(__file__).with_name("fixture.c"), tmp_path_factory.mktemp("fixture"))


@pytest.fixture
def path(compiled, tmp_path):
    """A copy of the C fixture that no other test has loaded."""
    return shutil.copy(compiled, tmp_path / "lib fixturé.so")


@pytest.fixture(params=["ctypes", "cffi"])
def flavour(request):
    return request.param


def needs_library(name):
    try:  # under QEMU, the one that is found is the host's
        is_there = (path := find_library(name)) and ctypes.CDLL(path)
    except OSError:
        is_there = False
    return pytest.mark.skipif(not is_there, reason=f"needs lib{name}")
