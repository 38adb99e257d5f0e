"""Races with what a resource keeps for C: buffers and callbacks."""

import ctypes
import weakref
from contextlib import suppress
from functools import partial
from threading import get_ident

import lifeguard
from lifeguard._gate import gate
from lifeguard._gate.terms import DESTROYING

from ..scheduler import HEAP, step
from .parts import close, race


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

    def call_back():
        with suppress(lifeguard.ClosedError):  # it came after the destructor
            gate.catching(pointer)

    yield call_back, partial(a.close, **options)
    before = len(ledger.events)
    call_back()
    ledger.require(len(ledger.events) == before, "a callback ran after the destructor")


@race
def callback_against_close(ledger):
    yield from _against_callback(ledger)


@race
def callback_against_close_without_waiting(ledger):
    yield from _against_callback(ledger, wait=False)


def _child_with_a_callback(ledger, during=bool):
    """Any callback keeps the owner. One that began before the destructor also holds that off."""
    owner, callers = ledger.handle("owner"), []

    def destroy(resource):
        ledger.require(get_ident() not in callers, "a destructor ran inside a callback")
        resource.destroy()

    def function():
        callers.append(get_ident())
        name = "a" if a._node.state < DESTROYING else "owner"
        ledger[name].call(during)
        ledger.events.append(f"(callback on {name})")

    a = lifeguard.Handle(ledger.resource("a", [ledger["owner"]]), destroy, name="a", owner=owner)
    return owner, a.callback(ctypes.CFUNCTYPE(None), function)


@race
def callback_against_the_destructor(ledger):
    owner, pointer = _child_with_a_callback(ledger)
    yield pointer, partial(close, ledger, owner, "a", "owner")


@race
def callbacks_that_overlap_after_close(ledger):
    """The first callback closes the owner, and the second may outlast it."""

    def close_once():
        if not owner.closed:
            owner.close(wait=False)

    owner, pointer = _child_with_a_callback(ledger, close_once)
    yield pointer, pointer
