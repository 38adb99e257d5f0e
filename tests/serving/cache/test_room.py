"""Eviction, waiting for room, reloading and idleness."""

import ctypes
import gc
import threading
import time

import pytest

from lifeguard import BusyError, Cache, DeadlineError, Handle, Lock
from lifeguard._core import wait
from lifeguard._serving.cache import entry as entry_module
from lifeguard._serving.cache import miss
from lifeguard._serving.cache.policy import Policy
from tests.serving.cache.store import states, until_in_line, until_waiting, use
from tests.waiting import LIMIT, in_thread, until


def lease_elsewhere(cache, key):
    """A lease that is not the caller's own."""
    return in_thread(cache.lease, key).result(LIMIT)


def test_room_is_made_before_the_load_and_from_no_more_than_it_needs(store):
    with store.cache(4) as cache:
        for key in "a", "huge", "big":
            use(cache, key)
        assert store.alive() == ["a", "big"]
        assert store.peak == 4 and cache.stats().evictions == 1


def test_a_rotation_one_key_too_large_mostly_hits(store):
    with store.cache(4) as cache:
        for key in "abcde" * 20:
            use(cache, key)
        assert cache.stats().hits >= 60


@pytest.mark.parametrize("end", ["release", "drop", "collect"])
def test_a_load_waits_for_a_lease_however_that_ends(store, end):
    with store.cache(1) as cache:
        held = [lease_elsewhere(cache, "a")]
        caller = in_thread(use, cache, "b")
        until_in_line(cache, "b")
        held[0].value.use()
        if end == "release":
            held[0].release()
        elif end == "drop":
            held.clear()
        else:
            held.append(held)
            del held
            gc.collect()
        caller.result(LIMIT)
    assert store.peak == 1


def test_a_caller_that_never_waits_gets_its_key_in_the_end(store):
    with store.cache(1) as cache:
        use(cache, "a")
        with pytest.raises(DeadlineError):
            cache.lease("b", timeout=0)
        until(lambda: states(cache) == [("b", "ready")])
        use(cache, "b", timeout=0)


def test_an_entry_that_a_long_lease_holds_goes_on_serving_hits(store):
    with store.cache(2) as cache:
        long, short = lease_elsewhere(cache, "a"), lease_elsewhere(cache, "b")
        caller = in_thread(use, cache, "c")
        until_in_line(cache, "c")
        for _ in range(100):
            use(cache, "a", timeout=0)
        short.release()
        caller.result(LIMIT)
        assert store.alive() == ["a", "c"]
        long.release()


def test_leases_that_always_overlap_cannot_starve_a_load(store):
    with store.cache(1) as cache:
        held = lease_elsewhere(cache, "a")
        caller = in_thread(use, cache, "b")
        limit = time.monotonic() + LIMIT
        while not caller.done():
            assert time.monotonic() < limit
            following = in_thread(cache.lease, "a", timeout=0)
            is_refused = following.exception(LIMIT) is not None
            held.release()
            if is_refused:
                break
            held = following.result()
        caller.result(LIMIT)


def test_a_holder_may_lease_its_key_again_while_that_leaves_to_make_room(store):
    with store.cache(1) as cache:
        other = lease_elsewhere(cache, "a")
        caller = in_thread(use, cache, "b")
        until(lambda: cache._table.victims._wanted)
        [entry] = cache._table.victims._wanted
        until(lambda: time.monotonic() > entry.wanted_since)  # Windows' clock ticks every 16 ms
        with cache.lease("a") as model:
            other.release()
            until(lambda: ("a", "closing") in states(cache))
            assert use(cache, "a", timeout=0) is model
        caller.result(LIMIT)


def test_small_loads_cannot_starve_a_large_one(store):
    with store.cache(2) as cache:
        held = lease_elsewhere(cache, "a")
        large = in_thread(use, cache, "big")
        until_in_line(cache, "big")
        small = in_thread(use, cache, "b")
        until_in_line(cache, "b")
        held.release()
        large.result(LIMIT), small.result(LIMIT)
    assert [model.key for model in store.models] == ["a", "big", "b"]


def test_small_loads_cannot_starve_a_large_one_while_a_call_outlives_its_lease(store):
    with store.cache(2) as cache:
        call = use(cache, "a").handle.lease(handoff=True)
        large = in_thread(use, cache, "big")
        until_in_line(cache, "big")
        with pytest.raises(DeadlineError):
            cache.lease("b", timeout=0.3)
        call.release()
        large.result(LIMIT)


def test_small_loads_cannot_starve_a_large_one_while_a_part_of_a_pipeline_is_called(store):
    with Cache(lambda key: [store.load(key)], budget=2, size=store.size) as cache:
        with cache.lease("a") as [stage]:
            call = stage.handle.lease()
        with call:
            large = in_thread(lambda: cache.lease("big").release())
            until_in_line(cache, "big")
            with pytest.raises(DeadlineError):
                in_thread(cache.lease, "b", timeout=0.3).result(LIMIT).release()
        large.result(LIMIT)


def test_an_entry_serves_its_waiters_before_it_is_evicted(store):
    gate = store.hold("a")
    with store.cache(1) as cache:
        callers = [in_thread(use, cache, "a") for _ in range(6)]
        until_waiting(cache, 6)
        until(lambda: store.begun["a"])
        callers.append(in_thread(use, cache, "b"))
        until_in_line(cache, "b")
        gate.set()
        assert [caller.result(LIMIT).version for caller in callers] == [1] * 7


def test_the_callers_own_leases_in_the_way_are_an_error_at_once(store):
    with store.cache(2) as cache:
        use(cache, "b")
        with cache.lease("a"), pytest.raises(BusyError, match="the caller itself holds 'a'"):
            cache.lease("big", timeout=LIMIT)
        assert store.alive() == ["a", "b"]
        (released := cache.lease("a")).release()
        use(cache, "big")
        del released


def test_a_holder_goes_ahead_of_the_load_that_waits_for_it(store):
    with store.cache(2) as cache:
        with cache.lease("a"):
            large = in_thread(use, cache, "big")
            until_in_line(cache, "big")
            use(cache, "b", timeout=LIMIT)
        large.result(LIMIT)


def test_of_two_holders_that_wait_for_each_other_one_fails(store):
    barrier = threading.Barrier(2)

    def nest(outer, inner):
        with cache.lease(outer):
            barrier.wait(LIMIT)
            use(cache, inner, timeout=LIMIT)

    with store.cache(2) as cache:
        callers = [in_thread(nest, "a", "c"), in_thread(nest, "b", "d")]
        assert {type(caller.exception(LIMIT)) for caller in callers} == {BusyError, type(None)}


def test_a_share_counts_until_it_is_closed_and_others_are_evicted_meanwhile(store):
    with store.cache(2) as cache:
        share = use(cache, "a").handle.share()
        use(cache, "b")
        use(cache, "c")
        assert states(cache) == [("a", "closing"), ("c", "ready")]
        large = in_thread(use, cache, "big")
        until_in_line(cache, "big")
        use(cache, "d", timeout=LIMIT)
        share.close()
        large.result(LIMIT)
    assert store.peak == 2


def test_an_idle_entry_is_evicted_for_the_share_that_it_keeps(store):
    def load(key):
        if key != "adapter":
            return store.load(key)
        with cache.lease("big") as base:
            return base.handle.share()

    with Cache(load, budget=3, size=store.size) as cache:
        cache.lease("adapter").release()
        cache.evict("big")
        assert use(cache, "big", timeout=LIMIT).version == 2


def test_a_reload_does_not_settle_for_a_size_from_before_it(store):
    with store.cache(3) as cache:
        held = lease_elsewhere(cache, "huge")
        caller = in_thread(use, cache, "a")
        until_in_line(cache, "a")
        store.sizes["a"] = 2
        reloading = in_thread(cache.reload, "a")
        until(lambda: [entry.size for entry in cache.stats().entries] == [3, 2])
        held.release()
        reloading.result(LIMIT), caller.result(LIMIT)
        assert cache.stats().used == store.used == 2


def test_a_view_counts_until_it_is_dropped():
    memory, freed = ctypes.create_string_buffer(8), []
    with Cache(lambda key: Handle(ctypes.addressof(memory), freed.append), budget=1) as cache:
        with cache.lease("a") as handle:
            view = handle.view(8)
        with pytest.raises(DeadlineError):
            cache.lease("b", timeout=0.2)
        assert not freed and cache.stats().used == 1
        del view
        cache.lease("b", timeout=LIMIT).release()
        assert len(freed) == 1


def test_a_destructor_counts_until_it_returns_and_one_that_fails_frees_the_room(caplog):
    began, gate = threading.Event(), threading.Event()

    def free(key):
        if key == "a":
            began.set()
            gate.wait(LIMIT)
            raise OSError("stuck")

    with Cache(lambda key: Handle(key, free), budget=1) as cache:
        cache.lease("a").release()
        caller = in_thread(lambda: cache.lease("b").release())
        assert began.wait(LIMIT)
        assert states(cache) == [("a", "closing"), ("b", "waiting")]
        gate.set()
        caller.result(LIMIT)
    assert "stuck" in caplog.text


def test_a_slow_destructor_is_not_taken_for_a_share(monkeypatch):
    def destroy(key):
        if key == "old":
            destroying.set()
            assert go_on.wait(LIMIT)

    monkeypatch.setattr(entry_module, "_PATIENCE", 0)
    destroying, go_on = threading.Event(), threading.Event()
    sizes = {"small": 1, "old": 3, "new": 3, "free": 0}
    with Cache(lambda key: Handle(key, destroy), budget=4, size=sizes.get) as cache:
        cache.reload("small")
        lease = cache.lease("old")
        cache.evict("old")
        releasing = in_thread(lease.release)
        assert destroying.wait(LIMIT)
        loading = in_thread(cache.reload, "new")
        until_in_line(cache, "new")
        cache.reload("free")  # so an update has looked for room
        go_on.set()
        releasing.result(LIMIT), loading.result(LIMIT)
        assert ("small", "ready") in states(cache)


def test_a_destructor_does_not_wait_for_its_own_room():
    def free(key):
        if key == "a":
            with pytest.raises(BusyError):
                cache.lease("c", timeout=LIMIT)
            refused.append(key)

    refused = []
    with Cache(lambda key: Handle(key, free), budget=1) as cache:
        cache.lease("a").release()
        cache.lease("b").release()
        assert refused == ["a"]


def test_a_stalled_wait_for_room_explains_itself(store, caplog, monkeypatch):
    monkeypatch.setattr(wait, "LONGEST_PAUSE", 0.01)
    with store.cache(1) as cache:
        held = lease_elsewhere(cache, "a")
        monkeypatch.setattr(wait, "STALL", 0)  # not sooner, or the wait for "a" may count
        caller = in_thread(use, cache, "b")
        until(lambda: "'a', of size 1, is ready; leases: 1" in caplog.text)
        held.release()
        caller.result(LIMIT)
    assert len(caplog.records) == 1


def test_one_explanation_serves_all_who_are_waiting(store, caplog, monkeypatch):
    monkeypatch.setattr(wait, "LONGEST_PAUSE", 0.01)
    # So slow that they are all at it together.
    monkeypatch.setattr(miss, "describe_occupants", lambda _: time.sleep(0.05) or "")
    with store.cache(1) as cache:
        held = lease_elsewhere(cache, "a")
        callers = [in_thread(use, cache, "b") for _ in range(5)]
        until_waiting(cache, 5)
        monkeypatch.setattr(wait, "STALL", 0)
        until(lambda: caplog.records)
        time.sleep(0.1)  # for the others to look
        held.release()
        for caller in callers:
            caller.result(LIMIT)
    assert len(caplog.records) == 1


def test_evict_takes_no_new_leases_and_cancels_none(store):
    with store.cache(2) as cache:
        with (lease := cache.lease("a")) as old:
            assert cache.evict("a") and not cache.evict("a") and not cache.evict("b")
            assert use(cache, "a").version == 2
            old.use()
            assert not lease.cancelled and cache.stats().used == 2
        until(lambda: cache.stats().used == 1)
        assert old.frees and cache.stats().evictions == 1


def test_evict_destroys_an_idle_entry_before_it_returns(store):
    with store.cache(1) as cache:
        for _ in range(100):
            use(cache, "a")
            cache.evict("a")
            assert store.used == cache.stats().used == 0


def test_reload_swaps_and_a_lease_finishes_on_its_version(store):
    with store.cache(2) as cache:
        with cache.lease("a") as old:
            gate = store.hold("a")
            reloading = in_thread(cache.reload, "a")
            until(lambda: store.begun["a"] == 2)
            assert use(cache, "a", timeout=0) is old
            gate.set()
            reloading.result(LIMIT)
            assert use(cache, "a", timeout=0).version == 2
            old.use()
        assert old.frees
        cache.reload("a")
        assert store.alive() == ["a"] and cache.stats().evictions == 0


def test_a_failed_reload_leaves_the_old_version_serving_even_when_room_is_wanted(store):
    with store.cache(2) as cache:
        old, gate = use(cache, "a"), store.hold("a")
        store.broken.add("a")
        reloading = in_thread(cache.reload, "a")
        until(lambda: store.begun["a"] == 2)
        other = in_thread(use, cache, "b")
        until_in_line(cache, "b")
        gate.set()
        assert isinstance(reloading.exception(LIMIT), OSError)
        other.result(LIMIT)
        assert use(cache, "a") is old


def test_a_reload_needs_room_for_both_versions(store):
    with store.cache(3) as cache:
        cache.reload("big")
        with pytest.raises(ValueError, match="room for both"):
            cache.reload("big")
        assert use(cache, "big").version == 1


def test_a_reload_does_not_settle_for_a_load_that_began_before_it(store):
    gate = store.hold("a")
    with store.cache(2) as cache:
        first = in_thread(use, cache, "a")
        until(lambda: store.begun["a"])
        reloading = in_thread(cache.reload, "a")
        until_in_line(cache, "a")
        gate.set()
        reloading.result(LIMIT)
        assert (first.result(LIMIT).version, use(cache, "a").version) == (1, 2)


def test_idleness_counts_from_the_end_of_the_last_lease(store):
    with store.cache(2, idle={"a": 0.05}.get) as cache:
        use(cache, "b")
        with cache.lease("a") as model:
            until(lambda: cache.stats().entries[1].age > 0.12)
            model.use()
            ended = time.monotonic()
        until(lambda: model.frees)
        assert time.monotonic() - ended >= 0.05
        assert store.alive() == ["b"]


def test_stats_count_idleness_from_there_too(store):
    with store.cache(1) as cache:
        with cache.lease("a"):
            time.sleep(0.05)
            ended = time.monotonic()
        assert cache.stats().entries[0].idle <= time.monotonic() - ended


@pytest.mark.parametrize("idle", [0, 0.01])
def test_a_lease_that_is_released_but_kept_does_not_put_off_expiry(store, idle):
    with store.cache(1, idle=idle) as cache:
        lease = cache.lease("a")
        lease.release()
        until(lambda: not store.alive())


def test_a_deadlock_through_a_lock_is_found(store):
    def hold_then_lock():
        with cache.lease("a"):
            held.set()
            locked.lease().release()

    held = threading.Event()
    with store.cache(1) as cache, Handle(1, None, lock=Lock()) as locked:
        with locked.lease():
            other = in_thread(hold_then_lock)
            assert held.wait(LIMIT)
            with pytest.raises(BusyError, match="no room for 'b'"):
                cache.lease("b", timeout=LIMIT)
        other.result(LIMIT)


def test_a_large_cache_does_not_rank_its_entries_for_each_miss(monkeypatch):
    ranked, rank = [], Policy.rank
    monkeypatch.setattr(Policy, "rank", lambda *given: ranked.append(1) or rank(*given))
    with Cache(str, budget=320) as cache:
        for key in range(420):
            cache.lease(key).release()
        assert cache.stats().evictions == 100
    assert len(ranked) <= 12


def test_an_entry_with_a_call_that_has_outlived_its_lease_is_busy(store):
    with store.cache(2, idle={"hung": 0.01}.get) as cache:
        with cache.lease("hung") as model:
            call = in_thread(model.handle.lease).result(LIMIT)
        use(cache, "b")
        until(lambda: cache.stats().entries[0].holders[0].age > 0.05)
        assert use(cache, "hung", timeout=0) is model
        hung = cache.stats().entries[0]
        assert (hung.state, hung.leases, hung.idle) == ("ready", 0, 0)
        assert hung.holders[0].age > 0.05
        use(cache, "c")
        assert store.alive() == ["c", "hung"]
        call.release()
        until(lambda: model.frees)
