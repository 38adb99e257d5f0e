"""The one source of threads. They are real threads under gevent too, and daemons.

`start` gives a task an idle thread from the cache, or else a new one. ThreadPoolExecutor will not
do: its threads are joined before the exit can cancel their calls, so one abandoned call would hang
the process, and under gevent they are greenlets.

A thread that has been idle for `LINGER` seconds ends, and may be chosen just then:

    start    adds the task, then takes a thread off the idle list and wakes it
    thread   takes itself off the idle list, then looks for a task

If `start` got the thread, the task was there before the thread looked. If not, `start` finds
another thread or makes one. Either way some thread looks after each task is added.
"""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from queue import Empty
from time import monotonic
from typing import Any, TypeAlias

from .interrupts import always
from .loops import gevent_hub
from .stdlib import (
    SimpleQueue,
    get_ident,
    in_forked_child,
    sleep,
    start_new_thread,
    threads_are_greenlets,
)

Task: TypeAlias = Callable[[], object]

LINGER = 0.5

# For each thread of the cache, by its ident, a number that is new for each task. The numbers are
# negative, so that none is also a real thread's.
task_numbers: dict[int, int] = {}
_numbers = itertools.count(-1, -1)


class OwnThread(threading.Thread):
    """The type by which an audit tells the cache's threads from a user's."""


def run_task(task: Task) -> None:
    """Call a task as if on a new thread of the cache's."""
    task_numbers[get_ident()] = next(_numbers)
    run_here(task)


def run_here(task: Task) -> None:
    """Call a task in an empty context. It has no caller, so what it raises is logged."""
    try:
        Context().run(task)
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.args:  # how the exit ends a thread's work
            return
        if isinstance(error, KeyboardInterrupt) and get_ident() not in task_numbers:
            raise  # this is a user's thread, standing in for one of ours
        logging.getLogger("lifeguard").error("work in the background failed", exc_info=error)


class ThreadCache:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: deque[tuple[Task, Task | None]] = deque()
        self._idle: dict[Any, None] = {}  # the queue on which each idle thread sleeps
        self._starting: set[object] = set()  # one item for each thread that has not yet begun
        task_numbers.clear()

    def start(self, task: Task, then: Task | None = None) -> bool:
        """Call `task` on another thread, without blocking. False if no thread can be started.

        `then` is called afterwards, when the thread is back in the cache, so that whoever it wakes
        can use the same thread again. It must not block or raise.

        After Ctrl-C, the task may or may not be called.
        """
        entry, roused = (task, then), []
        always(partial(self._tasks.append, entry), lambda: roused.append(self._rouse()))
        if roused[0]:
            return True
        try:
            self._tasks.remove(entry)
        except ValueError:  # a thread has taken it after all
            return True
        return False

    def _rouse(self) -> bool:
        try:
            inbox, _ = self._idle.popitem()
        except KeyError:
            return self._start_thread()
        inbox.put(None)
        return True

    def _start_thread(self) -> bool:
        token = object()

        def begin() -> None:
            self._starting.discard(token)
            _leaving_no_hub(self._serve)

        def start() -> None:
            try:
                OwnThread(target=begin, name="lifeguard", daemon=True).start()
            except RuntimeError:
                begin()

        # `Thread.start` locks and waits, which the collector must not do, so a bare thread
        # calls it.
        try:
            self._starting.add(token)
            start_new_thread(begin if threads_are_greenlets() else start, ())
        except RuntimeError:
            self._starting.discard(token)
            return False
        return True

    def _serve(self) -> None:
        inbox, is_wanted = SimpleQueue(), True
        while is_wanted or self._tasks:
            self._run_one(inbox)
            try:
                inbox.get(timeout=LINGER)
                is_wanted = True
            except Empty:
                is_wanted = False
            self._idle.pop(inbox, None)
        task_numbers.pop(get_ident(), None)

    def _run_one(self, inbox: Any) -> None:
        """Call the oldest task, if there is one, and go on the idle list."""
        try:
            task, then = self._tasks.popleft()
        except IndexError:
            then = None
        else:
            run_task(task)
            del task
        self._idle[inbox] = None
        if then is not None:
            then()

    def finish_starting(self, seconds: float) -> None:
        """Wait until every thread that was asked for has begun.

        With no GIL, starting a thread takes a mutex of the interpreter's. If the exit freezes a
        daemon thread that has just been handed that mutex, it then waits for it for ever.
        """
        limit = monotonic() + seconds
        while self._starting and monotonic() < limit:
            sleep(0.001)


threads = ThreadCache()
in_forked_child(threads.reset)


def start_dedicated(work: Task, name: str) -> tuple[int, Callable[[], object]]:
    """A thread outside the cache, that ends with `work`. Returns its ident, and how to join it."""
    if not threads_are_greenlets():
        thread = threading.Thread(target=_leaving_no_hub, args=[work], name=name, daemon=True)
        thread.start()
        assert thread.ident is not None
        return thread.ident, thread.join
    ended = SimpleQueue()

    def run() -> None:
        always(partial(_leaving_no_hub, work), partial(ended.put, None))

    return start_new_thread(run, ()), lambda: ended.put(ended.get())


def _leaving_no_hub(work: Task) -> None:
    """gevent gives a hub to any thread that uses patched I/O, and never closes its descriptors."""
    work()
    hub = gevent_hub()
    if hub is not None:
        hub.destroy(destroy_loop=True)
