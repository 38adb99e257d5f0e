import contextlib
import sys

import pytest

if sys.platform == "win32":
    collect_ignore = ["test_fds.py", "test_maps.py"]  # they need POSIX even to be imported
elif sys.platform != "linux":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def later():
    """Calls each function that it is given once the test is over."""
    with contextlib.ExitStack() as stack:
        yield stack.callback
