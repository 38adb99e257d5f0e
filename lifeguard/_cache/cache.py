"""The callers' side of a cache."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterator
from contextlib import closing, contextmanager
from contextvars import Context
from fractions import Fraction
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Generic, NoReturn, TypeVar

from .._core.log import log
from .._core.options import check_function, seconds, wrong_type
from .._core.waiter import AsyncWaiter, Waiter
from .._errors import ClosedError, DeadlineError
from .._gate import Lease
from .._gate.request import current_request
from .._handle import Closeable, Handle, HandleLike
from .entry import Entry, Size
from .keeper import Keeper, Settings, plain
from .stats import CacheStats, EntryStats
from .wait import Wait, current_holder

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_PAUSE = 1.0  # seconds after which a waiter looks again, in case Ctrl-C cut off a wake
_STALL = 10.0  # seconds after which a wait for room explains itself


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
        if not callable(load):
            raise wrong_type("load", "callable", load)
        check_function("load", load)
        if size is not None:
            check_function("size", size)
        if callable(idle):
            check_function("idle", idle)
        self._settings = Settings(
            load,
            inf if budget == inf else _exact(budget, "budget"),
            None if size is None else lambda key: _exact(size(key), f"size({key!r})"),
            partial(_idle_limit, idle) if callable(idle) else seconds(idle, "idle"),
        )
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
        if timeout is not None and not (type(timeout) in (int, float) and timeout >= 0):
            timeout = seconds(timeout)
        return self._hit(key) or self._wait(key, seconds(timeout), is_reload=False)

    def alease(self, key: K, *, timeout: float | None = None) -> AsyncLease[V]:
        """The same for `async with`, waiting without blocking the event loop."""
        return AsyncLease(self, key, seconds(timeout))

    def reload(self, key: K) -> None:
        """Load a key again, and swap the new version in. Leases finish on the old one.

        Both count against the budget meanwhile. If this raises, the old version goes on serving.
        """
        self._wait(key, inf, is_reload=True)

    async def areload(self, key: K) -> None:
        """Like `reload`, without blocking the event loop."""
        await self._await(key, inf, is_reload=True)

    def evict(self, key: K) -> bool:
        """Give the loaded version no new leases, and close it after the last. False if none is."""
        keeper = self._here()
        _check_open(keeper)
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
        keeper = self._here()
        line = [] if keeper.entrances.closed else list(keeper.line.copy())
        charged = {entry: None for entry in keeper.charged.copy() if not entry.is_destroyed}
        line = [e for e in line if not (e in charged or e.is_loaded or e.error is not None)]
        return CacheStats(
            budget=plain(self._settings.budget),
            used=plain(sum(entry.size for entry in charged)),
            hits=int(keeper.hits),
            misses=int(keeper.misses),
            loads=int(keeper.loads),
            evictions=int(keeper.evictions),
            waiting=len(keeper.waits),
            entries=[_describe(keeper, entry, entry in charged) for entry in (*charged, *line)],
        )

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
        if (lease := entry.lease()) is not None:
            keeper.hits.add()
            keeper.policy.use(entry.usage)
        return lease

    def _wait(self, key: K, timeout: float, is_reload: bool) -> Any:
        waiter, leases = Waiter(), list[Lease[V]]()
        with closing(self._miss(key, timeout, is_reload, waiter, leases)) as pauses:
            for pause in pauses:
                waiter.sleep(pause)
        return leases.pop() if leases else None

    async def _await(self, key: K, timeout: float, is_reload: bool) -> Any:
        waiter, leases = AsyncWaiter(), list[Lease[V]]()
        with closing(self._miss(key, timeout, is_reload, waiter, leases)) as pauses:
            for pause in pauses:
                await waiter.sleep(pause)
        return leases.pop() if leases else None

    def _miss(
        self,
        key: K,
        timeout: float,
        is_reload: bool,
        waiter: Waiter | AsyncWaiter,
        leases: list[Lease[V]],
    ) -> Generator[float, None, None]:
        """Yield how long to sleep, until there is an answer. A lease is left in `leases`."""
        hash(key)
        keeper, due = self._here(), monotonic() + timeout
        request, wake = current_request.get(), waiter.wake
        _check_open(keeper)
        if not is_reload and (lease := _reenter(keeper, key)) is not None:
            keeper.hits.add()
            leases.append(lease)
            return
        if request is not None:
            request._raise_if_stopped()
        if not is_reload:
            keeper.misses.add()
        while True:
            wait = Wait(key, wake, is_reload, isinstance(waiter, AsyncWaiter))
            try:
                try:
                    if request is not None:
                        request._subscribe(wake)
                    keeper.ask(wait)
                    yield from _pauses(keeper, wait, due)
                    if is_reload:
                        return
                    if wait.entry is not None and (lease := wait.entry.lease()) is not None:
                        leases.append(lease)
                        return
                finally:
                    keeper.withdraw(wait)
                    if request is not None:
                        request._unsubscribe(wake)
            except BaseException:  # again, since Ctrl-C can land inside the `finally`
                keeper.withdraw(wait)
                while leases:
                    leases.pop().release()
                raise


class AsyncLease(Generic[V]):
    """What `Cache.alease` returns, for `async with`."""

    __slots__ = ("_cache", "_key", "_lease", "_timeout")

    def __init__(self, cache: Cache[Any, V], key: Hashable, timeout: float) -> None:
        self._cache, self._key, self._timeout = cache, key, timeout
        self._lease: Any = None

    async def __aenter__(self) -> V:
        if self._lease is not None:
            raise RuntimeError("this alease() has been entered; call alease() again for each block")
        cache, key, self._lease = self._cache, self._key, False
        self._lease = cache._hit(key) or await cache._await(key, self._timeout, is_reload=False)
        value: V = self._lease.__enter__()
        return value

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        lease, self._lease = self._lease, False
        lease.__exit__(kind, error, traceback)


def _pauses(keeper: Keeper, wait: Wait, due: float) -> Iterator[float]:
    request, has_logged = current_request.get(), False
    while not wait.is_answered:
        _check_open(keeper)
        if request is not None:
            request._raise_if_stopped()
        needs_room = wait.entry is not None and wait.entry in keeper.line and wait.entry.is_sized
        subject = f"the wait for {'room for' if needs_room else 'the load of'} {wait.label}"
        if (now := monotonic()) >= due:
            raise DeadlineError(f"{subject} passed its deadline")
        if needs_room and now - wait.began >= _STALL and not has_logged:
            has_logged = True
            log(f"{subject} has lasted {now - wait.began:.0f} s:{_occupants(keeper)}")
        yield min(due - now, _PAUSE)
        if not wait.is_answered:
            keeper.wake()
    _check_open(keeper)
    if wait.error is not None:
        raise wait.error


def _reenter(keeper: Keeper, key: Hashable) -> Lease[Any] | None:
    """A caller that holds a key may lease it again, though it is leaving to make room."""
    for entry, (reason,) in keeper.leaving.copy().items():
        if reason == "room" and (entry.key is key or entry.key == key):
            for lease, holder in entry.held():
                if holder == current_holder():
                    return entry.lease(lease)
    return None


def _check_open(keeper: Keeper) -> None:
    if keeper.entrances.closed:
        keeper.entrances.lease().release()  # its refusal ends a daemon thread silently at exit
        raise ClosedError(f"{keeper.handle.name!r} is closed")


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


def _describe(keeper: Keeper, entry: Entry, is_charged: bool) -> EntryStats:
    is_closing = entry.is_leaving or keeper.entrances.closed
    state: Any = "closing" if is_closing else "ready" if entry.is_loaded else "loading"
    since = entry.since
    return EntryStats(
        key=entry.key,
        state=state if is_charged else "waiting",
        size=plain(entry.size),
        leases=entry.leases,
        age=monotonic() - since,
        idle=entry.idle_time(),
    )


def _occupants(keeper: Keeper) -> str:
    lines = []
    for entry in keeper.charged.copy():
        stats = _describe(keeper, entry, True)
        is_kept = entry.is_retired and not stats.leases
        holder = "a share, a view or a call keeps it" if is_kept else f"leases: {stats.leases}"
        lines.append(f"\n  {entry.label}, of size {stats.size}, is {stats.state}; {holder}")
    return "".join(lines)


def _exact(given: object, subject: str) -> Size:
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise wrong_type(subject, "a number", given)
    if not 0 <= float(given) < inf:
        raise ValueError(f"{subject} must be zero or more, and finite, not {given!r}")
    # Through its text, so that ten sizes of 0.1 fit a budget of 1.
    return int(given) if isinstance(given, numbers.Integral) else Fraction(str(given))


def _idle_limit(idle: Callable[[Any], float | None], key: object) -> float:
    return seconds(idle(key), f"idle({key!r})")


def _left(due: float) -> float:
    return max(0.0, due - monotonic())
