"""Threads of our own. They are real threads under gevent too, and daemons."""

import threading
from collections.abc import Callable

from .._stdlib import start_new_thread, threads_are_greenlets


class OwnThread(threading.Thread):
    """The type by which an audit tells our threads from a user's."""


def spawn(work: Callable[[], object], name: str = "lifeguard") -> bool:
    """Call `work` on a new thread, without blocking. False if no thread can be started."""

    def start() -> None:
        try:
            OwnThread(target=work, name=name, daemon=True).start()
        except RuntimeError:
            work()

    # `Thread.start` locks and waits, which the collector must not do, so a bare thread calls it.
    try:
        start_new_thread(work if threads_are_greenlets() else start, ())
    except RuntimeError:
        return False
    return True
