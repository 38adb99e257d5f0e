"""Waits that can never end, because what is in their way belongs to callers who are waiting."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable

from ..._errors import BusyError
from .entry import Entry
from .ledger import Ledger
from .settings import Size
from .wait import Wait, stack_of, task_of


def pinned_by(
    waits: Iterable[Wait], charged: Collection[Entry], ledger: Ledger
) -> dict[Wait, set[Entry]]:
    """For each wait that holds anything, the entries that cannot be destroyed until it ends."""
    held: defaultdict[Hashable, set[Entry]] = defaultdict(set)
    # In this order, since one who is owed a lease takes it before ending its wait.
    holds = [(entry, wait.holder) for entry in charged for wait in entry.owed if wait.is_answered]
    holds += [(entry, holder) for entry, _, holder in ledger.look()]
    for entry, holder in holds:
        held[stack_of(holder)].add(entry)
        held[task_of(holder)].add(entry)
    holding = [wait for wait in waits if wait.stalls in held or wait.loader is not None]
    pinned = {wait: set(held[wait.stalls]) for wait in holding if not wait.is_over}
    for wait, entries in pinned.items():
        loader = wait.loader
        if loader is not None and loader in charged and (loader.is_leaving or not loader.is_loaded):
            entries.update(each for each in (loader, loader.replaces) if each in charged and each)
    return pinned


def fits_beside(entry: Entry, others: set[Entry], budget: Size | float) -> bool:
    """A reload must also fit beside the version that it replaces."""
    old = entry.replaces
    extra = 0 if old is None or old.is_leaving or old in others else old.size
    return entry.size + extra + sum(other.size for other in others) <= budget


def find_deadlock(
    pinned: dict[Wait, set[Entry]], charged: Collection[Entry], budget: Size | float
) -> tuple[Wait, BusyError] | None:
    """A wait that has to fail for the others to go on, and its error. The newest is chosen."""
    wanted = {wait: wait.entry for wait in reversed(pinned) if wait.entry is not None}
    for wait, entry in wanted.items():
        if wait.loader is not None and _waits_for(entry, wait.loader, wanted):
            return wait, BusyError(
                f"the load of {wait.label} cannot end, as it waits for the load of "
                f"{wait.loader.label} that is asking for it"
            )
        if entry not in charged and not fits_beside(entry, pinned[wait], budget):
            return wait, _no_room(wait, pinned[wait], "the caller itself holds")

    # Strike out each wait that can end though none of the others does, until no more can be.
    while True:
        in_the_way = set[Entry]().union(*(pinned[wait] for wait in wanted))
        stalled = {wait.loader for wait in wanted if wait.loader and not wait.loader.is_loaded}
        stuck = {
            wait: entry
            for wait, entry in wanted.items()
            if entry in stalled
            or entry.replaces in stalled
            or not (entry in charged or fits_beside(entry, in_the_way, budget))
        }
        if len(stuck) == len(wanted):
            break
        wanted = stuck
    for wait in sorted(stuck, key=lambda wait: stuck[wait] in charged):
        if pinned[wait]:
            return wait, _no_room(wait, in_the_way, "callers who are all waiting hold")
    return None


def _waits_for(entry: Entry, target: Entry, wanted: dict[Wait, Entry]) -> bool:
    """Whether an entry is `target`, or cannot load until that has."""
    reached = [entry]
    for each in reached:
        asked = [other for wait, other in wanted.items() if wait.loader is each]
        reached += {e for e in (each.replaces, *asked) if e is not None}.difference(reached)
    return target in reached and not target.is_loaded


def _no_room(wait: Wait, entries: set[Entry], who_holds: str) -> BusyError:
    labels = ", ".join(sorted(entry.label for entry in entries))
    return BusyError(
        f"there can be no room for {wait.label} while {who_holds} {labels}; "
        "release a lease first, or raise the budget"
    )
