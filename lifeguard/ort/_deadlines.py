"""One thread that expires the deadlines of all runs.

A timer thread for each run would cost twenty times a small model's run. Here, watching a deadline
is a dictionary insert, and forgetting it a delete. The thread starts with the first deadline,
looks at the dictionary at least once a tick, and ends when a tick finds it empty. It has to be
woken only for a deadline that is nearer than its next look.
"""

import contextlib
import math
import os
import queue
import time
from collections.abc import Callable

from ._workers import start_daemon

_TICK = 0.1


class Deadlines:
    def __init__(self) -> None:
        self._pending: dict[Callable[[], None], float] = {}
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._pending.clear()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._vacancy = {None}  # empty while the thread runs; Ctrl-C could leave a lock held
        # Infinite while the thread is absent or reading _pending. So a new deadline is either
        # seen by that reading, or compared with a time at which the thread will really look.
        self._next_look = math.inf

    def watch(self, expire: Callable[[], None], deadline: float) -> None:
        """Call `expire`, which must not block or raise, at this `time.monotonic()`."""
        self._pending[expire] = deadline
        if deadline < self._next_look:
            self._wake()

    def forget(self, expire: Callable[[], None]) -> bool:
        """Stop watching. False if it is too late: `expire` has been called, or is about to be."""
        return self._pending.pop(expire, None) is not None

    def _wake(self) -> None:
        try:
            self._vacancy.pop()
            start_daemon(self._serve, "lifeguard-deadline")
        except KeyError:
            self._wakeups.put(None)
        except BaseException:
            self._vacancy.add(None)  # better a second thread for a while than none
            raise

    def _serve(self) -> None:
        while True:
            self._next_look = look = self._expire_due()
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=max(0.0, look - time.monotonic()))
            self._next_look = math.inf
            if not self._pending:
                break
        self._vacancy.add(None)
        if self._pending:  # added just now, by a thread that found no vacancy
            self._wake()

    def _expire_due(self) -> float:
        """Return when to look next."""
        now = time.monotonic()
        look = now + _TICK
        for expire, deadline in self._pending.copy().items():
            if deadline > now:
                look = min(look, deadline)
            elif self._pending.pop(expire, None) is not None:
                expire()
        return look


deadlines = Deadlines()
