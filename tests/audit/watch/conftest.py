import contextlib
import sys

import pytest

if sys.platform != "linux":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def later():
    """Calls each function that it is given once the test is over."""
    with contextlib.ExitStack() as stack:
        yield stack.callback
