"""Choosing the entries to evict for a load.

Idle entries go first. Busy ones are harder. To close one to new leases is the only way to be sure
that it drains, but if one long lease holds it, that refuses its hits for all that time and gains
nothing. So each busy entry is first probed, which shows when its present leases have ended. If new
ones have overlapped them by then, it is an entry whose leases are short and never pause. That one
is closed, and drains soon.
"""

from .entry import Entry
from .policy import Policy
from .settings import Size


def choose(
    entries: list[Entry], shortfall: Size | float, policy: Policy
) -> tuple[list[Entry], list[Entry]]:
    """Victims of at least this size in all; or else none, and the entries to probe."""
    places = {usage: at for at, usage in enumerate(policy.rank(e.usage for e in entries))}
    victims: list[Entry] = []
    busy: list[Entry] = []
    total: Size = 0
    for entry in sorted(entries, key=lambda entry: places[entry.usage]):
        if total < shortfall and not entry.owed:
            if entry.leases:
                busy.append(entry)
            else:
                victims.append(entry)
                total += entry.size
    for entry in busy:
        if total < shortfall and entry.turnover is not None:
            victims.append(entry)
            total += entry.size
    if total < shortfall:
        return [], busy
    for entry in victims[::-1]:
        if total - entry.size >= shortfall:  # a larger one has made it needless
            victims.remove(entry)
            total -= entry.size
    return victims, []
