"""Waiting for other threads, with a limit."""

import threading
import time
from concurrent.futures import Future

LIMIT = 30


def until(condition):
    """Wait for a state that has no event of its own."""
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def in_thread(function, *args, name=None, **kwargs):
    """Call `function` on a new thread, and return a Future of the outcome."""
    future = Future()

    def call():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name=name, daemon=True).start()
    return future
