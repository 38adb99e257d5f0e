"""What `Cache.stats()` returns. It is read without the lock, from copies of the tables."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from time import monotonic
from typing import Literal, TypeAlias

from ..._core.records import who
from .entry import Entry
from .settings import plain
from .table import Table

State: TypeAlias = Literal["waiting", "loading", "ready", "closing"]

_DESCRIBED = 20  # entries in one message


@dataclass(frozen=True)
class HolderStats:
    """A lease, or a call that has outlived one."""

    name: str  # such as "task 'request-42'"
    age: float  # seconds for which it has held the entry


@dataclass(frozen=True)
class EntryStats:
    """One version of a key. Only a waiting one does not count against the budget."""

    key: Hashable
    state: State
    size: float  # 0 until `size(key)` has returned
    leases: int
    age: float  # seconds since it was loaded, or until then since it was asked for
    idle: float  # seconds since its last lease ended; 0 while it is busy or not yet loaded
    holders: list[HolderStats]  # the oldest first


@dataclass(frozen=True)
class FailureStats:
    """A key whose latest load failed."""

    key: Hashable
    error: str
    count: int  # of its failures in a row
    age: float  # seconds since the latest
    pause: float  # seconds until a retry may evict again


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
    failures: list[FailureStats]


def collect(table: Table) -> CacheStats:
    """`used` comes from one copy of one table, so only `measure` can take it over the budget."""
    rows = [] if table.handle.closed else list(table.rows.copy().values())
    queued = [row.queued for row in rows]
    charged = table.room.charged.copy()
    counted = [entry for entry in charged if _counts(entry, table)]
    waiting = [entry for entry in queued if entry is not None and entry not in charged]
    entries = [_stats_of(entry, _state_of(entry, table)) for entry in counted]
    entries += [_stats_of(entry, "waiting") for entry in waiting]
    return CacheStats(
        budget=plain(table.settings.budget),
        used=plain(sum(entry.size for entry in counted)),
        hits=table.hits.read(),
        misses=table.misses.read(),
        loads=table.loads.read(),
        evictions=table.evictions.read(),
        waiting=sum(not wait.is_gone() for wait in table.waits.copy()),
        entries=entries,
        failures=_failures(table),
    )


def describe_occupants(table: Table) -> str:
    lines = []
    largest_first = sorted(table.room.charged.copy(), key=lambda entry: -entry.size)
    for entry in largest_first[:_DESCRIBED]:
        leases, state = _leases_of(entry), _state_of(entry, table)
        is_kept = entry.is_closed and not leases
        reason = "a share, a view or a call keeps it" if is_kept else f"leases: {leases}"
        for holder, began in entry.holds()[:1]:
            reason += f"; {who(holder)} has held it for {monotonic() - began:.0f} s"
        lines.append(f"\n  {entry.row.label}, of size {plain(entry.size)}, is {state}; {reason}")
    if len(largest_first) > _DESCRIBED:
        lines.append(f"\n  and {len(largest_first) - _DESCRIBED} more")
    return "".join(lines)


def _failures(table: Table) -> list[FailureStats]:
    failures = [(row.key, row.failure) for row in table.failed.copy()]
    return [
        FailureStats(key, each.text, each.count, monotonic() - each.at, each.pause_left())
        for key, each in failures
        if each is not None
    ]


def _counts(entry: Entry, table: Table) -> bool:
    """The job of a load may find the cache closed, and no update follows a close."""
    return not (entry.is_destroyed() or (table.handle.closed and not entry.has_handles))


def _state_of(entry: Entry, table: Table) -> State:
    if entry.is_dismissed or entry.stage == "leaving" or table.handle.closed:
        return "closing"
    return "ready" if entry.stage == "ready" else "loading"


def _leases_of(entry: Entry) -> int:
    return entry.contents.leases if entry.is_loaded else 0


def _stats_of(entry: Entry, state: State) -> EntryStats:
    since, holds = entry.since, entry.holds() if entry.is_loaded else []
    return EntryStats(
        key=entry.row.key,
        state=state,
        size=plain(entry.size),
        leases=_leases_of(entry),
        age=monotonic() - since,
        idle=entry.idle_time(),
        holders=[HolderStats(who(holder), monotonic() - began) for holder, began in holds],
    )
