"""The threads of one cache: each runs one job, and then has the tables updated.

The update runs when its thread is back among the idle ones, so the job that it adds gets that same
thread. A whole miss therefore takes one: update, `size`, update, eviction, update, `load`, update.

Only one thread is asked for at a time, and as it takes its job it asks for the next. So a burst of
requests starts no more threads than it has slow jobs. No job is left behind:

    add      adds the job, then asks for a thread unless one is on its way
    thread   stops being on its way, takes a job, then asks for a thread if there is another

While no thread can be started, jobs stay in the queue, and whoever is waiting for one runs them.
"""

from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic

from ..._platform.interrupts import or_else
from ..._platform.threads import Task, run_here, threads

# Seconds for which a thread counts as on its way. It may never come, if a signal handler has
# interrupted whoever was asking for it, and is itself waiting for a job.
_PATIENCE = 0.05


class Jobs:
    def __init__(self, update: Task) -> None:
        self._update = update
        self._queue: deque[Task] = deque()
        self._thread_due = 0.0

    def add(self, job: Task) -> None:
        """Call this only from an update. The job starts when that is over."""
        self._queue.append(job)

    def wake(self) -> None:
        """Have an update follow. It never blocks, so a destructor or the collector may call it."""
        or_else(self._wake, self._wake_anew)

    def stand_in(self) -> None:
        """Run here the jobs for which there is no thread."""
        while self._queue and not self._ask_for_thread():
            self._run_one()
            self._after_job()

    def _wake(self) -> None:
        if not self._ends_with_update():
            self._queue.append(_nothing)
        self._ask_for_thread()

    def _wake_anew(self) -> None:
        self._thread_due = 0.0
        self._wake()

    def _ends_with_update(self) -> bool:
        try:
            return self._queue[-1] is _nothing
        except IndexError:
            return False

    def _ask_for_thread(self) -> bool:
        if monotonic() < self._thread_due:
            return True
        self._thread_due = monotonic() + _PATIENCE
        if threads.start(self._run_one, partial(run_here, self._after_job)):
            return True
        self._thread_due = 0.0
        return False

    def _run_one(self) -> None:
        self._thread_due = 0.0
        with suppress(IndexError):
            job = self._queue.popleft()
            if self._queue:
                self._ask_for_thread()
            run_here(job)

    def _after_job(self) -> None:
        if self._queue:  # one update, behind them, will do for all
            self._wake()
            return
        self._update()
        if self._queue:
            self._ask_for_thread()


def _nothing() -> None:
    """The job of a thread that is wanted only for the update."""
