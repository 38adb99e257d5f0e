"""Races of `call` and `deadline`, with the timer's thread and the workers."""

from contextlib import suppress
from functools import partial

import lifeguard
from lifeguard import CallCancelledError, ClosedError, DeadlineError

from ..scheduler import Queue, pause, spawn
from .parts import EndlessCall, OnCancel, call, close, race


def _call_until_cancelled(handle):
    cancelled = Queue()
    with handle.lease(on_cancel=cancelled.put) as resource:
        resource.call(cancelled.get)


def _require_idle(ledger, handle):
    ledger.require(not handle.leases, "a lease outlived its call")
    handle.close()


@race
def deadline_against_return(ledger):
    """A call that returns keeps its result, and its `cancel` never reaches a later call."""
    a, ended = ledger.handle("a"), []

    def cancel(resource):
        resource.interrupt()
        ledger.require(not ended, "cancel ran after its call had returned")
        ledger.events.append("(cancel)")

    def function(resource):
        resource.call(partial(pause, 0.001))
        ledger.events.append("(return)")
        return "result"

    def request():
        try:
            result = lifeguard.call(a, function, timeout=0.001, cancel=cancel)
        except DeadlineError:
            result = None
        ended.append(None)
        ledger.require((result == "result") == ("(return)" in ledger.events), "a result was lost")

    yield [request]
    _require_idle(ledger, a)


@race
def deadline_against_an_endless_call(ledger):
    a = ledger.handle("a")

    def request():
        with suppress(DeadlineError), lifeguard.deadline(0.001):
            _call_until_cancelled(a)

    yield [request]
    _require_idle(ledger, a)


@race
def cancel_against_a_requests_lease(ledger):
    """The lease is refused, or it is cancelled."""
    a, deadline = ledger.handle("a"), lifeguard.deadline(None)

    def request():
        with suppress(CallCancelledError), deadline:
            _call_until_cancelled(a)

    yield request, deadline.cancel
    _require_idle(ledger, a)


@race
def cancel_against_a_waiter(ledger):
    a, deadline = ledger.handle("a", lock=lifeguard.Limit(1)), lifeguard.deadline(None)
    lease = a.lease()

    def request():
        with suppress(CallCancelledError), deadline:
            call(ledger, a)

    def cancel_and_release():
        deadline.cancel()
        lease.release()

    yield request, cancel_and_release
    _require_idle(ledger, a)


@race
def cancel_against_close(ledger):
    """Both stop a call that is running, and through it the endless call inside it."""
    a, inner, deadline = ledger.handle("a"), ledger.handle("inner"), lifeguard.deadline(None)
    on_cancel, interrupted = OnCancel(ledger["inner"]), Queue()

    def function(resource):
        with inner.lease(on_cancel=lambda: (on_cancel(), interrupted.put())):
            spawn(partial(close, ledger, a, "a"))
            spawn(deadline.cancel)
            resource.call(interrupted.get)
        on_cancel.end()

    def request():
        with deadline:
            lifeguard.call(a, function)

    yield [request]
    _require_idle(ledger, inner)


@race
def call_against_close(ledger):
    a, endless = ledger.handle("a"), EndlessCall()

    def request():
        with suppress(CallCancelledError, ClosedError):
            lifeguard.call(a, lambda each: each.call(endless.wait), cancel=endless.interrupt)

    yield request, partial(close, ledger, a, "a")
