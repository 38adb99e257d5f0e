"""Repeating a call's `cancel` until its function has returned, and never after that.

An interrupt that came after the lease had ended would hit somebody else's call. So each attempt
holds a lock, which the call takes before it returns.

Each attempt runs as a hook, so that it may use a library that is closing, and does not wait for the
Lock that the call holds. Only the first is a lease's `on_cancel`: any canceller may run one of
those, and it would wait for our lock while we, holding that, waited for it to end.
"""

from collections.abc import Callable
from typing import Any

from .._core.cancel import as_hook
from .._core.leases import name_of
from .._core.log import log
from .._core.repeater import Repeater
from .._gate import Lease
from .._platform.stdlib import RLock
from .._platform.timer import timer


class Stopper(Repeater):
    def __init__(self, cancel: Callable[[], object], lease: Lease[Any]) -> None:
        self._lock = RLock()  # held during an attempt, and protects `_cancel`
        self._cancel: Callable[[], object] | None = cancel  # None once it has ended
        self._lease = lease
        self.failure: BaseException | None = None  # what the latest attempt raised

    def is_wanted(self) -> bool:
        return self._cancel is not None

    def attempt(self) -> None:
        with self._lock:
            if self._cancel is not None:
                as_hook(self._lease, self._call_cancel)

    def _call_cancel(self) -> None:
        assert self._cancel is not None
        try:
            self._cancel()
            self.failure = None
        except (Exception, SystemExit) as error:
            is_news, self.failure = self.failure is None, error
            if is_news and isinstance(error, SystemExit):  # it may be a signal handler's
                raise
            if is_news:  # say so now, as the function may never return
                log(f"cancel= failed to stop the run of {name_of(self._lease)!r}", error)

    def end(self) -> None:
        """Wait for an attempt that has begun, and allow no other."""
        with self._lock:
            self._cancel = None
        timer.forget(self)
