"""Close, collection, exit and fork."""

import asyncio
import gc
import threading

import pytest

import lifeguard
from lifeguard import BusyError, Cache, ClosedError, DestroyError, Handle
from lifeguard._platform.threads import threads
from lifeguard._serving.cache.entry import Entry
from lifeguard._serving.cache.table import Table
from tests.children import run_clean
from tests.serving.cache.store import until_in_line, until_waiting, use
from tests.waiting import LIMIT, in_thread, until


@pytest.mark.parametrize("cancel", [True, False])
@pytest.mark.parametrize("through_owner", [False, True])
def test_close_ends_every_wait_and_destroys_each_entry_once(store, cancel, through_owner):
    gate = store.hold("a")
    with lifeguard.Scope() as owner:
        cache = store.cache(3, owner=owner)
        use(cache, "b")
        callers = [in_thread(use, cache, "a")]
        until(lambda: store.begun["a"])
        callers += [in_thread(use, cache, "huge"), in_thread(cache.reload, "a")]
        until_waiting(cache, 3)
        closing = in_thread((owner if through_owner else cache).close, cancel=cancel)
        assert all(isinstance(caller.exception(LIMIT), ClosedError) for caller in callers)
        assert cache.closed and not closing.done()
        gate.set()
        closing.result(LIMIT)
        store.assert_all_freed_once()
        stats = cache.stats()
        assert (stats.used, stats.waiting, stats.entries) == (0, 0, [])


def test_close_stops_a_load_that_can_be_stopped():
    def load(key):
        with lifeguard.deadline(None) as request:
            began.append(key)
            until(lambda: request.cancelled)
            request.check()

    began = []
    with Cache(load, budget=1) as cache:
        caller = in_thread(cache.lease, "a")
        until(lambda: began)
    assert isinstance(caller.exception(LIMIT), ClosedError)


def test_a_load_whose_thread_starts_after_the_close_leaks_nothing(store, monkeypatch, caplog):
    def late_load(*arguments):
        try:
            cache.close()
            load(*arguments)
        finally:
            ended.set()

    load, ended, cache = Entry.load, threading.Event(), store.cache(1)
    monkeypatch.setattr(Entry, "load", late_load)
    with pytest.raises(ClosedError):
        cache.lease("a")
    assert ended.wait(LIMIT)
    assert not store.begun and "leaked" not in caplog.text


def test_use_after_close_is_an_error(store):
    with store.cache(1, name="models") as cache:
        use(cache, "a")
    cache.close()
    for method in cache.lease, cache.reload, cache.evict:
        with pytest.raises(ClosedError, match="'models' is closed"):
            method("a")


def test_close_cancels_leases_and_waits_for_them(store):
    cache = store.cache(1)
    lease = in_thread(cache.lease, "a").result(LIMIT)
    with pytest.raises(BusyError):
        cache.close(timeout=0.01)
    assert lease.cancelled and store.alive() == ["a"]
    lease.release()


@pytest.mark.parametrize("wait", [True, False])
def test_without_cancel_a_request_finishes_on_its_entry(store, wait):
    cache = store.cache(2)
    use(cache, "b")
    with (lease := cache.lease("a")) as model:
        closing = in_thread(cache.close, cancel=False, wait=wait)
        until(lambda: cache.closed)
        model.use()
        assert not lease.cancelled
    closing.result(LIMIT)
    until(lambda: cache.handle.destroyed)


@pytest.mark.parametrize("cancel", [True, False])
def test_a_close_from_inside_a_lease_does_not_wait_for_itself(store, cancel):
    cache = store.cache(1)
    with cache.lease("a"):
        cache.close(cancel=cancel)
        assert store.alive() == ["a"]
    until(lambda: cache.handle.destroyed)


def test_a_close_from_inside_a_load_does_not_wait_for_itself(store):
    cache = Cache(lambda key: (store.load(key), cache.close()), budget=1)
    with pytest.raises(ClosedError):
        cache.lease("a")
    until(lambda: cache.handle.destroyed)


@pytest.mark.parametrize("cancel", [True, False])
def test_close_raises_what_destructors_raise(cancel):
    cache = Cache(lambda key: Handle(key, lambda _: 1 / 0), budget=1)
    cache.lease("a").release()
    with pytest.raises(DestroyError):
        cache.close(cancel=cancel)


@pytest.mark.lifeguard(allow=["models"])
def test_a_dropped_cache_closes_after_its_last_lease(store):
    cache = store.cache(1, name="models", idle=1000)
    lease, handle = cache.lease("a"), cache.handle
    with pytest.warns(ResourceWarning, match="models"):
        del cache
        gc.collect()
    lease.value.use()
    lease.release()
    until(lambda: handle.destroyed)


def test_a_waiter_that_has_left_has_nothing_evicted_for_it(store):
    with store.cache(1) as cache:
        request = lifeguard.deadline(None)

        def ask():
            with request:
                use(cache, "b")

        with cache.lease("a"):
            caller = in_thread(ask)
            until_in_line(cache, "b")
            request.cancel()
            caller.exception(LIMIT)
            until(lambda: len(cache.stats().entries) == 1)
        assert use(cache, "a").version == 1


def test_exit_with_loads_and_waiters_in_flight_is_silent():
    lines = run_clean("""
        import threading, lifeguard
        from tests.waiting import until

        def load(key):
            handle = lifeguard.Handle(key, print)
            if key == "loading":
                with lifeguard.deadline(None) as request:
                    began.append(key)
                    until(lambda: request.cancelled)
            return handle

        began = []
        cache = lifeguard.Cache(load, budget=2, size=lambda key: 1 + (key == "big"), idle=1000)
        cache.lease("ready").release()
        for key in "loading", "loading", "big":
            threading.Thread(target=cache.lease, args=[key], daemon=True).start()
            until(lambda: began)
        until(lambda: cache.stats().waiting == 3)
    """)
    assert sorted(lines) == ["loading", "ready"]


def test_a_forked_child_starts_empty():
    lines = run_clean("""
        import os, sys, threading, warnings, lifeguard
        from tests.waiting import in_thread, until

        warnings.simplefilter("ignore", DeprecationWarning)
        who, gate = "parent", threading.Event()

        def load(key):
            if (who, key) == ("parent", "slow"):
                gate.wait()
            return lifeguard.Handle(f"{who}'s {key}", lambda text: print(who, "frees", text))

        owner = lifeguard.Scope()
        cache = lifeguard.Cache(load, budget=2, owner=owner)
        with lifeguard.Cache(load, budget=1) as closed:
            pass
        held, caller = cache.lease("a"), in_thread(lambda: cache.lease("slow").release())
        until(lambda: cache.stats().loads == 2)
        if not os.fork():
            who, stats = "child", cache.stats()
            assert (stats.used, stats.loads, stats.waiting, stats.entries) == (0, 0, 0, [])
            assert closed.closed and not cache.closed
            with cache.lease("a"), cache.lease("slow"):
                held.release()
            sys.exit()
        assert os.wait()[1] == 0
        gate.set(), held.release(), caller.result()
    """)
    assert sorted(lines) == [
        f"{who} frees {who}'s {key}" for who in ("child", "parent") for key in ("a", "slow")
    ]


def test_it_works_when_no_thread_can_be_started(store, monkeypatch):
    monkeypatch.setattr("lifeguard._platform.threads.threads.start", lambda *_: False)
    with store.cache(1) as cache:
        assert [use(cache, key).key for key in "aba"] == list("aba")


@pytest.mark.parametrize("how", ["close", "aclose"])
def test_an_owners_graceful_close_lets_a_request_finish_on_its_entry(store, how):
    def close():
        closing = getattr(owner, how)(cancel=False)
        return closing and asyncio.run(closing)

    owner = lifeguard.Scope()
    cache = store.cache(1, owner=owner)
    with cache.lease("a") as model:
        closing = in_thread(close)
        until(lambda: cache.closed)
        model.use()
    closing.result(LIMIT)
    store.assert_all_freed_once()


def test_a_shortage_of_threads_at_any_point_loses_no_room(store, monkeypatch):
    start, unused = threads.start, []
    for allowed in range(12):
        answers = iter([True] * allowed + [False] * 3)
        monkeypatch.setattr(
            threads, "start", lambda *work, left=answers: next(left, True) and start(*work)
        )
        with store.cache(1) as cache:
            assert [use(cache, key, timeout=LIMIT).key for key in "aba"] == list("aba")
        unused.append(next(answers, None))
    assert store.peak == 1 and None in unused


def test_misses_in_turn_share_one_thread():
    lines = run_clean("""
        import threading, lifeguard
        from lifeguard._platform import threads

        threads.LINGER, seen = 60, set()
        note = lambda _: seen.add(threading.get_ident()) or 1
        load = lambda key: lifeguard.Handle(note(key), note)
        with lifeguard.Cache(load, budget=1, size=note) as cache:
            for key in range(50):
                cache.lease(key).release()
            print(threading.active_count() - 1)
    """)
    assert int(lines[0]) <= 3  # a caller that wakes early can find the last one still busy


def test_a_finalizer_that_interrupts_an_update_may_do_all_but_wait(store, monkeypatch):
    def interrupt(table):
        if table.handle is cache.handle and armed:
            armed.clear()
            use(cache, "a")
            outcomes.extend([cache.stats().budget, cache.evict("a")])
            with pytest.raises(BusyError, match="finalizer"):
                cache.lease("c")
            outcomes.append("refused")
        hand_out_room(table)

    armed, outcomes, hand_out_room = [], [], Table._hand_out_room
    with store.cache(2) as cache:
        monkeypatch.setattr(Table, "_hand_out_room", interrupt)
        use(cache, "a")
        armed.append(True)
        use(cache, "big", timeout=LIMIT)
    assert outcomes == [2, True, "refused"] and store.peak == 2


def test_a_child_that_is_forked_during_an_update_has_a_lock_of_its_own():
    lines = run_clean("""
        import os, warnings, lifeguard
        from tests.waiting import in_thread

        warnings.simplefilter("ignore", DeprecationWarning)
        with lifeguard.Cache(str, budget=1) as cache:
            in_thread(cache._table._lock.acquire).result()
            if not os.fork():
                with cache.lease(1, timeout=20) as value:
                    print(value, flush=True)
                os._exit(0)
            os.wait()
    """)
    assert lines == ["1"]


def test_a_cache_whose_making_is_interrupted_does_not_hold_its_owner_up(monkeypatch):
    def interrupt(*_args, **_kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("lifeguard._serving.cache.cache.Handle", interrupt)
    with Handle(1, None) as owner:
        with pytest.raises(KeyboardInterrupt):
            Cache(str, budget=1, owner=owner)
        gc.collect()
        assert not owner._node.has_dependants
