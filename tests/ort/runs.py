"""Watching stock runs and native sessions from outside."""

import os
import sys
import time
import types
import weakref

import onnxruntime
import psutil

from tests.waiting import until

UNWINDS_DAEMONS = sys.version_info < (3, 13)

_RUN_METHODS = {"run", "invoke", "run_with_iobinding", "run_with_ortvaluevector"}
_STOCK_FILE = onnxruntime.capi.onnxruntime_inference_collection.__file__
_DIRECT = "StockCall.invoke"  # which calls the native session itself, for a usual feed


def native_runs():
    """Count the threads that are inside a native run, which has let go of the GIL."""
    codes = [frame.f_code for frame in sys._current_frames().values()]
    stock = [code for code in codes if code.co_filename == _STOCK_FILE]
    direct = [code for code in codes if code.co_qualname == _DIRECT]
    return len(direct) + sum(code.co_name in _RUN_METHODS for code in stock)


def until_running(count=1):
    until(lambda: native_runs() == count)


def native_session(session):
    """A weak reference, which dies when the native session is deleted."""
    return weakref.ref(session._sess)


def threads():
    return {thread.id for thread in psutil.Process().threads()}


def resident_bytes():
    assert not os.environ.get("MALLOC_PERTURB_"), "run this child with env=children.UNPOISONED"
    return psutil.Process().memory_info().rss


def with_threads(count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count
    options.log_severity_level = 4  # a terminated run is logged as an error
    return options


class _Linger:
    def __init__(self, thread):
        self.task = f"/proc/self/task/{thread.native_id}"

    def __del__(self, access=os.access, sleep=time.sleep):
        while access(self.task, 0):
            sleep(0.01)


def linger_at_exit(thread):
    """Hold the interpreter in its teardown until a daemon thread's run has come back.

    Without this, whether an unguarded run crashes the exit is a matter of timing. From Python 3.13
    the thread may be parked for ever instead, so there this does nothing.
    """
    if UNWINDS_DAEMONS:
        module = sys.modules["linger"] = types.ModuleType("linger")
        module.linger = _Linger(thread)
