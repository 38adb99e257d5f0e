"""Threads that exist only while there is work for them, and lanes that limit how many.

ThreadPoolExecutor will not do. Its threads are joined before the exit can cancel their calls, so
one abandoned call would hang the process; under gevent they are greenlets; and it has one queue, in
which a busy resource holds up all the others.

Every `start` here raises RuntimeError if it needs a thread and none can be started. After any other
exception, such as Ctrl-C, the task may or may not be called.
"""

import os
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from queue import Empty
from typing import Any, TypeAlias

from .._core.log import log
from .._core.process import in_forked_child
from .._platform.stdlib import SimpleQueue
from .._platform.threads import spawn

Task: TypeAlias = Callable[[], object]

LINGER = 0.1  # seconds that an idle thread waits for more work
PER_RESOURCE = min(32, (os.cpu_count() or 1) + 4)
_ALL_RESOURCES = 512
_STOPS = 32


def _run_all(tasks: deque[Task]) -> None:
    while tasks:
        try:
            task = tasks.popleft()
        except IndexError:
            return
        try:
            task()
        except SystemExit:  # how the exit ends a daemon thread's work
            pass
        except BaseException as error:
            log("a task on one of lifeguard's threads failed", error)


class Threads:
    """Gives each task a thread at once: an idle one, or a new one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: deque[Task] = deque()
        self._idle: dict[Any, None] = {}  # the queue on which each idle thread sleeps

    def start(self, task: Task) -> None:
        self._tasks.append(task)
        try:
            self._idle.popitem()[0].put(None)
        except KeyError:
            if not spawn(self._serve, self._name):
                with suppress(ValueError):  # another thread has taken it after all
                    self._tasks.remove(task)
                    raise RuntimeError("can't start new thread") from None

    def _serve(self) -> None:
        wakeups = SimpleQueue()
        lingering = True
        # A thread that `start` picks just as it gives up finds the task here.
        while lingering or self._tasks:
            _run_all(self._tasks)
            self._idle[wakeups] = None
            try:
                wakeups.get(timeout=LINGER)
                lingering = True
            except Empty:
                lingering = False
            self._idle.pop(wakeups, None)


class Lane:
    """A queue whose tasks begin in order, at most `width` at a time, on threads from `launch`."""

    def __init__(self, width: int, launch: Callable[[Task], None]) -> None:
        self._width = width
        self._launch = launch
        self._tasks: deque[Task] = deque()
        self._vacancies = [None] * width

    def start(self, task: Task) -> None:
        self._tasks.append(task)
        if not self._vacancies:
            return
        try:
            self._vacancies.pop()
            self._launch(self._drain)
        except IndexError:
            pass
        except BaseException:
            self._vacancies.append(None)  # after Ctrl-C, better one too many than one too few
            with suppress(ValueError):
                self._tasks.remove(task)
            raise

    def _drain(self) -> None:
        while True:
            _run_all(self._tasks)
            # `start` adds a task and then looks for a vacancy. One of us sees the other's step.
            self._vacancies.append(None)
            if not self._tasks:
                return self._drained()
            try:
                self._vacancies.pop()
            except IndexError:
                return

    def _drained(self) -> None:
        """A thread has found the lane empty, and is leaving it."""


class _ResourceLane(Lane):
    """It is listed only while in use. One that is picked just as it is dropped still works."""

    def __init__(self, key: Hashable, lanes: dict[Hashable, Lane], trunk: Lane) -> None:
        super().__init__(PER_RESOURCE, trunk.start)
        self._key = key
        self._lanes = lanes

    def _drained(self) -> None:
        if len(self._vacancies) >= self._width and self._lanes.get(self._key) is self:
            self._lanes.pop(self._key, None)


class Workers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._threads = Threads("lifeguard-run")
        self._all_resources = Lane(_ALL_RESOURCES, self._threads.start)
        self._lanes: dict[Hashable, Lane] = {}
        self._stops = Lane(_STOPS, self._threads.start)

    def start_now(self, task: Task) -> None:
        """Start a task that waits behind nothing."""
        self._threads.start(task)

    def start_in_turn(self, key: Hashable, task: Task) -> None:
        """Queue a task behind those that have the same key."""
        if (lane := self._lanes.get(key)) is None:
            lane = _ResourceLane(key, self._lanes, self._all_resources)
            lane = self._lanes.setdefault(key, lane)
        lane.start(task)

    def start_stop(self, task: Task) -> None:
        """Start a short task that stops a call. Without a thread for it, it is called here."""
        try:
            return self._stops.start(task)
        except RuntimeError:
            pass
        task()


workers = Workers()

in_forked_child(workers.reset)
