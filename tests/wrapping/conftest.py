import shutil
import subprocess
from ctypes.util import find_library
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def emitter_path(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    target = tmp_path_factory.mktemp("emitter") / "libemitter.so"
    source = Path(__file__).with_name("emitter.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", target, source], check=True)
    return target


@pytest.fixture(params=["ctypes", "cffi"])
def flavour(request):
    return request.param


def needs_library(name):
    return pytest.mark.skipif(find_library(name) is None, reason=f"needs lib{name}")
