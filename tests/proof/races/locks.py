"""Races for a Lock or a Limit."""

from contextlib import suppress
from functools import partial

import lifeguard
from lifeguard import ClosedError

from .parts import call, close, collect, finish, race


@race
def two_calls_under_one_lock(ledger):
    lock = lifeguard.Lock()
    handles = [ledger.handle(name, lock=lock) for name in "ab"]
    yield [partial(call, ledger, handle) for handle in handles]
    for handle in handles:
        handle.close()


@race
def destructor_against_locked_call(ledger):
    lock = lifeguard.Lock()
    a, b = (ledger.handle(name, lock=lock) for name in "ab")
    yield partial(call, ledger, a), partial(close, ledger, b, "b")
    a.close()


@race
def locked_lease_against_close(ledger):
    a = ledger.handle("a", lock=lifeguard.Lock())
    yield partial(call, ledger, a), partial(close, ledger, a, "a")


@race
def collection_against_locked_call(ledger):
    lock = lifeguard.Lock()
    a, garbage = ledger.handle("a", lock=lock), [ledger.handle("b", lock=lock)]
    yield partial(collect, garbage), partial(call, ledger, a)
    ledger.require_destroyed("b")
    a.close()


def _under_a_lock(ledger, make_threads):
    """Whatever happens to a lease on a locked handle, the lock is free once it has ended."""
    lock = lifeguard.Lock()
    a = ledger.handle("a", lock=lock)
    yield make_threads(a)
    ledger.require(not lock._holders(), "the lock outlived its lease")
    a.close(wait=False)


@race
def keep_against_releasing_a_lock(ledger):
    def threads(a):
        a.keep("buffer", bytearray())
        return a.lease().release, partial(a.keep, "buffer", bytearray())

    yield from _under_a_lock(ledger, threads)


@race
def release_against_taking_the_lock(ledger):
    def threads(a):
        lease = a.lease(handoff=True)

        def enter():
            with suppress(ClosedError), lease:
                pass

        return enter, lease.release

    yield from _under_a_lock(ledger, threads)


@race
def release_against_waiting_for_the_lock(ledger):
    lock = lifeguard.Lock()
    a = ledger.handle("a", lock=lock)
    lease = a.lease(handoff=True)

    def enter():
        with suppress(ClosedError), lease:
            ledger.require(False, "a lease was entered without its lock")

    with lock:
        yield enter, lease.release
    a.close()


@race
def two_releases_of_a_lock(ledger):
    yield from _under_a_lock(ledger, lambda a: [a.lease().release] * 2)


@race
def queued_locked_call_against_close(ledger):
    a = ledger.handle("a", lock=lifeguard.Lock())
    yield partial(finish, a.lease(handoff=True)), partial(close, ledger, a, "a")


@race
def close_under_the_lock_against_lease(ledger):
    lock = lifeguard.Lock()
    a = ledger.handle("a", lock=lock)

    def locked_close():
        with lock:
            a.close()

    yield partial(call, ledger, a), locked_close


@race
def close_under_the_lock_against_child(ledger):
    lock, scope = lifeguard.Lock(), lifeguard.Scope()

    def make():
        try:
            ledger.handle("child", owner=scope, lock=lock)
        except ClosedError:
            ledger["child"].is_optional = True

    def locked_close():
        with lock:
            scope.close()

    yield make, locked_close


@race
def guarded_calls_that_cross(ledger):
    a, b = (ledger.handle(name, lock=lifeguard.Lock()) for name in "ab")
    both = lifeguard.guarded(lambda first, second: first.call() or second.call())
    yield partial(both, a, b), partial(both, b, a)
    a.close()
    b.close()


@race
def two_calls_for_the_last_place(ledger):
    a = ledger.handle("a", lock=lifeguard.Limit(2))
    with a.lease():
        ledger["a"].library.append(None)
        yield [partial(call, ledger, a)] * 2
        ledger["a"].library.pop()
    a.close()


@race
def waiter_against_release_and_close(ledger):
    a = ledger.handle("a", lock=lifeguard.Limit(1))
    lease = a.lease()

    def release_and_close():
        lease.release()
        close(ledger, a, "a")

    yield partial(call, ledger, a), release_and_close


@race
def waiter_against_a_deferred_destructor(ledger):
    limit = lifeguard.Limit(1)
    a, b = (ledger.handle(name, lock=limit) for name in "ab")
    lease = a.lease()

    def close_and_release():
        b.close(wait=False)
        lease.release()

    yield partial(call, ledger, a), close_and_release
    ledger.require_destroyed("b")
    a.close()


@race
def branch_against_a_waiter(ledger):
    """A branch keeps its trunk's place in a Limit."""
    a = ledger.handle("a", lock=lifeguard.Limit(1))
    trunk = a.lease()

    def branch():
        with trunk:
            lease = trunk.branch()
        finish(lease)

    yield branch, partial(call, ledger, a)
    a.close()
