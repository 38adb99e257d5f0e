"""Waits that do, or only seem to, wait for each other."""

from functools import partial

import lifeguard
from lifeguard import BusyError

from ..scheduler import Queue
from .parts import race

_NEVER = 1e6  # seconds; a close with a timeout is the first to fail in a deadlock


def _noting_failure(ledger, name, function, *args):
    def run():
        try:
            function(*args)
        except BusyError:
            ledger.events.append(f"({name} failed)")

    return run


def _require_victims(ledger, number):
    failed = [event for event in ledger.events if event.endswith("failed)")]
    ledger.require(len(failed) == number, f"{len(failed)} waits failed, and not {number}")


def _close_during(lease, other, **options):
    with lease:
        other.close(**options)


@race
def closes_that_cross(ledger):
    a, b = map(ledger.handle, "ab")
    yield (
        _noting_failure(ledger, "0", _close_during, a.lease(handoff=True), b),
        _noting_failure(ledger, "1", _close_during, b.lease(handoff=True), a),
    )
    _require_victims(ledger, 1)


@race
def locks_that_cross(ledger):
    locks, taken = [lifeguard.Lock(), lifeguard.Lock()], [Queue(), Queue()]

    def take_both(mine, theirs):
        with locks[mine]:
            taken[mine].put()
            taken[theirs].get()
            with locks[theirs]:
                pass

    yield [_noting_failure(ledger, str(each), take_both, each, 1 - each) for each in range(2)]
    _require_victims(ledger, 1)


@race
def closes_that_only_seem_to_cross(ledger):
    """The second thread has left its call by the time it waits for the first's."""
    a, b = (lifeguard.Handle(name, None) for name in "ab")
    lease, has_entered = b.lease(handoff=True), Queue()

    def first(lease):
        has_entered.get()
        _close_during(lease, b, timeout=_NEVER)

    def second():
        with lease:
            has_entered.put()
        a.close()

    yield (
        _noting_failure(ledger, "0", partial(first, a.lease(handoff=True))),
        _noting_failure(ledger, "1", second),
    )
    _require_victims(ledger, 0)
