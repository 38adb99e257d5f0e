"""What `Cache.stats()` returns, and the counts behind it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Literal, TypeAlias

from .entry import Entry
from .settings import plain

if TYPE_CHECKING:
    from .keeper import Keeper

State: TypeAlias = Literal["waiting", "loading", "ready", "closing"]


@dataclass(frozen=True)
class EntryStats:
    """One version of a key. Only a waiting one does not count against the budget."""

    key: Hashable
    state: State
    size: float  # 0 until `size(key)` has returned
    leases: int
    age: float  # seconds since it was loaded, or until then since it was asked for
    idle: float  # seconds since its last lease ended; 0 while it is leased or not yet loaded


@dataclass(frozen=True)
class CacheStats:
    budget: float
    used: float  # by what is loading, loaded or not yet destroyed
    hits: int
    misses: int
    loads: int  # calls of `load`, whether or not they succeeded
    evictions: int  # for room, for being idle, and by `evict`
    waiting: int  # callers
    entries: list[EntryStats]


class Count:
    """A count that loses no `add()`, even without a GIL."""

    def __init__(self) -> None:
        self._count = itertools.count()
        self.add = self._count.__next__

    def __int__(self) -> int:
        return int(repr(self._count).removeprefix("count(").removesuffix(")"))


def collect(keeper: Keeper) -> CacheStats:
    """`used` comes from one copy of one table, so it is never seen above the budget."""
    keeper.ledger.look()
    line = {} if keeper.entrances.closed else keeper.line.copy()
    charged = keeper.charged.copy()
    counted = [entry for entry in charged if not entry.is_destroyed]
    waiting = [e for e in line if not (e in charged or e.is_loaded or e.error is not None)]
    return CacheStats(
        budget=plain(keeper.settings.budget),
        used=plain(sum(entry.size for entry in counted)),
        hits=int(keeper.hits),
        misses=int(keeper.misses),
        loads=int(keeper.loads),
        evictions=int(keeper.evictions),
        waiting=len(keeper.waits),
        entries=[_stats_of(entry, _state_of(entry, keeper)) for entry in counted]
        + [_stats_of(entry, "waiting") for entry in waiting],
    )


def describe_occupants(keeper: Keeper) -> str:
    lines = []
    for entry in keeper.charged.copy():
        leases, state = entry.leases, _state_of(entry, keeper)
        is_kept = entry.is_retired and not leases
        reason = "a share, a view or a call keeps it" if is_kept else f"leases: {leases}"
        lines.append(f"\n  {entry.label}, of size {plain(entry.size)}, is {state}; {reason}")
    return "".join(lines)


def _state_of(entry: Entry, keeper: Keeper) -> State:
    if entry.is_leaving or keeper.entrances.closed:
        return "closing"
    return "ready" if entry.has_opened else "loading"


def _stats_of(entry: Entry, state: State) -> EntryStats:
    since = entry.since
    return EntryStats(
        entry.key, state, plain(entry.size), entry.leases, monotonic() - since, entry.idle_time()
    )
