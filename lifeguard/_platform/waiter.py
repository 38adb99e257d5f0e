"""Sleeping until another thread says to wake up, as a thread, a greenlet or a task.

A waiter is made and slept on by one holder. Anyone may call its `wake`, from any thread, a signal
handler or the collector: that never blocks or raises. A wake that comes first ends the next sleep.
A sleep may also end for no reason, so test the condition in a loop.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import Any

from .loops import gevent_hub, trio_task, trio_token
from .stdlib import SimpleQueue, running_asyncio_loop

# On Windows, Ctrl-C does not end a wait, and is seen only after it. A longer timeout than the other
# overflows on some platforms.
_LONGEST_SLEEP = 0.1 if sys.platform == "win32" else 3600.0


class Waiter:
    """Blocks this thread or, under gevent, only this greenlet."""

    __slots__ = ("_event", "_queue", "wake")
    wake: Callable[[], object]

    def __init__(self) -> None:
        hub = gevent_hub()
        if hub is None or hub is sys.modules["gevent"].getcurrent():
            self._event = None
            self._queue = SimpleQueue()
            self.wake = partial(self._queue.put, None)  # all C, so Ctrl-C cannot cut it short
        else:
            from gevent.event import Event

            self._event = Event()
            self.wake = partial(hub.loop.run_callback_threadsafe, self._event.set)

    def sleep(self, seconds: float) -> None:
        seconds = max(0.0, min(seconds, _LONGEST_SLEEP))
        if self._event is None:
            with suppress(Empty):
                self._queue.get(timeout=seconds)
        elif self._event.wait(seconds):
            self._event.clear()


async def checkpoint() -> None:
    """Be a checkpoint for Trio. Under anyio on asyncio, raise in a scope that is cancelled."""
    if "trio" in sys.modules and trio_task() is not None:
        await sys.modules["trio"].lowlevel.checkpoint()
    elif "anyio.lowlevel" in sys.modules and running_asyncio_loop() is not None:
        await sys.modules["anyio.lowlevel"].checkpoint_if_cancelled()


class AsyncWaiter:
    """Suspends this asyncio or Trio task, and so an anyio task too."""

    __slots__ = ("_call_soon", "_interrupt", "_trio", "_woken")

    def __init__(self) -> None:
        self._woken = False
        self._interrupt: Callable[[], object] | None = None  # ends the sleep in progress
        token, loop = trio_token(), running_asyncio_loop()
        if token is not None and (loop is None or not sys.modules["asyncio"].current_task()):
            self._trio: Any = sys.modules["trio"]
            self._call_soon: Callable[[Callable[[], None]], object] = token.run_sync_soon
        elif loop is not None:
            self._trio = None
            self._call_soon = loop.call_soon_threadsafe
        else:
            raise RuntimeError("lifeguard can be awaited only under asyncio, Trio or anyio")

    def wake(self) -> None:
        try:
            self._call_soon(self._wake_on_loop)
        except RuntimeError:  # the loop has ended
            return

    def _wake_on_loop(self) -> None:
        self._woken = True
        if self._interrupt is not None:
            self._interrupt()

    async def sleep(self, seconds: float = float("inf")) -> None:
        try:
            if not self._woken:
                await (self._sleep_in_trio if self._trio else self._sleep_in_asyncio)(seconds)
        finally:
            self._woken, self._interrupt = False, None

    async def _sleep_in_trio(self, seconds: float) -> None:
        with self._trio.move_on_after(max(0.0, seconds)) as scope:
            self._interrupt = scope.cancel
            await self._trio.sleep_forever()

    async def _sleep_in_asyncio(self, seconds: float) -> None:
        loop = running_asyncio_loop()
        future = loop.create_future()
        self._interrupt = end = lambda: future.done() or future.set_result(None)
        timer = None if seconds == float("inf") else loop.call_later(seconds, end)
        try:
            await future
        finally:
            if timer is not None:
                timer.cancel()
