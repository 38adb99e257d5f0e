"""Races with what a resource keeps for C: buffers and callbacks."""

import ctypes
import weakref
from functools import partial

from ..scheduler import HEAP, step
from .parts import race


class Buffer:
    pass


@race
def keep_against_call(ledger):
    a, pointers = ledger.handle("a"), []

    def install():
        buffer = Buffer()
        pointers.append(weakref.ref(buffer))
        a.keep("buffer", buffer)

    def read():
        with a.lease():
            ledger.require(pointers[-1]() is not None, "a kept object died during a call")

    install()
    yield read, install
    a.close()


@race
def keep_against_on_cancel(ledger):
    a, buffer = ledger.handle("a"), Buffer()
    old = weakref.ref(buffer)
    a.keep("buffer", buffer)
    del buffer

    def on_cancel():
        step(HEAP, None, True)
        ledger.require(old() is not None, "a kept object died during on_cancel")

    lease = a.lease(on_cancel=on_cancel, handoff=True)
    a.keep("buffer", Buffer())
    yield lease.cancel, lease.release, partial(a.keep, "buffer", Buffer())
    a.close()


def _against_callback(ledger, **options):
    """A callback that begins before the close holds off the destructor."""
    a, resource = ledger.handle("a"), ledger["a"]

    def function():
        if a.closed:
            ledger.events.append("(late callback)")  # it may have begun during the destructor
        else:
            resource.call()

    pointer = a.callback(ctypes.CFUNCTYPE(None), function)
    yield pointer, partial(a.close, **options)
    before = len(ledger.events)
    pointer()
    ledger.require(len(ledger.events) == before, "a callback ran after the destructor")


@race
def callback_against_close(ledger):
    yield from _against_callback(ledger)


@race
def callback_against_close_without_waiting(ledger):
    yield from _against_callback(ledger, wait=False)
