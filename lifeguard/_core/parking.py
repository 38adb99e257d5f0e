"""Waiting without a lock.

A lot is a set of wake-up calls, each of which may be made more than once. The waiter parks one
there and then tests its condition; whoever changes the condition then pokes the lot. One of the two
always sees the other.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeAlias

Lot: TypeAlias = dict[Callable[[], object], None]

# A sleeper looks again after this many seconds, in case Ctrl-C cut off the thread that owed it a
# poke.
LONGEST_SLEEP = 0.05


def poke(lot: Lot | None) -> None:
    """Make each parked call, on this thread."""
    if not lot:
        return
    calls = list(lot)
    try:
        _make(calls, lot)
    except BaseException:
        _make(calls, lot)
        raise


def _make(calls: list[Callable[[], object]], lot: Lot) -> None:
    # Empty the lot first: a call that pokes the same lot then finds nothing, and cannot recurse.
    for call in calls:
        lot.pop(call, None)
    for call in calls:
        call()


def sleep(lot: Lot, blocked: Callable[[], object], seconds: float = LONGEST_SLEEP) -> None:
    """If `blocked()`, sleep until the lot is poked. May return early."""
    bell: SimpleQueue[None] = SimpleQueue()
    ring = partial(bell.put, None)
    try:
        lot[ring] = None
        if blocked():
            with suppress(Empty):
                bell.get(timeout=max(0.0, min(seconds, LONGEST_SLEEP)))
    finally:
        lot.pop(ring, None)
