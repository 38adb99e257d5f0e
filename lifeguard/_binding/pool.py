"""A thread pool that is a handle."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from contextvars import Context
from functools import partial
from operator import methodcaller
from typing import Any, ParamSpec, TypeVar

from .._calls.hub import Courier, find_courier
from .._calls.job import is_job
from .._calls.request import under_this_deadline
from .._core import leases
from .._core.accepted import accept, for_callbacks
from .._core.arguments import wrong_type
from .._core.cancel import without_rights
from .._core.collector import in_collector
from .._core.handle import Handle, HandleLike, Service
from .._core.log import log
from .._core.options import Dispatcher
from .._core.process import process
from .._gate import Lease
from .._gate.holder import Holder
from .._platform import os_threads
from .._platform.interrupts import or_else, whole
from .._platform.stdlib import SafeFuture, SimpleQueue, get_ident, sleep
from .._platform.threads import start_dedicated

P = ParamSpec("P")
R = TypeVar("R")


class _Workers(Dispatcher):
    """The threads. They do not refer to the ThreadPool, so that dropping it stops them."""

    def __init__(self) -> None:
        self._queue = SimpleQueue()
        self._idents: set[int] = set()
        self._joins: list[Callable[[], object]] = []
        self._os_threads: list[os_threads.OSThread | None] = []
        self._pid = process.pid
        self.running: dict[int, Holder] = {}  # the threads that are in a task, by ident

    def start(self, count: int, name: str) -> None:
        for index in range(count):
            ident, join = start_dedicated(partial(Context().run, self._work), f"{name}-{index}")
            self._idents.add(ident)
            self._joins.append(join)

    def stop(self) -> None:
        # Even after Ctrl-C: a library that the pool needs may be unloaded next.
        whole(self._join)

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

    def occupants(self) -> list[Holder]:
        running = self.running.copy()
        return list(running.values()) if len(running) >= len(self._idents) else []

    def has_queue(self) -> bool:
        return not self._queue.empty()

    def _work(self) -> None:
        self._os_threads.append(os_threads.current())
        while self._pid == process.pid and (work := self._queue.get()) is not None:
            try:
                work()
            except BaseException as error:
                log(f"work on thread {threading.current_thread().name!r} failed", error)
            del work
        self._queue.put(None)


class _Task(SafeFuture[R]):
    """A future whose lease on the pool ends when it is cancelled, or when it has run."""

    _lease: Lease[Any] | None = None
    _call: Callable[[], R] | None
    _courier: Courier | None = None

    def _let_go(self) -> None:
        self._call = None
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.release()

    def _on_cancel(self) -> None:
        without_rights(self.cancel)  # it runs the user's callbacks

    def _run(self, workers: _Workers) -> None:
        lease = self._lease
        if lease is not None and lease.cancelled:  # the close has yet to come to this task's hook
            self.cancel()
        if not self.set_running_or_notify_cancel():
            return
        call, self._call = self._call, None
        assert self._lease is not None and call is not None
        # The lease ends before the result is seen. The pin makes a close wait for the result too.
        pin = leases.pin(self._lease)
        assert pin is not None
        try:
            workers.running[get_ident()] = leases.current_holder()
            self._lease.__enter__()  # this thread is now the holder
            try:
                settle = partial(self.set_result, call())
            except BaseException as error:
                settle = partial(self.set_exception, error)
            del call
            with for_callbacks():
                self._let_go()
                if self._courier is None:
                    settle()
                else:
                    self._courier.deliver(settle)
        finally:
            pin.release()
            workers.running.pop(get_ident(), None)
            self = settle = None  # type: ignore[assignment]  # a traceback may hold this frame


_let_go, _stop = methodcaller("_let_go"), methodcaller("stop")


class _Elsewhere(Dispatcher):
    """Where the workers are joined: not on one of them, and not in the collector."""

    def __init__(self, workers: _Workers) -> None:
        self._workers = workers

    def is_here(self) -> bool:
        return not (self._workers.is_here() or in_collector())

    def waits_for_this_thread(self) -> bool:
        return self._workers.is_here()


class ThreadPool(Service[object], Executor):
    """An Executor whose workers are gone, at OS level, once it is destroyed.

    Each task holds a lease on the pool. `close()` cancels the queued tasks; `shutdown()` and the
    end of a `with` block let them run, and so does the exit.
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
        elsewhere: Any = _Elsewhere(threads)

        def start() -> None:
            threads.start(workers, name if isinstance(name, str) else "ThreadPool")
            Handle.__init__(
                self, threads, _stop, name=name, owner=owner, needs=needs, destroy_on=elsewhere
            )

        or_else(start, threads.stop)
        if name is None:
            self._name_after_class()

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Queue a call, or raise ClosedError."""
        task: _Task[R] = _Task()
        task._call = under_this_deadline(partial(fn, *args, **kwargs))

        def queue() -> None:
            task._courier = courier = find_courier()
            if courier is not None:  # a task that is cancelled has nothing to deliver
                task.add_done_callback(lambda _: courier.deliver(bool))
            task._lease = self.lease(on_cancel=task._on_cancel, handoff=True)
            if not is_job(fn):  # which knows for itself whether the exit is to wait for it
                accept(task._lease)
            task.add_done_callback(_let_go)  # early: a later one may wait for the pool
            self._workers.post(partial(task._run, self._workers))

        def withdraw() -> None:  # or `shutdown()` would wait for a task that was never queued
            if task.cancel():
                task._let_go()

        # A signal handler's close cannot wait for a task that this thread has yet to queue, and a
        # close never waits on a thread that holds one of the leases.
        with self.lease():
            or_else(queue, withdraw)
        return task

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As on any Executor."""
        self.close(cancel=cancel_futures, wait=wait)

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose(cancel=False)
