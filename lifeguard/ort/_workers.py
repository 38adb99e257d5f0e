"""Threads that exist only while there is work for them.

ThreadPoolExecutor will not do: its threads are joined before the exit shutdown can cancel their
runs, so one abandoned run would hang the exit. These are daemons, and what they run holds a lease.
No lock is taken, since a signal handler could re-enter one and Ctrl-C could leave one held.
"""

import _thread
import os
import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

_LINGER = 0.1  # seconds that an idle thread waits for more work


def start_daemon(target: Callable[[], None], name: str) -> None:
    """Start a thread in one step.

    Thread.start() waits on a condition, which blocks an event loop and which Ctrl-C can corrupt.
    So a bare thread calls it.
    """

    def launch() -> None:
        try:
            threading.Thread(target=target, name=name, daemon=True).start()
        except RuntimeError:  # no further thread can start
            target()

    _thread.start_new_thread(launch, ())


class Workers:
    def __init__(self, name: str) -> None:
        self._name = name
        self._limit = min(32, (os.cpu_count() or 1) + 4)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._tasks: deque[Callable[[], None]] = deque()
        self._vacancies = [None] * self._limit  # one for each thread that may yet start
        self._idle: dict[SimpleQueue[None], None] = {}  # the bell of each waiting thread

    def start(self, task: Callable[[], None]) -> None:
        """Have a thread call `task`. If this raises, the task may or may not be called."""
        self._tasks.append(task)
        try:
            bell, _ = self._idle.popitem()
        except KeyError:
            self._add_thread()
        else:
            bell.put(None)

    def _add_thread(self) -> None:
        try:
            self._vacancies.pop()
            start_daemon(self._serve, self._name)
        except IndexError:
            pass
        except BaseException:
            self._vacancies.append(None)  # better one too many than one too few
            raise

    def _serve(self) -> None:
        try:
            while self._tasks or self._await_task():
                self._run_one()
        finally:
            # `start` adds a task and then looks for a vacancy. One of us sees the other's step.
            self._vacancies.append(None)
            if self._tasks:
                self._add_thread()

    def _run_one(self) -> None:
        try:
            task = self._tasks.popleft()
        except IndexError:
            return
        task()

    def _await_task(self) -> bool:
        bell: SimpleQueue[None] = SimpleQueue()
        self._idle[bell] = None
        try:
            if not self._tasks:
                bell.get(timeout=_LINGER)
        except Empty:
            return False
        finally:
            self._idle.pop(bell, None)
        return True
