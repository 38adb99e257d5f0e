"""Queues whose tasks begin in order, on a limited number of the cache's threads.

A lane has one *vacancy* for each thread that it may yet use, and a thread may be giving its vacancy
back just as a task is added:

    start    adds the task, then looks for a vacancy
    thread   gives its vacancy back, then looks for a task

At least one of them sees the other's step. If both do, only one can take the vacancy.
"""

from collections import deque
from collections.abc import Callable, Hashable

from .interrupts import or_else
from .threads import Task, run_task


def take_one(tokens: list[None] | set[None]) -> bool:
    """Whether there was one to take. Of any threads that try at once, each token goes to one."""
    try:
        tokens.pop()
    except LookupError:
        return False
    return True


class Lane:
    """At most `width` tasks at a time, on threads from `launch`.

    A lane whose tasks are only other lanes' has no need of `run_task`, and can `run` them directly.
    """

    def __init__(
        self, width: int, launch: Callable[[Task], bool], run: Callable[[Task], object] = run_task
    ) -> None:
        self._width, self._launch, self._run = width, launch, run
        self.reset()

    def reset(self) -> None:
        self._tasks: deque[Task] = deque()
        self._vacancies = [None] * self._width

    def start(self, task: Task) -> bool:
        """Queue a task. False if it needs a thread, and none can be started."""
        self._tasks.append(task)
        # After Ctrl-C, better one vacancy too many than one too few.
        if not self._vacancies or or_else(self._fill_vacancy, self._add_vacancy):
            return True
        self._add_vacancy()
        try:
            self._tasks.remove(task)
        except ValueError:  # a thread has taken it after all
            return True
        return False

    def _fill_vacancy(self) -> bool:
        return not take_one(self._vacancies) or self._launch(self._drain)

    def _add_vacancy(self) -> None:
        self._vacancies.append(None)

    def _drain(self) -> None:
        while True:
            while self._tasks:
                try:
                    task = self._tasks.popleft()
                except IndexError:
                    break
                self._run(task)
                del task
            self._add_vacancy()
            if not (self._tasks and take_one(self._vacancies)):
                return self._drained()

    def _drained(self) -> None:
        """A thread is leaving the lane."""


class Lanes:
    """A lane for each key, listed only while it is in use."""

    def __init__(self, width: int, launch: Callable[[Task], bool]) -> None:
        self.width, self.launch = width, launch
        self.by_key: dict[Hashable, Lane] = {}

    def start(self, key: Hashable, task: Task) -> bool:
        """Queue a task behind those that have the same key."""
        lane = self.by_key.get(key) or self.by_key.setdefault(key, _ListedLane(key, self))
        return lane.start(task)


class _ListedLane(Lane):
    """One that is picked just as it is taken off the list still works."""

    def __init__(self, key: Hashable, lanes: Lanes) -> None:
        super().__init__(lanes.width, lanes.launch)
        self._key, self._listed = key, lanes.by_key

    def _drained(self) -> None:
        if len(self._vacancies) >= self._width and self._listed.get(self._key) is self:
            self._listed.pop(self._key, None)
