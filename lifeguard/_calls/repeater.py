"""Repeating a call's `cancel` until its function has returned, and never after that.

On many libraries, an interrupt that comes before the native code has begun is lost. One that came
after the lease had ended would hit somebody else's call.

Each attempt runs as a hook, so that it may use a library that is closing, and does not wait for the
Lock that the call holds. Only the first is a lease's `on_cancel`: any canceller may run one of
those, and it would wait for our lock while we, holding that, waited for it to end.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any

from .._core.log import log
from .._gate import Lease, gate
from .._gate.terms import HOOK
from .._platform.interrupts import always
from .._platform.stdlib import RLock
from .target import name_of
from .timer import timer

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05  # the pause between attempts doubles, in seconds


class Repeater:
    def __init__(self, cancel: Callable[[], object], lease: Lease[Any]) -> None:
        self._lock = RLock()  # held during an attempt, and protects `_cancel`
        self._cancel: Callable[[], object] | None = cancel  # None once it has ended
        self._lease = lease
        self._pause = _FIRST_PAUSE
        self.failure: Exception | None = None  # what the latest attempt raised

    def attempt(self) -> None:
        with self._lock:
            if self._cancel is None:
                return
            try:
                self._cancel()
                self.failure = None
            except Exception as error:
                if self.failure is None:  # say so now, as the function may never return
                    log(f"cancel= failed to stop the run of {name_of(self._lease)!r}", error)
                self.failure = error
            finally:
                timer.watch(self, monotonic() + self._pause)
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def end(self) -> None:
        """Wait for an attempt that has begun, and allow no other."""
        with self._lock:
            self._cancel = None
            timer.forget(self)

    def _on_time(self) -> None:
        with self._lock:
            if self._cancel is not None:
                as_hook(self._lease, self.attempt)


def as_hook(lease: Lease[Any], function: Callable[[], object]) -> None:
    """Call `function` with the rights of this lease's `on_cancel`, unless the lease has ended."""
    if lease._held and (pin := gate.admit(lease._node, HOOK)) is not None:
        always(function, pin.release)
