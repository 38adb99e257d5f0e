"""A stand-in for a native library, and ways to call it."""

import asyncio
import contextvars
import threading
from functools import partial

import trio

import lifeguard
from tests.waiting import LIMIT, in_thread, until


class Interrupted(Exception):
    pass


class Engine:
    """Like SQLite, it loses an interrupt that comes while nothing is working."""

    def __init__(self):
        self.working = set()
        self.interrupts = 0

    def work(self):
        """Fail when interrupted."""
        self.working.add(stop := threading.Event())
        try:
            assert stop.wait(LIMIT), "nothing interrupted this call"
            raise Interrupted
        finally:
            self.working.discard(stop)

    def interrupt(self):
        self.interrupts += 1
        for stop in self.working.copy():
            stop.set()

    def until_working(self, count=1):
        until(lambda: len(self.working) == count)


def never_called(value):
    raise AssertionError("this call should not have started")


def work_under_a_lease(handle):
    """A binding that knows nothing of `call`: it only gives its lease an `on_cancel`."""
    stop = threading.Event()
    with handle.lease(on_cancel=stop.set) as engine:
        engine.working.add(stop)
        assert stop.wait(LIMIT), "nothing cancelled this lease"
        engine.working.discard(stop)
    return "stopped"


def in_this_context(function, *args, **kwargs):
    """`in_thread`, in a copy of the current context."""
    return in_thread(contextvars.copy_context().run, partial(function, *args, **kwargs))


def _submitted(*args, **kwargs):
    return lifeguard.submit(*args, **kwargs).result(LIMIT)


def _in_asyncio(*args, **kwargs):
    return asyncio.run(lifeguard.acall(*args, **kwargs))


def _in_trio(*args, **kwargs):
    return trio.run(partial(lifeguard.acall, *args, **kwargs))


WAYS = {
    "call": lifeguard.call,
    "interruptible": partial(lifeguard.call, interruptible=True),
    "submit": _submitted,
    "asyncio": _in_asyncio,
    "trio": _in_trio,
}
