import os
import signal
import sys

import pytest

from tests import platforms

# Without this, importing onnxruntime starts a thread that contacts an outside host.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A background job starts with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["pytester"]


@pytest.fixture
def pytester(pytester, monkeypatch):
    """On a CI server, pytest would repeat each failure in full in its summary."""
    for name in ("CI", "BUILD_NUMBER"):
        monkeypatch.delenv(name, raising=False)
    return pytester


class Graveyard(list):
    """Makes handles whose value is their name, and lists the destroyed ones in order."""

    def __call__(self, name, **options):
        from lifeguard import Handle

        return Handle(name, self.append, name=name, **options)


@pytest.fixture
def gone():
    return Graveyard()


def pytest_configure(config):
    if sys.platform != "linux":
        config.addinivalue_line(
            "filterwarnings", "ignore:.*threads that C code starts cannot be seen"
        )


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := platforms.reason_to_skip(item.nodeid):
            item.add_marker(pytest.mark.skip(reason=reason))
