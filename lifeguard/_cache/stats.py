"""What `Cache.stats()` returns, and the counts behind it."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class EntryStats:
    """One version of a key. Only a waiting one does not count against the budget."""

    key: Hashable
    state: Literal["waiting", "loading", "ready", "closing"]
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
