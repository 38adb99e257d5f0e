"""Races with a cancel, a hook or a branch."""

from contextlib import suppress
from functools import partial

from lifeguard import ClosedError

from ..ledger import Resource
from ..scheduler import Queue
from .parts import EndlessCall, OnCancel, call, close, finish, race


@race
def cancel_hook_against_destructor(ledger):
    a = ledger.handle("a", cancel=Resource.interrupt)
    yield partial(finish, a.lease(handoff=True)), partial(a.close, wait=False)


@race
def cancel_hook_against_waiting_close(ledger):
    endless = EndlessCall()
    a = ledger.handle("a", cancel=endless.interrupt)

    def call_unless_refused():
        with suppress(ClosedError):
            endless.run(a.lease())

    yield call_unless_refused, partial(close, ledger, a, "a")


@race
def on_cancel_against_release(ledger):
    a, on_cancel = ledger.handle("a"), OnCancel(ledger["a"])
    lease = a.lease(on_cancel=on_cancel, handoff=True)

    def release():
        lease.release()
        on_cancel.end()

    yield release, a.cancel
    a.close()


@race
def on_cancel_against_close(ledger):
    a, on_cancel = ledger.handle("a"), OnCancel(ledger["a"])

    def cancellable_call():
        call(ledger, a, on_cancel=on_cancel)
        on_cancel.end()

    yield cancellable_call, partial(close, ledger, a, "a")


@race
def two_releases_against_on_cancel(ledger):
    a, on_cancel = ledger.handle("a"), OnCancel(ledger["a"])
    lease = a.lease(on_cancel=on_cancel, handoff=True)

    def release():
        lease.release()
        on_cancel.end()

    yield release, release, lease.cancel
    a.close()


@race
def branch_against_close(ledger):
    """Close must cancel the branch, which outlives its trunk and ends in no other way."""
    a = ledger.handle("a")
    trunk, cancelled = a.lease(handoff=True), Queue()

    def branch():
        with trunk:
            lease = trunk.branch(on_cancel=cancelled.put)
        with lease as resource:
            resource.call(cancelled.get)

    yield branch, partial(close, ledger, a, "a")


@race
def branch_against_cancel_hook(ledger):
    endless = EndlessCall()
    a = ledger.handle("a", cancel=endless.interrupt)
    trunk = a.lease(handoff=True)

    def branch():
        with trunk:
            lease = trunk.branch()
        endless.run(lease)

    yield branch, partial(close, ledger, a, "a")


@race
def branch_against_last_release(ledger):
    a = ledger.handle("a")
    trunk = a.lease(handoff=True)
    a.close(cancel=False, wait=False)

    def branch():
        with suppress(ClosedError):
            finish(trunk.branch())

    yield branch, trunk.release
