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
import threading
import time
from collections.abc import Callable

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
        self._lock = threading.RLock()  # protects _running; a signal handler may re-enter
        self._running = False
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
        with self._lock:
            if self._running:
                self._wakeups.put(None)
            else:
                threading.Thread(target=self._serve, name="lifeguard-deadline", daemon=True).start()
                self._running = True

    def _serve(self) -> None:
        while True:
            self._next_look = look = self._expire_due()
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=max(0.0, look - time.monotonic()))
            with self._lock:
                self._next_look = math.inf
                if not self._pending:
                    self._running = False
                    return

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
