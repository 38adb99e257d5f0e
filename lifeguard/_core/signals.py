"""Shutting down on a signal that would otherwise skip atexit.

The handler cannot shut down on the spot, because the main thread may be inside a lease. It raises
SystemExit to unwind that thread. The shutdown then runs before non-daemon threads are joined, since
they may be in calls that only it will cancel.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

from .._platform.stdlib import before_joining_threads, run_atexit_hooks
from .._platform.timer import Later, timer
from .arguments import wrong_type
from .collector import in_collector
from .exit import afterwards, exit_timeout, exiting, run_exit
from .log import log
from .process import process
from .shutdown import shutdown

_SOON = 0.05  # seconds

_earlier: dict[int, Any] = {}


def close_on_signals(*signals: int) -> None:
    """On these signals (SIGTERM if none is given): unwind the main thread, shut down, and then
    call the signal's earlier Python handler, or die by the signal if it had none.
    """
    for number in signals:
        if isinstance(number, bool) or not isinstance(number, int):
            raise wrong_type("each signal", "a signal number", number)
        fatal = (getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP"))
        if number not in signal.valid_signals() or number in fatal:
            raise ValueError(f"signal {number!r} cannot be handled")
    for number in signals or [signal.SIGTERM]:
        earlier = signal.signal(number, _handle)
        if earlier is not _handle:
            _earlier[number] = earlier


def _handle(number: int, frame: FrameType | None) -> None:
    if process.halted and not afterwards:
        _pass_on(number)
        return
    if not afterwards:
        afterwards.append(partial(_pass_on, number))
        timer.watch(Later(_hurry_the_unwinding), time.monotonic() + max(exit_timeout(), _SOON))
    if exiting():
        return
    if in_collector() or any(f.f_code.co_name == "__del__" for f, _ in walk_stack(frame)):
        # An exception would be swallowed here.
        timer.watch(Later(partial(_send_again, number)), time.monotonic() + _SOON)
        return
    try:
        before_joining_threads(run_exit)
    except RuntimeError:  # the main thread has unwound already, and is joining the others
        run_exit()
    else:
        raise SystemExit(128 + number)


def _send_again(number: int) -> None:
    if exiting():
        return
    if sys.platform == "win32":  # where `os.kill` ends the process outright
        signal.raise_signal(number)
    else:  # only this wakes the main thread
        os.kill(os.getpid(), number)


def _hurry_the_unwinding() -> None:
    """The main thread may be waiting for a call on another, as the end of `asyncio.run` does."""
    if not exiting():
        for error in shutdown(timeout=0).errors:
            log("a destructor failed", error)


def _pass_on(number: int) -> None:
    earlier = _earlier[number]
    if not callable(earlier) or earlier is signal.default_int_handler:
        _flush()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        return
    try:
        earlier(number, None)
    except SystemExit as request:  # too late for the interpreter to honour
        status = request.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
        run_atexit_hooks()
        _flush()
        os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
