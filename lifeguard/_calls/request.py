"""The deadline of a request: everything in its context that can be stopped, stops with it.

Deadlines nest, and each call has one of its own, so they form a tree. A deadline refers to its
parent, and weakly to what it *covers*: its children, and the leases that the core gives it. It has
one outcome, which the first to append decides: it is stopped, with an error class, or it has ended.
One that has ended sets no limit, but still passes its parent's on to work that outlived its block.

    cover   add the lease, then look for a stop          stop   decide, then cancel what is covered

Whichever way those interleave, the lease is refused or cancelled.

Copies of a context outlive its block. A server's connection, a pool's thread or a timer may keep
one and use it for later requests, which that block's deadline must not refuse. So once a block has
been *left*, its deadline holds only for work that is known to be its own:

- what was nested in it before then: calls, deadlines and a ThreadPool's tasks;
- a function on another thread that had come under it before then, such as a pipeline given to
  `asyncio.to_thread`. That has a copy of the context to itself, in which this is noted.

For anyone else it is passed over. In doubt the call runs, which costs only time.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar
from weakref import ref

from .._core.arguments import seconds as checked_seconds
from .._core.context import current_request, request_in_force, set_variable
from .._core.leases import name_of
from .._errors import CallCancelledError, DeadlineError
from .._platform.interrupts import work_off
from .._platform.loops import on_event_loop
from .._platform.stdlib import get_ident, in_forked_child, is_threads_own_context
from .._platform.timer import timer

T = TypeVar("T")

Reason = type[CallCancelledError]

_PLAIN, _HUGE = (int, float), 1e300  # a timeout of such a type, and below that, needs no check


class _Exit:
    """An `__exit__` that Ctrl-C cannot skip.

    An interrupt can land before the first line of a Python `__exit__`, or after the last of
    `__enter__`. The deadline would stay current, and refuse that thread's calls for ever. But a
    `with` statement fetches `__exit__` before it enters, and lets go of it however it ends. So it
    gets an object of its own, and the deadline is left when that is dropped, at the latest.
    """

    def __get__(self, deadline: Deadline | None, cls: type[Deadline]) -> Callable[..., None]:
        if deadline is None:
            return cls._leave
        leave = partial(cls._leave, deadline)
        if not deadline._entered:
            deadline._exit_ref = ref(leave, deadline._exit_dropped)
        return leave


class Deadline:
    """What `deadline()` returns. Its methods may be called from any thread."""

    __module__ = "lifeguard"
    __slots__ = (
        "__weakref__",
        "_covered",
        "_due",
        "_entered",
        "_exit_ref",
        "_is_left",
        "_outcome",
        "_parent",
        "_seconds",
        "_thread",
        "_waiters",
    )
    _exit_ref: ref[Any] | None

    def __init__(self, seconds: float | None) -> None:
        if seconds is not None and not (type(seconds) in _PLAIN and 0 <= seconds < _HUGE):
            seconds = checked_seconds(seconds, "a timeout")
        self._seconds = seconds
        self._due = inf
        self._entered = self._is_left = False
        self._thread = 0  # the ident of the thread that is in its block
        self._parent: Deadline | None = None
        self._outcome: list[Reason | None] = []  # the first counts; None if it has ended
        self._covered: set[ref[Any]] = set()
        self._waiters: dict[Callable[[], object], None] = {}

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a Deadline can be entered only once; call deadline() again")
        self._entered, self._thread = True, get_ident()
        parent: Any = current_request.get()
        if parent is not None:
            self._nest_in(self._find_parent(parent))
        if self._seconds is not None:
            self._due = due = monotonic() + self._seconds
            if not timer.watch(self, due):
                timer.forget(self)
                raise RuntimeError("can't start new thread, so no deadline can be kept")
        set_variable(current_request, self)
        return self

    def _leave(self, kind: object, error: object, traceback: object) -> None:
        self._is_left, self._thread = True, 0
        # A generator that yields inside the block can leave it out of turn, or in another context.
        current = current_request.get()
        if current is self or self in _lineage(current):
            set_variable(current_request, self._parent)
        if kind is None:
            self._end()
        else:
            self.cancel()
        self._exit_ref = None

    if TYPE_CHECKING:
        __exit__ = _leave
    else:
        __exit__ = _Exit()

    def _exit_dropped(self, _: object) -> None:
        self._exit_ref = None
        if self._entered:
            self._leave(BaseException, None, None)

    def cancel(self) -> None:
        """Stop the calls in flight, and refuse later ones. After a normal end, do nothing."""
        if not self._outcome:
            self._outcome.append(self._reason() or CallCancelledError)
        if self._reason() is None:
            return
        for wake in self._waiters.copy():
            wake()
        if self._covered:
            work_off(list(self._covered.copy()), _cancel_covered)
        timer.forget(self)

    @property
    def cancelled(self) -> bool:
        """Whether this deadline, or one around it, has expired or been cancelled."""
        return self._reason() is not None

    @property
    def remaining(self) -> float | None:
        """The seconds until the earliest limit in force, 0 once stopped, or None for no limit."""
        if self._reason() is not None:
            return 0.0
        due = min((each._due for each in _lineage(self) if not each._outcome), default=inf)
        if self._seconds is not None and not self._entered:  # its clock has not started
            due = min(due, monotonic() + self._seconds)
        return None if due == inf else max(0.0, due - monotonic())

    def check(self) -> None:
        """Raise DeadlineError if the time is up, or CallCancelledError if it was cancelled."""
        if (reason := self._reason()) is not None:
            raise self._error(reason)

    def __repr__(self) -> str:
        if (reason := self._reason()) is not None:
            return f"<Deadline {'expired' if reason is DeadlineError else 'cancelled'}>"
        left = self.remaining
        return "<Deadline with no limit>" if left is None else f"<Deadline in {left:.3g} s>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Deadline cannot be copied or pickled; pass on its `remaining`")

    def _on_time(self) -> None:
        self.cancel()

    def _end(self) -> None:
        if self._seconds is not None:
            if self._due <= monotonic():  # too late: the timer stops what is still in flight
                return
            timer.forget(self)
        self._outcome.append(None)
        if (parent := self._parent) is not None and parent._outcome:
            self._nest_in(parent)

    def _find_parent(self, current: Deadline | None) -> Deadline | None:
        """A block that begins after another has been left is a later request."""
        while current is not None and current._is_left:
            current = current._parent
        return None if current is None else current._in_force()

    def _nest_in(self, parent: Deadline | None) -> None:
        """Those that have ended are passed over, or work that starts more would build a chain."""
        while parent is not None and parent._outcome and parent._outcome[0] is None:
            parent = parent._parent
        if parent is not None:
            parent._covered.add(ref(self, parent._covered.discard))
        self._parent = parent

    def _reason(self) -> Reason | None:
        """Why this is stopped. It reads the clock, so the answer never waits for the timer."""
        each: Deadline | None = self
        while each is not None:
            if each._outcome:
                if (reason := each._outcome[0]) is not None:
                    return reason
            elif each._due <= monotonic():
                return DeadlineError
            each = each._parent
        return None

    def _error(self, reason: Reason) -> CallCancelledError:
        return stop_error(reason, "the request")

    # What the core asks of a `Request`.

    def _in_force(self) -> Deadline | None:
        thread = get_ident()
        each: Deadline | None = self
        while each is not None and each._thread != thread:
            if _member.get() == (each, thread):
                break
            if not each._is_left:
                each._note_member(thread)
                break
            each = each._parent
        return each

    def _note_member(self, thread: int) -> None:
        """Not so a task, whose context is the kind that leaks, or a thread that may be a pool's."""
        if not on_event_loop():
            set_variable(_member, (self, thread))
            if is_threads_own_context(_member):
                set_variable(_member, None)

    def _cover(self, lease: Any) -> None:
        """Those around this one cover the lease too, as it may outlive this one."""
        request = each = self if self._thread == get_ident() else self._in_force()
        while each is not None:
            covered, each = each._covered, each._parent
            covered.add(ref(lease, covered.discard))  # a callback in C cannot swallow a Ctrl-C
        if request is not None and (reason := request._reason()) is not None:
            raise stop_error(reason, f"the run of {name_of(lease)!r}")

    def _subscribe(self, wake: Callable[[], object]) -> None:
        self._waiters[wake] = None

    def _unsubscribe(self, wake: Callable[[], object]) -> None:
        self._waiters.pop(wake, None)


# In a function on another thread: the deadline that it has come under, and that thread.
_member: ContextVar[tuple[Deadline, int] | None] = ContextVar("lifeguard.member", default=None)


def under_this_deadline(function: Callable[[], T]) -> Callable[[], T]:
    """For work that is handed to another thread, and keeps nothing else of its caller's context."""
    request: Any = request_in_force()
    if request is None:
        return function
    step = Deadline(None)
    step._nest_in(request)

    def run() -> T:
        step._thread = get_ident()
        current_request.set(step)
        try:
            return function()
        finally:
            step._is_left, step._thread = True, 0

    return lambda: copy_context().run(run)


def deadline(seconds: float | None) -> Deadline:
    """Limit everything in a `with` block that can be stopped. With None there is no time limit.

    When it expires or is cancelled, calls in flight are stopped and later ones refused. It follows
    `contextvars`, and the clock starts on entering. Leaving by an exception cancels it.
    """
    return Deadline(seconds)


def stop_error(reason: Reason, subject: str, detail: str = "") -> CallCancelledError:
    what = "passed its deadline" if reason is DeadlineError else "was cancelled"
    return reason(f"{subject} {what}{detail}")


def _cancel_covered(covered: ref[Any]) -> None:
    lease_or_child = covered()
    if lease_or_child is not None:
        lease_or_child.cancel()


def _lineage(innermost: Any) -> list[Deadline]:
    lineage = []
    while innermost is not None:
        lineage.append(innermost)
        innermost = innermost._parent
    return lineage


def _after_fork() -> None:
    """The thread that forked is still inside its deadlines. Other threads' calls are not here."""
    lineage = _lineage(current_request.get())
    for each in lineage:
        each._waiters.clear()
        for covered in each._covered.copy():
            if isinstance(child := covered(), Deadline) and child not in lineage:
                each._covered.discard(covered)
        if each._due != inf and not each._outcome:
            timer.watch(each, each._due)
    # A pool's worker never leaves the block in which it happened to be started.
    if lineage and (multiprocessing := sys.modules.get("multiprocessing.util")):
        multiprocessing.register_after_fork(lineage[0], _leave_all)


def _leave_all(innermost: Deadline) -> None:
    current_request.set(None)
    for each in _lineage(innermost):
        timer.forget(each)


in_forked_child(_after_fork)
