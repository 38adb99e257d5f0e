"""Giving back the memory of past runs, once the runs have stopped.

A runtime keeps what its largest run needed, to spare the next run the cost of getting it again.
That is worth it only while runs keep coming. So an alarm looks twice a second, for as long as some
model has run lately, and shrinks each model that has not run since the look before. Every twentieth
look shrinks them all, or a trickle of small runs would keep the memory of one large run for ever.

There is one alarm at a time, and no run is missed:

    a run      adds its model to `_recent`, then takes the vacancy and sets the alarm, if it can
    the look   gives the vacancy back, then takes it again if there is a model left
"""

import os
from time import monotonic
from typing import Protocol

from lifeguard import exiting
from lifeguard._platform import heap
from lifeguard._platform.interrupts import or_else
from lifeguard._platform.lanes import take_one
from lifeguard._platform.stdlib import RLock
from lifeguard._platform.timer import Later, timer

_INTERVAL = 0.5  # seconds
_LOOKS_AT_MOST = 20


class Model(Protocol):
    def shrink(self) -> None:
        """Free what past runs left. It may be running, or have been closed."""


_recent: set[Model] = set()  # those that have run since the last look
_vacancy = {None}  # empty while the alarm is set
_shrinking = RLock()  # a fork waits for it, or the child could inherit a locked allocator


def note_run(model: Model) -> None:
    """Call this when a run has ended, on the thread that made it."""
    heap.note_work()
    _recent.add(model)
    if _vacancy:
        # After Ctrl-C, better a second alarm for a while than none.
        or_else(lambda: _set_alarm(set(), 1), lambda: _vacancy.add(None))


def _set_alarm(earlier: set[Model], looks: int) -> None:
    if take_one(_vacancy):
        timer.watch(Later(lambda: _look(earlier, looks)), monotonic() + _INTERVAL)
    else:  # a run has just set it
        _recent.update(earlier)


def _look(earlier: set[Model], looks: int) -> None:
    """`earlier` are the models that ran before the last look, and have not been shrunk."""
    if exiting():
        return
    active = _recent.copy()
    _recent.difference_update(active)
    is_overdue = looks % _LOOKS_AT_MOST == 0
    if is_overdue:
        earlier, active = earlier | active, set()
    try:
        for model in earlier - active:
            with _shrinking:
                model.shrink()
        if is_overdue or not (active or _recent):
            heap.give_back_after_work()
    finally:
        _vacancy.add(None)
        if active or _recent:
            _set_alarm(active, looks + 1)


def _before_fork() -> None:
    _shrinking.acquire()


def _in_parent() -> None:
    _shrinking.release()


def _in_child() -> None:
    global _shrinking
    _shrinking = RLock()
    _recent.clear()
    _vacancy.add(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
