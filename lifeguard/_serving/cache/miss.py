"""The caller's side of a miss or a reload, for a thread, a greenlet or a task."""

from collections.abc import Hashable
from time import monotonic
from typing import Any

from ..._core.context import current_request
from ..._core.log import log
from ..._errors import DeadlineError
from ..._gate import Lease
from ..._platform.waiter import AsyncWaiter, Waiter
from .keeper import Keeper
from .stats import describe_occupants
from .wait import Wait, current_holder

_PAUSE = 1.0  # seconds after which a waiter looks again, in case Ctrl-C cut off a wake
_STALL = 10.0  # seconds after which a wait for room explains itself


class Miss:
    """`wait` and `await_` return the lease, or None for a reload."""

    def __init__(self, keeper: Keeper, key: Hashable, timeout: float, is_reload: bool) -> None:
        hash(key)
        self._keeper, self._key, self._is_reload = keeper, key, is_reload
        self._due = monotonic() + timeout
        self._request = current_request.get()
        self._wait: Wait | None = None
        self._lease: Lease[Any] | None = None

    # Each cleans up twice over, since Ctrl-C can land inside the `finally`.

    def wait(self) -> Any:
        waiter = Waiter()
        try:
            try:
                while (pause := self._advance(waiter)) is not None:
                    waiter.sleep(pause)
            finally:
                self._withdraw()
            return self._lease
        except BaseException:
            self._abandon()
            raise

    async def await_(self) -> Any:
        waiter = AsyncWaiter()
        try:
            try:
                while (pause := self._advance(waiter)) is not None:
                    await waiter.sleep(pause)
            finally:
                self._withdraw()
            return self._lease
        except BaseException:
            self._abandon()
            raise

    def _advance(self, waiter: Waiter | AsyncWaiter) -> float | None:
        """How long to sleep, or None when there is no more to wait for."""
        keeper, wait = self._keeper, self._wait
        is_answered = wait is not None and wait.is_answered
        keeper.check_open()
        if wait is None:
            if not self._is_reload and self._reenter():
                return None
            self._check_request()
            if not self._is_reload:
                keeper.misses.add()
        elif is_answered:
            if wait.error is not None:
                raise wait.error
            if self._is_reload:
                return None
            if wait.entry is not None:
                self._lease = wait.entry.lease()
            if self._lease is not None:
                return None
            self._withdraw()  # it was evicted before the keeper had told it of this wait
        else:
            keeper.wake()
            return self._pause(wait)

        is_async = isinstance(waiter, AsyncWaiter)
        self._wait = wait = Wait(self._key, waiter.wake, self._is_reload, is_async)
        if self._request is not None:
            self._request._subscribe(wait.wake)
        keeper.ask(wait)
        return self._pause(wait)

    def _pause(self, wait: Wait) -> float:
        self._check_request()
        entry, now = wait.entry, monotonic()
        needs_room = entry is not None and entry.is_sized and entry in self._keeper.line
        subject = f"the wait for {'room for' if needs_room else 'the load of'} {wait.label}"
        if now >= self._due:
            raise DeadlineError(f"{subject} passed its deadline")
        if needs_room and self._keeper.explained_at < wait.began <= now - _STALL:
            self._keeper.explained_at = now
            log(f"{subject} has lasted {now - wait.began:.0f} s:{describe_occupants(self._keeper)}")
        return min(self._due - now, _PAUSE)

    def _check_request(self) -> None:
        if self._request is not None:
            self._request.check()

    def _reenter(self) -> bool:
        """A caller that holds a key may lease it again, though it is leaving to make room."""
        keeper, key, me = self._keeper, self._key, current_holder()
        for entry, (reason,) in keeper.leaving.copy().items():
            if reason == "room" and (entry.key is key or entry.key == key):
                for leased, lease, holder in keeper.ledger.look():
                    if leased is entry and holder == me:
                        self._lease = entry.lease(lease)
                        if self._lease is not None:
                            keeper.hits.add()
                            return True
        return False

    def _withdraw(self) -> None:
        if (wait := self._wait) is not None:
            self._keeper.withdraw(wait)
            if self._request is not None:
                self._request._unsubscribe(wait.wake)

    def _abandon(self) -> None:
        if self._lease is not None:
            self._lease.release()
        self._withdraw()
