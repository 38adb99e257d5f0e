"""Choosing the entries to evict. All of it runs under the lock.

Idle entries go first. Busy ones are harder. To close one to new leases is the only way to be sure
that it drains, but if one long lease holds it, that refuses its hits for all that time and gains
nothing. So a load first waits for the leases that a busy entry has at present. If new ones have
overlapped them by the time they end, it is an entry whose leases are short and never pause. That
one is closed, and drains soon.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from time import monotonic
from typing import TypeAlias

from .entry import NEVER, Entry
from .policy import Policy, Usage
from .settings import Size

Filter: TypeAlias = Callable[[Entry], bool]

# Ranking takes time for each entry, so one ranking serves for this part of them: of 3,200 entries,
# the first 100 are evicted without another.
_SHORTLIST = 32
_MOST_USES = 4096  # kept between two misses; older ones would have faded anyway


class Victims:
    def __init__(self) -> None:
        self.ready: dict[Usage, Entry] = {}
        self.policy = Policy()
        # A hit only notes its key, unless that is a repeat. The policy is told before it decides.
        self.uses: deque[Usage] = deque(maxlen=_MOST_USES)
        self.last_use: Usage | None = None
        self._shortlist: deque[tuple[Usage, int]] = deque()  # each with its last use
        # For each entry that a load is waiting for, its other calls: see `_has_turned_over`.
        self._wanted: dict[Entry, set[Hashable]] = {}

    def note_miss(self, usage: Usage) -> None:
        self._note_hits()
        self.last_use = None
        self.policy.use(usage)

    def idle(self, shortfall: Size | float, may_go: Filter) -> list[Entry]:
        """Idle entries of at least this size in all, or else none."""
        self._note_hits()
        victims = _enough(_idle(self._shortlisted(), may_go), shortfall)
        return victims or _enough(_idle(self._ranked(), may_go), shortfall)

    def idle_or_draining(self, shortfall: Size | float, may_go: Filter) -> list[Entry]:
        """The same, with busy entries too. It begins to watch each of those."""
        idle: list[Entry] = []
        draining: list[Entry] = []
        for entry in self._ranked():
            if not (_can_go(entry) and may_go(entry)) or entry.unserved():
                continue
            if not entry.is_busy():
                idle.append(entry)
            elif self._has_turned_over(entry):
                draining.append(entry)
        return _enough(idle + draining, shortfall)

    def stop_watching(self) -> None:
        """No load is waiting for busy entries any more."""
        for entry in self._wanted:
            if not entry.is_dismissed:
                entry.wanted_since = NEVER
        self._wanted.clear()

    def remove(self, entry: Entry) -> None:
        del self.ready[entry.usage]
        self._wanted.pop(entry, None)

    def _note_hits(self) -> None:
        for _ in range(len(self.uses)):
            self.policy.use(self.uses.popleft())

    def _ranked(self) -> Iterator[Entry]:
        ranking = self.policy.rank(self.ready)
        first = ranking[: len(ranking) // _SHORTLIST]
        self._shortlist = deque((usage, usage.last) for usage in first)
        return map(self.ready.__getitem__, ranking)

    def _shortlisted(self) -> Iterator[Entry]:
        while self._shortlist:
            usage, last = self._shortlist.popleft()
            if usage.last == last and usage in self.ready:
                yield self.ready[usage]

    def _has_turned_over(self, entry: Entry) -> bool:
        """Whether all that held an entry, when a load began to wait for it, has ended.

        The cache knows when each of its own leases began. Other calls, such as a submitted run that
        has outlived its lease, it can tell apart only by their holders. Queued work has none, and
        counts as the same work for as long as nothing else changes.
        """
        if entry not in self._wanted:
            entry.wanted_since = monotonic()
        others = set(entry.other_calls())
        earlier = self._wanted.setdefault(entry, others)
        if earlier != others:
            earlier &= others - {None}
        return not earlier and all(began > entry.wanted_since for _, began in entry.leases())


def _can_go(entry: Entry) -> bool:
    """A version that is being replaced stays, since it goes on serving if that load fails."""
    return entry.size > 0 and entry.row.loading is None and not entry.is_dismissed


def _idle(entries: Iterable[Entry], may_go: Filter) -> Iterator[Entry]:
    return (entry for entry in entries if _can_go(entry) and may_go(entry) and not entry.is_busy())


def _enough(candidates: Iterable[Entry], shortfall: Size | float) -> list[Entry]:
    """The first candidates that make up the shortfall, less those that a larger made needless."""
    taken: list[Entry] = []
    total: Size = 0
    for entry in candidates:
        taken.append(entry)
        total += entry.size
        if total >= shortfall:
            break
    if total < shortfall:
        return []
    victims = []
    for entry in reversed(taken):
        if total - entry.size >= shortfall:
            total -= entry.size
        else:
            victims.append(entry)
    return victims[::-1]
