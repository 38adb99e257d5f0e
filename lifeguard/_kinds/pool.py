"""A thread pool that is a handle."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from functools import partial
from operator import methodcaller
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from .._core.atomic import always
from .._core.collector import in_collector
from .._core.handle import Handle, HandleLike
from .._core.hooks import act_for
from .._core.log import log
from .._core.node import Node
from .._core.options import Background, Place, wrong_type
from .._core.state import process
from .._gate import Lease
from . import os_threads

P = ParamSpec("P")
R = TypeVar("R")


class _Workers(Place):
    """The threads. They do not refer to the ThreadPool, so that dropping it stops them."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: dict[int | None, threading.Thread] = {}
        self._os_threads: list[os_threads.OSThread | None] = []
        self._pid = process.pid
        self.running: set[int] = set()  # the threads that are in a task

    def start(self, count: int, name: str) -> None:
        # Daemons, or the interpreter would join them before the exit shutdown could stop them.
        for index in range(count):
            thread = threading.Thread(target=self._work, name=f"{name}-{index}", daemon=True)
            thread.start()
            self._threads[thread.ident] = thread

    def stop(self) -> None:
        # Even after Ctrl-C: a library that the pool needs may be unloaded next.
        always(lambda: None, self._join)

    def _join(self) -> None:
        self._queue.put(None)
        for thread in self._threads.values():
            if thread.ident != threading.get_ident():
                thread.join()
        me = os_threads.current()
        for os_thread in self._os_threads:
            while os_thread is not None and os_thread != me and not os_thread.is_gone():
                time.sleep(0.0002)

    def is_here(self) -> bool:
        return threading.get_ident() in self._threads

    def post(self, chore: Callable[[], object]) -> None:
        self._queue.put(chore)

    def is_stuck(self) -> bool:
        return len(self.running) >= len(self._threads)

    def _work(self) -> None:
        self._os_threads.append(os_threads.current())
        while self._pid == process.pid and (chore := self._queue.get()) is not None:
            try:
                chore()
            except BaseException as error:
                log(f"a chore on thread {threading.current_thread().name!r} failed", error)
            del chore
        self._queue.put(None)


class _Task(Future[R]):
    """A future whose lease on the pool ends when it is cancelled, or when it has run."""

    _lease: Lease[Any] | None = None
    _call: Callable[[], R] | None

    def _let_go(self) -> None:
        self._call = None
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.release()

    def _run(self, pool: Node, workers: _Workers) -> None:
        if not self.set_running_or_notify_cancel():
            return
        call, self._call = self._call, None
        assert self._lease is not None and call is not None
        # The lease ends before the result is seen. The pin makes a close wait for the result too.
        try:
            with pool.pin():
                workers.running.add(threading.get_ident())
                self._lease.__enter__()  # this thread is now the holder
                try:
                    settle = partial(self.set_result, call())
                except BaseException as error:
                    settle = partial(self.set_exception, error)
                del call
                self._let_go()
                settle()
        finally:
            workers.running.discard(threading.get_ident())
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
        self._place = threads = _Workers()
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
        try:
            # Cancelling runs the user's callbacks, which do not get the rights of a cancel hook.
            task._lease = self.lease(on_cancel=partial(act_for, None, task.cancel), handoff=True)
            task.add_done_callback(_let_go)  # the first: a later one may wait for the pool
            self._place.post(partial(task._run, self._node, self._place))
            return task
        except BaseException:  # after Ctrl-C, `shutdown()` must not wait for a task never queued
            if task.cancel():
                task._let_go()
            raise

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As on any Executor."""
        self.close(cancel=cancel_futures, wait=wait)

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose(cancel=False)
