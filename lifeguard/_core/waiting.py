"""Waiting for a node or a lease: whether that can end, and saying why it has not."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from .._gate import gate
from .._gate.holder import Holder, gevent_hub
from .._gate.terms import CLEANUP, DESTROYING
from .._platform.interrupts import always
from .._platform.stacks import current_frames, format_stack
from .._platform.stdlib import SimpleQueue, start_new_thread
from .._platform.waiter import AsyncWaiter, Waiter
from .deferral import rescue
from .log import log
from .node import Node

T = TypeVar("T")

STALL = 10.0  # seconds after which a wait explains itself

# A sleeper looks again after a pause that doubles between these bounds, in case Ctrl-C cut off the
# thread that was to wake it.
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 0.8

_LOOK = 0.5  # seconds between a watchdog's looks
_FRAMES = 4

# Whether a holder cannot go on while the caller waits.
IsMine: TypeAlias = Callable[[Holder], bool]


def stands_still(holder: Holder) -> bool:
    """The IsMine of a caller that blocks. gevent's hub blocks every greenlet of its thread."""
    me = gate.current_holder()
    is_hub = me.greenlet is not None and me.greenlet() is gevent_hub()
    return holder.thread == me.thread and (holder.greenlet is me.greenlet or is_hub)


def this_task() -> IsMine:
    """The IsMine of a caller that awaits."""
    task = gate.current_holder().task
    return lambda holder: task is not None and holder.task is task


def is_leased_by(is_mine: IsMine, nodes: Iterable[Node]) -> bool:
    return any(holder and is_mine(holder) for node in nodes for holder, _, _ in node.leases())


def is_locked_by(is_mine: IsMine, lock: Any) -> bool:
    """Whether a lock is full, and the caller is among those who would have to make room."""
    holders = [] if lock is None else lock._holders()
    return any(each and is_mine(each) for each in holders) and len(holders) >= lock._places


class Wait:
    """One caller's wait, which may take many sleeps. If it stalls, it logs why, once."""

    def __init__(self, subject: str, explain: Callable[[], str | None]) -> None:
        """`explain` returns None if another wait has said it all."""
        self.began = monotonic()
        self._subject, self._explain = subject, explain
        self._pause = FIRST_PAUSE
        self._unlogged = [None]

    def sleep(
        self, waiter: Waiter, watched: object, remains: Callable[[], object], seconds: float
    ) -> None:
        """If `remains()`, sleep until `watched` changes. It may return early."""
        wake = waiter.wake
        try:
            gate.watch(watched, waiter, wake)
            if remains():
                waiter.sleep(self._limit(watched, seconds))
        finally:
            gate.unwatch(watched, waiter, wake)

    async def asleep(
        self, waiter: AsyncWaiter, watched: object, remains: Callable[[], object], seconds: float
    ) -> None:
        wake, self._pause = waiter.wake, LONGEST_PAUSE  # there may be thousands in line
        try:
            gate.watch(watched, waiter, wake)
            if remains():
                await waiter.sleep(self._limit(watched, seconds))
        finally:
            gate.unwatch(watched, waiter, wake)

    def _limit(self, watched: object, seconds: float) -> float:
        waited = monotonic() - self.began
        if waited > FIRST_PAUSE and (lock := getattr(watched, "_lock", None)) is not None:
            rescue(lock)
        if waited >= STALL:
            self.log_stall()
        pause, self._pause = self._pause, min(2 * self._pause, LONGEST_PAUSE)
        return min(seconds, pause)

    def log_stall(self) -> None:
        with suppress(IndexError):
            self._unlogged.pop()
            if (why := self._explain()) is not None:
                log(f"{self._subject} has waited {monotonic() - self.began:.0f} s:{why}")

    def watched(self, work: Callable[[], T], timeout: float, sweep: Any) -> T:
        """Call `work`. Should a destructor keep it past the timeout, a watchdog says which."""
        if not any(node.destroy is not None or node.needs for node in sweep.queue):
            return work()
        stop, stopped = SimpleQueue(), SimpleQueue()

        def watch() -> None:
            seen, looks = None, 0  # a destructor that is merely slow is given a second
            while looks < 2 or monotonic() < self.began + min(timeout, STALL):
                with suppress(Empty):
                    stop.get(timeout=_LOOK)
                    break
                running = [node for node in sweep.queue[-1:] if node.state == DESTROYING]
                seen, looks = running, looks + 1 if running and running == seen else 0
            else:
                self.log_stall()
            stopped.put(None)

        def join() -> None:
            stop.put(None)
            with suppress(Empty):
                stopped.put(stopped.get(timeout=_LOOK))

        try:
            start_new_thread(watch, ())
        except RuntimeError:
            return work()
        return always(work, join)


def describe(nodes: Iterable[Node], lock: Any = None) -> str:
    """A line for each lease, destructor and lock in the way, with where its holder is."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = current_frames()

    def who(holder: Holder | None) -> str:
        if holder is None:
            return "queued work that has not started"
        if holder.ident not in frames:
            return "a thread that has ended"
        text, frame = f"thread {names.get(holder.ident, holder.ident)!r}", frames[holder.ident]
        if greenlet := holder.greenlet and holder.greenlet():
            text, frame = f"a greenlet on {text}", greenlet.gr_frame or frame
        if name := holder.task_name:
            text = f"task {name!r} on {text}"
        return f"{text}, now at\n  " + format_stack(frame, _FRAMES).replace("\n", "\n  ")

    lines = []
    try:
        locks = {} if lock is None else {lock: "the lock"}
        for node in nodes:
            leases = node.leases()
            for holder, role, _ in leases:
                is_destructor = role == CLEANUP and node.state == DESTROYING
                verb = "being destroyed" if is_destructor else "leased"
                lines.append(f"{node.name!r} is {verb} by {who(holder)}")
            if node.lock is not None and not (leases or node.has_dependants):
                locks.setdefault(node.lock, f"the lock of {node.name!r}")
        for each, name in locks.items():
            lines += [f"{name} is held by {who(one)}" for one in dict.fromkeys(each._holders())]
    finally:
        frames.clear()  # it includes this frame
    return "".join(f"\n  {line}" for line in lines)
