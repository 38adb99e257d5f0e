"""One call on a stand-in: a lease, a turn at a worker, and one exchange of messages or several.

A call is driven in *steps*. A plain call has one, and a generator one for each item. A thread does
its own steps. A task or a greenlet must not block its thread, so a thread from the cache does each
of its steps, once the call has a worker.

Anyone may stop a call at any time: its lease's hook, its caller after Ctrl-C, or the collector. But
a step that is running is using the link, so the call is ended by whoever is its *driver*, the first
to put itself in `_driver`:

    stop   sets `_is_stopped`, then ends the call unless a step is the driver
    step   gives up being the driver, then calls `stop` if `_is_stopped`

Ending is two things that can be repeated: release the lease, and mark the call as over. Its keeper
does the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, cast

from .._calls.request import stop_error
from .._core.context import request_in_force
from .._core.deadlock import Blockers
from .._core.leases import current_holder
from .._core.node import is_cut_off, release_all, silent_end
from .._core.records import Holder
from .._core.wait import Wait
from .._errors import BusyError, CallCancelledError, ClosedError, DeadlineError
from .._gate import Lease
from .._platform.interrupts import whole
from .._platform.loops import gevent_hub
from .._platform.threads import threads
from .keeper import Keeper
from .link import Ask, Told
from .pool import Pool
from .values import Packed, pack

Answer = tuple[int, Any]  # a `Told`, and its value
TakeLease = Callable[..., Lease[Any]]

_LOOK = 0.1  # seconds; on Windows, Ctrl-C is seen only between waits
_ENDED = object()

# How long a generator may lie unread before its reader, if that is waiting for the same worker, is
# taken to be waiting for itself. It may have handed the generator to another thread.
_UNREAD = 1.0


class Call:
    # What most calls never change.
    is_over = has_been_sent = _is_stopped = False
    _keeper: Keeper | None = None
    _refusal: Callable[[], BaseException] | None = None
    _on_turn: Callable[[], object] = bool
    _wake: Callable[[], object] = bool  # of the wait that is on
    _reader: Holder | None = None  # of a call that is open, and when it last read
    _read_at = 0.0

    def __init__(self, pool: Pool, member: str, is_read: bool = False) -> None:
        self._pool, self._member, self._is_read = pool, member, is_read
        self._leases: list[Lease[Any]] = []
        self._driver: dict[None, object] = {}
        self._request: Any = request_in_force()

    @property
    def subject(self) -> str:
        return f"the read of .{self._member}" if self._is_read else f"{self._member}()"

    def pack(self, value: object) -> Packed:
        try:
            return pack(value)
        except Exception as error:
            raise TypeError(
                f"the arguments of {self.subject} cannot be sent to the worker: {error}"
            ) from error

    def admit(self, take_lease: TakeLease) -> None:
        """Take the lease. From here on, a caller that fails has to call `stop`."""
        self._leases.append(take_lease(on_cancel=self.stop))
        if self._is_stopped:  # the hook ran before it could find the lease
            self._end()

    # Steps

    def step(self, kind: int, packed: Packed) -> Answer:
        """Send a request, and return its answer. If this raises, the caller has to call `stop`."""
        if gevent_hub() is not None:
            aside = _Aside(self, kind, packed)
            aside.block()
            return aside.outcome()
        return self._step_here(kind, packed)

    async def astep(self, kind: int, packed: Packed) -> Answer:
        aside = _Aside(self, kind, packed)
        await aside.suspend()
        return aside.outcome()

    def cover_step(self) -> Lease[Any]:
        """Put an open call under the deadline of whoever reads it now, until this lease ends."""
        self.check()
        self._request = request_in_force() or self._request
        try:
            return self._leases[0].branch(on_cancel=self.stop)
        except ClosedError:
            self.check()  # it may have been stopped just now
            raise

    def note_reader(self) -> None:
        self._reader, self._read_at = current_holder(), monotonic()

    def _step_here(self, kind: int, packed: Packed) -> Answer:
        me = object()
        try:  # `always`, without its calls
            try:
                return self._drive(me, kind, packed)
            finally:
                self._stop_driving(me)
        except BaseException:
            self._stop_driving(me)
            raise

    def _drive(self, me: object, kind: int, packed: Packed) -> Answer:
        if self._driver.setdefault(None, me) is not me:
            raise self._error()
        keeper = self._exchange(kind, packed)
        try:
            told, value = keeper.link.load()
        except Exception as error:
            error.add_note(f"The result of {self.subject} could not be unpickled.")
            raise
        if told < Told.STREAM:
            self._keeper = None
            keeper.release()
            self.is_over = True
            self._leases[0].release()
        if told == Told.RAISED:
            raise value.rebuild()
        return told, value

    def _stop_driving(self, me: object) -> None:
        if self._driver.get(None) is me:
            del self._driver[None]
        if self._is_stopped:
            self.stop()

    def _exchange(self, kind: int, packed: Packed) -> Keeper:
        """Returns once the answer is in this keeper's link."""
        while True:
            keeper = self._keeper or self._wait_for_turn()
            if self._is_stopped:
                raise self._error()
            self.has_been_sent = True
            keeper.send(kind, packed)
            if self._wait_for_answer(keeper):
                return keeper
            assert keeper.death is not None
            if kind == Ask.RESUME or keeper.link.was_received():
                raise keeper.death.error(self._pool.name, f"in {self.subject}", self._sequel())
            # The worker died before it had taken the request, so the next may have it.
            self._keeper = None
            del keeper.user[None]
            keeper.nudge()

    def _wait_for_answer(self, keeper: Keeper) -> bool:
        """False if the worker has died. It keeps the deadline itself, as the timer may be late."""
        while True:
            is_dead = keeper.death is not None
            left = None if self._request is None else self._request.remaining
            is_last = is_dead or self._is_stopped or left == 0
            if keeper.wait_for_answer(0 if is_last else min(left or _LOOK, _LOOK)):
                return True
            if self._is_stopped or left == 0:
                raise self._error()
            if is_dead:
                return False

    def _sequel(self) -> str:
        if self._pool.settings.restart:
            return ""
        return " It is now closed; with restart=True a new worker would take over."

    # The line

    def _wait_for_turn(self) -> Keeper:
        keeper: Keeper | None = self._pool.line.take_free_worker(self)
        if keeper is None:
            _Turn(self).block()
            keeper = self._keeper
            assert keeper is not None
        self._keeper = keeper
        return keeper

    def take_turn(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._on_turn()

    def turn_away(self, refusal: Callable[[], BaseException]) -> None:
        self._refusal = refusal
        self._wake()

    # Stopping

    def stop(self) -> None:
        """From any thread. It never waits for the worker, and does nothing to a call that ended."""
        whole(self._stop)

    def _stop(self) -> None:
        self._is_stopped = True
        self._wake()
        if self._driver.setdefault(None, _ENDED) is _ENDED:
            self._end()
        elif (keeper := self._keeper) is not None:
            keeper.wake_user()

    def _end(self) -> None:
        self.is_over = True
        self._pool.line.leave(self)
        release_all(self._leases)

    def check(self) -> None:
        if self._is_stopped:
            raise self._error()
        if self._refusal is not None:
            raise self._refusal()

    def _error(self) -> BaseException:
        if is_cut_off():
            return silent_end()
        reason = None if self._request is None else self._request._reason()
        reason = DeadlineError if reason is DeadlineError else CallCancelledError
        return stop_error(reason, f"{self.subject} on {self._pool.name!r}")


class _Turn(Wait):
    """A wait for a worker."""

    obeys_deadline = True

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call, self._line = call, call._pool.line
        self.crowd = self._line

    def begin(self) -> None:
        self._call._on_turn = self._call._wake = self.wake
        self._line.join(self._call)

    def is_over(self) -> bool:
        self._call.check()
        return self._call._keeper is not None

    def subject(self) -> str:
        return f"the wait for a worker of {self._call._pool.name!r}"

    def _unread(self) -> list[Call]:
        """The calls that keep a worker though nobody has read them for a while."""
        users = [keeper.user.get(None) for keeper in self._line.keepers]
        return [
            user
            for user in users
            if isinstance(user, Call) and user._reader is not None and not user._driver
            if monotonic() - user._read_at >= _UNREAD
        ]

    def explain(self) -> str | None:
        if self._call._keeper is not None:
            return None
        lines = [
            f"\n  {call.subject} has a worker, and is not being read" for call in self._unread()
        ]
        return "".join(lines) or None

    def blockers(self) -> Blockers | None:
        unread = self._unread()
        if self._call._keeper is not None or len(unread) < len(self._line.keepers):
            return None
        return Blockers([(1, filter(None, [call._reader])) for call in unread])

    def deadlock_error(self) -> BaseException:
        return BusyError(
            f"{self.subject()} can never end, as a generator keeps its worker until it is finished "
            f"or closed; do that first, or ask for more workers:{self.explain() or ''}"
        )


class _Aside(_Turn):
    """A wait for a step on another thread, which starts when the call has a worker."""

    def __init__(self, call: Call, kind: int, packed: Packed) -> None:
        super().__init__(call)
        self._message = kind, packed
        self._outcome: list[tuple[Any, BaseException | None]] = []

    def begin(self) -> None:
        call = self._call
        call._on_turn, call._wake = self._start, self.wake
        call._keeper = call._keeper or self._line.take_free_worker(call)
        if call._keeper is None:
            self._line.join(call)
        else:
            self._start()

    def _start(self) -> None:
        if not threads.start(self._run, self.wake):
            self._call.turn_away(partial(RuntimeError, "can't start new thread"))

    def _run(self) -> None:
        try:
            self._outcome.append((self._call._step_here(*self._message), None))
        except BaseException as error:
            self._outcome.append((None, error))

    def is_over(self) -> bool:
        if not self._outcome:
            self._call.check()
        return bool(self._outcome)

    def outcome(self) -> Answer:
        answer, error = self._outcome.pop()
        if error is None:
            return cast(Answer, answer)
        try:
            raise error
        finally:
            del error  # it refers to this frame
