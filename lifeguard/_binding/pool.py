"""A thread pool that is a handle."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from functools import partial
from math import inf
from operator import methodcaller
from typing import Any, ParamSpec, TypeVar

from .._core.cancel import without_rights
from .._core.collector import in_collector
from .._core.handle import Handle, HandleLike
from .._core.log import log
from .._core.node import Node
from .._core.options import Background, Dispatcher, wrong_type
from .._core.process import process
from .._gate import Lease, gate
from .._gate.terms import PIN
from .._platform import os_threads
from .._platform.interrupts import always
from .._platform.stdlib import (
    SimpleQueue,
    get_ident,
    sleep,
    start_new_thread,
    threads_are_greenlets,
)
from .._platform.waiter import Waiter

P = ParamSpec("P")
R = TypeVar("R")


class _Workers(Dispatcher):
    """The threads. They do not refer to the ThreadPool, so that dropping it stops them."""

    def __init__(self) -> None:
        self._queue = SimpleQueue()
        self._idents: set[int | None] = set()
        self._joins: list[Callable[[], object]] = []
        self._os_threads: list[os_threads.OSThread | None] = []
        self._pid = process.pid
        self.running: set[int] = set()  # the threads that are in a task
        self.is_finishing = False  # its queued tasks have been promised a run

    def start(self, count: int, name: str) -> None:
        for index in range(count):
            if threads_are_greenlets():  # a greenlet could not run beside a native call
                ended = SimpleQueue()
                self._idents.add(start_new_thread(partial(self._work, ended.put), ()))
                self._joins.append(partial(_take_and_put_back, ended))
            else:
                # Daemons, or the interpreter would join them before the exit could stop them.
                thread = threading.Thread(target=self._work, name=f"{name}-{index}", daemon=True)
                thread.start()
                self._idents.add(thread.ident)
                self._joins.append(thread.join)

    def stop(self) -> None:
        # Even after Ctrl-C: a library that the pool needs may be unloaded next.
        always(lambda: None, self._join)

    def _join(self) -> None:
        self._queue.put(None)
        if self.is_here():  # no other thread could be started for this
            return
        for join in self._joins:
            join()
        for os_thread in self._os_threads:
            while os_thread is not None and not os_thread.is_gone():
                sleep(0.0002)
        self._idents.clear()  # they may be given to new threads

    def is_here(self) -> bool:
        return get_ident() in self._idents

    def post(self, work: Callable[[], object]) -> bool:
        self._queue.put(work)
        return True

    def is_stuck(self) -> bool:
        return len(self.running) >= len(self._idents)

    def _work(self, say_ended: Callable[[None], object] = bool) -> None:
        self._os_threads.append(os_threads.current())
        while self._pid == process.pid and (work := self._queue.get()) is not None:
            try:
                work()
            except BaseException as error:
                log(f"work on thread {threading.current_thread().name!r} failed", error)
            del work
        self._queue.put(None)
        say_ended(None)


def _take_and_put_back(queue: Any) -> None:
    queue.put(queue.get())


class _Task(Future[R]):
    """A future whose lease on the pool ends when it is cancelled, or when it has run."""

    _lease: Lease[Any] | None = None
    _call: Callable[[], R] | None
    _deliver: Callable[[Callable[[], object]], object] | None = None

    def _let_go(self) -> None:
        self._call = None
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.release()

    def _on_cancel(self, workers: _Workers) -> None:
        if not (workers.is_finishing and process.exiting):
            without_rights(self.cancel)  # it runs the user's callbacks

    def _settle_on_hub(self) -> None:
        """A gevent hub knows nothing of our threads, and takes a wait for one as a deadlock."""
        waiter = Waiter()
        outcome: list[Callable[[], object]] = []

        def wait() -> None:
            while not (outcome or self.done()):
                waiter.sleep(inf)
            while outcome:
                outcome.pop()()

        self._deliver = lambda settle: (outcome.append(settle), waiter.wake())  # type: ignore[func-returns-value]
        self.add_done_callback(lambda _: waiter.wake())
        sys.modules["gevent"].spawn(wait)

    def _run(self, pool: Node, workers: _Workers) -> None:
        if not self.set_running_or_notify_cancel():
            return
        call, self._call = self._call, None
        # The lease ends before the result is seen. The pin makes a close wait for the result too.
        pin = gate.admit(pool, PIN)
        assert self._lease is not None and call is not None and pin is not None
        try:
            workers.running.add(get_ident())
            self._lease.__enter__()  # this thread is now the holder
            try:
                settle = partial(self.set_result, call())
            except BaseException as error:
                settle = partial(self.set_exception, error)
            del call
            self._let_go()
            settle() if self._deliver is None else self._deliver(settle)
        finally:
            pin.release()
            workers.running.discard(get_ident())
            self = settle = None  # type: ignore[assignment]  # a traceback may hold this frame


_let_go = methodcaller("_let_go")


class _Elsewhere(Background):
    """Where the workers are joined: not on one of them, and not in the collector."""

    def __init__(self, workers: _Workers) -> None:
        super().__init__(lambda: not (workers.is_here() or in_collector()))
        self._workers = workers

    def waits_for_this_thread(self) -> bool:
        return self._workers.is_here()


class ThreadPool(Handle[object], Executor):
    """An Executor whose workers are gone, at OS level, once it is destroyed.

    Each task holds a lease on the pool. `close()` cancels the queued tasks; `shutdown()` and the
    end of a `with` block let them run.
    """

    __module__ = "lifeguard"

    def __init__(
        self,
        workers: int,
        *,
        name: str | None = None,
        owner: HandleLike | None = None,
        needs: Iterable[HandleLike] = (),
    ) -> None:
        if isinstance(workers, bool) or not isinstance(workers, int):
            raise wrong_type("workers", "an int", workers)
        if workers < 1:
            raise ValueError(f"workers must be 1 or more, not {workers}")
        self._workers = threads = _Workers()
        try:
            threads.start(workers, name if isinstance(name, str) else "ThreadPool")
            elsewhere: Any = _Elsewhere(threads)
            super().__init__(
                threads, _Workers.stop, name=name, owner=owner, needs=needs, destroy_on=elsewhere
            )
        except BaseException:
            threads.stop()
            raise
        if name is None:
            self._node.label = type(self)

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Queue a call, or raise ClosedError."""
        task: _Task[R] = _Task()
        task._call = partial(fn, *args, **kwargs)
        # A signal handler's close cannot wait for a task that this thread has yet to queue, and a
        # close never waits on a thread that holds one of the leases.
        with self.lease():
            try:
                if threads_are_greenlets() and not self._workers.is_here():
                    task._settle_on_hub()
                on_cancel = partial(task._on_cancel, self._workers)
                task._lease = self.lease(on_cancel=on_cancel, handoff=True)
                task.add_done_callback(_let_go)  # early: a later one may wait for the pool
                self._workers.post(partial(task._run, self._node, self._workers))
                return task
            except BaseException:  # Ctrl-C: `shutdown()` must not wait for a task never queued
                if task.cancel():
                    task._let_go()
                raise

    def close(
        self, *, cancel: bool = True, wait: bool = True, timeout: float | None = None
    ) -> None:
        """As on any handle. With `cancel=False`, not even the exit cancels the queued tasks."""
        self._workers.is_finishing = not cancel
        super().close(cancel=cancel, wait=wait, timeout=timeout)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As on any Executor."""
        self.close(cancel=cancel_futures, wait=wait)

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose(cancel=False)
