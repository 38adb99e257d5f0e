"""One version of a key. Its handles leave all the ordering to the core:

    cache
     └── room             made as the load begins; its destructor gives back size and memory
          └── contents    from `adopt`: a version that drains, and what callers lease
               └── all that `load` made

So what `load` made stays open until the last lease has ended, however the close began. And the room
is taken for as long as a share, a view or a call keeps any part from being destroyed.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Literal, Protocol, TypeAlias
from weakref import ref

from ..._calls import call
from ..._core.exit import exiting
from ..._core.handle import Handle
from ..._core.leases import holder_of
from ..._core.node import find_handle
from ..._core.records import Holder
from ..._core.results import check_made
from ..._core.version import (
    holders_under,
    holding_up_destructors,
    is_needed_from_outside,
    is_part_of,
    lock_parts,
    make_version,
    on_release,
    retire_version,
    tell_lease_times,
    tie_to,
    using_parts,
)
from ..._errors import ClosedError
from ..._gate import Lease
from ..._platform.heap import Footprint
from ..adopt import adopt
from .failure import Failure
from .keys import label_of
from .outcome import close_result, own_close
from .policy import Usage
from .settings import Size

Stage: TypeAlias = Literal["sizing", "queued", "loading", "ready", "leaving", "gone"]
Reason: TypeAlias = Literal["room", "idle", "evict", "replaced"]

NEVER = -inf
_PATIENCE = 0.1  # seconds for which a load counts on the room of an entry that is slow to leave
_serials = itertools.count()

# The entry whose `size`, `load` or destructors are running in this context.
working_for: ContextVar[Entry | None] = ContextVar("lifeguard.cache", default=None)


class Waiting(Protocol):
    """What the tables need of a caller's wait."""

    row: Row
    holder: Holder
    is_reload: bool
    entry: Entry | None
    asked_by: Entry | None  # the entry that the caller is working for
    wake: Callable[[], object]

    def is_gone(self) -> bool:
        """Whether the caller has stopped waiting, or will never run again."""

    def answer(self, error: BaseException | Failure | None = None) -> None: ...


class Row:
    """The entries of one key. Tables refer to the row, so no key is hashed under the lock."""

    __slots__ = (
        "failure", "hash", "is_removed", "key", "label", "latecomers", "leaving", "loading",
        "queued", "ready", "usage",
    )  # fmt: skip

    def __init__(self, key: Hashable) -> None:
        self.key, self.hash, self.label = key, hash(key), label_of(key)
        self.usage: Usage | None = None
        self.queued: Entry | None = None  # waiting for its size, for room, or for `loading`
        self.loading: Entry | None = None
        self.ready: Entry | None = None
        self.leaving: dict[Entry, None] = {}
        self.failure: Failure | None = None  # unless a load has succeeded since
        self.is_removed = False
        self.latecomers: list[Waiting] | None = None  # a list while it is removed but still listed

    def is_empty(self) -> bool:
        return not (self.queued or self.loading or self.ready or self.leaving or self.failure)


class _Hot:
    """What a hit touches. Side by side, these keep a hit among many entries in the CPU's caches."""

    __slots__ = (
        "_leases", "_released_at", "contents", "given", "is_dismissed", "reports_use", "usage",
        "wanted_since",
    )  # fmt: skip


class Entry(_Hot):
    __slots__ = (
        "_borrowed", "_closer", "_dismissal", "_first_seen", "_handles", "_is_released", "_notify",
        "asked_at", "estimate", "expected_until", "has_job", "idle_limit", "is_loaded", "last_busy",
        "measure_due", "nested", "row", "serial", "since", "size", "sized_in", "sizings", "stage",
        "waits", "was_short", "worker",
    )  # fmt: skip

    # These exist once it has loaded.
    contents: Handle[Any]
    given: Handle[Any]  # the handle that `load` returned, which its user may close; or the contents

    def __init__(self, row: Row, usage: Usage, notify: Callable[[Entry], object]) -> None:
        """`notify(entry)` has the tables look at it again. It never blocks."""
        self.row, self.usage, self._notify = row, usage, notify
        self.serial = next(_serials)

        # Written under the lock.
        self.stage: Stage = "sizing"
        self.size: Size = 0
        self.estimate: Size = 0  # what `size(key)` said, which `measure` can only add to
        self.sized_in = 0  # the number of the update that heard that
        self.measure_due = inf  # the soonest that it may be measured again
        self.sizings = 0  # only the answer to the latest counts
        self.idle_limit = inf
        self.wanted_since = NEVER  # when a load began to wait for its leases
        self.was_short = False  # of room, with idle entries not enough
        self.has_job = False  # a job is closing it, and an update follows that

        # Written by callers and jobs too.
        self.waits: dict[Waiting, None] = {}
        self.worker: Holder | None = None  # who runs its job
        self.nested: dict[Waiting, None] = {}  # the waits that its job is in
        self.is_loaded = self.is_dismissed = False
        self.reports_use = False  # the end of its next lease is a reason to measure it
        self.expected_until = inf  # once it is leaving: until when a load may count on its room
        self.asked_at = self.since = self.last_busy = self._released_at = monotonic()

        self._handles: list[Handle[Any]] = []  # the room, and a result that is not its part
        self._leases: dict[ref[Lease[Any]], float] = {}  # when each began
        self._borrowed: list[tuple[Entry, ref[Lease[Any]]]] = []  # the leases that its load took
        self._first_seen: dict[Hashable, float] = {}  # for `holds`
        self._dismissal: dict[None, tuple[Reason]] = {}
        self._is_released = False

    # Loading

    def load(self, load: Callable[[Any], object], cache: Handle[Any]) -> None:
        """Run under a call, so that closing the cache stops the load and waits for it."""
        name = f"{self.row.label} in {cache.name}"
        try:
            with cache.lease():  # a handle that is made after its owner's destruction is leaked
                room = Handle(
                    Footprint(), self._release, name=f"room for {name}", owner=cache, warn=False
                )
                self._handles.append(room)
            call(room, partial(self._fill, load, name, room))
            lock_parts(self.contents, cache)
        finally:
            self._borrowed.clear()
        self.last_busy = self.since = monotonic()
        self.is_loaded = True

    def _fill(
        self, load: Callable[[Any], object], name: str, room: Handle[Any], footprint: Footprint
    ) -> None:
        results: list[object] = []

        def build() -> object:
            results.append(load(self.row.key))
            check_made(results[0], f"load({self.row.label})")
            self._refuse_kept_leases()
            return results[0]

        try:
            self.contents = self.given = adopt(build, close=id, name=name, owner=room)
            make_version(self.contents)
            tell_lease_times(self.contents, self.holds)
            # A close may come at any time, and must not destroy the contents under this thread.
            lease = self.contents.lease()
        except BaseException:
            if results:
                close_result(results[0])
            raise
        finally:
            footprint.settle()
        with lease as result:
            self._take_result(result, room)

    def _take_result(self, result: object, room: Handle[Any]) -> None:
        """Have the result closed first of all, since its `close` may use what `load` made.

        `adopt` leaves out a handle that has an owner, is from another thread, or is a Library. As
        the result, it is the entry's to close all the same.
        """
        handle, contents = find_handle(result), self.contents
        is_foreign = handle is not None and not is_part_of(handle, contents)
        if is_foreign:
            tie_to(handle, contents, room)
            self._handles.append(handle)
        if is_foreign or own_close(result) is not None:
            close = partial(using_parts, contents, partial(close_result, result))
            name = f"close of {contents.name}"
            self._closer = Handle(close, operator.call, name=name, owner=contents, warn=False)
        if handle is not None:
            self.given = handle
            if handle.closed:
                raise ClosedError(f"load({self.row.label}) returned {handle.name!r}, closed")

    def measure(self, measure: Callable[[object, str], Size]) -> Size:
        """A lease that ends from now on asks for another. So does a call that is still running."""
        self.reports_use = True
        if self.other_calls():
            self.reports_use = False
        return call(self.contents, lambda value: measure(value, self.row.label))

    def _refuse_kept_leases(self) -> None:
        """A close waits for all leases before it destroys any entry, so it would never end."""
        for other, weak in self._borrowed:
            lease = weak()
            holder = None if lease is None else holder_of(lease)
            if lease is None or holder is None or self.worker is None:
                continue
            if holder.shares_stack_with(self.worker):
                lease.release()
                raise ValueError(
                    f"load({self.row.label}) kept its lease on {other.row.label}, so the cache "
                    "could never close; keep a share() of that entry's handle instead"
                )

    # Leases

    def lease(self, trunk: Lease[Any] | None = None) -> Lease[Any] | None:
        """A new lease, or a branch of `trunk`. None if the entry takes no more."""
        lease = None
        try:
            lease = self.contents.lease() if trunk is None else trunk.branch()
            weak = ref(lease)
            on_release(lease, None, partial(Entry._end_lease, self, weak))
            self._leases[weak] = monotonic()
            loader = working_for.get()
            if loader is not None and loader.stage == "loading" and loader._notify is self._notify:
                loader._borrowed.append((self, weak))
            return lease
        except ClosedError:
            return None
        except BaseException:  # Ctrl-C, whose traceback would keep the lease
            if lease is not None:
                lease.release()
            raise

    def _end_lease(self, weak: ref[Lease[Any]]) -> None:
        """A load may begin to wait for this lease just now. One of the two sees the other:

        load      sets `wanted_since`, then reads the leases
        release   removes the lease, then reads `wanted_since`
        """
        self._released_at = monotonic()
        if self._leases.pop(weak, inf) <= self.wanted_since or self.reports_use:
            self.reports_use = False
            self._notify(self)

    def leases(self) -> list[tuple[Lease[Any], float]]:
        """The leases that the cache gave out and that have not ended, with when each began."""
        found = [(weak(), began) for weak, began in self._leases.copy().items()]
        return [(lease, began) for lease, began in found if lease is not None]

    def calls(self) -> list[Holder | None]:
        """Who holds each lease, branch, and call on a part. None is queued work."""
        return holders_under(self._handles[:], only_calls=True)

    def other_calls(self) -> dict[Hashable, Holder | None]:
        """The holders of calls who hold none of `leases`, each under a name that can be hashed."""
        calls = {_name(holder): holder for holder in self.calls()}
        for lease, _ in self.leases():
            calls.pop(_name(holder_of(lease)), None)
        return calls

    def holds(self) -> list[tuple[Holder | None, float]]:
        """Who keeps it busy, and since when.

        A call that has outlived its lease counts from the last end of a lease before it was seen.
        """
        others, seen = self.other_calls(), self._first_seen
        self._first_seen = seen = {name: seen.get(name, self._released_at) for name in others}
        found = [(holder_of(lease), began) for lease, began in self.leases()]
        found += [(holder, seen[name]) for name, holder in others.items()]
        return sorted(found, key=lambda hold: hold[1])

    def unserved(self) -> list[Waiting]:
        """Those who waited for it, and have yet to take their lease."""
        return [wait for wait in self.waits.copy() if not (wait.is_reload or wait.is_gone())]

    def is_busy(self) -> bool:
        # In this order, since a waiter takes its lease before it stops waiting.
        return bool(self.unserved() or self._leases or self.calls())

    def idle_time(self) -> float:
        if not self.is_loaded or self.is_busy():
            self.last_busy = monotonic()
            return 0.0
        last = max(self.last_busy, self._released_at)
        return monotonic() - last

    def workers(self) -> list[Holder]:
        """Who has to move for its job to end."""
        worker = self.worker
        return [] if worker is None else [worker, *(wait.holder for wait in self.nested.copy())]

    def holders(self) -> list[Holder]:
        """Who has to move before its room can come free."""
        found = self.workers()
        if self.stage != "loading":
            found += [wait.holder for wait in self.unserved()]
        found += filter(None, holders_under(self._handles[:], only_calls=False))
        found += holding_up_destructors(self._handles[:])
        replacement = self.row.loading
        if replacement is not None and self.row.ready is self:  # it serves if that fails
            found += replacement.workers()
        return found

    # Leaving

    def dismiss(self, reason: Reason) -> bool:
        """Give it no more hits. True for the first caller only."""
        mine = (reason,)
        is_first = self._dismissal.setdefault(None, mine) is mine
        self.is_dismissed = True
        return is_first

    @property
    def is_making_room(self) -> bool:
        return self._dismissal.get(None) == ("room",)

    def close(self) -> None:
        """Take no more leases. The last one out, or this call, destroys what `load` made."""
        for room in self._handles[:1]:
            retire_version(room)
        # If its last leases took a while to end, so will the present ones.
        turnover = 0.0 if self.wanted_since == NEVER else monotonic() - self.wanted_since
        self.expected_until = monotonic() + _PATIENCE + 2 * turnover

    @property
    def is_closed(self) -> bool:
        return self.expected_until != inf

    @property
    def has_handles(self) -> bool:
        return bool(self._handles)

    def is_shared(self) -> bool:
        """Whether its calls have ended, and only a share or a view from outside keeps it."""
        return not self.calls() and is_needed_from_outside(self._handles[:])

    def _release(self, footprint: Footprint) -> None:
        """The room's destructor, which the collector may be running."""
        self._is_released = True
        self._notify(self)
        if not exiting():
            footprint.give_back(wait=False)

    def is_destroyed(self) -> bool:
        """The flag comes first, but Ctrl-C can end a destructor before its first line."""
        if not self._handles:
            return self.is_closed
        return self._is_released or self._handles[0].destroyed

    def _on_time(self) -> None:
        self._notify(self)


def _name(holder: Holder | None) -> Hashable:
    return None if holder is None else (holder.stack, id(holder.task))
