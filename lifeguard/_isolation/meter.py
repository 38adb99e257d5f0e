"""The resident memory of a worker and of the processes that it has started."""

from contextlib import suppress
from time import monotonic

import psutil

# Finding children means reading every process on the machine, so it gets this share of the time.
_SHARE_OF_TIME = 0.02


class Meter:
    """Any thread may use it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._family: list[psutil.Process] = []  # the worker first
        self._next_search = 0.0
        with suppress(psutil.Error):
            self._family = [psutil.Process(pid)]

    def find_children(self, is_urgent: bool = False) -> None:
        began = monotonic()
        if self._family and (is_urgent or began >= self._next_search):
            with suppress(psutil.Error):
                self._family = [self._family[0], *self._family[0].children(recursive=True)]
            self._next_search = began + (monotonic() - began) / _SHARE_OF_TIME

    def read(self) -> int:
        total = 0
        for process in self._family:
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total
