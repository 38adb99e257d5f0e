"""A wait that can never end raises BusyError in one waiter, and a wait that can end does not."""

import asyncio
import threading

import pytest

import lifeguard
from lifeguard import BusyError, Handle, Limit, Lock
from lifeguard._core import deadlock
from tests.waiting import LIMIT, in_thread, until


def outcome(function, *args):
    try:
        function(*args)
    except BusyError:
        return "BusyError"
    return "done"


def until_asleep(count):
    until(lambda: len(deadlock._sleeps) >= count)


def close(handle):
    handle.close()


def lease(handle):
    handle.lease().release()


def ring(handles, waits, meanwhile=None):
    """Each thread leases its own handle, and then waits for the next one."""
    all_hold = threading.Barrier(len(handles), timeout=LIMIT)

    def hold_then_wait(index):
        with handles[index].lease():
            all_hold.wait()
            return outcome(waits[index], handles[(index + 1) % len(handles)])

    threads = [in_thread(hold_then_wait, index) for index in range(len(handles))]
    if meanwhile is not None:
        meanwhile()
    outcomes = sorted(thread.result(LIMIT) for thread in threads)
    for handle in handles:
        handle.close()
    return outcomes


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("wait", [close, lease])
@pytest.mark.parametrize("new_lock", [Lock, lambda: Limit(1)], ids=["Lock", "Limit"])
def test_exactly_one_waiter_in_a_ring_fails(size, wait, new_lock, gone):
    for _ in range(5):
        handles = [gone("each", lock=new_lock() if wait is lease else None) for _ in range(size)]
        assert ring(handles, [wait] * size) == ["BusyError"] + ["done"] * (size - 1)
    assert len(gone) == 5 * size


def test_exactly_one_fails_in_a_ring_of_a_close_and_a_wait_for_a_lock(gone):
    handles = [gone("locked", lock=Lock()), gone("plain")]
    assert ring(handles, [close, lease]) == ["BusyError", "done"]


def test_a_ring_of_limits_is_no_deadlock_while_an_outsider_has_a_place(gone):
    handles = [gone("wide", lock=Limit(2)), gone("narrow", lock=Limit(1))]
    outsiders = handles[0].lease()

    def leave():
        until_asleep(2)
        outsiders.release()

    assert ring(handles, [lease, lease], leave) == ["done", "done"]


def test_a_line_of_waits_that_ends_at_a_running_thread_is_no_deadlock(gone):
    may_end = threading.Event()

    def end():
        until_asleep(2)
        may_end.set()

    waits = [close, close, lambda _: may_end.wait(LIMIT)]
    assert ring([gone("each") for _ in waits], waits, end) == ["done"] * 3


def test_a_lease_that_may_have_been_passed_on_is_no_deadlock(gone):
    first, second, leases = gone("first"), gone("second"), []
    both_hold = threading.Barrier(2, timeout=LIMIT)

    def take_without_entering():
        leases.append(first.lease())
        both_hold.wait()
        return outcome(close, second)

    def enter():
        with second.lease():
            both_hold.wait()
            return outcome(close, first)

    threads = [in_thread(take_without_entering), in_thread(enter)]
    until_asleep(2)
    leases.pop().release()
    assert [thread.result(LIMIT) for thread in threads] == ["done", "done"]


@pytest.mark.parametrize("wait", ["aclose", "alease"])
def test_exactly_one_of_two_tasks_that_wait_for_each_other_fails(wait, gone):
    async def hold_then_wait(mine, other, both_hold):
        async with mine.alease():
            await both_hold.wait()
            try:
                if wait == "aclose":
                    await other.aclose()
                else:
                    async with other.alease():
                        pass
            except BusyError:
                return "BusyError"
            return "done"

    async def main():
        both_hold = asyncio.Barrier(2)
        async with asyncio.timeout(LIMIT):
            return await asyncio.gather(
                hold_then_wait(a, b, both_hold), hold_then_wait(b, a, both_hold)
            )

    locks = [None, None] if wait == "aclose" else [Lock(), Lock()]
    with gone("a", lock=locks[0]) as a, gone("b", lock=locks[1]) as b:
        assert sorted(asyncio.run(main())) == ["BusyError", "done"]


def test_a_call_that_moves_away_from_its_callers_lock_fails():
    with Handle(1, None, lock=Lock()) as handle, lifeguard.ThreadPool(1) as pool, handle.lease():
        assert outcome(lambda: lifeguard.call(handle, str, executor=pool)) == "BusyError"


def test_aclose_does_not_wait_for_a_block_around_its_whole_loop(gone):
    handle = gone("handle")
    with handle.lease():
        asyncio.run(handle.aclose(timeout=LIMIT))
        assert (handle.closed, gone) == (True, [])
    until(lambda: gone == ["handle"])


def test_a_close_fails_if_the_pool_that_is_to_destroy_waits_for_its_lock(gone):
    lock = Lock()
    with lifeguard.ThreadPool(1) as pool, Handle(1, None, lock=lock) as locked:
        handle = Handle("bound", gone.append, destroy_on=pool, name="bound")
        with lock:
            task = pool.submit(lease, locked)
            until_asleep(1)
            with pytest.raises(BusyError, match="the pool that is to destroy 'bound' has a task"):
                handle.close()
        task.result(LIMIT)
        until(lambda: gone == ["bound"])


def test_exactly_one_of_two_pools_that_destroy_for_each_other_fails(gone):
    both_run = threading.Barrier(2, timeout=LIMIT)

    def task(handle):
        both_run.wait()
        return outcome(close, handle)

    with lifeguard.ThreadPool(1) as a, lifeguard.ThreadPool(1) as b:
        of_a, of_b = (Handle(1, gone.append, destroy_on=pool) for pool in (a, b))
        tasks = a.submit(task, of_b), b.submit(task, of_a)
        assert sorted(each.result(LIMIT) for each in tasks) == ["BusyError", "done"]
        until(lambda: gone == [1, 1])


@pytest.mark.parametrize("need", ["lock", "destroy_on"])
def test_a_miss_fails_if_its_caller_has_what_an_evicted_entry_needs(need, gone):
    def miss():
        with lock:
            return outcome(lambda: cache.lease(2).release())

    lock = Lock()
    with lifeguard.ThreadPool(1) as pool:
        options = {need: lock if need == "lock" else pool}
        with lifeguard.Cache(lambda key: Handle(key, gone.append, **options), budget=1) as cache:
            cache.lease(1).release()
            assert pool.submit(miss).result(LIMIT) == "BusyError"
            cache.lease(2).release()
            assert gone == [1]
