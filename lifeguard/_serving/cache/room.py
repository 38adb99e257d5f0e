"""The budget, and the queue for it. Only the holder of the lock changes any of this.

An entry is charged its size before its load begins, and only if that much is free. It is refunded
when its last destructor has returned. That is why the budget holds. Only `measure` can take the
total over it, and then nothing loads until enough has been evicted.

Loads get room in order of arrival, or small ones could starve a large one. The exception is a load
that cannot fit whatever is evicted, because its room is *blocked*: leased by a caller who is
waiting for this cache, or kept by a share of an evicted entry. What it needs may not end until a
later load has, so later loads go ahead.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Container
from math import ulp
from operator import attrgetter
from time import monotonic
from typing import Any

from ..._core.deadlock import waits_of
from ..._platform.stdlib import cached_property
from .entry import Entry
from .settings import Size
from .victims import Victims

_by_arrival = attrgetter("serial")


class Room:
    def __init__(self, budget: Size | float) -> None:
        self.budget = budget
        self.used: Size = 0
        self.charged: dict[Entry, None] = {}
        self.leaving: dict[Entry, None] = {}
        self.queue: list[Entry] = []  # in order of arrival
        self.unwanted: dict[Entry, None] = {}  # those in the queue whose callers may all have left
        self.victims = Victims()
        # The entries with a holder who was asleep when a load last found no room. Only these can
        # be part of a deadlock, so a wait need not look at the rest.
        self.suspects: list[Entry] = []

    @property
    def free(self) -> Size | float:
        return self.budget - self.used

    def enqueue(self, entry: Entry) -> None:
        insort(self.queue, entry, key=_by_arrival)
        self.unwanted[entry] = None

    def dequeue(self, entry: Entry) -> None:
        at = bisect_left(self.queue, entry.serial, key=_by_arrival)
        if self.queue[at : at + 1] == [entry]:
            del self.queue[at]
        self.unwanted.pop(entry, None)

    def note_unwanted(self, entry: Entry) -> None:
        if entry.row.loading is None:  # or else it has yet to join the queue
            self.unwanted[entry] = None

    def charge(self, entry: Entry) -> None:
        self.used += entry.size
        self.charged[entry] = None

    def resize(self, entry: Entry, size: Size) -> None:
        self.used += size - entry.size
        entry.size = size

    def refund(self, entry: Entry) -> None:
        del self.charged[entry]
        self.leaving.pop(entry, None)
        self.used -= entry.size

    def needs(self, entry: Entry, besides: Container[Entry] = ()) -> Size:
        """What a load takes of the budget. A reload has to fit beside the version it replaces."""
        old = entry.row.ready
        if old is None or old.is_dismissed or old in besides:
            return entry.size
        return entry.size + old.size


class _Group(frozenset[Entry]):
    @cached_property
    def size(self) -> Size:
        return sum(entry.size for entry in self)


class Plan:
    """One pass along the queue. It evicts as it goes, and lists the loads to begin and to drop."""

    def __init__(self, room: Room, waits: Container[Any], evict: Callable[[Entry], object]) -> None:
        self.granted: list[Entry] = []
        self.dropped: list[Entry] = []  # nobody wants them
        self.refused: list[Entry] = []  # their last load has just failed
        self.is_waiting = False  # for more than a job, after which an update is sure to come
        self._room, self._waits, self._evict_one = room, waits, evict
        self._free = room.free
        self._coming: Size | float = 0  # from what is leaving, less what loads are counting on
        self._shared: list[Entry] = []
        self._has_looked = self._has_blocked_load = False

    def make(self) -> None:
        room = self._room
        is_over_budget = room.free < 0 and not self._evict_the_excess()
        short = None
        for entry in room.queue:
            if not self._find_room(entry):
                short = entry
                break
        if short is None and not is_over_budget:
            room.victims.stop_watching()
        if short is not None:
            behind = [entry for entry in room.unwanted if entry.serial > short.serial]
            self.dropped += [entry for entry in behind if not entry.waits]
        for entry in [entry for entry in room.unwanted if entry.waits]:
            del room.unwanted[entry]
        if short is not None or is_over_budget or self._has_blocked_load:
            self.is_waiting = True
        if self._has_blocked_load:
            self._wake_blockers()
        elif short is None:
            room.suspects = []

    def _evict_the_excess(self) -> bool:
        """False if that has to wait for busy entries."""
        self._look_at_leaving()
        excess = -self._free - self._coming
        if excess > 0:
            self._evict(self._room.victims.idle_or_draining(excess, lambda _: True))
        return self._free + self._coming >= 0

    def _look_at_leaving(self) -> None:
        if self._has_looked:
            return
        self._has_looked, now = True, monotonic()
        for entry in self._room.leaving:
            if entry.nested or not entry.has_job:
                self.is_waiting = True
            if now >= entry.expected_until:
                if entry.is_shared():
                    self._shared.append(entry)
            elif not self._waits_holding(entry):
                self._coming += entry.size

    def _find_room(self, entry: Entry) -> bool:
        """Grant a load its room, or see that the room is coming. False if it holds up the queue."""
        victims, old = self._room.victims, entry.row.ready
        if entry.size > self._free:
            self._look_at_leaving()
        if self._shortfall(entry) > 0:
            if entry.row.failure is not None and entry.row.failure.forbids_evicting(entry.size):
                self.refused.append(entry)
                return True
            self._evict(victims.idle(self._shortfall(entry), lambda other: other is not old))
        if self._shortfall(entry) > 0:
            entry.was_short = True
            if not entry.waits:
                self.dropped.append(entry)
                return True
            if not self._fits_beside(entry, self._blocked):
                self._has_blocked_load = True
                self._evict_a_sharer(entry)
                return True
            spared = {old, *self._pinned}
            shortfall = self._shortfall(entry)
            self._evict(victims.idle_or_draining(shortfall, lambda other: other not in spared))
            if self._shortfall(entry) > 0:
                return False
        if entry.size <= self._free:
            self.granted.append(entry)
        taken = max(0, min(entry.size, self._free))
        self._free -= taken
        self._coming -= entry.size - taken
        return True

    def _shortfall(self, entry: Entry) -> Size | float:
        return entry.size - self._free - self._coming

    def _evict(self, victims: list[Entry]) -> None:
        for entry in victims:
            self._evict_one(entry)
            self._coming += entry.size

    def _evict_a_sharer(self, entry: Entry) -> None:
        """The share that keeps an evicted entry may belong to any entry from before its close."""
        if self._coming > 0 or not self._fits_beside(entry, self._pinned):
            return
        closed_by = max(other.expected_until for other in self._shared)

        def may_have_share(other: Entry) -> bool:
            is_spared = other is entry.row.ready or other in self._pinned
            return other.asked_at <= closed_by and not is_spared

        self._evict(self._room.victims.idle_or_draining(ulp(0), may_have_share))

    def _fits_beside(self, entry: Entry, others: _Group) -> bool:
        return self._room.needs(entry, others) + others.size <= self._room.budget

    @cached_property
    def _pinned(self) -> _Group:
        """The entries that cannot be destroyed until some wait for this cache has ended."""
        room = self._room
        room.suspects = [entry for entry in room.charged if waits_of(entry.holders())]
        return _Group(entry for entry in room.suspects if self._waits_holding(entry))

    @cached_property
    def _blocked(self) -> _Group:
        return _Group([*self._pinned, *self._shared])

    def _waits_holding(self, entry: Entry) -> list[Any]:
        return [wait for wait in waits_of(entry.holders()) if wait in self._waits]

    def _wake_blockers(self) -> None:
        """A wait looks for a deadlock as it goes to sleep, which was before it had its place."""
        for wait in {wait for entry in self._pinned for wait in self._waits_holding(entry)}:
            wait.wake()
