"""Threads of our own. They are real threads under gevent too, and daemons."""

import threading
from collections.abc import Callable
from time import monotonic

from .stdlib import sleep, start_new_thread, threads_are_greenlets

starting: set[object] = set()  # one item for each `spawn` whose thread has not begun


class OwnThread(threading.Thread):
    """The type by which an audit tells our threads from a user's."""


def spawn(work: Callable[[], object], name: str = "lifeguard") -> bool:
    """Call `work` on a new thread, without blocking. False if no thread can be started."""

    def begin() -> None:
        starting.discard(token)
        work()

    def start() -> None:
        try:
            OwnThread(target=begin, name=name, daemon=True).start()
        except RuntimeError:
            begin()

    token = object()
    # `Thread.start` locks and waits, which the collector must not do, so a bare thread calls it.
    try:
        starting.add(token)
        start_new_thread(begin if threads_are_greenlets() else start, ())
    except BaseException as error:
        starting.discard(token)
        if isinstance(error, RuntimeError):
            return False
        raise
    return True


def finish_starting(seconds: float) -> None:
    """Wait until every thread that was asked for has begun.

    With no GIL, starting a thread takes a mutex of the interpreter's. If the exit freezes a daemon
    thread that has just been handed that mutex, it then waits for it for ever.
    """
    limit = monotonic() + seconds
    while starting and monotonic() < limit:
        sleep(0.001)
