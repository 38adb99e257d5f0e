"""What differs between platforms for the tests: signals, and which tests cannot run.

`send_signal` signals this process as if from outside, and `killed_by` is the status if that ends
it. `conftest.py` skips the tests listed here. A pattern is matched against a test's id, less its
leading "tests/".
"""

import ctypes
import os
import signal
import sys
from fnmatch import fnmatchcase

if sys.platform == "win32":
    send_signal = signal.raise_signal  # os.kill would end the process outright

    def killed_by(number):
        return 3

else:

    def send_signal(number):
        os.kill(os.getpid(), number)

    def killed_by(number):
        return -number


_WINDOWS = {
    "Windows has no fork": ["*fork*"],
    "Windows has no interval timer": [
        "core/test_collector.py::test_collector_callbacks_do_not_swallow_ctrl_c*",
        "*ctrl_c_at_any_instant*",
        "requests/test_process.py::test_a_signal_handler_may_close*",
    ],
}

_WINE = {"Trio needs a socket control that Wine 8 lacks": ["*trio*"]}

_SKIPPED = {"win32": _WINDOWS}.get(sys.platform, {})
if sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version"):
    _SKIPPED |= _WINE


def reason_to_skip(test_id):
    name = test_id.removeprefix("tests/")
    matches = (why for why, each in _SKIPPED.items() if any(fnmatchcase(name, p) for p in each))
    return next(matches, None)
