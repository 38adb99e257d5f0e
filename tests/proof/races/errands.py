"""Races of destructors that wait for their lock on another thread."""

from functools import partial

import lifeguard

from .parts import close, race


def _behind_a_lock(ledger, make_threads):
    """An errand is waiting to destroy `b`, as a lease on `a` has the lock."""
    lock = lifeguard.Lock()
    a, b, c = (ledger.handle(name, lock=lock) for name in "abc")
    lease = a.lease()
    b.close(wait=False)
    yield make_threads(lease, b, c)
    ledger.require_destroyed("b", "c")
    ledger.require(not lock._holders(), "the errand kept the lock")
    a.close()


@race
def destructor_against_an_errand_that_is_ending(ledger):
    def threads(lease, b, c):
        return lease.release, partial(c.close, wait=False)

    yield from _behind_a_lock(ledger, threads)


@race
def waiting_close_against_an_errand(ledger):
    def threads(lease, b, c):
        def release_and_close():
            lease.release()
            close(ledger, b, "b")
            close(ledger, c, "c")

        return [release_and_close]

    yield from _behind_a_lock(ledger, threads)


@race
def errand_against_the_owners_close(ledger):
    """The owner's destructor takes the same lock, and comes second."""
    lock = lifeguard.Lock()
    owner = ledger.handle("owner", lock=lock)
    child = ledger.handle("child", owner=owner, lock=lock)

    def close_under_the_lock():
        with lock:
            child.close(wait=False)
        close(ledger, owner, "child", "owner")

    yield [close_under_the_lock]
