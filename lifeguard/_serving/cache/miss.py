"""A caller's wait for a load or a reload, as a thread, a greenlet or a task."""

from collections.abc import Hashable
from typing import Any

from ..._core.context import request_in_force
from ..._core.deadlock import Blockers
from ..._core.holders import this_task
from ..._core.leases import holder_of
from ..._core.wait import Wait
from ..._errors import BusyError
from ..._gate import Lease
from ..._platform.interrupts import or_else
from ..._platform.stdlib import running_asyncio_loop
from .entry import Entry, working_for
from .failure import Failure
from .stats import describe_occupants
from .table import Table

_LOOKS_A_SECOND = 100


class Miss(Wait):
    """`take` and `atake` return the lease, or None for a reload."""

    obeys_deadline = True

    def __init__(self, table: Table, key: Hashable, timeout: float, is_reload: bool) -> None:
        super().__init__(timeout)
        hash(key)
        self.is_reload, self.crowd = is_reload, table
        self.entry: Entry | None = None
        self.asked_by = working_for.get()
        self._table, self._key = table, key
        self._loop: Any = None
        self._lease: Lease[Any] | None = None
        self._answer: tuple[BaseException | Failure | None] | None = None
        self._has_joined = self._has_ended = False

    def take(self) -> Any:
        or_else(self.block, self._give_up_lease)
        return self._hand_over()

    async def atake(self) -> Any:
        self._loop = running_asyncio_loop()
        try:
            await self.suspend()
        except BaseException:
            self._give_up_lease()
            raise
        return self._hand_over()

    def _hand_over(self) -> Any:
        """An update may keep this wait for a moment, and must not keep a lease that is dropped."""
        try:
            return self._lease
        finally:
            self._lease = None

    def _give_up_lease(self) -> None:
        if self._lease is not None:
            self._lease.release()

    # The wait

    def begin(self) -> None:
        table = self._table
        table.check_open()
        if not self.is_reload and self._lease_again():
            return
        request = request_in_force()
        if request is not None:
            request.check()
        if table.is_locked_here():
            raise BusyError(
                f"a finalizer that has interrupted {table.handle.name!r} cannot wait for it to "
                "load a key; do that on another thread"
            )
        if not self.is_reload:
            table.misses.add()
        if self.asked_by is not None:
            self.asked_by.nested[self] = None
        self._join()

    def is_over(self) -> bool:
        table = self._table
        while self._lease is None:
            if self._answer is None:
                table.jobs.stand_in()
            answer = self._answer  # read first: a load that a close has stopped answers too
            table.check_open()
            if answer is None:
                return False
            [error] = answer
            if isinstance(error, Failure):
                raise error.again(self.row.label)
            if error is not None:
                raise error
            if self.entry is not None and self.is_reload:
                return True
            if self.entry is not None:
                self._lease = self.entry.lease()
            if self._lease is None:  # its row or its entry was just leaving
                table.leave(self, is_answered=True)
                self._join()
        return True

    def pause(self) -> float:
        """The more there are, the less often each looks unasked, or that would be all the work."""
        return max(super().pause(), len(self._table.waits) / _LOOKS_A_SECOND)

    def end(self) -> None:
        self._has_ended = True
        if self.asked_by is not None:
            self.asked_by.nested.pop(self, None)
        if self._has_joined:
            self._table.leave(self, is_answered=self._answer is not None)
            self._has_joined = False

    def _join(self) -> None:
        self.entry = self._answer = None
        self.row = self._table.row_of(self._key)
        self._has_joined = True
        self._table.join(self)

    def _lease_again(self) -> bool:
        """A caller that holds a key may lease it again, though it is leaving to make room."""
        row = self._table.rows.get(self._key)
        if row is None:
            return False
        for entry in [row.ready, *row.leaving.copy()]:
            if entry is None or not entry.is_making_room:
                continue
            for lease, _ in entry.leases():
                if self._lease is None and holder_of(lease) == self.holder:
                    self._lease = entry.lease(lease)
        if self._lease is not None:
            self._table.hits.add()
        return self._lease is not None

    # For the table

    def answer(self, error: BaseException | Failure | None = None) -> None:
        self._answer = (error,)
        self.wake()

    def is_gone(self) -> bool:
        return self._has_ended or (self._loop is not None and self._loop.is_closed())

    # What is in the way

    def _needs_room(self) -> bool:
        entry = self.entry
        return entry is not None and entry.stage == "queued" and entry.row.loading is None

    def blockers(self) -> Blockers | None:
        entry, room = self.entry, self._table.room
        if entry is None or self._answer is not None:
            return None
        if not self._needs_room():
            running = entry.row.loading if entry.stage == "queued" else entry
            return None if running is None else Blockers([(1, running.workers())])
        # Every other entry can be evicted, and what that leaves short has to come from these.
        others = [other for other in room.suspects if other is not entry.row.ready]
        shortfall = room.needs(entry) + sum(other.size for other in others) - room.budget
        if shortfall <= 0:
            return None
        return Blockers([(other.size, other.holders()) for other in others], shortfall)

    def rank(self) -> tuple[bool, float]:
        """A wait for room fails before one for a load, and then the one that came last."""
        return self._needs_room(), self.began

    def subject(self) -> str:
        return (
            f"the wait for {'room for' if self._needs_room() else 'the load of'} {self.row.label}"
        )

    def explain(self) -> str:
        return describe_occupants(self._table)

    def log_stall(self) -> None:
        """A slow load is no news."""
        if self._needs_room():
            super().log_stall()

    def deadlock_error(self) -> BaseException:
        if not self._needs_room():
            return BusyError(
                f"the load of {self.row.label} cannot end, as it is waiting for this caller"
            )
        is_mine = this_task()
        held = self._table.room.suspects
        own = [entry for entry in held if any(is_mine(one, True) for one in entry.holders())]
        who = "the caller itself holds" if own == held else "callers who are all waiting hold"
        labels = ", ".join(sorted(entry.row.label for entry in held))
        return BusyError(
            f"there can be no room for {self.row.label} while {who} {labels}; release a lease "
            "first, or raise the budget. Holding the Lock or the pool that an entry's destructor "
            "needs counts too"
        )
