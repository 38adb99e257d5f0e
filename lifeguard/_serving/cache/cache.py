"""The callers' side of a cache."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager
from contextvars import Context
from time import monotonic
from typing import Any, Generic, NoReturn, TypeVar

from ..._core.arguments import seconds
from ..._core.closeable import Closeable
from ..._core.handle import Handle, HandleLike
from ..._gate import Lease
from .keeper import Keeper
from .miss import Miss
from .settings import Settings
from .stats import CacheStats, collect

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_PLAIN = (int, float)


class Cache(Closeable, Generic[K, V]):
    """Loads resources on demand, and keeps as many as fit a budget.

    `load(key)` is run as by `adopt`, on a thread of its own. `size(key)` is asked first, and is 1
    by default. What is loading, loaded or not yet destroyed never adds up to more than `budget`.
    An entry that has had no lease for `idle` seconds, or `idle(key)`, is evicted.
    """

    __module__ = "lifeguard"

    def __init__(
        self,
        load: Callable[[K], V],
        *,
        budget: float,
        size: Callable[[K], float] | None = None,
        idle: float | Callable[[K], float | None] | None = None,
        name: str | None = None,
        owner: HandleLike | None = None,
    ) -> None:
        self._settings = Settings(load, budget, size, idle)
        self._name, self._owner = "Cache" if name is None else name, owner
        self._successors: dict[Keeper, tuple[Keeper, Handle[Any]]] = {}
        self._keeper, self._guard = self._open(owner)

    def _open(self, owner: HandleLike | None) -> tuple[Keeper, Handle[Any]]:
        """A keeper, and a handle that only this object refers to: dropping it closes the cache."""
        keeper = Keeper(self._settings, self._name, owner)
        guard = Handle(keeper, _retire, name=self._name, owner=keeper.handle, warn=owner is None)
        return keeper, guard

    def _here(self) -> Keeper:
        """The keeper for this process. A forked child gets a new one, on first use."""
        while (keeper := self._keeper).entrances.forked:
            owner = self._owner
            if owner is not None and getattr(owner, "handle", owner).closed:  # type: ignore[union-attr]
                owner = None
            opened = Context().run(self._open, owner)
            self._keeper, self._guard = chosen = self._successors.setdefault(keeper, opened)
            if chosen is not opened:
                opened[0].handle.close()
        return keeper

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
        return self._hit(key) or self._miss(key, timeout).wait()

    def alease(self, key: K, *, timeout: float | None = None) -> AsyncLease[V]:
        """The same for `async with`, waiting without blocking the event loop."""
        return AsyncLease(self, key, None if timeout is None else seconds(timeout))

    def reload(self, key: K) -> None:
        """Load a key again, and swap the new version in. Leases finish on the old one.

        Both count against the budget meanwhile. If this raises, the old version goes on serving.
        """
        self._miss(key, None, is_reload=True).wait()

    async def areload(self, key: K) -> None:
        """Like `reload`, without blocking the event loop."""
        await self._miss(key, None, is_reload=True).await_()

    def evict(self, key: K) -> bool:
        """Give the loaded version no new leases, and close it after the last. False if none is."""
        keeper = self._here()
        keeper.check_open()
        if (entry := keeper.serving.get(key)) is None:
            return False
        try:
            is_evicted = keeper.dismiss(entry, "evict")
            if is_evicted and not entry.owed:
                entry.retire()
            return is_evicted
        finally:
            keeper.wake()

    def stats(self) -> CacheStats:
        """The totals, and each entry. It never waits, and works after close too."""
        return collect(self._here())

    @property
    def closed(self) -> bool:
        return self._here().entrances.closed

    def close(
        self, *, cancel: bool = True, wait: bool = True, timeout: float | None = None
    ) -> None:
        """End every wait, stop the loads and runs in flight, and destroy every entry.

        With `cancel=False`, loads run to their end, and an entry is usable until its leases end.
        """
        keeper, due = self._here(), monotonic() + seconds(timeout)
        if cancel:
            return keeper.handle.close(wait=wait, timeout=timeout)
        with _as_closer(keeper):
            keeper.entrances.close(cancel=False, wait=wait, timeout=timeout)
            if keeper.is_drained:
                keeper.handle.close(cancel=False, wait=wait, timeout=_left(due))

    def aclose(
        self, *, cancel: bool = True, timeout: float | None = None
    ) -> Coroutine[Any, Any, None]:
        """Like `close`, without blocking the event loop."""
        return self._aclose(cancel, seconds(timeout))

    async def _aclose(self, cancel: bool, timeout: float) -> None:
        keeper, due = self._here(), monotonic() + timeout
        if cancel:
            return await keeper.handle.aclose(timeout=timeout)
        with _as_closer(keeper):
            await keeper.entrances.aclose(cancel=False, timeout=timeout)
            if keeper.is_drained:
                await keeper.handle.aclose(cancel=False, timeout=_left(due))

    def __repr__(self) -> str:
        return f"<Cache {self._name!r} {'closed' if self.closed else 'open'}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Cache cannot be copied or pickled; make one in each process")

    def _hit(self, key: K) -> Lease[V] | None:
        keeper = self._keeper
        entry = keeper.serving.get(key)
        if entry is None or entry.is_leaving or entry.given.closed:
            return None
        lease = None
        try:
            if (lease := entry.lease()) is not None:
                keeper.hits.add()
                if (usage := entry.usage) is not keeper.last_use:
                    keeper.last_use = usage
                    keeper.uses.append(usage)
            return lease
        except BaseException:  # Ctrl-C, whose traceback would keep the lease
            if lease is not None:
                lease.release()
            raise

    def _miss(self, key: K, timeout: float | None, is_reload: bool = False) -> Miss:
        return Miss(self._here(), key, seconds(timeout), is_reload)


class AsyncLease(Generic[V]):
    """What `Cache.alease` returns, for `async with`."""

    __slots__ = ("_cache", "_key", "_lease", "_timeout")

    def __init__(self, cache: Cache[Any, V], key: Hashable, timeout: float | None) -> None:
        self._cache, self._key, self._timeout = cache, key, timeout
        self._lease: Any = None

    async def __aenter__(self) -> V:
        if self._lease is not None:
            raise RuntimeError("this alease() has been entered; call alease() again for each block")
        cache, key, self._lease = self._cache, self._key, False
        self._lease = cache._hit(key) or await cache._miss(key, self._timeout).await_()
        value: V = self._lease.__enter__()
        return value

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        lease, self._lease = self._lease, False
        lease.__exit__(kind, error, traceback)


@contextmanager
def _as_closer(keeper: Keeper) -> Iterator[None]:
    """The last lease out sets `is_drained` and then looks for closers; we do the reverse."""
    me = object()
    try:
        keeper.closers.add(me)
        yield
    finally:
        keeper.closers.discard(me)
        if keeper.is_drained and not keeper.handle.closed:
            keeper.handle.close(cancel=False, wait=False)


def _retire(keeper: Keeper) -> None:
    if not keeper.entrances.closed:
        keeper.entrances.close(cancel=False, wait=False)


def _left(due: float) -> float:
    return max(0.0, due - monotonic())
