"""The one way to wait, for a thread, a greenlet or a task.

A subclass says what is being waited for, and `block` or `suspend` does the waiting. They see to the
timeout, the request's deadline, Trio's checkpoint, the log line for a stall, and deadlocks.

No wake-up is lost, because a waiter remembers a wake that comes before its sleep:

    the wait    gives `wake` to whatever it waits for, tests its condition, then sleeps
    the other   changes the condition, then calls `wake`

Ctrl-C can cut off the thread that was to call `wake`. So a wait also looks again by itself, after a
pause that doubles.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any, ClassVar

from .._errors import BusyError, DeadlineError
from .._gate import gate
from .._platform.interrupts import always
from .._platform.lanes import take_one
from .._platform.timer import timer
from .._platform.waiter import AsyncWaiter, Waiter, checkpoint
from .context import Request, request_in_force
from .deadlock import Blockers, Sleep, find_victim
from .log import log
from .node import acting
from .process import process

STALL = 10.0  # seconds after which a wait explains itself
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 0.8
_LEAST_AT_EXIT = 0.1  # seconds that a destructor may wait, even when the exit's time is up

_serials = itertools.count()


class Crowd:
    """Something that many may wait for at once. One log line speaks for all who were waiting."""

    _explained_at = -inf

    def _take_the_floor(self, wait: Wait) -> bool:
        """Whether this wait is to explain. Of those that ask at once, only the first may look."""

        def look() -> bool:
            if _speakers.setdefault(id(self), wait) is not wait or self._explained_at >= wait.began:
                return False
            self._explained_at = monotonic()
            return True

        def step_down() -> None:
            if _speakers.get(id(self)) is wait:
                del _speakers[id(self)]

        return always(look, step_down)


_speakers: dict[int, Wait] = {}  # by the id of their crowd


class Wait:
    """One caller's wait. Use it once."""

    obeys_deadline: ClassVar[bool] = False  # and, in a destructor, the exit's timeout
    may_fail = True  # to break a deadlock
    crowd: Crowd | None = None

    def __init__(self, timeout: float = inf) -> None:
        self.began = monotonic()
        self.serial = next(_serials)
        self.due = self.began + timeout
        self.holder = gate.current_holder()
        self.is_async = False
        self.wake: Callable[[], object] = bool  # from any thread; it never blocks
        self._pause = FIRST_PAUSE
        self._request: Request | None = None
        self._sleep: Sleep | None = None
        self._watched: object = None
        self._unlogged = [None]

    # For subclasses to fill in.

    def begin(self) -> None:
        """Called before the first look, when `wake` is ready."""

    def is_over(self) -> bool:
        """Take a look. It may do work, and may raise."""
        raise NotImplementedError

    def end(self) -> None:
        """Called however the wait ends, perhaps twice, and perhaps without `begin`."""

    def subject(self) -> str:
        """Such as "the close of 'db'"."""
        raise NotImplementedError

    def explain(self) -> str | None:
        """What is in the way, with a newline before each item. None if a stall is no news."""
        return None

    def blockers(self) -> Blockers | None:
        """Who has to move for it to end, if that is known. Other threads ask, while it sleeps."""
        return None

    def timeout_error(self) -> BaseException | None:
        """What to raise when its time is up. With None, the wait just ends."""
        return DeadlineError(f"{self.subject()} passed its deadline")

    def deadlock_error(self) -> BaseException:
        return BusyError(
            f"{self.subject()} can never end, as what it waits for is waiting for it in turn:"
            f"{self.explain() or ''}"
        )

    def rank(self) -> tuple[bool, float]:
        """A caller that set a limit is ready for a failure. Otherwise the last to come fails."""
        return self.due != inf, self.began

    def pause(self) -> float:
        """How long to sleep before looking again unasked."""
        if self.is_async:  # there may be thousands
            return LONGEST_PAUSE
        pause, self._pause = self._pause, min(2 * self._pause, LONGEST_PAUSE)
        return pause

    # For subclasses to call.

    def watch(self, subject: Any) -> None:
        """Be woken by a node's or a lease's next change. Call it in each look, before the test."""
        if subject is not self._watched:
            self._unwatch()
        self._watched = subject
        gate.watch(subject, self, self.wake)

    def log_stall(self) -> None:
        """Say, once, what is in the way."""
        if not take_one(self._unlogged):
            return
        if self.crowd is not None and self.crowd._explained_at >= self.began:
            return
        why = self.explain()
        if why is not None and (self.crowd is None or self.crowd._take_the_floor(self)):
            log(f"{self.subject()} has waited {monotonic() - self.began:.0f} s:{why}")

    # The drivers.

    def block(self) -> None:
        waiter = Waiter()

        def run() -> None:
            self._begin(waiter.wake)
            while (seconds := self._look()) is not None:
                waiter.sleep(seconds)

        always(run, self._end)

    async def suspend(self) -> None:
        waiter = AsyncWaiter()
        self.is_async = True
        try:  # `always`, which cannot await
            try:
                await checkpoint()
                self._begin(waiter.wake)
                while True:
                    seconds = self._look()
                    if seconds is None:
                        return
                    await waiter.sleep(seconds)
            finally:
                self._end()
        except BaseException:
            self._end()
            raise

    def _begin(self, wake: Callable[[], object]) -> None:
        self.wake = wake
        if self.obeys_deadline:
            self._request = request_in_force()
            if self._request is not None:
                self._request._subscribe(wake)
        self.begin()

    def _look(self) -> float | None:
        """How long to sleep, or None if the wait is over."""
        self._leave_sleep()
        if self.is_over():
            return None
        if self._request is not None:
            self._request.check()
        now = monotonic()
        if now >= self.due:
            error = self.timeout_error()
            if error is None:
                return None
            raise error
        left = min(self.due - now, timer.stand_in(), self.pause())
        if process.exit_due is not None and self.obeys_deadline and acting():
            left = min(left, self._left_of_the_exit(process.exit_due, now))
        if now - self.began >= STALL:
            self.log_stall()
        self._enter_sleep()
        return left

    def _left_of_the_exit(self, exit_due: float, now: float) -> float:
        """The exit does not bound a destructor, so it has to bound what a destructor waits for."""
        left = max(exit_due, self.began + _LEAST_AT_EXIT) - now
        if left <= 0:
            raise BusyError(f"{self.subject()} outlasted the exit timeout:{self.explain() or ''}")
        return left

    def _enter_sleep(self) -> None:
        self._sleep = Sleep(self, self.holder, self.is_async)
        self._sleep.begin()
        victim = find_victim(self._sleep)
        if victim is self:
            raise self.deadlock_error()
        if victim is not None:
            victim.wake()  # it will find the same

    def _leave_sleep(self) -> None:
        if self._sleep is not None:
            self._sleep.end()
            self._sleep = None

    def _unwatch(self) -> None:
        if self._watched is not None:
            gate.unwatch(self._watched, self, self.wake)
            self._watched = None

    def _end(self) -> None:
        self._leave_sleep()
        self._unwatch()
        if self._request is not None:
            self._request._unsubscribe(self.wake)
        self.end()


class UntilEach(Wait):
    """A wait until each of some nodes or leases is done, last first, or its time is up."""

    def __init__(self, items: list[Any], is_pending: Callable[[Any], bool], timeout: float) -> None:
        super().__init__(timeout)
        self.left, self._is_pending = items[:], is_pending

    def is_over(self) -> bool:
        while self.left:
            self.watch(self.left[-1])
            if self._is_pending(self.left[-1]):
                return False
            self.left.pop()
        return True

    def timeout_error(self) -> None:
        return None
