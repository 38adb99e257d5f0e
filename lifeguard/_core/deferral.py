"""Destructors that have to wait for a lock, when nobody is waiting for them.

Each gets a turn in the lock's line, and is run by the thread that hands that turn the lock. That
thread runs all the others too: with a turn each, they would nest as deep as the line is long.

A destructor that has a dispatcher is posted to it together with its turn, or on a lock that is
never free it would wait for ever. But not while the dispatcher is stuck in calls: the turn would
then stall the lock.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._gate import gate
from .._gate.holder import Holder
from .._gate.terms import PIN
from .._platform.interrupts import always, require_stack
from .collector import Resume, as_collector, in_collector
from .options import Dispatcher
from .process import process


class Deferred:
    """`afterwards` must be repeatable. It is called even if `with_lock` was not."""

    def __init__(
        self,
        dispatcher: Dispatcher | None,
        with_lock: Callable[[], object],
        afterwards: Callable[[], object],
    ) -> None:
        self.dispatcher, self.with_lock, self.afterwards = dispatcher, with_lock, afterwards
        self.pid = process.pid
        self.taker: dict[None, list[Holder]] = {}  # the first to set it uses or releases the turn

    def belongs_elsewhere(self) -> bool:
        return not (
            self.dispatcher is None or self.dispatcher.is_here() or self.dispatcher.is_stuck()
        )


def defer(lock: Any, work: Deferred) -> None:
    """As the collector: a signal handler's close must not wait behind a half-made turn."""
    join = partial(_join_line, lock)
    join(work) if in_collector() else as_collector(join, work)


def _join_line(lock: Any, work: Deferred) -> None:
    """If this raises, it leaves no turn in line that nobody would use."""
    turn: Any = None
    me = [gate.current_holder()]
    try:
        lock._deferred[turn := gate.admit(None, PIN, lock, None, None, True)] = work
        gate.watch(turn, None, wake := Resume(_when_granted, turn))
        if not turn._in_line and gate.unwatch(turn, None, wake):
            wake()
    except BaseException:
        if turn is not None and work.taker.setdefault(None, me) is me:
            lock._deferred.pop(turn, None)
            turn.release()
        raise


def rescue(lock: Any) -> None:
    """Use a turn whose thread has been stopped: by a RecursionError, or by the caller itself,
    if that is a signal handler or a finalizer.
    """
    for turn, work in lock._deferred.copy().items():
        if not turn._in_line:
            _when_granted(turn)
            taker = work.taker.get(None)
            if taker and taker[0].shares_stack_with(gate.current_holder()) and turn._held:
                turn.__enter__()


def _when_granted(turn: Any) -> None:
    if (work := turn._lock._deferred.get(turn)) is None or work.taker:
        return
    if work.pid != process.pid:  # the turn is the parent process's
        turn._lock._deferred.pop(turn, None)
    elif work.belongs_elsewhere() and work.dispatcher.post(partial(_when_granted, turn)):
        pass
    elif in_collector():  # not behind the collector's other work, which may want the lock
        _run_all(turn)
    else:  # so that the sweeps which this wakes go on after the lock is released
        as_collector(_run_all, turn)


def _run_all(turn: Any) -> None:
    require_stack()
    deferred: dict[Any, Deferred] = turn._lock._deferred
    line, me = deferred.copy(), [gate.current_holder()]

    def run() -> None:
        if turn in line and line[turn].taker.setdefault(None, me) is me:
            turn.__enter__()
            for other, work in line.items():
                is_wanted = other is not turn and not work.belongs_elsewhere()
                if is_wanted and work.taker.setdefault(None, me) is me:
                    other.release()
            for work in taken().values():
                work.with_lock()

    def taken() -> dict[Any, Deferred]:
        return {each: work for each, work in line.items() if work.taker.get(None) is me}

    def finish() -> None:
        for each in reversed(mine := taken()):
            each.release()
            deferred.pop(each, None)
        for work in mine.values():
            work.afterwards()

    always(run, finish)
