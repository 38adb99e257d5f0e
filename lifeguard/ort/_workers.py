"""Threads that exist only while there is work for them.

ThreadPoolExecutor will not do: its threads are joined before the exit shutdown can cancel their
runs, so one abandoned run would hang the exit. These are daemons, and what they run holds a lease.
"""

import os
import threading
from collections import deque
from collections.abc import Callable

_LINGER = 0.1  # seconds that an idle thread waits for more work


class Workers:
    def __init__(self, name: str) -> None:
        self._name = name
        self._limit = min(32, (os.cpu_count() or 1) + 4)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # protects all below; a signal handler may re-enter
        self._arrival = threading.Condition(self._lock)
        self._tasks: deque[Callable[[], None]] = deque()
        self._threads = 0
        self._idle = 0

    def start(self, task: Callable[[], None]) -> None:
        """Have a thread call `task`. If that needs a new thread and none can start, raise."""
        with self._lock:
            if len(self._tasks) >= self._idle and self._threads < self._limit:
                self._add_thread()
            self._tasks.append(task)
            self._arrival.notify()

    def _add_thread(self) -> None:
        threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        self._threads += 1

    def _serve(self) -> None:
        while task := self._take():
            try:
                task()
            except SystemExit:  # from a future's callback; the queue still has to be served
                pass
            except BaseException:
                with self._lock:
                    self._threads -= 1
                    self._add_thread()
                raise
            del task

    def _take(self) -> Callable[[], None] | None:
        with self._lock:
            if not self._tasks:
                self._idle += 1
                self._arrival.wait(_LINGER)
                self._idle -= 1
            if self._tasks:
                return self._tasks.popleft()
            self._threads -= 1
            return None
