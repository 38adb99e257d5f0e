"""The one lock, and each step in an entry's life:

    sizing ──▶ queued ──▶ loading ──▶ ready ──▶ leaving ──▶ gone
                          └───── counts against the budget ─┘

Whatever happens is posted as an event. An update takes the lock, handles the events in order, and
hands out the room that there is. It runs no code of the user's: `size`, `load`, destructors and the
log are jobs, and a key is hashed only outside the lock.

Updates run on the cache's threads, where no signal handler does. A finalizer can still interrupt
one. It may hit, evict, release and read `stats()`, as those take no lock. It may not wait for a
load, which would need another update, and gets BusyError.

A forked child never takes the lock, which may be held there for good: its `Cache` makes a new
table.
"""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from math import inf
from time import monotonic

from ..._core.handle import Handle, HandleLike, Service
from ..._core.leases import current_holder
from ..._core.log import log
from ..._core.node import is_cut_off
from ..._core.wait import Crowd
from ..._platform.interrupts import always
from ..._platform.stdlib import reentrant_mutex
from ..._platform.timer import Later, timer
from .entry import Entry, Reason, Row, Waiting, working_for
from .failure import Failure
from .jobs import Jobs
from .outcome import clear_frames
from .room import Plan, Room
from .settings import Settings, Size, plain

# Seconds between updates while loads wait for room. Some changes post no event, such as the end of
# a call that has outlived its lease.
_LOOK = 0.05
_MEASURE_EVERY = 1.0  # seconds, at the most often, for each entry
_MOST_FAILURES, _FAILURE_MEMORY = 256, 600.0  # keys, and seconds
_SOONEST_EXPIRY = 0.01  # seconds; so that a short `idle` does not spin while an entry is busy


class Count:
    """A count that takes no lock and loses no `add()`, even without a GIL."""

    def __init__(self) -> None:
        steps = itertools.count()
        self.add = steps.__next__
        # Reading it takes a step too, so the reads are counted and taken off.
        self.read: Callable[[], int] = map(operator.sub, steps, itertools.count()).__next__


class Table(Crowd):
    def __init__(self, settings: Settings, name: str, owner: HandleLike | None) -> None:
        self.settings = settings
        self.handle: Handle[str] = Service(name, None, name=name, owner=owner, warn=False)
        self.jobs = Jobs(self._update)
        self.hits, self.misses, self.loads, self.evictions = Count(), Count(), Count(), Count()

        # Callers change these, each in one operation.
        self.rows: dict[Hashable, Row] = {}
        self.waits: dict[Waiting, None] = {}
        self._events: deque[Callable[[], object]] = deque()

        # The lock protects these, the entries of each row, and the stage of each entry.
        self._lock, self.is_locked_here = reentrant_mutex()
        self.room = Room(settings.budget)
        self.victims = self.room.victims
        self._removed: list[Row] = []  # still to be taken out of `rows`
        self.failed: dict[Row, None] = {}  # the latest last
        self._updates = 0
        self._next_look = 0.0

        # One object, by which entries know that they share a cache.
        self._notify = self._post_review

    def wake_all(self) -> None:
        """A wait that joins after this finds the cache closed before it sleeps."""
        for wait in self.waits.copy():
            wait.wake()

    # For callers. None of these takes the lock.

    def check_open(self) -> None:
        if self.handle.closed:
            raise self.handle._refusal()

    def row_of(self, key: Hashable) -> Row:
        return self.rows.get(key) or self.rows.setdefault(key, Row(key))

    def join(self, wait: Waiting) -> None:
        self.waits[wait] = None
        self._post(self._assign, wait)

    def leave(self, wait: Waiting, is_answered: bool) -> None:
        """An update may be about to wait for this caller. One of the two sees the other:

        update   queues a load or dismisses the entry, then reads the entry's waits
        caller   leaves the entry's waits, then looks for a queue or a dismissal
        """
        self.waits.pop(wait, None)
        entry = wait.entry
        if entry is None:
            self._post(self._remove_if_empty, wait.row)
            return
        entry.waits.pop(wait, None)
        if not is_answered or self.room.queue or self.room.free < 0 or entry.is_dismissed:
            self._post(self._review, entry)

    def evict(self, entry: Entry) -> bool:
        """Close it on this thread, so that an idle entry is destroyed before this returns."""

        def dismiss_and_close() -> bool:
            if not self._dismiss(entry, "evict"):
                return False
            self._post(self._stop_serving, entry)
            if not entry.unserved():
                entry.close()
            return True

        return always(dismiss_and_close, partial(self._post, self._review, entry))

    def _dismiss(self, entry: Entry, reason: Reason) -> bool:
        is_first = entry.dismiss(reason)
        if is_first and reason != "replaced":
            self.evictions.add()
        return is_first

    def _post(self, event: Callable[..., object], *arguments: object) -> None:
        if not self.handle.closed:
            always(partial(self._events.append, partial(event, *arguments)), self.jobs.wake)

    def _post_review(self, entry: Entry) -> None:
        if self.handle.closed:
            timer.forget(entry)
        elif not entry.has_job:  # the job clears this, and then has the entry reviewed
            self._post(self._review, entry)

    # Jobs. An update follows each, so they add their events without a wake.

    def _ask_size(self, entry: Entry, number: int) -> None:
        key, label = entry.row.key, entry.row.label
        try:
            _begin_work(entry)
            idle, size = self.settings.idle(key, label), self.settings.size(key, label)
            event = partial(self._sized, entry, number, size, idle)
        except BaseException as error:
            event = partial(self._sizing_failed, entry, number, error, Failure(error, None))
        entry.worker = None
        self._events.append(event)

    def _load(self, entry: Entry, has_waited: bool) -> None:
        settings = self.settings
        try:
            _begin_work(entry)
            # A file may have been replaced while its load was waiting for room.
            size = settings.size(entry.row.key, entry.row.label) if has_waited else entry.size
            if size == entry.size:
                self.loads.add()
                entry.load(settings.load, self.handle)
                measured = entry.measure(settings.measure) if settings.measures else 0
                event = partial(self._loaded, entry, measured)
            else:
                event = partial(self._size_changed, entry, size)
            entry.worker = None
            self._events.append(event)
        except BaseException as error:
            clear_frames(error)
            failed = partial(self._load_failed, entry, error, Failure(error, entry.size))
            entry.has_job = True
            always(partial(self._close, entry), partial(self._events.append, failed))

    def _measure(self, entry: Entry) -> None:
        size = entry.size
        try:
            size = entry.measure(self.settings.measure)
        except Exception as error:
            if not (entry.contents.closed or entry.given.closed):
                log(f"measuring {entry.row.label} failed, so it keeps its size", error)
        finally:
            self._events.append(partial(self._measured, entry, size))

    def _close(self, entry: Entry) -> None:
        try:
            _begin_work(entry)
            entry.close()
        finally:
            entry.worker, entry.has_job = None, False
            self._events.append(partial(self._review, entry))

    # The update

    def _update(self) -> None:
        if self.handle.closed:
            self._events.clear()
            return
        with self._lock:
            self._updates += 1
            for _ in range(len(self._events)):
                self._take_event()()
            self._hand_out_room()
            self._forget_old_failures()
            removed, self._removed = self._removed, []
        for row in removed:
            self._unlist(row)

    def _take_event(self) -> Callable[[], object]:
        try:
            return self._events.popleft()
        except IndexError:  # the cache has closed
            return bool

    def _unlist(self, row: Row) -> None:
        """A caller may have found the row just before. Its wait is sent back to look again, but
        only now: any sooner, it would spin on the same row for as long as this thread is delayed.
        """
        try:
            del self.rows[row.key]
        except Exception:  # from the key's own __hash__ or __eq__: the row has to stay
            row.is_removed = False
        with self._lock:
            latecomers, row.latecomers = row.latecomers, None
        for wait in latecomers or ():
            wait.answer()

    # The rest runs under the lock.

    def _assign(self, wait: Waiting) -> None:
        row = wait.row
        if row.is_removed:
            if row.latecomers is None:
                wait.answer()
            else:
                row.latecomers.append(wait)
            return
        if row.usage is None:
            row.usage = self.victims.policy.recall(row.hash)
        if row.ready is not None and row.ready.is_dismissed:
            self._stop_serving(row.ready)
        elif row.ready is not None and row.ready.given.closed:  # by its user, or its own owner
            self._evict(row.ready, "replaced")

        if wait.is_reload:  # it shares no load that has begun, which may have read an old file
            entry = row.queued
        else:
            entry = row.ready or row.loading or row.queued
            self.victims.note_miss(row.usage)
        is_new = entry is None
        if entry is None:
            entry = row.queued = Entry(row, row.usage, self._notify)

        _attach(wait, entry)
        if is_new or (wait.is_reload and wait.asked_by is not entry):
            self._begin_sizing(entry)
        if entry is row.ready:
            wait.answer()
        elif entry.worker is not None or row.loading is not None:
            wait.wake()  # to look for a cycle of loads, now that it knows what it waits for

    def _begin_sizing(self, entry: Entry) -> None:
        self.room.dequeue(entry)
        entry.stage = "sizing"
        entry.sizings += 1
        if self.settings.has_functions:
            self.jobs.add(partial(self._ask_size, entry, entry.sizings))
        else:
            self._sized(entry, entry.sizings, 1, self.settings.idle(None, ""))

    def _sized(self, entry: Entry, number: int, size: Size, idle: float) -> None:
        if number == entry.sizings:
            entry.size = entry.estimate = size
            entry.idle_limit, entry.sized_in, entry.stage = idle, self._updates, "queued"
            self._enqueue(entry)

    def _size_changed(self, old: Entry, size: Size) -> None:
        """Give back the room that it was granted, and queue again in the same place."""
        row = old.row
        self.room.refund(old)
        old.stage, row.loading = "gone", None
        entry = row.queued  # a reload may have come meanwhile, and one load will do for both
        is_new = entry is None
        if entry is None:
            entry = row.queued = Entry(row, old.usage, self._notify)
        entry.serial = old.serial
        for wait in old.waits.copy():
            _attach(wait, entry)
        if is_new:
            self._sized(entry, entry.sizings, size, old.idle_limit)
        else:
            self._enqueue(entry)

    def _sizing_failed(
        self, entry: Entry, number: int, error: BaseException, failure: Failure
    ) -> None:
        if number == entry.sizings:
            self._note_failure(entry.row, failure)
            self._drop(entry, error)

    def _enqueue(self, entry: Entry | None) -> None:
        """A key has one load at a time, so an entry joins the queue when the last has ended."""
        if entry is None or entry.stage != "queued" or entry.row.loading is not None:
            return
        if self.room.needs(entry) > self.room.budget:
            error = self._too_large(entry)
            self._note_failure(entry.row, Failure(error, None))
            self._drop(entry, error)
        elif entry.size == 0:
            self._begin_load(entry)
        else:
            self.room.enqueue(entry)

    def _too_large(self, entry: Entry) -> ValueError:
        budget, old = self.room.budget, entry.row.ready
        subject = f"{entry.row.label} has size {plain(entry.size)}"
        if old is None or entry.size > budget:
            return ValueError(f"{subject}, which is over the budget of {plain(budget)}")
        return ValueError(
            f"{subject}, and the version to be replaced has {plain(old.size)}. A reload needs "
            f"room for both, and the budget is {plain(budget)}; evict() it instead"
        )

    def _hand_out_room(self) -> None:
        room = self.room
        if room.queue and monotonic() >= self._next_look:
            for entry in list(room.leaving):  # in case an event was lost to Ctrl-C
                self._review(entry)
        plan = Plan(room, self.waits, partial(self._evict, reason="room"))
        plan.make()
        for entry in plan.dropped:
            self._drop(entry, None)
        for entry in plan.refused:
            for wait in entry.waits.copy():
                wait.answer(entry.row.failure)
            self._drop(entry, None)
        for entry in plan.granted:
            self._begin_load(entry)
        if plan.is_waiting and monotonic() >= self._next_look:
            self._next_look = monotonic() + _LOOK
            timer.watch(Later(self.jobs.wake), self._next_look)

    def _drop(self, entry: Entry, error: BaseException | None) -> None:
        """Forget an entry whose load has not begun: it cannot, or nobody wants it."""
        self.room.dequeue(entry)
        entry.stage, entry.row.queued = "gone", None
        if error is not None:
            self._fail_waits(entry, error)
        self._remove_if_empty(entry.row)

    def _fail_waits(self, entry: Entry, error: BaseException) -> None:
        waits = [wait for wait in entry.waits.copy() if not wait.is_gone()]
        entry.waits.clear()
        for wait in waits:
            wait.answer(error)
        # A close that came during this update has ended the waits, and may be why the load failed.
        # So may the exit, which refuses new handles just before it closes this one.
        if not (waits or self.handle.closed or is_cut_off()):
            message = f"the load of {entry.row.label} failed after its callers had stopped waiting"
            self.jobs.add(partial(log, message, error))

    def _begin_load(self, entry: Entry) -> None:
        self.room.dequeue(entry)
        self.room.charge(entry)
        entry.stage, entry.row.loading, entry.row.queued = "loading", entry, None
        self.jobs.add(partial(self._load, entry, entry.sized_in != self._updates))

    def _loaded(self, entry: Entry, measured: Size) -> None:
        row, old = entry.row, entry.row.ready
        # In this order, so that a hit finds one version or the other.
        entry.stage, row.ready, row.loading = "ready", entry, None
        if old is not None:
            self._evict(old, "replaced")
        self._note_failure(row, None)
        self.victims.ready[entry.usage] = entry
        self._measured(entry, measured)
        for wait in entry.unserved():
            wait.answer()
        self._answer_reloads(row)

    def _measured(self, entry: Entry, measured: Size) -> None:
        if entry.stage != "ready":
            return
        self.room.resize(entry, max(entry.estimate, measured))
        if self.settings.measures:
            entry.measure_due = monotonic() + _MEASURE_EVERY
        self._review(entry)
        queued = entry.row.queued
        if queued is not None:  # a reload, which has to fit beside the new size
            self.room.dequeue(queued)
            self._enqueue(queued)

    def _answer_reloads(self, row: Row) -> None:
        """A reload returns once the old version is destroyed, unless leases keep that."""
        if not any(old.has_job for old in row.leaving):
            for entry in filter(None, [row.ready, *row.leaving]):
                for wait in entry.waits.copy():
                    if wait.is_reload:
                        wait.answer()

    def _load_failed(self, entry: Entry, error: BaseException, failure: Failure) -> None:
        row = entry.row
        if row.loading is not entry:  # Ctrl-C, on a caller that stood in, had it posted twice
            return
        row.loading = None
        self._note_failure(row, failure)
        self._begin_leaving(entry)
        if entry.is_destroyed():
            self._forget(entry)
        self._fail_waits(entry, error)
        self._enqueue(row.queued)

    def _note_failure(self, row: Row, failure: Failure | None) -> None:
        self.failed.pop(row, None)
        if failure is not None:
            failure.count += 0 if row.failure is None else row.failure.count
            self.failed[row] = None
        row.failure = failure

    def _forget_old_failures(self) -> None:
        """Each keeps its key alive."""
        while self.failed:
            row = next(iter(self.failed))
            is_recent = row.failure is not None and monotonic() < row.failure.at + _FAILURE_MEMORY
            if is_recent and len(self.failed) <= _MOST_FAILURES:
                return
            self._note_failure(row, None)
            self._remove_if_empty(row)

    def _review(self, entry: Entry) -> None:
        """Act on whatever has changed about an entry. Doing so twice does no harm."""
        if entry.stage == "queued" and not entry.waits:
            if entry.was_short:
                self._drop(entry, None)
            else:  # it still loads, if idle entries can make room for it
                self.room.note_unwanted(entry)
        elif entry.stage == "ready" and not entry.is_dismissed:
            self._do_what_is_due(entry)
        elif entry.stage in ("ready", "leaving"):
            self._evict(entry, "replaced")
            self._answer_reloads(entry.row)
            if entry.is_destroyed() and not entry.has_job:
                self._forget(entry)

    def _do_what_is_due(self, entry: Entry) -> None:
        """Expire or measure an entry, or set its alarm for whichever of those comes first."""
        left = inf if entry.idle_limit == inf else entry.idle_limit - entry.idle_time()
        if left < 0 and entry.row.loading is None:
            self._evict(entry, "idle")
            return
        due = monotonic() + max(left, _SOONEST_EXPIRY)
        has_been_used = not entry.reports_use
        if has_been_used and monotonic() >= entry.measure_due:
            entry.measure_due = inf
            self.jobs.add(partial(self._measure, entry))
        elif has_been_used:
            due = min(due, entry.measure_due)
        if due == inf:
            return
        timer.forget(entry)
        timer.watch(entry, due)
        if self.handle.closed:  # and so the entry's destructor may have come too early to forget it
            timer.forget(entry)

    def _evict(self, entry: Entry, reason: Reason) -> None:
        """Give it no more hits, and close it once it has served those who waited for it."""
        self._dismiss(entry, reason)
        self._stop_serving(entry)
        if not (entry.is_closed or entry.has_job or entry.unserved()):
            entry.has_job = True
            self.jobs.add(partial(self._close, entry))

    def _stop_serving(self, entry: Entry) -> None:
        if entry.stage == "ready":
            self._begin_leaving(entry)
            self.victims.remove(entry)
            timer.forget(entry)
            if entry.row.ready is entry:
                entry.row.ready = None

    def _begin_leaving(self, entry: Entry) -> None:
        entry.stage = "leaving"
        entry.row.leaving[entry] = self.room.leaving[entry] = None

    def _forget(self, entry: Entry) -> None:
        entry.stage = "gone"
        self.room.refund(entry)
        del entry.row.leaving[entry]
        for wait in entry.waits.copy():
            if wait.is_reload and entry.is_dismissed:
                wait.answer()
        self._remove_if_empty(entry.row)

    def _remove_if_empty(self, row: Row) -> None:
        if row.is_empty() and not row.is_removed:
            row.is_removed, row.latecomers = True, row.latecomers or []
            self._removed.append(row)
            if row.usage is not None:
                self.victims.policy.remember(row.hash, row.usage, len(self.victims.ready))


def _attach(wait: Waiting, entry: Entry) -> None:
    """The caller stops waiting and then looks for its entry, and this does the reverse."""
    wait.entry = entry
    entry.waits[wait] = None
    if wait.is_gone():
        entry.waits.pop(wait, None)


def _begin_work(entry: Entry) -> None:
    entry.worker = current_holder()
    working_for.set(entry)
