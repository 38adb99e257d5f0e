"""Each test runs under asyncio and Trio, through anyio."""

import asyncio
import functools
import math
import threading
import time

import pytest

import lifeguard
from lifeguard import BusyError, ClosedError, DeadlineError, Handle, Limit, Lock, Slot
from tests.callers import Call
from tests.children import run_clean
from tests.waiting import until

anyio = pytest.importorskip("anyio")


def on_both_loops(test):
    @pytest.mark.parametrize("backend", ["asyncio", "trio"])
    def run(backend, gone):
        anyio.run(functools.partial(test, gone), backend=backend)

    return run


async def settle(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.001)


async def most_inside(handle, lease):
    inside = []

    async def use():
        async with lease():
            inside.append(handle.leases)
            await anyio.sleep(0.001)

    async with anyio.create_task_group() as tasks:
        for _ in range(6):
            tasks.start_soon(use)
    return max(inside)


@on_both_loops
async def test_alease_excludes_tasks(gone):
    for lock, most in [(Lock(), 1), (Limit(2), 2), (None, 6)]:  # the last is the control
        async with gone("a", lock=lock) as handle:
            assert await most_inside(handle, handle.alease) == most


@on_both_loops
async def test_a_task_reenters_its_own_lock(gone):
    async with gone("a", lock=Lock()) as handle, handle.alease(), handle.alease() as value:
        with handle.lease():
            assert (value, handle.leases) == ("a", 3)


@on_both_loops
async def test_a_plain_lease_does_not_block_the_loop(gone):
    async def other_task():
        with pytest.raises(BusyError, match="alease"):
            handle.lease()

    for lock in Lock(), Limit(1):
        async with gone("a", lock=lock) as handle, handle.alease():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(other_task)
            assert (handle.leases, lock._waiting) == (1, 0)


@on_both_loops
async def test_timeout_and_cancellation_leave_the_line(gone):
    limit = Limit(1)
    async with gone("a", lock=limit) as handle:
        with Call(handle):
            with pytest.raises(DeadlineError, match="'a'"):
                async with handle.alease(timeout=0.01):
                    pass
            with anyio.move_on_after(0.01):
                async with handle.alease():
                    pytest.fail("admitted")
            assert (handle.leases, limit._waiting) == (1, 0)


def test_a_waiter_cancelled_as_it_is_admitted_passes_its_place_on(gone):
    async def use():
        async with handle.alease() as value:
            return value

    async def main():
        held = handle.lease()
        first, second = asyncio.create_task(use()), asyncio.create_task(use())
        await asyncio.sleep(0)
        held.release()
        first.cancel()
        assert await second == "a"
        assert first.cancelled()

    with gone("a", lock=Limit(1)) as handle:
        asyncio.run(main())
        assert handle.leases == 0


@on_both_loops
async def test_close_turns_a_waiting_task_away_but_a_swap_does_not(gone):
    async def wait_for(target):
        try:
            async with target.alease() as value:
                got.append(value)
        except ClosedError:
            got.append("refused")

    limit, got = Limit(1), []
    async with Slot(old := gone("old", lock=limit)) as slot, anyio.create_task_group() as tasks:
        with Call(old):
            tasks.start_soon(wait_for, old)
            tasks.start_soon(wait_for, slot)
            await settle(lambda: limit._waiting == 2)
            slot.swap(gone("new"))
            await settle(lambda: len(got) == 2)
    assert sorted(got) == ["new", "refused"]


@pytest.mark.parametrize("timeout", [-1, math.nan])
def test_bad_timeout(timeout, gone):
    with gone("a") as handle, pytest.raises(ValueError, match="timeout"):
        handle.alease(timeout=timeout)


@on_both_loops
async def test_aclose_waits_for_another_task_and_destroys_off_the_loop(gone):
    async def call():
        async with handle.alease():
            await settle(lambda: handle.closed)
            assert gone == []

    handle = Handle(1, lambda _: gone.append(threading.current_thread()))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await settle(lambda: handle.leases)
        await handle.aclose()
        assert gone not in ([], [threading.current_thread()])


@on_both_loops
async def test_what_a_timed_out_aclose_leaves_is_not_destroyed_on_the_loop(gone):
    handle = Handle(1, lambda _: gone.append(threading.current_thread()))
    lease = handle.lease(handoff=True)
    with pytest.raises(BusyError):
        await handle.aclose(timeout=0)
    lease.release()
    await settle(lambda: handle.destroyed)
    assert gone != [threading.current_thread()]


def test_an_error_that_arrives_as_aclose_is_cancelled_is_logged(caplog):
    async def main():
        task = asyncio.create_task(handle.aclose())
        await asyncio.sleep(0)
        is_awaited.set()
        until(lambda: handle.destroyed)
        time.sleep(0.05)  # the loop is stalled while the thread reports
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    is_awaited = threading.Event()
    handle = Handle(1, lambda _: is_awaited.wait() / 0)
    asyncio.run(main())
    until(lambda: "ZeroDivisionError" in caplog.text)


@pytest.mark.parametrize("close", ["handle.aclose(timeout=30)", "lifeguard.ashutdown(timeout=30)"])
def test_with_no_thread_to_be_had_the_loop_still_runs(close):
    code = f"""
        import asyncio, threading, lifeguard
        async def main():
            handle = lifeguard.Handle("destroyed", print)
            asyncio.get_running_loop().call_later(0.02, handle.lease(handoff=True).release)
            threading.stack_size(1 << 46)
            await {close}
            print(handle.destroyed)
        asyncio.run(main())
    """
    assert run_clean(code, timeout=20) == ["destroyed", "True"]


def test_outside_a_loop_the_handle_stays_open(gone):
    with gone("a") as handle:
        for awaitable in handle.aclose(), lifeguard.ashutdown():
            with pytest.raises(RuntimeError, match="asyncio, Trio"):
                awaitable.send(None)
        assert not handle.closed
