"""Destructors that have to wait for a lock, when nobody is waiting for them.

Each gets a turn in the lock's line, and is run by the thread that hands that turn the lock. That
thread runs all the others too: with a turn each, they would nest as deep as the line is long.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._gate import gate
from .collector import Resume, as_collector, in_collector
from .interrupts import always, require_stack


class Deferred(NamedTuple):
    with_lock: Callable[[], object]
    afterwards: Callable[[], object]  # repeatable, and called even if `with_lock` was not


def defer(turn: Any, work: Deferred) -> None:
    turn._lock._deferred[turn] = work
    wake = Resume(_when_granted, turn)
    gate.watch(turn, None, wake)
    if not turn._in_line and gate.unwatch(turn, None, wake):
        wake()


def rescue(lock: Any) -> None:
    """A RecursionError can stop the thread that was to use a turn. Whoever waits then does."""
    for turn in list(lock._deferred):
        if not turn._in_line:
            _when_granted(turn)


def _when_granted(turn: Any) -> None:
    if turn not in turn._lock._deferred:
        return
    # As the collector, so that the sweeps which this wakes go on after the lock is released. Never
    # behind the collector's other work, which may want the lock.
    if in_collector():
        _run_all(turn)
    else:
        as_collector(_run_all, turn)


def _run_all(turn: Any) -> None:
    deferred: dict[Any, Deferred] = turn._lock._deferred
    taken: dict[Any, Deferred] = {}

    def take(each: Any) -> bool:
        """Whoever pops a turn uses or releases it. In one step, so that Ctrl-C cannot lose it."""
        try:
            taken.update(zip([each], map(deferred.pop, [each]), strict=True))
        except KeyError:
            return False
        return True

    def run() -> None:
        if take(turn):
            turn.__enter__()
            for other in list(deferred):
                if take(other):
                    other.release()
            for work in taken.values():
                work.with_lock()

    def finish() -> None:
        for each in reversed(taken):
            each.release()
        for work in taken.values():
            work.afterwards()

    require_stack()
    always(run, finish)
