import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    target = tmp_path_factory.mktemp("fixture") / "libfixture.so"
    source = Path(__file__).with_name("fixture.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", target, source], check=True)
    return target


@pytest.fixture
def path(compiled, tmp_path):
    """A copy of the C fixture that no other test has loaded."""
    return shutil.copy(compiled, tmp_path / "lib fixturé.so")
