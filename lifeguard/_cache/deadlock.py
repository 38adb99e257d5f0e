"""Waits that can never end, because what is in their way belongs to callers who are waiting."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable

from .._errors import BusyError
from .entry import Entry, Size
from .wait import Wait, stack_of, task_of


def pinned_by(waits: Iterable[Wait], charged: Collection[Entry]) -> dict[Wait, set[Entry]]:
    """For each wait, the entries that cannot be destroyed until it ends."""
    held: defaultdict[Hashable, set[Entry]] = defaultdict(set)
    for entry in charged:
        holders = [holder for _, holder in entry.held()]
        holders += [wait.holder for wait in entry.owed if wait.is_answered]
        for holder in holders:
            held[stack_of(holder)].add(entry)
            held[task_of(holder)].add(entry)
    pinned = {wait: set(held[wait.stalls]) for wait in waits if not wait.is_over}
    for wait, entries in pinned.items():
        if (loader := wait.loader) is not None and loader in charged and not loader.is_loaded:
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
    """A wait that has to fail for the others to go on, and its error."""
    stuck = list(pinned)
    while True:
        in_the_way = set[Entry]().union(*(pinned[wait] for wait in stuck))
        stalled = {wait.loader for wait in stuck if wait.loader and not wait.loader.is_loaded}

        def is_stalled(entry: Entry, stalled: set[Entry] = stalled) -> bool:
            return entry in stalled or entry.replaces in stalled

        still = [
            wait
            for wait in stuck
            if (entry := wait.entry) is not None
            and (
                is_stalled(entry)
                or not (entry in charged or fits_beside(entry, in_the_way, budget))
            )
        ]
        if len(still) == len(stuck):
            break
        stuck = still

    for wait in reversed(stuck):
        assert wait.entry is not None
        if wait.loader in stalled and is_stalled(wait.entry):
            return wait, BusyError(
                f"the load of {wait.label} cannot end, as it waits for the load of "
                f"{wait.loader.label} that is asking for it"
            )
        if wait.entry not in charged and not fits_beside(wait.entry, pinned[wait], budget):
            return wait, _no_room(wait, pinned[wait], "the caller itself holds")
    for wait in reversed(stuck):
        if pinned[wait]:
            return wait, _no_room(wait, in_the_way, "callers who are all waiting for room hold")
    return None


def _no_room(wait: Wait, entries: set[Entry], who_holds: str) -> BusyError:
    labels = ", ".join(sorted(entry.label for entry in entries))
    return BusyError(
        f"there can be no room for {wait.label} while {who_holds} {labels}; "
        "release a lease first, or raise the budget"
    )
