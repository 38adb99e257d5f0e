"""Sizes that change: before the load, and as `measure` finds them after it."""

import asyncio
import threading

import pytest

from lifeguard import Cache
from lifeguard._serving.cache import table
from tests.serving.cache.store import states, until_in_line, use
from tests.waiting import LIMIT, in_thread, until


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(table, "_MEASURE_EVERY", 0.01)


def sizes(cache):
    return {entry.key: entry.size for entry in cache.stats().entries}


@pytest.mark.parametrize("new_size", [1, 3])
def test_a_size_that_changes_while_its_load_waits_is_the_one_that_counts(store, new_size):
    with store.cache(4) as cache:
        use(cache, "a")
        held = in_thread(cache.lease, "huge").result(LIMIT)
        with cache.lease("a"):
            caller = in_thread(use, cache, "big")
            until_in_line(cache, "big")
            store.sizes["big"] = new_size
            held.release()
            caller.result(LIMIT)
        assert sizes(cache) == {"a": 1, "big": new_size} and cache.stats().loads == 3


def test_a_key_that_outgrows_the_budget_while_it_waits_is_not_loaded(store):
    with store.cache(2) as cache:
        with cache.lease("a"):
            caller = in_thread(use, cache, "big")
            until_in_line(cache, "big")
            store.sizes["big"] = 5
        assert "has size 5" in str(caller.exception(LIMIT))
        assert not store.begun["big"] and cache.stats().used == 0


def test_an_entry_counts_as_the_larger_of_its_size_and_its_measure():
    with Cache(bytearray, budget=100, size=lambda key: 10, measure=len) as cache:
        for key in 5, 40, 50:
            cache.lease(key).release()
        assert sizes(cache) == {5: 10, 40: 40, 50: 50}


def test_an_entry_that_grows_with_use_has_others_evicted(often):
    with Cache(lambda key: [], budget=10, measure=len) as cache:
        cache.lease("idle").release()
        with cache.lease("growing") as items:
            cache.lease("growing").release()
            items += range(10)
        until(lambda: sizes(cache) == {"growing": 10})
        with cache.lease("growing") as items:
            items.clear()
        until(lambda: sizes(cache) == {"growing": 1})


def test_an_entry_that_is_larger_than_the_budget_serves_once_and_goes_alone():
    with Cache(bytearray, budget=10, measure=len) as cache:
        cache.lease(2).release()
        with cache.lease(50) as large:
            assert len(large) == 50
        until(lambda: states(cache) == [(2, "ready")])


def test_measure_is_not_asked_on_the_loop_nor_for_every_lease(monkeypatch):
    async def main():
        async with Cache(str, budget=1, measure=measure) as cache:
            for _ in range(100):
                async with cache.alease(1):
                    pass

    def measure(value):
        threads.append(threading.get_ident())
        return 1

    threads = []
    monkeypatch.setattr(table, "_MEASURE_EVERY", LIMIT)
    asyncio.run(main())
    assert len(threads) == 1 and threads != [threading.get_ident()]


@pytest.mark.parametrize("answer, error", [(-1, ValueError), (None, TypeError)])
def test_a_bad_first_measure_fails_the_load(store, answer, error):
    with store.cache(1, measure=lambda model: answer) as cache:
        with pytest.raises(error, match="measure of 'a'"):
            cache.lease("a")
        assert store.used == cache.stats().used == 0


def test_a_later_measure_that_fails_is_logged(often, caplog):
    answers = [3]
    with Cache(str, budget=5, measure=lambda value: answers.pop()) as cache:
        cache.lease("a").release()
        until(lambda: "measuring 'a' failed" in caplog.text)
        assert sizes(cache) == {"a": 3}


def test_a_waiting_reload_fails_if_the_old_version_grows_too_large(often):
    with Cache(lambda key: [], budget=4, size=lambda key: 2, measure=len) as cache:
        cache.reload("a")
        with cache.lease("b"):
            reloading = in_thread(cache.reload, "a")
            until_in_line(cache, "a")
            with cache.lease("a") as items:
                items += range(3)
                cache.lease("a").release()
                assert "room for both" in str(reloading.exception(LIMIT))
