"""Judging an account.

The first look costs next to nothing, and usually ends it. What it finds are only suspects: a handle
may be garbage that the collector has yet to see, and a call on another thread may be about to end.
So only then does the judge collect garbage and wait, and it reports what is left after that.
"""

import gc
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeAlias

from .._core.records import LeaseRecord, Record, current_holder, with_dependencies
from .._platform.stacks import current_frames
from ._entry import Entry, describe_handle, describe_lease
from ._recorder import Account, Origin, origin_of, this_thread

GRACE = 1.0  # seconds for work that another thread or task is seen to be doing
_MOMENT = 0.1  # seconds for another thread to let go of a handle, having delivered its result
_BRIEF = 0.005  # seconds; most of what is about to end does so sooner than a collection would

# Yields the seconds to sleep, so that the caller can sleep in its own way. Returns the leaks.
Trial: TypeAlias = Generator[float, None, list[Entry]]


class Charge(NamedTuple):
    """A handle that has not been closed, or a lease that has not been released."""

    record: Record
    origin: Origin
    lease: LeaseRecord | None

    @property
    def is_dropped(self) -> bool:
        return self.lease is None and self.record.trace.dropped


def charges(account: Account) -> Iterator[Charge]:
    for record in list(account.records.values()):
        origin = origin_of(record)
        is_unclosed = origin is not None and (record.trace.dropped or not record.is_closed)
        if is_unclosed and origin and account.answers_for(origin) and not record.is_inherited:
            yield Charge(record, origin, None)
        if record.is_in_use:
            for lease in record.leases():
                if lease.note is not None and account.answers_for(lease.note):
                    yield Charge(record, lease.note, lease)


def _suspects(account: Account) -> list[Charge]:
    """The charges that are not allowed, oldest handle first."""
    found = sorted(charges(account), key=lambda charge: charge.record.id)
    suspects = []
    allowed: set[Record] = set()  # open handles, with the children that were made along with them
    exempt: list[Record] = []
    for charge in found:
        record = charge.record
        is_open = charge.lease is None and not charge.is_dropped
        if account.allow.matches(record.name, charge.origin.stack) or (
            is_open and record.owner in allowed
        ):
            if is_open:
                allowed.add(record)
        elif is_open and record.leaks_at_exit:
            exempt.append(record)
        else:
            suspects.append(charge)
    if not suspects:
        return []
    needed = with_dependencies([*allowed, *exempt])
    return [c for c in suspects if c.lease or c.is_dropped or c.record not in needed]


def _patience(suspects: list[Charge]) -> float:
    """How long it is worth waiting for these to go."""
    me, patience = current_holder(), 0.0
    for _, origin, lease in (charge for charge in suspects if not charge.is_dropped):
        if lease is None:
            is_elsewhere = origin.thread != this_thread()
        else:
            holder = lease.holder
            is_elsewhere = holder is None or not holder.shares_stack_with(me)
            is_elsewhere |= (
                holder is not None and me.task is not None and holder.task is not me.task
            )
        if is_elsewhere:
            return GRACE
        patience = _MOMENT
    return patience if patience and (me.task or len(current_frames()) > 1) else 0.0


def trial(account: Account, let_go: Callable[[], object] = bool) -> Trial:
    """Judge an account that is no longer charged. `let_go` drops the caller's own references."""
    try:
        yield from clear(
            lambda: sum(not charge.is_dropped for charge in _suspects(account)),
            lambda: _patience(_suspects(account)),
            let_go,
        )
        return _report(_suspects(account))
    finally:
        close_account(account)


def clear(
    doubts: Callable[[], int],
    patience: Callable[[], float],
    let_go: Callable[[], object],
    excuse: Callable[[], object] = bool,
) -> Iterator[float]:
    """Give suspects every chance to go. Each step is dearer than the last, and may be the last."""
    for step in let_go, lambda: gc.collect(1):
        if not doubts():
            return
        step()
    yield from _wait(lambda: min(patience(), _BRIEF))
    for step in excuse, gc.collect:
        if not doubts():
            return
        step()
    if (yield from _wait(patience)) and (before := doubts()):
        # That work may have left garbage, and its destructors may have threads to stop.
        excuse()
        gc.collect()
        if doubts() < before:
            yield from _wait(patience)


def _wait(patience: Callable[[], float]) -> Generator[float, None, bool]:
    """Returns whether other work had a turn. It reads no clock, which a test may have frozen."""
    waited = 0.0
    while waited < patience():
        yield (pause := min(0.0005 + waited / 4, 0.05))
        waited += pause
    return waited > 0


def judge(hearing: Trial) -> list[Entry]:
    try:
        while True:
            time.sleep(next(hearing))
    except StopIteration as verdict:
        leaks: list[Entry] = verdict.value
        return leaks


def forgive(account: Account) -> None:
    """Close an account with no verdict, now or later."""
    for charge in charges(account):
        charge.origin.settled = True
    close_account(account)


def close_account(account: Account) -> None:
    account.judged = True
    account.records.clear()


def _report(leaks: list[Charge]) -> list[Entry]:
    """An entry for each leak, and for each closed handle that they keep from being destroyed."""
    entries = []
    handles = {leak.record for leak in leaks if leak.lease is None}
    for leak in leaks:
        leak.origin.settled = True
        if leak.lease is not None:
            entries.append(describe_lease(leak.record, leak.lease))
        else:
            entries.append(describe_handle(leak.record, "dropped" if leak.is_dropped else "open"))
    queue = list(dict.fromkeys(leak.record for leak in leaks if not leak.record.is_done))
    seen = set(queue)
    for record in queue:
        if record.is_closed and record not in handles:
            entries.append(describe_handle(record, "closed"))
        for other in record.dependencies():
            if other.is_closed and other not in seen:
                seen.add(other)
                queue.append(other)
    return sorted(entries, key=lambda entry: (entry.id, entry.kind == "lease"))
