"""The callers' side of a cache."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import Context
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Generic, NoReturn, TypeVar

from ..._core.arguments import seconds
from ..._core.awaitables import AsyncLease
from ..._core.closeable import Closeable
from ..._core.handle import Handle, HandleLike, require_handle
from ..._core.version import on_close, retire_version
from ..._gate import Lease
from ..._platform.waiter import checkpoint
from .miss import Miss
from .settings import Settings
from .stats import CacheStats, collect
from .table import Table

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_PLAIN = (int, float)


class Cache(Closeable, Generic[K, V]):
    """Loads resources on demand, and keeps as many as fit a budget.

    `load(key)` is run as by `adopt`, on another thread. `size(key)` is asked first, and is 1
    by default. What is loading, loaded or not yet destroyed never adds up to more than `budget`.
    If `measure(value)` later finds an entry larger than that, others are evicted until all fit.
    An entry that has had no lease for `idle` seconds, or `idle(key)`, is evicted.
    """

    __module__ = "lifeguard"

    def __init__(
        self,
        load: Callable[[K], V],
        *,
        budget: float,
        size: Callable[[K], float] | None = None,
        measure: Callable[[V], float] | None = None,
        idle: float | Callable[[K], float | None] | None = None,
        name: str | None = None,
        owner: HandleLike | None = None,
    ) -> None:
        self._settings = Settings(load, budget, size, measure, idle)
        self._name, self._owner = "Cache" if name is None else name, owner
        self._successors: dict[Table, tuple[Table, Handle[Table]]] = {}
        self._table, self._guard = self._open(owner)

    def _open(self, owner: HandleLike | None) -> tuple[Table, Handle[Table]]:
        """A table, and a handle that only this object refers to: dropping it closes the cache."""
        table = Table(self._settings, self._name, owner)
        guard = Handle(table, _close, name=self._name, owner=table.handle, warn=owner is None)
        # This keeps the table until it is closed, so Ctrl-C must not find it without its guard.
        on_close(table.handle, table.wake_all)
        return table, guard

    def _here(self) -> Table:
        """The table for this process. A forked child gets a new one, on first use."""
        while self._table.handle.forked:
            inherited, owner = self._table, self._owner
            if owner is not None and require_handle("owner", owner).closed:
                owner = None
            opened = Context().run(self._open, owner)  # so that no `adopt` takes it
            chosen = self._successors.setdefault(inherited, opened)
            self._table, self._guard = chosen
            if chosen is not opened:
                opened[0].handle.close()
        return self._table

    @property
    def handle(self) -> Handle[Any]:
        """The handle that owns every entry."""
        return self._here().handle

    def lease(self, key: K, *, timeout: float | None = None) -> Lease[V]:
        """Lease what `load(key)` returned, waiting for room and for the load if need be.

        Raises DeadlineError after `timeout` seconds, and the load goes on. Raises BusyError if the
        caller's own leases leave no room, and ValueError if the key can never fit.
        """
        if timeout is not None and not (type(timeout) in _PLAIN and timeout >= 0):
            timeout = seconds(timeout)
        return self._hit(key) or Miss(self._here(), key, seconds(timeout), False).take()

    def alease(self, key: K, *, timeout: float | None = None) -> AsyncLease[V]:
        """The same for `async with`, waiting without blocking the event loop."""
        return AsyncLease(partial(self._take_lease, key), None, timeout)

    async def _take_lease(self, key: K, _on_cancel: object, due: float) -> Any:
        await checkpoint()
        return self._hit(key) or await Miss(self._here(), key, due - monotonic(), False).atake()

    def reload(self, key: K) -> None:
        """Load a key again, and swap the new version in. Leases finish on the old one.

        Both count against the budget meanwhile. If this raises, the old version goes on serving.
        """
        Miss(self._here(), key, inf, is_reload=True).take()

    async def areload(self, key: K) -> None:
        """Like `reload`, without blocking the event loop."""
        await Miss(self._here(), key, inf, is_reload=True).atake()

    def evict(self, key: K) -> bool:
        """Give the loaded version no new leases, and close it after the last. False if none is."""
        table = self._here()
        table.check_open()
        row = table.rows.get(key)
        entry = None if row is None else row.ready
        return entry is not None and table.evict(entry)

    def stats(self) -> CacheStats:
        """The totals, and each entry. It never waits, and works after close too."""
        return collect(self._here())

    def __repr__(self) -> str:
        return f"<Cache {self._name!r} {'closed' if self.closed else 'open'}>"

    def _lifeguard_target(self) -> NoReturn:
        raise TypeError(
            "a Cache cannot be the target of a call; pass a lease from cache.lease(key)"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cache cannot be copied or pickled; make one in each process")

    def _hit(self, key: K) -> Lease[V] | None:
        """An entry that is evicted meanwhile either refuses the lease, or waits for it."""
        table = self._table
        row = table.rows.get(key)
        entry = None if row is None else row.ready
        if entry is None or entry.is_dismissed or entry.given.closed:
            return None
        lease = None
        try:
            lease = entry.lease()
            if lease is not None:
                table.hits.add()
                victims, usage = table.victims, entry.usage
                if usage is not victims.last_use:
                    victims.last_use = usage
                    victims.uses.append(usage)
            return lease
        except BaseException:  # Ctrl-C, whose traceback would keep the lease
            if lease is not None:
                lease.release()
            raise


def _close(table: Table) -> None:
    if not table.handle.closed:
        retire_version(table.handle)
