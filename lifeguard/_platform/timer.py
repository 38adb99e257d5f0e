"""The one timer: a thread from the cache that sets off every alarm that is due.

Most deadlines end within microseconds, so `watch` is one dictionary insert and `forget` one delete,
and neither normally wakes the thread. While they keep coming, the thread looks once a tick, and
moves those that are still there into a heap of its own. After a tick in which nothing changed it
dozes until the first is due, or goes back to the cache if there is none.

An alarm is never missed by a thread that is about to sleep:

    watch    adds the alarm, then wakes the thread unless it is due after `_next_look`
    thread   sets `_next_look` to infinity, takes in the alarms, then sets its real next look

An alarm that came too late to be taken in is compared with infinity or with the real time. Nor is
one missed by a thread that is leaving:

    watch    adds the alarm, then takes the vacancy and starts a thread, if there is a vacancy
    thread   gives the vacancy back, then takes it again if there is an alarm

Alarms run users' hooks, so each gets another thread, where a slow one delays no other. While no
thread can be started, the timer's own runs them. If it has none either, they stay until it has, or
until some thread waits for anything and so calls `stand_in`.
"""

import heapq
import itertools
from contextlib import suppress
from math import inf
from queue import Empty
from time import monotonic
from typing import Any, Protocol, TypeAlias

from .interrupts import or_else
from .lanes import Lane, take_one
from .stdlib import SimpleQueue, in_forked_child
from .threads import Task, run_here, threads

_Entry: TypeAlias = list[Any]  # [when, serial, alarm], with None for an alarm that is forgotten

TICK = 0.1
_AT_ONCE = 32  # alarms and other urgent tasks
_LONGEST_DOZE = 3600.0  # a longer timeout overflows on some platforms


class Alarm(Protocol):
    def _on_time(self) -> object: ...


class Later:
    """An alarm that calls a function."""

    def __init__(self, task: Task) -> None:
        self._on_time = task


class Timer:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._fresh: dict[Alarm, float] = {}  # watched since the thread last looked
        self._entries: dict[Alarm, _Entry] = {}  # the rest
        self._serials = itertools.count()
        self._wakeups = SimpleQueue()
        self._vacancy = {None}  # empty while the thread runs
        self._next_look = inf  # infinite while the thread is absent, dozing or looking
        self._urgent = Lane(_AT_ONCE, threads.start)

    def watch(self, alarm: Alarm, when: float) -> bool:
        """Set it off at this `time.monotonic()`. False if the timer can get no thread for now."""
        self._fresh[alarm] = when
        if when >= self._next_look:
            return True
        return or_else(self._wake, self._wake_anew)

    def forget(self, alarm: Alarm) -> None:
        """Stop watching. An alarm that is due may still go off."""
        if self._fresh.pop(alarm, None) is None and (entry := self._entries.pop(alarm, None)):
            entry[2] = None
            self._entries.pop(alarm, None)  # again, in case `_shrink` has copied it meanwhile
            if self._next_look == inf:
                self._wakeups.put(None)

    def at_once(self, task: Task) -> None:
        """Start a short task that stops a call. With no thread for it, it is called here."""
        if not self._urgent.start(task):
            run_here(task)

    def stand_in(self) -> float:
        """If the timer has no thread, do its work here. Returns the seconds until there is more."""
        if not (self._vacancy and self._fresh) or self._wake():
            return inf
        for alarm, when in self._fresh.copy().items():
            if when <= monotonic() and self._fresh.pop(alarm, None) is not None:
                run_here(alarm._on_time)
        return min(self._fresh.copy().values(), default=inf) - monotonic()

    def _wake(self) -> bool:
        if not take_one(self._vacancy):
            self._wakeups.put(None)
        elif not threads.start(self._serve):
            self._give_vacancy_back()
            return False
        return True

    def _wake_anew(self) -> None:
        """After Ctrl-C, better a second thread for a while than none.

        Another alarm may have come while the vacancy was taken, and be counting on its thread.
        """
        self._give_vacancy_back()
        self._wake()

    def _give_vacancy_back(self) -> None:
        self._vacancy.add(None)

    def _serve(self) -> None:
        heap: list[_Entry] = []
        while True:
            self._watch_until_empty(heap)
            self._entries.clear()
            self._give_vacancy_back()
            if not (self._fresh and take_one(self._vacancy)):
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
            alarm = heapq.heappop(heap)[2]
            if alarm is not None:
                self._entries.pop(alarm, None)
                self.at_once(alarm._on_time)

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
