"""One thread that sets off every alarm that is due.

Most deadlines end within microseconds, so `watch` is one dictionary insert and `forget` one delete,
and neither normally wakes the thread. While they keep coming, the thread looks once a tick, and
moves those that are still there into a heap of its own. After a tick in which nothing changed it
dozes until the first is due, or ends if there is none. Any change wakes it from that.

Alarms run users' hooks, so they go to the workers, where a slow one delays no other.
"""

import heapq
import itertools
from contextlib import suppress
from math import inf
from queue import Empty
from time import monotonic
from typing import Any, Protocol, TypeAlias

from .._core.process import in_forked_child
from .._platform.stdlib import SimpleQueue
from .._platform.threads import spawn
from .workers import workers

_Entry: TypeAlias = list[Any]  # [when, serial, alarm], with None for an alarm that is forgotten

TICK = 0.1
_LONGEST_DOZE = 3600.0  # a longer timeout overflows on some platforms


class Alarm(Protocol):
    def _on_time(self) -> None: ...


class Timer:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._fresh: dict[Alarm, float] = {}  # watched since the thread last looked
        self._entries: dict[Alarm, _Entry] = {}  # the rest
        self._serials = itertools.count()
        self._wakeups = SimpleQueue()
        self._vacancy = {None}  # empty while the thread runs
        # Infinite while the thread is absent, dozing or looking. So a new alarm is either seen by
        # that look, or compared with a time at which the thread will really look.
        self._next_look = inf

    def watch(self, alarm: Alarm, when: float) -> None:
        """Set it off at this `time.monotonic()`. RuntimeError if no thread can be started."""
        self._fresh[alarm] = when
        if when < self._next_look:
            try:
                self._wake()
            except RuntimeError:
                self._fresh.pop(alarm, None)
                raise

    def forget(self, alarm: Alarm) -> None:
        """Stop watching. An alarm that is due may still go off."""
        if self._fresh.pop(alarm, None) is None and (entry := self._entries.pop(alarm, None)):
            entry[2] = None
            self._entries.pop(alarm, None)  # again, in case `_shrink` has copied it meanwhile
            if self._next_look == inf:
                self._wakeups.put(None)

    def _wake(self) -> None:
        try:
            self._vacancy.pop()
            if not spawn(self._serve, "lifeguard-deadline"):
                raise RuntimeError("can't start new thread, so no deadline can be kept")
        except KeyError:
            self._wakeups.put(None)
        except BaseException:
            self._vacancy.add(None)  # after Ctrl-C, better a second thread for a while than none
            raise

    def _serve(self) -> None:
        heap: list[_Entry] = []
        while True:
            self._watch_until_empty(heap)
            self._entries.clear()
            # `watch` adds an alarm and then looks for the vacancy. One sees the other's step.
            self._vacancy.add(None)
            if not self._fresh:
                return
            try:
                self._vacancy.pop()
            except KeyError:
                return

    def _watch_until_empty(self, heap: list[_Entry]) -> None:
        woken = True
        while True:
            self._next_look = inf
            changed = self._take_in(heap) or woken
            self._start_due(heap)
            look = heap[0][0] if heap else inf
            if changed:
                self._next_look = look = min(look, monotonic() + TICK)
            elif not heap:
                return
            woken = self._sleep(look - monotonic())

    def _take_in(self, heap: list[_Entry]) -> bool:
        """Move the fresh alarms into the heap, and drop the forgotten. Whether any was fresh."""
        fresh = self._fresh.copy()
        for alarm, when in fresh.items():
            # In this order, `forget` finds the alarm in one dictionary or the other.
            self._entries[alarm] = entry = [when, next(self._serials), alarm]
            if self._fresh.pop(alarm, None) is None:
                self._entries.pop(alarm, None)
            else:
                heapq.heappush(heap, entry)
        if len(heap) > 2 * len(self._entries):
            self._shrink(heap)
        return bool(fresh)

    def _shrink(self, heap: list[_Entry]) -> None:
        """Drop the forgotten. A dictionary gives its room back only when it is copied."""
        heap[:] = sorted(entry for entry in heap if entry[2] is not None)
        # `forget` marks an entry and then pops from the newest copy. One sees the other's step.
        self._entries = self._entries.copy()
        for alarm, entry in self._entries.copy().items():
            if entry[2] is None:
                self._entries.pop(alarm, None)

    def _start_due(self, heap: list[_Entry]) -> None:
        while heap and (heap[0][2] is None or heap[0][0] <= monotonic()):
            if (alarm := heapq.heappop(heap)[2]) is not None:
                self._entries.pop(alarm, None)
                workers.start_stop(alarm._on_time)

    def _sleep(self, seconds: float) -> bool:
        """Whether the sleep was ended by a wake. One look answers all the wakes so far."""
        woken = False
        with suppress(Empty):
            self._wakeups.get(timeout=max(0.0, min(seconds, _LONGEST_DOZE)))
            woken = True
            while True:
                self._wakeups.get_nowait()
        return woken


timer = Timer()

in_forked_child(timer.reset)
