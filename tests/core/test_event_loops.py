"""What every awaitable is, and which destructors are kept off an event loop's thread."""

import contextlib
import gc
import inspect
import threading
import unittest
from functools import partial

import pytest

import lifeguard
from lifeguard import BusyError, Cache, Handle, Limit, Lock, Scope, Slot, ThreadPool
from tests.children import run_clean
from tests.waiting import LIMIT, until

anyio = pytest.importorskip("anyio")
trio = pytest.importorskip("trio")


class Thing:
    def close(self):
        pass


CLOSEABLES = {
    "Handle": lambda: Handle(1, None),
    "Scope": Scope,
    "Slot": lambda: Slot(Handle(1, None)),
    "Cache": lambda: Cache(str, budget=1),
    "ThreadPool": lambda: ThreadPool(1),
    "proxy": lambda: lifeguard.proxy(Thing()),
}


@pytest.fixture(params=CLOSEABLES)
def closeable(request):
    made = CLOSEABLES[request.param]()
    yield made
    made.close()


def test_aclose_is_a_coroutine_function(closeable):
    assert inspect.iscoroutinefunction(closeable.aclose)


@pytest.mark.parametrize("function", [lifeguard.ashutdown, lifeguard.acall, Cache.areload])
def test_the_other_awaitables_are_coroutine_functions(function):
    assert inspect.iscoroutinefunction(function)


def test_unittest_awaits_aclose_as_a_cleanup(gone):
    class Case(unittest.IsolatedAsyncioTestCase):
        async def test(self):
            self.addAsyncCleanup(gone("handle").aclose)

    assert Case("test").run().wasSuccessful()
    assert gone == ["handle"]


def is_a_checkpoint(function):
    from trio.testing import assert_checkpoints

    async def main():
        try:
            with assert_checkpoints():
                await function()
        except AssertionError:
            return False
        return True

    return trio.run(main)


async def enter(manager):
    async with manager:
        pass


def test_aclose_is_a_trio_checkpoint_even_when_there_is_nothing_to_do(closeable):
    assert is_a_checkpoint(closeable.aclose)
    assert is_a_checkpoint(closeable.aclose)
    assert is_a_checkpoint(partial(closeable.aclose, cancel=False))


def test_leaving_async_with_is_a_trio_checkpoint():
    assert is_a_checkpoint(partial(enter, Handle(1, None)))


@pytest.mark.parametrize("lock", [None, Lock(), Limit(1)], ids=["plain", "Lock", "Limit"])
def test_a_lease_or_call_that_need_not_wait_is_a_trio_checkpoint(lock):
    with Slot(handle := Handle(1, None, lock=lock)) as slot:
        for target in handle, slot:
            assert is_a_checkpoint(partial(enter, target.alease()))
            assert is_a_checkpoint(partial(lifeguard.acall, target, str))


def test_a_caches_miss_hit_and_reload_are_trio_checkpoints():
    with Cache(str, budget=2) as cache:
        assert is_a_checkpoint(partial(enter, cache.alease(1)))
        assert is_a_checkpoint(partial(enter, cache.alease(1)))
        assert is_a_checkpoint(partial(cache.areload, 1))


def test_ashutdown_is_a_trio_checkpoint():
    code = """
        import lifeguard
        from tests.core.test_event_loops import is_a_checkpoint
        print(is_a_checkpoint(lifeguard.ashutdown))
    """
    assert run_clean(code) == ["True"]


def test_control_a_bare_coroutine_is_no_trio_checkpoint():
    assert not is_a_checkpoint(partial(enter, contextlib.nullcontext()))


def test_in_a_cancelled_trio_scope_alease_takes_nothing_and_aclose_still_closes(gone):
    async def main():
        with trio.CancelScope() as scope:
            scope.cancel()
            await enter(handle.alease())
        assert (scope.cancelled_caught, handle.leases) == (True, 0)
        with trio.CancelScope() as scope:
            scope.cancel()
            await handle.aclose()
        assert (scope.cancelled_caught, handle.closed) == (True, True)

    handle = gone("handle")
    trio.run(main)
    until(lambda: gone == ["handle"])


# Each of these is given a maker of handles, and leaves the destructor to fall due on the loop.


async def closed(make):
    make(destroy_on="off-loop").close()


async def closed_with_its_owner(make):
    with Scope() as scope:
        make(destroy_on="off-loop", owner=scope)


async def released_last(make):
    with make(destroy_on="off-loop") as handle:
        lease = handle.lease()
    lease.release()


async def dropped(make):
    make(destroy_on="off-loop")


async def collected(make):
    garbage = [make(destroy_on="off-loop")]
    garbage.append(garbage)
    del garbage
    gc.collect()


async def no_longer_needed(make):
    with Handle(1, None) as user:
        with make(destroy_on="off-loop") as handle:
            user.need("key", handle)
        user.need("key", None)


async def aclosed(make):
    await make().aclose()


async def left_by_an_aclose_that_timed_out(make):
    handle = make()
    lease = handle.lease(handoff=True)
    with pytest.raises(BusyError):
        await handle.aclose(timeout=0)
    lease.release()


async def aclosed_and_then_no_longer_shared(make):
    handle = make()
    with handle.share():
        await handle.aclose()


async def swapped_out(make):
    with Slot(make()) as slot:
        slot.swap(Handle(1, None))


async def swapped_out_under_a_lease(make):
    with Slot(make()) as slot:
        async with slot.alease():
            slot.swap(Handle(1, None))


async def a_versions_later_child(make):
    with Slot(version := Handle(1, None)):
        child = make(owner=version)
    del child


async def transferred_into_a_version(make):
    part = Handle(1, None)
    child = make(owner=part)
    with Slot(version := Handle(1, None)):
        part.transfer(to=version)
    del child


async def a_share_of_a_version(make):
    with Slot(make()) as slot:
        share = slot.current()
    share.close()


async def evicted_under_a_lease(make):
    async with Cache(lambda _: make(), budget=1) as cache, cache.alease(1):
        cache.evict(1)


async def a_share_of_an_entry(make):
    async with Cache(lambda _: make(), budget=1) as cache, cache.alease(1) as handle:
        share = handle.share()
    share.close()


async def closed_with_its_cache(make):
    with Cache(lambda _: make(), budget=1) as cache:
        await enter(cache.alease(1))


def is_destroyed_on_the_loop(scene, backend):
    threads = []

    def make(**options):
        return Handle(
            1, lambda _: threads.append(threading.current_thread()), warn=False, **options
        )

    async def main():
        await scene(make)
        with anyio.fail_after(LIMIT):
            while not threads:
                await anyio.sleep(0.001)

    anyio.run(main, backend=backend)
    [thread] = threads
    return thread is threading.current_thread()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(
    "scene",
    [
        closed,
        closed_with_its_owner,
        released_last,
        dropped,
        collected,
        no_longer_needed,
        aclosed,
        left_by_an_aclose_that_timed_out,
        aclosed_and_then_no_longer_shared,
        swapped_out,
        swapped_out_under_a_lease,
        a_versions_later_child,
        transferred_into_a_version,
        a_share_of_a_version,
        evicted_under_a_lease,
        a_share_of_an_entry,
        closed_with_its_cache,
    ],
)
def test_the_destructor_does_not_run_on_the_loop(scene, backend):
    assert not is_destroyed_on_the_loop(scene, backend)


def test_control_a_plain_handle_is_destroyed_where_it_is_closed():
    async def scene(make):
        make().close()

    assert is_destroyed_on_the_loop(scene, "asyncio")
