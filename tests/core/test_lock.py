import asyncio
import threading
import time

import pytest

from lifeguard import BusyError, ClosedError, Handle, Lock, ThreadPool, guarded
from tests.callers import Call
from tests.waiting import LIMIT, in_thread, until


def overlaps(lock):
    inside, seen = [], []

    def use(_):
        inside.append(None)
        time.sleep(0.0001)
        seen.append(len(inside) > 1)
        inside.pop()

    together = threading.Barrier(4)

    def work():
        together.wait(LIMIT)
        for _ in range(50):
            with Handle(1, use, lock=lock) as handle, handle.lease() as value:
                use(value)

    for worker in [in_thread(work) for _ in range(4)]:
        worker.result(LIMIT)
    assert len(seen) == 400
    return sum(seen)


def test_leases_and_destructors_are_exclusive():
    assert overlaps(Lock()) == 0


def test_control_they_overlap_without_a_lock():
    assert overlaps(None) > 0


def test_lock_is_reentrant_and_released_from_any_thread(gone):
    lock = Lock()
    with gone("a", lock=lock) as handle, handle.share() as share:
        with lock, handle.lease():
            lease = share.lease()
        waiter = in_thread(lambda: handle.lease().release())
        until(lambda: lock._waiting == 1)
        assert not waiter.done()
        in_thread(lease.release).result(LIMIT)
        waiter.result(LIMIT)


def test_lock_follows_a_lease_to_the_thread_that_enters_it(gone):
    def enter():
        with lease, handle.lease() as value:
            return value

    with gone("a", lock=Lock()) as handle:
        lease = handle.lease()
        assert in_thread(enter).result(LIMIT) == "a"


def test_close_turns_away_a_lease_that_waits_for_the_lock(gone):
    lock = Lock()
    handle = gone("a", lock=lock)
    with lock:
        waiter = in_thread(handle.lease)
        until(lambda: lock._waiting == 1)
        handle.close()
        assert gone == ["a"]
        with pytest.raises(ClosedError):
            waiter.result(LIMIT)


def test_timeout_covers_the_lock(gone):
    lock = Lock()
    with gone("busy", lock=lock) as busy, Call(busy):
        with pytest.raises(BusyError, match="lock of 'idle' is held by thread 'caller'"):
            gone("idle", lock=lock).close(timeout=0.01)
        assert gone == []
    until(lambda: sorted(gone) == ["busy", "idle"])


def test_closing_a_share_does_not_need_the_lock(gone):
    with gone("a", lock=Lock()) as handle, Call(handle):
        handle.share().close(timeout=0)
        assert handle.refs == 1


def test_cancel_hook_does_without_no_other_lock(gone):
    def hook():
        with other.lease():
            gone.append("hook")

    lock = Lock()
    with gone("a") as handle, gone("other", lock=lock) as other, handle.lease(on_cancel=hook):
        with lock:
            canceller = in_thread(handle.cancel)
            until(lambda: lock._waiting == 1)
            assert gone == []
        canceller.result(LIMIT)


def test_collector_defers_to_any_holder(gone):
    lock = Lock()
    with gone("busy", lock=lock) as busy:
        with Call(busy):
            gone("a", lock=lock, warn=False)
            assert gone == []
        until(lambda: gone)
        with lock:
            with busy.lease():
                for _ in range(2000):
                    gone("b", lock=lock, warn=False)
            assert gone == ["a"]
        until(lambda: gone == ["a"] + ["b"] * 2000)


def test_cancel_hook_runs_without_the_lock(gone):
    def hook(_):
        with handle.lease():
            call.stop.set()

    handle = gone("a", lock=Lock(), cancel=hook)
    call = Call(handle)
    handle.close(timeout=LIMIT)
    assert gone == ["a"]


def test_guarded_takes_locks_in_a_fixed_order(gone):
    start = threading.Barrier(2)
    call = guarded(lambda *values: time.sleep(0))

    def work(*handles):
        start.wait(LIMIT)
        return len([call(*handles) for _ in range(300)])

    with gone("a", lock=Lock()) as a, gone("b", lock=Lock()) as b:
        workers = [in_thread(work, a, b), in_thread(work, b, a)]
        assert [worker.result(LIMIT) for worker in workers] == [300, 300]


@pytest.mark.parametrize("handoff", [False, True])
def test_a_destructors_branch_of_a_closed_handle_takes_its_lock(handoff, gone):
    def destroy(_):
        with (trunk := need.lease()):
            branch = trunk.branch(handoff=handoff)
        with branch:
            gone.append(bool(lock._holders()))

    lock = Lock()
    need = gone("need", lock=lock)
    user = Handle("user", destroy, needs=[need])
    need.close()
    user.close()
    assert gone == [True, "need"]


@pytest.mark.parametrize("place", ["pool", "off-loop"])
def test_a_destructor_with_a_place_gets_a_lock_that_is_never_free(place, gone):
    async def keep_busy():
        while not gone:
            async with busy.alease():
                await asyncio.sleep(0)

    async def main():
        users = asyncio.gather(keep_busy(), keep_busy(), keep_busy())
        await asyncio.sleep(0)
        gone("a", lock=lock, destroy_on=pool if place == "pool" else place).close(wait=False)
        await asyncio.wait_for(users, LIMIT)

    lock = Lock()
    with ThreadPool(1) as pool, Handle(1, None, lock=lock) as busy:
        asyncio.run(main())
    assert gone == ["a"]
