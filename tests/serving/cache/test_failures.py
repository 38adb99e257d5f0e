"""Keys whose loads fail."""

import gc
import weakref

import pytest

from lifeguard import BusyError, Cache
from lifeguard._serving.cache import failure
from tests.serving.cache.store import use
from tests.waiting import LIMIT, until


@pytest.fixture
def long_pause(monkeypatch):
    monkeypatch.setattr(failure, "FIRST_PAUSE", 1000)
    monkeypatch.setattr(failure, "LONGEST_PAUSE", 3000)


def serve(store, cache, rounds):
    store.broken.add("big")
    for _ in range(rounds):
        use(cache, "a"), use(cache, "b")
        with pytest.raises(OSError, match="cannot read big") as caught:
            cache.lease("big", timeout=LIMIT)
    return caught.value


def test_a_broken_key_evicts_once_and_not_for_each_retry(store, long_pause):
    with store.cache(2) as cache:
        error = serve(store, cache, 5)
        assert cache.stats().evictions == 2 and store.begun == {"a": 2, "b": 2, "big": 1}
        [note] = error.__notes__
        assert "nothing is evicted" in note


def test_with_no_pause_a_broken_key_would_evict_for_each_retry(store, monkeypatch):
    monkeypatch.setattr(failure, "FIRST_PAUSE", 0)
    with store.cache(2) as cache:
        serve(store, cache, 5)
        assert cache.stats().evictions == 10


def test_the_pause_grows_to_a_limit_and_a_success_ends_it(store, long_pause):
    store.broken.add("a")
    with store.cache(1) as cache:
        for count, pause in (1, 1000), (2, 2000), (3, 3000), (4, 3000):
            with pytest.raises(OSError):
                cache.lease("a")
            [failed] = cache.stats().failures
            assert (failed.key, failed.count) == ("a", count)
            assert failed.error == "OSError: cannot read a"
            assert failed.pause + failed.age == pytest.approx(pause, abs=LIMIT)
        store.broken.clear()
        use(cache, "a")
        assert cache.stats().failures == []


def test_a_key_whose_size_has_changed_may_evict_at_once(store, long_pause):
    with store.cache(2) as cache:
        serve(store, cache, 2)
        store.broken.clear()
        store.sizes["big"] = 1
        use(cache, "big")


def test_an_error_that_cannot_be_copied_is_named_in_a_busy_error(long_pause):
    class OddError(Exception):
        def __init__(self, *, key):
            super().__init__(f"no {key}")

    def load(key):
        if key == "bad":
            raise OddError(key=key)
        return key

    with Cache(load, budget=1) as cache:
        with pytest.raises(OddError):
            cache.lease("bad")
        cache.lease("good").release()
        with pytest.raises(BusyError, match="OddError: no bad"):
            cache.lease("bad")


def test_a_size_that_fails_is_listed_and_begins_no_pause():
    with Cache(str, budget=1, size={"large": 2}.__getitem__) as cache:
        for key in "missing", "large":
            with pytest.raises((KeyError, ValueError)):
                cache.lease(key)
        listed = [(each.key, each.error[:8], each.pause) for each in cache.stats().failures]
        assert listed == [("missing", "KeyError", 0), ("large", "ValueErr", 0)]


def test_failures_keep_no_callers_variables_and_only_so_many_keys():
    class Thing:
        pass

    def ask():
        feed, key = Thing(), Thing()
        feeds.add(feed), keys.add(key)
        with pytest.raises(ZeroDivisionError):
            cache.lease(key)

    def is_bounded():
        gc.collect()
        return not feeds and len(keys) <= 256

    feeds, keys = weakref.WeakSet(), weakref.WeakSet()
    with Cache(lambda key: 1 / 0, budget=1) as cache:
        for _ in range(300):
            ask()
        until(is_bounded)
        assert len(cache.stats().failures) == 256
