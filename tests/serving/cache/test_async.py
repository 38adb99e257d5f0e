"""The cache under asyncio, Trio and gevent, and with real sessions."""

import asyncio
import re
import threading
import time

import anyio
import pytest

import lifeguard
import lifeguard.audit
from lifeguard import BusyError, Cache, CallCancelledError, ClosedError, DeadlineError
from lifeguard.ort import InferenceSession, model_size
from tests import waiting
from tests.children import run_clean
from tests.ort import models
from tests.ort.runs import until_running
from tests.serving.cache.store import use
from tests.waiting import LIMIT, in_thread


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    return lambda main: anyio.run(main, backend=request.param)


async def until(condition):
    with anyio.fail_after(LIMIT):
        while not condition():
            await anyio.sleep(0.001)


async def ause(cache, key, **options):
    async with cache.alease(key, **options) as model:
        await anyio.sleep(0)
        model.use()
        return model


def test_tasks_share_a_load_that_outlives_their_timeouts_and_cancellations(store, run):
    gate = store.hold("a")

    async def main():
        async with store.cache(1) as cache, anyio.create_task_group() as tasks:
            for _ in range(5):
                tasks.start_soon(ause, cache, "a")
            with pytest.raises(DeadlineError):
                await ause(cache, "a", timeout=0.01)
            with pytest.raises(DeadlineError), lifeguard.deadline(0.01):
                await ause(cache, "a")
            with anyio.move_on_after(0.01):
                await ause(cache, "a")
            assert cache.stats().waiting == 5
            gate.set()

    run(main)
    assert store.begun == {"a": 1}


def test_a_task_waits_for_other_tasks_leases_but_not_for_its_own(store, run):
    async def main():
        async with store.cache(1) as cache, anyio.create_task_group() as tasks, cache.alease("a"):
            with pytest.raises(BusyError):
                await ause(cache, "b", timeout=LIMIT)
            tasks.start_soon(ause, cache, "c")
            await until(lambda: cache.stats().waiting)

    run(main)
    assert list(store.begun) == ["a", "c"]


def test_a_blocking_lease_does_not_wait_for_the_tasks_that_it_blocks(store, run):
    async def block(cache):
        with pytest.raises(BusyError):
            cache.lease("b", timeout=LIMIT)

    async def main():
        async with store.cache(1) as cache, cache.alease("a"), anyio.create_task_group() as tasks:
            tasks.start_soon(block, cache)

    run(main)


def test_no_destructor_runs_on_the_loop(store, run):
    async def main():
        async with store.cache(4) as cache:
            async with cache.alease("a"):
                await cache.areload("a")
            share = (await ause(cache, "b")).handle.share()
            cache.evict("a"), cache.evict("b")
            share.close()
            await ause(cache, "c")

    run(main)
    assert all(threading.current_thread() not in model.frees for model in store.models)


def test_a_result_with_an_owner_of_its_own_is_not_destroyed_on_the_loop(run):
    def load(key):
        return lifeguard.Handle(key, lambda _: threads.append(threading.get_ident()), owner=scope)

    async def main():
        async with Cache(load, budget=1) as cache:
            async with cache.alease("a") as handle:
                share = handle.share()
            cache.evict("a")
            await until(lambda: handle.closed)
            share.close()
            await until(lambda: handle.destroyed)

    threads = []
    with lifeguard.Scope() as scope:
        run(main)
    assert len(threads) == 1 and threads != [threading.get_ident()]


@pytest.mark.parametrize("cancel", [True, False])
def test_aclose_ends_waiting_tasks(store, run, cancel):
    gate = store.hold("a")

    async def wait(cache):
        with pytest.raises(ClosedError):
            await ause(cache, "a")
        gate.set()

    async def main():
        cache = store.cache(2)
        await ause(cache, "b")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait, cache)
            await until(lambda: store.begun["a"])
            await cache.aclose(cancel=cancel)
            store.assert_all_freed_once()

    run(main)


def test_a_load_that_ends_halfway_through_aclose_leaks_nothing(store, caplog):
    async def main():
        closing = asyncio.create_task(cache.aclose(cancel=False))
        await asyncio.sleep(0)
        assert cache.closed
        gate.set()
        waiting.until(lambda: not store.used)
        await closing

    gate, cache = store.hold("a"), store.cache(1)
    caller = in_thread(use, cache, "a")
    waiting.until(lambda: store.used)
    asyncio.run(main())
    assert isinstance(caller.exception(LIMIT), ClosedError)
    assert "leaked" not in caplog.text


@pytest.mark.parametrize("patch", ["", "from gevent import monkey; monkey.patch_all()"])
def test_greenlets_wait_without_blocking_each_other(patch):
    lines = run_clean(f"""
        {patch}
        import gevent, lifeguard

        def ask(key):
            with cache.lease(key, timeout=30) as handle:
                gevent.sleep(0.002)
                with handle.lease() as value:
                    return value

        with lifeguard.Cache(lambda key: lifeguard.Handle(key, id), budget=1) as cache:
            greenlets = [gevent.spawn(ask, key) for key in "abcabc"]
            print(*(greenlet.get() for greenlet in greenlets))
            with cache.lease("a"):
                with gevent.Timeout(0.02, False):
                    gevent.spawn(ask, "b").get()
                try:
                    ask("c")
                except lifeguard.BusyError:
                    print("busy")
            gevent.wait()
    """)
    assert lines == ["a b c a b c", "busy"]


@pytest.fixture
def slow_model(tmp_path):
    (path := tmp_path / "slow.onnx").write_bytes(models.slow())
    return path


def test_a_deadline_stops_a_run_and_leaves_the_entry_serving(slow_model):
    with Cache(InferenceSession, budget=1 << 30, size=model_size) as cache:
        with cache.lease(slow_model) as session:
            assert type(session) is InferenceSession
            with pytest.raises(DeadlineError), lifeguard.deadline(0.02):
                session.run(None, models.FOREVER)
        with cache.lease(slow_model) as again:
            assert again is session and session.run(None, models.steps(3)) == [3]
    assert session.handle.destroyed


@pytest.mark.parametrize("has_owner", [False, True])
def test_close_stops_a_run(slow_model, has_owner):
    def ask():
        with cache.lease(slow_model) as session:
            session.run(None, models.FOREVER)

    with lifeguard.Scope() as device:
        owner = device if has_owner else None
        with Cache(lambda path: InferenceSession(path, owner=owner), budget=1) as cache:
            caller = in_thread(ask)
            until_running()
        assert isinstance(caller.exception(LIMIT), CallCancelledError)


def test_a_run_that_outlives_its_lease_keeps_its_room(slow_model, store):
    def load(key):
        return InferenceSession(key) if key == slow_model else store.load(key)

    with Cache(load, budget=1) as cache:
        with cache.lease(slow_model) as session:
            running = session.submit(None, models.FOREVER)
        until_running()
        with pytest.raises(DeadlineError):
            cache.lease("a", timeout=0.2)
        assert not running.done() and not store.begun
        running.cancel()
        use(cache, "a")
        assert session.handle.destroyed


def test_a_task_that_is_left_on_a_closed_loop_keeps_no_entry(store):
    loaded = store.hold("a")
    with store.cache(1) as cache:
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        left = loop.create_task(cache.alease("a").__aenter__())
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        loaded.set()
        cache.lease("b", timeout=LIMIT).release()
        assert not left.done() and cache.stats().waiting == 0


def test_a_hit_is_a_checkpoint(store, run):
    async def main():
        async with store.cache(1) as cache:
            await ause(cache, "a")
            with anyio.CancelScope() as scope:
                scope.cancel()
                async with cache.alease("a"):
                    pytest.fail("a cancelled task got its lease")
            assert scope.cancelled_caught and cache.stats().entries[0].leases == 0

    run(main)


def test_stats_and_snapshots_name_the_task_that_holds_an_entry(store):
    async def request(cache):
        before = time.monotonic()
        async with cache.alease("a"):
            after = time.monotonic()
            await asyncio.sleep(0.02)
            least = time.monotonic() - after
            [holder] = cache.stats().entries[0].holders
            assert holder.name == "task 'request-42'"
            assert least <= holder.age <= time.monotonic() - before
            tree = lifeguard.audit.snapshot().tree()
            assert re.search(r"'a' in models\", held by a lease of task 'request-42' for \d", tree)
        assert cache.stats().entries[0].holders == []

    async def main():
        async with store.cache(1, name="models") as cache:
            await asyncio.create_task(request(cache), name="request-42")

    asyncio.run(main())
