import shutil
from pathlib import Path

import pytest

from tests import native


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    return native.build(Path(__file__).with_name("fixture.c"), tmp_path_factory.mktemp("fixture"))


@pytest.fixture
def path(compiled, tmp_path):
    """A copy of the C fixture that no other test has loaded."""
    return shutil.copy(compiled, tmp_path / "lib fixturé.so")
