"""Races of asyncio tasks with threads. The loop is asyncio's own, but sleeps by the scheduler."""

import asyncio
import math
from contextlib import suppress
from functools import partial
from queue import Empty

import lifeguard
from lifeguard import CallCancelledError, ClosedError, DestroyError
from lifeguard._platform.loops import on_event_loop

from ..ledger import LOG
from ..scheduler import Queue, now
from .parts import EndlessCall, call, close, finish, race


class _Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._selector, self._inbox = self, Queue()
        self.time = now

    def call_soon_threadsafe(self, callback):
        self._inbox.put(callback)

    def select(self, timeout):
        with suppress(Empty):
            if timeout == 0:
                return [self._inbox.get_nowait()]
            return [self._inbox.get(math.inf if timeout is None else timeout)]
        return []

    def _process_events(self, callbacks):
        for callback in callbacks:
            self.call_soon(callback)


def _on_a_loop(function):
    def run():
        loop = _Loop()
        loop.run_until_complete(function())
        loop.close()

    return run


async def _cancel_once_begun(coroutine):
    task = asyncio.ensure_future(coroutine)
    await asyncio.sleep(0)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def _off_the_loop(ledger, name):
    def destroy(resource):
        ledger.require(not on_event_loop(), f"{name} was destroyed on the event loop")
        resource.destroy()

    return lifeguard.Handle(ledger.resource(name), destroy, name=name)


@race
def lease_against_aclose(ledger):
    a = _off_the_loop(ledger, "a")

    async def aclose():
        await a.aclose()
        ledger.require_destroyed("a")

    yield partial(call, ledger, a), _on_a_loop(aclose)


@race
def lease_against_ashutdown(ledger):
    a = _off_the_loop(ledger, "a")

    async def shut_down():
        report = await lifeguard.ashutdown(timeout=None)
        ledger.require((report.destroyed, report.abandoned) == (["a"], []), f"wrong: {report}")

    yield partial(call, ledger, a), _on_a_loop(shut_down)


@race
def tasks_release_against_its_cancelled_aclose(ledger):
    a = _off_the_loop(ledger, "a")

    async def give_up():
        async with a.alease() as resource:
            await _cancel_once_begun(a.aclose())
            resource.call()

    yield [_on_a_loop(give_up)]


@race
def failing_destructor_against_a_cancelled_aclose(ledger):
    def fail(resource):
        resource.destroy()
        raise OSError

    a, told = lifeguard.Handle(ledger.resource("a"), fail), []

    async def aclose():
        try:
            await a.aclose()
        except DestroyError as error:
            told.append(error)

    yield [_on_a_loop(lambda: _cancel_once_begun(aclose()))]
    ledger.require(len(told) + len(LOG) == 1, "the error was not reported exactly once")
    LOG.clear()


async def _acall_under_a_lease(ledger, handle):
    with suppress(ClosedError):
        async with handle.alease() as resource:
            resource.call()
            ledger.events.append("(task's call)")


@race
def alease_against_release_and_close(ledger):
    a = ledger.handle("a", lock=lifeguard.Limit(1))
    lease = a.lease()

    def release_and_close():
        lease.release()
        close(ledger, a, "a")

    yield _on_a_loop(partial(_acall_under_a_lease, ledger, a)), release_and_close


@race
def cancelled_alease_against_its_grant(ledger):
    """The place goes on to the next in line."""
    a = ledger.handle("a", lock=lifeguard.Lock())
    lease = a.lease()

    async def two_tasks():
        first = asyncio.ensure_future(_cancel_once_begun(_acall_under_a_lease(ledger, a)))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        await _acall_under_a_lease(ledger, a)
        await first

    yield _on_a_loop(two_tasks), lease.release
    ledger.require("(task's call)" in ledger.events and not a.leases, "a place was lost")
    a.close()


@race
def acall_against_close(ledger):
    a = ledger.handle("a")

    async def request():
        with suppress(CallCancelledError, ClosedError):
            result = await lifeguard.acall(a, lambda resource: resource.call() or "result")
            ledger.require(result == "result", "a result was lost")
            ledger.events.append("(result)")

    yield _on_a_loop(request), partial(close, ledger, a, "a")


@race
def cancelled_acall_against_its_start(ledger):
    """The call never begins, or it is stopped."""
    a, endless = ledger.handle("a"), EndlessCall()

    def request():
        return lifeguard.acall(a, lambda each: each.call(endless.wait), cancel=endless.interrupt)

    yield [_on_a_loop(lambda: _cancel_once_begun(request()))]
    ledger.require(not a.leases, "a lease outlived its call")
    finish(a.lease())
    a.close()
