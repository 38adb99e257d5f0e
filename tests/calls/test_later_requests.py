"""A deadline whose block has been left refuses its own leftovers, and no later request."""

import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from lifeguard import (
    CallCancelledError,
    DeadlineError,
    Handle,
    Limit,
    ThreadPool,
    acall,
    call,
    deadline,
)
from tests.callers import Call
from tests.calls.engine import WAYS, Engine, never_called
from tests.children import run_clean
from tests.waiting import LIMIT, in_thread, until


@pytest.fixture(params=["expired", "raised", "a call's own"])
def leaked(request, handle):
    """A copy of the context of a request that is over, as a server's connection may keep one."""
    copies = []

    def fail(_=None):
        call(handle, id)
        copies.append(contextvars.copy_context())
        raise KeyError

    if request.param == "expired":
        with deadline(0):
            copies.append(contextvars.copy_context())
    elif request.param == "raised":
        with pytest.raises(KeyError), deadline(None):
            fail()
    else:
        with pytest.raises(KeyError):
            call(handle, fail)
    return copies[0]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_later_call_runs(leaked, handle, way):
    assert leaked.run(way, handle, type) is Engine
    assert in_thread(leaked.run, way, handle, type).result(LIMIT) is Engine


def test_a_later_task_and_its_threads_run(leaked, handle):
    async def request():
        with handle.lease(on_cancel=never_called):
            pass
        first = await asyncio.to_thread(call, handle, type)
        return first, await anyio.to_thread.run_sync(call, handle, type)

    assert leaked.run(asyncio.run, request()) == (Engine, Engine)


def test_a_later_block_has_only_its_own_limit(leaked):
    def request():
        with deadline(100) as later:
            return later.remaining

    assert leaked.run(request) > 10


def test_a_later_wait_for_a_lock_is_not_ended(leaked):
    with Handle(1, None, lock=(limit := Limit(1))) as handle:
        with Call(handle):
            waiting = in_thread(leaked.run, lambda: handle.lease().release())
            until(lambda: limit._waiting or waiting.done())
        waiting.result(LIMIT)


def test_the_deadline_around_one_that_was_left_still_holds(handle):
    with deadline(None) as outer:
        with deadline(0):
            leaked = contextvars.copy_context()
        assert leaked.run(call, handle, type) is Engine
        outer.cancel()
        with pytest.raises(CallCancelledError):
            leaked.run(call, handle, never_called)


def test_its_own_pipeline_is_stopped_but_not_that_threads_next_job(handle):
    def pipeline():
        call(handle, id)
        began.set()
        assert left.wait(LIMIT)
        return call(handle, never_called)

    began, left = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), deadline(None):
            own = pool.submit(contextvars.copy_context().run, pipeline)
            assert began.wait(LIMIT)
            leaked = contextvars.copy_context()
            raise KeyError
        left.set()
        assert type(own.exception(LIMIT)) is CallCancelledError
        assert pool.submit(leaked.run, call, handle, type).result(LIMIT) is Engine


def test_a_deadline_follows_a_task_into_our_pool_and_does_not_stay_there(handle, engine):
    with pytest.raises(KeyError), deadline(None):
        pool = ThreadPool(1)
        running = pool.submit(call, handle, Engine.work, cancel=Engine.interrupt)
        queued = pool.submit(call, handle, never_called)
        engine.until_working()
        raise KeyError
    with pool:
        assert type(running.exception(LIMIT)) is CallCancelledError and queued.cancelled()
        assert pool.submit(call, handle, type).result(LIMIT) is Engine


@pytest.mark.skipif(sys.version_info < (3, 14), reason="threads inherit no context")
def test_a_pools_thread_that_inherited_the_context_serves_later_jobs():
    code = """
        import concurrent.futures, contextvars, functools, threading, lifeguard
        start = threading.Thread.__init__
        threading.Thread.__init__ = lambda *args, **options: start(
            *args, **options, context=contextvars.copy_context()
        )
        handle = lifeguard.Handle(1, None)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            with lifeguard.deadline(None) as request:
                pool.submit(lifeguard.call, handle, str).result()
                request.cancel()
            print(pool.submit(lifeguard.call, handle, str).result())
    """
    assert run_clean(code) == ["1"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("limit", ["deadline", "timeout", "cancel"])
def test_an_awaiting_caller_is_let_go_while_the_call_keeps_its_lease(handle, backend, limit):
    async def request():
        with deadline(0.05 if limit == "deadline" else None) as whole:
            if limit == "cancel":
                in_thread(lambda: (began.wait(LIMIT), whole.cancel()))
            await acall(handle, stubborn, timeout=0.05 if limit == "timeout" else None)

    def stubborn(_):
        began.set()
        assert finish.wait(LIMIT)

    began, finish = threading.Event(), threading.Event()
    with pytest.raises(CallCancelledError if limit == "cancel" else DeadlineError, match="engine"):
        anyio.run(request, backend=backend)
    until(lambda: began.is_set() or not handle.leases)
    assert handle.leases == began.is_set()
    finish.set()
    until(lambda: not handle.leases)


def test_control_a_close_leaves_an_awaiting_caller_its_result():
    async def request():
        return await acall(handle, lambda _: handle.close() or "result")

    handle = Handle(1, None)
    assert asyncio.run(request()) == "result"
