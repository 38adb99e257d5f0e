"""Shutting down on a signal that would otherwise skip atexit.

The handler cannot shut down on the spot, because the main thread may be inside a lease. It raises
SystemExit to unwind that thread. The shutdown then runs before non-daemon threads are joined, since
they may be in calls that only it will cancel. Until it begins, the backstop bounds all this.

SystemExit unwinds asyncio's tasks, since `asyncio.run` cancels them. It would pass by Trio's and
gevent's, so those are stopped in their own ways.
"""

import os
import signal
import sys
import time
from functools import partial
from typing import Any

from .._gate import gate
from .._platform.backstop import backstop
from .._platform.loops import cancel_trio_run
from .._platform.stdlib import before_joining_threads, run_atexit_hooks
from .._platform.timer import Later, timer
from .arguments import wrong_type
from .collector import in_collector
from .exit import afterwards, exiting, run_exit, skip_teardown, time_to_die
from .handlers import Handler, forget_repeat, repeat_after_finalizer
from .log import log
from .node import acting
from .process import process
from .shutdown import shutdown
from .sigterm import is_default

_SOON = 0.05  # seconds

_earlier: dict[int, Any] = {}
_put_off: dict[int, float] = {}  # the signals that wait for a better moment, and since when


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
        earlier = signal.signal(number, _handler)
        if earlier is not _handler:
            _earlier[number] = signal.SIG_DFL if is_default(earlier) else earlier
        _handler.guard(number)


def _handle(number: int) -> None:
    if backstop is not None and exiting():
        backstop.call_off()
    if process.halted and not afterwards:
        _pass_on(number)
        return
    if not afterwards:
        afterwards.append(partial(_pass_on, number))
    if exiting():
        return
    # Each time, since the signal may come again just here, and its SystemExit skip the rest.
    timer.watch(Later(_hurry_the_unwinding), time.monotonic() + max(time_to_die(), _SOON))
    if _must_wait(number):
        _send_again_soon(number)
        return
    _put_off.pop(number, None)
    forget_repeat(number)
    if backstop is not None:
        backstop.hush()
    try:
        before_joining_threads(_shut_down)
    except RuntimeError:  # the main thread has unwound already, and is joining the others
        _shut_down()
        return
    if cancel_trio_run():
        sys.excepthook = partial(_unless_cancelled, sys.excepthook)
    else:
        sys.unraisablehook = partial(_on_ignored, sys.unraisablehook, number)
        raise SystemExit(128 + number)


_handler = Handler(_handle)


def _must_wait(number: int) -> bool:
    """A finalizer would swallow SystemExit, and a destructor would be cut short by it."""
    since = _put_off.setdefault(number, time.monotonic())
    if repeat_after_finalizer(number) or in_collector():
        return True
    running = acting()
    for node, _ in running:
        gate.watch(node, _handler, partial(_send_again, number))
    return bool(running) and time.monotonic() < since + time_to_die()


def _on_ignored(hook: Any, number: int, ignored: Any) -> None:
    """A weak reference's callback, or one from C, looks like any function until it has raised."""
    hook(ignored)
    if ignored.exc_type is SystemExit and ignored.exc_value.code == 128 + number:
        sys.unraisablehook = hook
        _put_off[number] = time.monotonic()
        _send_again_soon(number)


def _unless_cancelled(hook: Any, kind: type[BaseException], *details: object) -> None:
    if not issubclass(kind, sys.modules["trio"].Cancelled):
        hook(kind, *details)


def _shut_down() -> None:
    if backstop is not None:
        backstop.call_off()
    me = gate.current_holder()
    for node in gate.nodes():
        for holder, _, _ in node.leases():
            greenlet = holder and holder.thread == me.thread and holder.greenlet
            if greenlet and greenlet is not me.greenlet and greenlet() is not None:
                sys.modules["gevent"].kill(greenlet())
    run_exit()


def _send_again_soon(number: int) -> None:
    if backstop is not None and backstop.waited() is not None:
        backstop.remind()
    else:
        timer.watch(Later(partial(_send_again, number)), time.monotonic() + _SOON)


def _send_again(number: int) -> None:
    if exiting() or number not in _put_off:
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
        skip_teardown()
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
        skip_teardown()
        os._exit(status)
