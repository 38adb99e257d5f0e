"""Chores that must not run on the calling thread. Each gets a thread that ends with it."""

import _thread
import threading
from collections.abc import Callable


def spawn(chore: Callable[[], object]) -> bool:
    """Start a chore without taking a lock. False if no thread can be started."""

    def start() -> None:
        try:
            threading.Thread(target=chore, name="lifeguard", daemon=True).start()
        except RuntimeError:
            chore()

    # `Thread.start` locks and waits, which the collector must not do, so a bare thread calls it.
    try:
        _thread.start_new_thread(start, ())
    except RuntimeError:
        return False
    return True
