"""Races with a swap."""

from contextlib import suppress
from functools import partial

import lifeguard
from lifeguard import ClosedError

from .parts import close, finish, race


@race
def swap_against_lease(ledger):
    slot, new = lifeguard.Slot(ledger.handle("old")), ledger.handle("new")
    yield lambda: finish(slot.lease()), partial(slot.swap, new)
    ledger.require_destroyed("old")
    slot.close()


@race
def swap_against_close(ledger):
    slot, new = lifeguard.Slot(ledger.handle("old")), ledger.handle("new")

    def swap():
        try:
            slot.swap(new)
        except ClosedError:
            ledger.require(not new.closed, "a failed swap closed the new version")
            new.close()

    yield swap, partial(close, ledger, slot, "old")


@race
def two_swaps(ledger):
    slot = lifeguard.Slot(ledger.handle("old"))
    yield [partial(slot.swap, ledger.handle(name)) for name in "ab"]
    ledger.require(len(ledger.events) == 2, "two versions are still open")
    slot.close()


@race
def slots_value_against_release(ledger):
    class Engine:
        def __leased__(self, lease):
            return "view"

    slot = lifeguard.Slot(lifeguard.Handle(Engine(), None))
    lease = slot.lease()

    def read():
        with suppress(ClosedError):
            ledger.require(lease.value == "view", "a slot's lease gave the raw value")

    yield read, lease.release
    slot.close()


@race
def share_of_a_slot_against_swap(ledger):
    slot, new = lifeguard.Slot(ledger.handle("old")), ledger.handle("new")

    def call_current():
        with slot.current() as share:
            finish(share.lease())

    yield call_current, partial(slot.swap, new)
    ledger.require_destroyed("old")
    slot.close()


@race
def swap_against_a_call_on_a_child(ledger):
    """A request finishes on the version that it began on, with all that the version owns."""
    versions = {name: ledger.handle(name) for name in ("old", "new")}
    parts = {name: ledger.handle(f"{name} part", owner=versions[name]) for name in versions}
    slot = lifeguard.Slot(versions["old"])

    def request():
        with slot.lease() as version:
            finish(parts[version.name].lease())

    yield request, partial(slot.swap, versions["new"])
    ledger.require_destroyed("old part", "old")
    slot.close()
