"""One worker after another, and the thread that looks after them.

A worker has one *user* at a time, who alone may touch its link: a call, or the keeper itself. A
call that has had its last answer hands the worker on by itself. Any other end leaves the call as
the user, marked as over. The keeper then takes the worker, and *settles* it: the call has `grace`
seconds to stop, and its answer is thrown away.

The keeper sleeps on a bell, and nothing that it waits for is missed:

    keeper   clears the bell, tests its condition, then sleeps
    other    changes the condition, then calls `nudge`

Signal handlers never run on its thread, so it is written as plain steps.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._core.exit import time_to_die
from .._errors import BusyError
from .._platform.stdlib import RLock
from .link import NOTHING, Ask, OwnersEnd, Told
from .meter import Meter
from .report import Death, describe_bytes, describe_stack, describe_status
from .system import Bell, Process, Watch
from .system.command import Command
from .values import Packed

if TYPE_CHECKING:
    from .line import Line, Waiting

# In seconds.
_BUSY_LOOK, _IDLE_LOOK = 0.01, 1.0  # between looks at a worker's memory, if it has a limit
_FOR_THE_STACK = 0.5  # a worker normally writes it and dies at once
_LEAST_GRACE = 0.25  # for a call that is not running
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0  # before a restart
_HEALTHY_LIFE = 10.0

_QUICK_RESTARTS = 2  # in a row, before the pauses begin


class Settings(NamedTuple):
    workers: int
    restart: bool
    memory_limit: float | None
    grace: float


class Employer(Protocol):
    """What a keeper needs of its pool."""

    name: str
    settings: Settings
    command: Command
    factory: Packed
    line: Line
    is_closing: bool

    def on_ready(self, keeper: Keeper, methods: Any) -> None: ...

    def on_failed_start(self, keeper: Keeper, error: BaseException) -> bool:
        """Whether to try again."""

    def on_death(self, death: Death, has_caller: bool) -> bool:
        """Whether to start another. `has_caller` says whether a call will raise the news."""


class _Ended(Exception):
    """The process has ended."""


class Keeper:
    def __init__(self, pool: Employer) -> None:
        self._pool, self._settings = pool, pool.settings
        self.user: dict[None, Any] = {None: self}  # empty while the worker is free
        self.death: Death | None = None  # of the latest worker, until the next is ready
        self.has_served = False  # whether that worker has answered a call
        self.restarts = self.failed_starts = 0
        self.close_error: BaseException | None = None
        self._verdict: str | None = None  # why the worker has to die
        self._given_up: Waiting | None = None  # the call from which it has taken the worker
        self._is_dozing = False  # it looks at the memory only now and then
        self._sent = 0  # the requests that had been sent by the last such look
        self._meter: Meter | None = None
        self._process: Process | None = None
        self._mutex = RLock()  # keeps the two bells open for those who are not the user
        self._parts: list[Bell | OwnersEnd] = []
        try:
            self.link = self._keep(OwnersEnd())
            self._nudge, self._users_bell = self._keep(Bell()), self._keep(Bell())
        except BaseException:
            self.close()
            raise
        self._users_watch = Watch(self.link.answer.watched, self._users_bell.watched)

    def _keep(self, part: Any) -> Any:
        self._parts.append(part)
        return part

    def close(self) -> None:
        """A worker that is left dies when the last process has let go of it."""
        with self._mutex:
            self._close_parts()
        if self._process is not None:
            self._process.close()

    def _close_parts(self) -> None:
        while self._parts:
            self._parts.pop().close()

    def disown(self) -> None:
        """In a forked child, which must neither ring a bell nor keep the worker alive."""
        self._mutex = RLock()
        self.close()

    # For any thread

    def nudge(self) -> None:
        self._ring(self._nudge)

    def wake_user(self) -> None:
        self._ring(self._users_bell)

    def _ring(self, bell: Bell) -> None:
        with self._mutex, suppress(BlockingIOError):  # a pipe that is full has been rung
            if self._parts:
                bell.ring([])

    def meter(self) -> Meter | None:
        pid, meter = self.link.pid, self._meter
        if pid and (meter is None or meter.pid != pid):
            meter = self._meter = Meter(pid)
        return meter if pid else None

    # For the call that is its user

    def send(self, kind: int, packed: Packed) -> None:
        self.link.send(kind, packed)
        if self._is_dozing:
            self._is_dozing = False
            self.nudge()

    def wait_for_answer(self, seconds: float) -> bool:
        """It also returns after `wake_user`. An answer does not count if the limit was passed."""
        watch = self._users_watch if self._verdict is None else Watch(self._users_bell.watched)
        ready = watch.wait(seconds)
        if self.link.answer.watched not in ready:
            self._users_bell.clear()
            return False
        if self._settings.memory_limit is not None and self._is_over_the_limit():
            self.nudge()
            return False
        return True

    def release(self) -> None:
        """A call may join the line just now. It nudges the keepers whose workers are then free."""
        self.has_served = True
        self.link.trim()
        del self.user[None]
        if self._pool.line.waiting or self.death is not None or self._pool.is_closing:
            self.nudge()

    # The keeper's thread

    def run(self) -> None:
        """Returns once the pool is closing or has given up, and no process is left."""
        deaths = 0  # in a row, of workers that did nothing useful
        while True:
            began, self.has_served = monotonic(), False
            if not self._see_through_one_life():
                return
            is_healthy = self.has_served or monotonic() - began >= _HEALTHY_LIFE
            deaths = 0 if is_healthy else min(deaths + 1, 20)
            if deaths > _QUICK_RESTARTS:
                pause = min(_FIRST_PAUSE * 2 ** (deaths - _QUICK_RESTARTS - 1), _LONGEST_PAUSE)
                self.sleep_until(lambda: self._pool.is_closing, monotonic() + pause)
            if self._pool.is_closing:
                return
            self.restarts += 1

    def _see_through_one_life(self) -> bool:
        """Whether another is to follow. The keeper is the user before and after."""
        pool = self._pool
        try:
            if not self._start():
                return False
        except BaseException as error:
            self.failed_starts += 1
            return pool.on_failed_start(self, error)
        try:
            self._serve()
        except _Ended:
            death, user = self._bury(), self.user.get(None, self)
            # First, so that the caller finds the handle closed.
            is_wanted = pool.on_death(death, user is not self and not user.is_over)
            self.death = death
            self.wake_user()
            self.sleep_until(self._take_worker)
            return is_wanted
        self.close_error = self._shut_down()
        return False

    def _start(self) -> bool:
        """False if the pool is closing. Raises why it failed, and then leaves no process."""
        pool, link = self._pool, self.link
        link.reset()
        self._verdict = None
        link.send(Ask.LOAD, pool.factory)
        self._process = Process(pool.command, link.numbers)
        try:
            self.sleep_until(lambda: link.is_idle() or pool.is_closing, for_answer=True)
            if not link.is_idle():
                self._kill("was no longer wanted")
                self._bury()
                return False
            if self._settings.memory_limit is not None and self._is_over_the_limit():
                self.sleep_until(bool)
        except _Ended:
            raise self._bury().error(pool.name, "as it started") from None
        try:
            methods = self._answer()
        except BaseException:
            self._shut_down()
            raise
        self.death, self.failed_starts = None, 0
        pool.on_ready(self, methods)
        return True

    def _answer(self) -> Any:
        told, value = self.link.load()
        if told == Told.RAISED:
            raise value.rebuild()
        return value

    def _serve(self) -> None:
        """Hand the worker to each call that has had to wait, until the pool is closing."""
        line = self._pool.line
        while not self._pool.is_closing:
            call: Waiting | None = line.pop_first()
            if call is None:
                del self.user[None]
            else:
                self.user[None] = call
                call.take_turn(self)
            self.sleep_until(self._is_needed)
            if self._given_up is not None:
                self._settle(self._given_up)

    def _is_needed(self) -> bool:
        is_wanted = self._pool.line.waiting or self._pool.is_closing
        return bool(self.user or is_wanted) and self._take_worker(if_free=bool(is_wanted))

    def _take_worker(self, if_free: bool = True) -> bool:
        """Become the user, if the worker is free or its call is over.

        A call that releases the worker is marked as over only after that, so it is read again.
        """
        self._given_up = None
        user = self.user.setdefault(None, self) if if_free else self.user.get(None)
        if user is not None and user is not self and user.is_over and self.user.get(None) is user:
            self._given_up, self.user[None] = user, self
        return self.user.get(None) is self

    def _settle(self, call: Waiting) -> None:
        link, grace = self.link, self._settings.grace
        due, self._given_up = monotonic() + grace, None
        if not link.is_idle():
            link.ask_to_stop(True)
        elif not call.has_been_sent:
            return
        else:  # it has only a generator to close, and must not be killed for a `grace` of 0
            due = max(due, monotonic() + _LEAST_GRACE)
        if self.sleep_until(link.is_idle, due, for_answer=True):
            link.send(Ask.END, NOTHING)
            if self.sleep_until(link.is_idle, due, for_answer=True):
                link.ask_to_stop(False)
                link.trim()
                return
        self.has_served = True  # it is the call's fault, so the next worker need not be put off
        self._kill(f"was killed, as {call.subject} had not stopped after {grace:g} s of grace")
        raise _Ended

    def _shut_down(self) -> BaseException | None:
        """Have the worker close its object and exit. Returns what went wrong."""
        patience = max(self._settings.grace, time_to_die())
        self.link.send(Ask.CLOSE, NOTHING)
        is_late = False
        with suppress(_Ended):
            self.sleep_until(bool, monotonic() + patience)
            is_late = True
            self._kill("was late")
        death = self._bury()
        if is_late:
            return BusyError(
                f"the worker of {self._pool.name!r} had not shut down after {patience:g} s, and "
                "was killed; a longer `grace` or exit timeout gives it more time"
            )
        if not self.link.is_idle():
            return death.error(self._pool.name, "in close()") if self.link.was_received() else None
        try:
            self._answer()
        except BaseException as error:
            return error
        return None

    def _kill(self, why: str) -> None:
        assert self._process is not None
        self._verdict = self._verdict or why
        self._process.kill()
        while not Watch(self._process.watched).wait(inf):
            pass

    def _bury(self) -> Death:
        process, self._process, pid = self._process, None, self.link.pid
        assert process is not None
        self.link.forget_pid()
        try:
            status, log = process.finish(pid)
        finally:
            process.close()
        return Death(self._verdict or describe_status(status), describe_stack(log))

    def sleep_until(
        self, condition: Callable[[], object], due: float = inf, for_answer: bool = False
    ) -> bool:
        """False if `due` comes first. While there is a process, this enforces its limit, and raises
        _Ended if it ends.
        """
        process = self._process
        watched = [self._nudge.watched, *([self.link.answer.watched] if for_answer else [])]
        watch = Watch(*([] if process is None else [process.watched]), *watched)
        while True:
            self._nudge.clear()
            pause = inf if process is None else self._enforce_limit(process)
            if condition():
                return True
            left = due - monotonic()
            if left <= 0:
                return False
            ready = watch.wait(min(left, pause))
            if process is not None and process.watched in ready:
                raise _Ended

    def _enforce_limit(self, process: Process) -> float:
        """Returns the seconds until the next look. A call may be sent just as this dozes off:

        keeper   sets `_is_dozing`, then looks whether anything has been sent
        call     sends, then nudges if `_is_dozing`
        """
        if self._settings.memory_limit is None:
            return inf
        self._is_dozing = True
        sent, self._sent = self._sent, self.link.sent
        # Not the link's own `is_idle`, which is for the user.
        if sent != self._sent or not Watch(self.link.answer.watched).wait(0):
            self._is_dozing = False
            if (meter := self.meter()) is not None:
                meter.find_children()
        if self._verdict is not None or self._is_over_the_limit():
            process.ask_for_stack()
            Watch(process.watched).wait(_FOR_THE_STACK)
            self._kill("passed its memory limit")
            raise _Ended
        return _IDLE_LOOK if self._is_dozing else _BUSY_LOOK

    def _is_over_the_limit(self) -> bool:
        limit, meter = self._settings.memory_limit, self.meter()
        used = 0 if meter is None else meter.read()
        if limit is None or used <= limit:
            return False
        self._verdict = (
            f"passed its memory_limit of {describe_bytes(limit)}, with {describe_bytes(used)},"
        )
        return True
